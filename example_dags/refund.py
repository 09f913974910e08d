"""
Refund an order in a shop's back office with Sai, after a user approves it.

Sai requests approval before it pays. The task waits without a worker, and the request appears under
**Required Actions**. **Deny** aborts the turn and fails the task, so the downstream task does not run.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Context, XComArg, task
from pydantic import BaseModel, Field

from airflow_provider_sai import SaiStructuredTaskOperator


class Refund(BaseModel):
    reference: str = Field(description="From the confirmation page.")


def notify_support(context: Context) -> None:
    """Print the request. Any Airflow notifier, such as Slack's, can replace this callback."""
    print(f"To the support team: {context.get('sai_approval_text')}")


@task
def note_on_ticket(refund: dict[str, Any], turn: dict[str, Any]) -> str:
    decisions = [
        f"{approval['title']}: {approval['outcome']} by {approval['by']}." for approval in turn["approvals"]
    ]
    return " ".join([f"Refunded as {refund['reference']}.", *decisions])


with DAG("refund", doc_md=__doc__, schedule=None, params={"order": "A-10482"}, tags=["sai"]):
    refund_order = SaiStructuredTaskOperator(
        task_id="refund_order",
        message="In the back office, refund the returned items of order {{order}}. Ask before you pay.",
        inputs={"order": "{{ params.order }}"},
        output_schema=Refund,
        on_approval="ask",
        notifiers=notify_support,
        approval_timeout=timedelta(hours=4),
        record_trajectory=True,
    )
    note_on_ticket(refund_order.output, XComArg(refund_order, "sai_turn"))
