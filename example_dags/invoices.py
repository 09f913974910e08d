"""Download a month's invoices from a vendor's portal with Sai, then sum their totals and open their PDFs."""

import os
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, ObjectStoragePath, task
from pydantic import BaseModel, Field

from airflow_provider_sai import SaiFile, SaiStructuredTaskOperator


class Invoice(BaseModel):
    number: str
    date: str = Field(pattern=r"^\d{4}-\d{2}-\d{2}$")
    total: float
    pdf: SaiFile


class Invoices(BaseModel):
    invoices: list[Invoice]


@task
def add_up(output: dict[str, Any]) -> str:
    invoices = Invoices.model_validate(output).invoices
    return f"{len(invoices)} invoices, {sum(invoice.total for invoice in invoices):,.2f} in all"


@task
def open_pdfs(output: dict[str, Any]) -> list[str]:
    files = [ObjectStoragePath(invoice["pdf"]) for invoice in output["invoices"]]
    if invalid_names := [file.name for file in files if not file.read_bytes().startswith(b"%PDF-")]:
        raise ValueError(f"These files are not PDFs: {invalid_names}")
    return [file.path for file in files]


with DAG(
    "invoices",
    doc_md=__doc__,
    schedule=None,
    params={
        "vendor": "Acme",
        "month": "September 2026",
        "output_directory": f"{os.environ.get('AIRFLOW_HOME', '~/airflow')}/invoices",
    },
    tags=["sai"],
):
    list_invoices = SaiStructuredTaskOperator(
        task_id="list_invoices",
        # Sai fills {{vendor}} and {{month}} from the inputs, which Airflow renders first.
        message="Sign in to the {{vendor}} portal and download the invoices dated in {{month}}.",
        inputs={"vendor": "{{ params.vendor }}", "month": "{{ params.month }}"},
        output_schema=Invoices,
        # A URL such as s3://aws_default@finance/invoices works too.
        download_to="{{ params.output_directory }}",
        success_criteria=[
            {"id": "signed_in", "check": "Sai signed in and saw the invoice list."},
            {
                "id": "all_listed",
                "check": "Every invoice dated in the month is in the answer.",
                "returnEvidence": True,
            },
        ],
        # A second run for the same vendor and month replays the first run's result.
        idempotency_key="{{ params.vendor }} invoice PDFs, {{ params.month }}",
        record_trajectory=True,
        # The turn only reads, so it can be retried after a failure.
        safe_to_repeat=True,
        retries=2,
        retry_delay=timedelta(minutes=1),
    )
    add_up(list_invoices.output)
    open_pdfs(list_invoices.output)
