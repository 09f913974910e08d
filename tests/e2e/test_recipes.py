"""The parts of the recipes that require real components: clearing failed rows, and types across processes."""

import pytest

from airflow_provider_sai.testing import SaiEmulator
from tests.docs.pages import ROOT, save_dags
from tests.e2e.harness import Stack

pytestmark = pytest.mark.slow

OTHER_DAG = """
from airflow.sdk import DAG, task

@task
def pull_output(ti):
    return ti.xcom_pull(dag_id="open_invoices", task_ids="read", run_id="first")

with DAG("other"):
    pull_output()
"""


MAPPED_DAG = """
from dataclasses import dataclass
from decimal import Decimal
from airflow.sdk import DAG, task
from airflow_provider_sai import SaiStructuredTaskOperator

@dataclass
class Bill:
    total: Decimal

@task.sai(output_schema=Bill, return_model=True)
def check(bill):
    return f"Check {bill.total}."

@task
def sum_totals(bills):
    return repr(sum(bill.total for bill in bills))

with DAG("mapped"):
    bills = SaiStructuredTaskOperator(
        task_id="bills", message="Bills.", output_schema=list[Bill], return_model=True
    )
    sum_totals(check.expand(bill=bills.output))
"""


def test_clear_reruns_only_failed_rows_and_typed_output_deserializes_in_any_task(tmp_path, pytestconfig):
    for page in ("recipes", "start"):
        save_dags(ROOT / f"docs/{page}.md", tmp_path)
    (tmp_path / "dags/other.py").write_text(OTHER_DAG)
    (tmp_path / "dags/mapped.py").write_text(MAPPED_DAG)
    (home := tmp_path / "home").mkdir()
    database_cache = pytestconfig.cache.mkdir("airflow-database")
    with (
        SaiEmulator(turn_duration=0) as sai,
        Stack.start(home, sai, database_cache, [tmp_path / "dags"]) as stack,
    ):
        sai.script("Acme", output={"open_invoices": 2, "total": 19.99})
        sai.script("Bills.", output={"value": [{"total": 0.1}, {"total": 0.2}]})
        for total in (0.1, 0.2):
            sai.script(f"Check {total}.", output={"total": total})
        sai.script("PX-1.", fail="agent_error")
        sai.script(times=None, output=lambda turn: {"number": turn.inputs["number"], "status": "held"})
        typed_run = stack.trigger_dag("open_invoices", run_id="first")
        mapped_run = stack.trigger_dag("mapped")
        run = stack.trigger_dag("parcels", count=3).wait_for_state("failed")
        assert list(run.get_task("save_statuses").get_xcom()) == ["PX-0", "PX-2"]
        report_task = typed_run.wait_for_state("success").get_task("print_balance")
        assert "We owe 19.99 on 2 invoices." in report_task.read_log()
        other_run = stack.trigger_dag("other")

        only_failed = {"dag_run_id": run.run_id, "task_ids": ["track"], "only_failed": True, "dry_run": False}
        stack.api.post("/dags/parcels/clearTaskInstances", **only_failed)
        run.clear_tasks("save_statuses", "fail_run")
        run.get_task("save_statuses").wait_for_state("success", try_number=2)

        assert list(run.wait_for_state("success").get_task("save_statuses").get_xcom()) == [
            "PX-0",
            "PX-1",
            "PX-2",
        ]
        tracked_numbers = sorted(turn.inputs["number"] for turn in sai.turns if "number" in turn.inputs)
        assert tracked_numbers == ["PX-0", "PX-1", "PX-1", "PX-2"]
        assert mapped_run.wait_for_state("success").get_task("sum_totals").get_xcom() == "Decimal('0.3')"
        assert "19.99" in str(typed_run.get_task("read").get_xcom())
        assert other_run.wait_for_state("success").get_task("pull_output").get_xcom() == {
            "open_invoices": 2,
            "total": 19.99,
        }
