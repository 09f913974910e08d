"""Run the ``invoices`` Dag once, and print its progress and results."""

import json
import tempfile
import time
from collections.abc import Callable
from typing import Any

from airflow_provider_sai.demo.local_airflow import LocalAirflow
from airflow_provider_sai.demo.rest import RestApi

RUN_PATH = "/dags/invoices/dagRuns/demo"
RUN_TIMEOUT_SECONDS = 180


def run_invoices_dag(airflow: LocalAirflow, api: RestApi, print_line: Callable[[str], None]) -> None:
    print_line("Running the Dag 'invoices':")
    # The default directory is under AIRFLOW_HOME, which is deleted on exit.
    conf = {"output_directory": tempfile.mkdtemp(prefix="sai-invoices-")}
    api.post("/dags/invoices/dagRuns", dag_run_id="demo", logical_date=None, conf=conf)
    _wait_for_tasks(airflow, api, print_line)

    def get_return_value(task_id: str) -> Any:
        return api.get(f"{RUN_PATH}/taskInstances/{task_id}/xcomEntries/return_value")["value"]

    print_line(f"\nlist_invoices returned:\n{json.dumps(get_return_value('list_invoices'), indent=2)}")
    print_line(f"\nadd_up returned: {get_return_value('add_up')}")
    print_line("\nopen_pdfs opened these files, which the demo does not delete:")
    for path in get_return_value("open_pdfs"):
        print_line(f"  {path}")


def _wait_for_tasks(airflow: LocalAirflow, api: RestApi, print_line: Callable[[str], None]) -> None:
    deadline = time.monotonic() + RUN_TIMEOUT_SECONDS
    for task_id in ("list_invoices", "add_up", "open_pdfs"):
        printed_state = None
        while printed_state != "success":
            time.sleep(0.3)
            airflow.raise_if_crashed()
            state = api.get(f"{RUN_PATH}/taskInstances/{task_id}")["state"]
            if state in ("failed", "up_for_retry") or time.monotonic() > deadline:
                logs = "".join(path.read_text() for path in airflow.home.root.glob("logs/dag_id=*/**/*.log"))
                raise RuntimeError(f"Task {task_id} did not succeed: state={state!r}.\n{logs}")
            if state in ("running", "deferred", "success") and state != printed_state:
                print_line(f"  {task_id}: {state}")
                printed_state = state
