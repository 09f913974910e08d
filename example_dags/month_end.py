"""
Collect last month's invoices from twelve vendors, load them into SQLite, and dispute each overcharge.

Reading is safe to repeat. A dispute is not: it has an `idempotency_key`, so no retry, clear or later run
files it again. Sai requests approval before it submits one, and the request appears under Required Actions.
"""

import datetime
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, task
from pydantic import BaseModel, Field

from airflow_provider_sai import SaiStructuredTaskOperator

MACHINE_IDS = ["m1", "m2", "m3"]
VENDORS = [
    "Alder Freight",
    "Birch Paper",
    "Cedar Cloud",
    "Elm Catering",
    "Fir Security",
    "Hazel Print",
    "Juniper Power",
    "Larch Legal",
    "Maple Telecom",
    "Oak Cleaning",
    "Rowan Travel",
    "Willow Water",
]


class Invoice(BaseModel):
    number: str
    date: datetime.date
    billed_cents: int
    ordered_cents: int = Field(description="The amount of the purchase order that the invoice names.")


class Statement(BaseModel):
    invoices: list[Invoice]


class Dispute(BaseModel):
    case_number: str | None = Field(description="From the portal's confirmation; null if nothing was filed.")


@contextmanager
def open_ledger() -> Iterator[sqlite3.Connection]:
    """Open a SQLite file, which works on one host only. With several workers, use a database server."""
    path = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "ledger.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS invoices"
            " (vendor, number, date, billed_cents, ordered_cents, case_number, PRIMARY KEY (vendor, number))"
        )
        yield database


@task
def vendors(params: dict[str, Any], dag_run: Any) -> list[dict[str, str]]:
    last_month = dag_run.run_after.replace(day=1) - datetime.timedelta(days=1)
    return [{"vendor": vendor, "month": f"{last_month:%B %Y}"} for vendor in params["vendors"]]


@task
def load(vendor_inputs: list[dict[str, str]], statements: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Store the invoices, and return the inputs for each dispute."""
    overcharges = []
    with open_ledger() as database:
        for inputs, statement in zip(vendor_inputs, statements, strict=True):
            vendor = inputs["vendor"]
            for invoice in Statement.model_validate(statement).invoices:
                database.execute(
                    "INSERT INTO invoices"
                    " VALUES (:vendor, :number, :date, :billed_cents, :ordered_cents, NULL)"
                    " ON CONFLICT DO UPDATE SET billed_cents = :billed_cents, ordered_cents = :ordered_cents",
                    {"vendor": vendor, **invoice.model_dump(mode="json")},
                )
                if (excess_cents := invoice.billed_cents - invoice.ordered_cents) > 0:
                    overcharges.append(
                        {"vendor": vendor, "number": invoice.number, "excess": f"{excess_cents / 100:.2f}"}
                    )
    return overcharges


@task
def note_cases(overcharges: list[dict[str, str]], disputes: list[dict[str, Any]]) -> None:
    with open_ledger() as database:
        database.executemany(
            "UPDATE invoices SET case_number = :case_number WHERE vendor = :vendor AND number = :number",
            [overcharge | dispute for overcharge, dispute in zip(overcharges, disputes, strict=True)],
        )


with DAG(
    "month_end",
    doc_md=__doc__,
    schedule="0 6 2 * *",
    params={"vendors": VENDORS},
    default_args={"retries": 2},
    tags=["sai"],
):
    vendor_inputs = vendors()
    collect = SaiStructuredTaskOperator.partial(
        task_id="collect",
        message="In the {{vendor}} portal, compare each invoice of {{month}} with its purchase order.",
        output_schema=Statement,
        success_criteria={"complete": "Every invoice dated in {{month}} is in the answer."},
        machine_id=MACHINE_IDS,
        map_index_template="{{ task.inputs.vendor }}",
        safe_to_repeat=True,
    ).expand(inputs=vendor_inputs)
    overcharges = load(vendor_inputs, collect.output)
    dispute = SaiStructuredTaskOperator.partial(
        task_id="dispute",
        message=(
            "In the {{vendor}} portal, dispute invoice {{number}}: it is {{excess}} above its order. "
            "Ask for approval before you submit the form."
        ),
        output_schema=Dispute,
        idempotency_key="dispute/{{vendor}}/{{number}}",
        machine_id=MACHINE_IDS,
        map_index_template="{{ task.inputs.number }}",
        on_approval="ask",
        on_denied="continue",
        approval_timeout=datetime.timedelta(hours=4),
        record_trajectory=True,
    ).expand(inputs=overcharges)
    note_cases(overcharges, dispute.output)
