"""The environment of both demo modes: the emulator, and an Airflow with the example Dags."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_provider_sai.demo.home import AirflowHome
from airflow_provider_sai.demo.local_airflow import LocalAirflow
from airflow_provider_sai.demo.rest import RestApi
from airflow_provider_sai.demo.scripts import MACHINE_IDS, script_examples
from airflow_provider_sai.testing import SaiEmulator

PARSE_TIMEOUT_SECONDS = 120


def find_example_dags() -> Path:
    """Return the ``example_dags`` directory: inside this package in a wheel, or at the root of a checkout."""
    package_directory = Path(__file__).parent
    packaged_examples = package_directory / "example_dags"
    return packaged_examples if packaged_examples.is_dir() else package_directory.parents[1] / "example_dags"


@contextmanager
def run_sandbox() -> Iterator[tuple[LocalAirflow, RestApi]]:
    """Run Airflow in a temporary directory, with ``sai_default`` pointing at the emulator."""
    with TemporaryDirectory(prefix="sai-demo-") as directory, SaiEmulator(machines=MACHINE_IDS) as emulator:
        script_examples(emulator)
        home = AirflowHome(Path(directory), [find_example_dags()])
        home.migrate_database()
        with LocalAirflow(home) as airflow, closing(RestApi(home)) as api:
            api.post(
                "/connections",
                connection_id="sai_default",
                conn_type="sai",
                description="The emulator. It runs no agent.",
                host=emulator.url,
                password=emulator.api_key,
                extra=json.dumps({"machine_id": MACHINE_IDS[0]}),
            )
            _wait_for_dag(api, "invoices")
            yield airflow, api


def _wait_for_dag(api: RestApi, dag_id: str) -> None:
    deadline = time.monotonic() + PARSE_TIMEOUT_SECONDS
    while dag_id not in {dag["dag_id"] for dag in api.get("/dags")["dags"]}:
        if errors := api.get("/importErrors")["import_errors"]:
            raise RuntimeError(f"{errors[0]['filename']} failed to load:\n{errors[0]['stack_trace']}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"Dag {dag_id!r} was not parsed within {PARSE_TIMEOUT_SECONDS} seconds.")
        time.sleep(0.3)
