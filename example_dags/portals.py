"""For each supplier: sign in to its portal, export the open orders, and sign out, on one computer."""

from typing import Any

from airflow.sdk import DAG, task, task_group
from pydantic import BaseModel

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator


class Orders(BaseModel):
    numbers: list[str]


@task
def suppliers(params: dict[str, Any]) -> list[dict[str, str]]:
    return [{"supplier": name} for name in params["suppliers"]]


@task_group
def portal(row: Any) -> Any:
    # The session locks the machine, so no other task runs on it between the sign-in and the sign-out.
    with SaiSession("session", machine_id=["m1", "m2"]):
        sign_in = SaiStructuredTaskOperator(
            task_id="sign_in",
            message="Sign in to the {{supplier}} supplier portal with the saved account.",
            inputs=row,
        )
        export = SaiStructuredTaskOperator(
            task_id="export", message="List the numbers of our open orders there.", output_schema=Orders
        )
        # A teardown runs even if the export fails, and does not mask that failure.
        sign_out = SaiStructuredTaskOperator(task_id="sign_out", message="Sign out of that portal.")
        sign_in >> export >> sign_out.as_teardown(setups=sign_in)
    return export.output


@task
def count(exports: list[dict[str, list[str]]]) -> int:
    return sum(len(orders["numbers"]) for orders in exports)


with DAG(
    "portals",
    doc_md=__doc__,
    schedule=None,
    params={"suppliers": ["Acme", "Globex", "Initech"]},
    tags=["sai"],
):
    count(portal.expand(row=suppliers()))
