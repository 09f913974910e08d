"""One task for each state that the Sai tab must show. Most are blocking, to reduce worker starts."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task_group

from airflow_provider_sai import SaiStructuredTaskOperator


class CustomOperator(SaiStructuredTaskOperator):
    """Users subclass the operator, and those tasks must also have the tab."""


def build_arguments(machine_name, **arguments):
    return {"machine_id": f"tab-{machine_name}", "deferrable": False, "poll_interval": 1, **arguments}


with DAG("vendor_invoices", params={"archive": ""}):
    SaiStructuredTaskOperator(
        task_id="list_invoices",
        message="Sign in to the {{vendor}} portal with {{password}} and list the invoices of {{month}}.",
        inputs={"vendor": "Northwind", "password": "correct-horse", "month": "September 2026"},
        success_criteria={"signed_in": "Sai saw the invoice list.", "all_listed": "No invoice is missing."},
        trajectory_path="{{ params.archive }}",
        **build_arguments("invoices"),
    )
    SaiStructuredTaskOperator(
        task_id="live",
        message="Tab: go on.",
        record_trajectory=True,
        **build_arguments("live", deferrable=True),
    )
    SaiStructuredTaskOperator(
        task_id="retried",
        message="Tab: try again.",
        retries=1,
        retry_delay=timedelta(0),
        **build_arguments("retried"),
    )
    CustomOperator(task_id="never_sent", message="{{ '' }}", **build_arguments("unused"))
    SaiStructuredTaskOperator.partial(task_id="mapped", deferrable=False, poll_interval=1).expand_kwargs(
        [{"message": f"Tab: item {item}.", "machine_id": f"tab-item-{item}"} for item in (0, 1)]
    )
    EmptyOperator(task_id="not_sai")

    @task_group
    def looped():
        SaiStructuredTaskOperator(task_id="work", message="Tab: once more.", **build_arguments("looped"))

    if hasattr(looped, "loop"):
        looped.loop(max_iterations=2)
