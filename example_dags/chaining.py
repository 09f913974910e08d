"""Three small Dags that pass Sai's results downstream: to other turns, Python, a branch and an asset."""

import os
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Asset, task
from pydantic import BaseModel

from airflow_provider_sai import SaiHook, SaiStructuredTaskOperator, SaiTurnSensor


class LateOrders(BaseModel):
    account_manager: str
    orders: list[str]


class ExpenseClaim(BaseModel):
    claim_number: str


with DAG(
    "late_orders", doc_md="Find the late orders, get a new date for each, and draft an email.", tags=["sai"]
):
    sign_in = SaiStructuredTaskOperator(
        task_id="sign_in",
        message="Sign in to the Globex supplier portal with the saved account.",
        success_criteria="The portal's home page is open.",
        safe_to_repeat=True,
    )
    find = SaiStructuredTaskOperator(
        task_id="find",
        message="List our orders that are past their delivery date, and name our account manager.",
        # Reuse the session, so that Sai knows which portal the message refers to.
        session_id=sign_in.output["sai_session_id"],
        output_schema=LateOrders,
        # Each field of the output is also pushed as a separate XCom.
        multiple_outputs=True,
        safe_to_repeat=True,
    )

    @task
    def each_order(late_orders: dict[str, Any]) -> list[str]:
        """Extract the list, because Airflow can map only over a task's whole return value."""
        return LateOrders.model_validate(late_orders).orders

    @task.sai(machine_id=sign_in.output["sai_machine_id"], safe_to_repeat=True)
    def new_date(order: str) -> tuple[str, dict[str, str]]:
        return "In the Globex portal, read the new delivery date of order {{order}}.", {"order": order}

    @task
    def as_lines(orders: list[str], dates: list[str]) -> str:
        return "\n".join(f"{order}: {date}" for order, date in zip(orders, dates, strict=True))

    orders = each_order(find.output)
    SaiStructuredTaskOperator(
        task_id="draft",
        message="Draft an email to {{name}} to confirm these dates, and leave it unsent:\n{{dates}}",
        inputs={
            "name": find.output["account_manager"],
            "dates": as_lines(orders, new_date.expand(order=orders)),
        },
    )


with DAG("expense_claim", doc_md="File a claim with an attachment, and branch on the result.", tags=["sai"]):

    @task
    def export_expenses() -> str:
        """With several workers, write to object storage and return its URL."""
        path = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "expenses.csv"
        path.write_text("item,amount\nTrain,84.00\nHotel,212.50\n")
        return str(path)

    file_claim = SaiStructuredTaskOperator(
        task_id="file_claim",
        message="File an expense claim in the HR portal for the items in the attached file.",
        attachments=[export_expenses()],
        output_schema=ExpenseClaim,
        success_criteria={"accepted": "The portal accepted the claim."},
        # Only an accepted claim triggers the Dags that are scheduled on this asset.
        outlets=[Asset("expense_claims")],
    )

    @task.branch(trigger_rule="all_done")
    def how_it_went(ti: Any) -> str | None:
        turn = ti.xcom_pull("file_claim", key="sai_turn") or {"reason": "did_not_run"}
        return {None: None, "criteria_not_met": "return_to_employee"}.get(turn["reason"], "alert")

    @task
    def return_to_employee(ti: Any) -> str:
        return f"The portal rejected your claim. {ti.xcom_pull('file_claim', key='sai_turn')['error']}"

    @task
    def alert() -> None:
        """Fail the Dag run, which would otherwise succeed because the branch follows the failed task."""
        raise RuntimeError("It is unknown whether the claim was filed. Check the Sai tab of file_claim.")

    file_claim >> how_it_went() >> [return_to_employee(), alert()]


with DAG("hand_over", doc_md="Start a turn with the hook, and wait for it with the sensor.", tags=["sai"]):

    @task
    def start_export(run_id: str) -> str | None:
        """Unlike the operator, the hook neither waits for an idle machine nor aborts the turn."""
        response = SaiHook().send_message(
            "Export this year's ledger from the accounting app, and report the file's path.",
            idempotency_key=f"ledger-export/{run_id}",
        )
        return response.turn_id

    SaiTurnSensor(task_id="wait_for_export", turn_id=start_export(), timeout=3600)
