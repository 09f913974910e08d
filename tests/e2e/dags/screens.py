"""Dags for the Sai page, the Dag run tab and manual takeover."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator

COMMON_ARGUMENTS = {
    "message": "Do the job on {{machine}}.",
    "inputs": {"machine": "{{ params.machine_id }}"},
    "machine_id": "{{ params.machine_id }}",
    "poll_interval": 1,
}
VARIANTS = {
    "screen": {"notifiers": lambda context: print(f"Notified: {context['sai_approval_text']}")},
    "screen_treasurer": {"approvers": ["treasurer"]},
    "screen_blocking": {"deferrable": False},
}
for dag_id, arguments in VARIANTS.items():
    with DAG(dag_id, params={"machine_id": ""}):
        SaiStructuredTaskOperator(task_id="work", on_blocked="ask", **COMMON_ARGUMENTS, **arguments)

with DAG("payments", params={"machine_id": ""}):
    SaiStructuredTaskOperator(task_id="work", idempotency_key="pay {{machine}}", **COMMON_ARGUMENTS)

with DAG("other_account", params={"machine_id": ""}):
    SaiStructuredTaskOperator(task_id="work", sai_conn_id="sai_limited", **COMMON_ARGUMENTS)

with (
    DAG("screen_in_session", params={"machine_id": ""}),
    SaiSession("portal", machine_id="{{ params.machine_id }}"),
):
    SaiStructuredTaskOperator(task_id="work", on_blocked="ask", **COMMON_ARGUMENTS)

with DAG("payment_run", default_args={"retries": 1, "retry_delay": timedelta(0)}):
    pay = SaiStructuredTaskOperator.partial(task_id="pay", poll_interval=1, deferrable=False).expand_kwargs(
        [
            {"message": f"Pay bill {bill}.", "machine_id": f"bills-{bill}", "safe_to_repeat": True}
            for bill in ("one", "two", "three")
        ]
    )
    pay >> SaiStructuredTaskOperator(task_id="reconcile", message="Reconcile.", machine_id="bills-one")
    pay >> EmptyOperator(task_id="not_sai")
