"""Common operations. Each function returns its duration in seconds and a description of the outcome."""

import asyncio
import datetime
import re
import time
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import psutil
from airflow.sdk import DAG, ObjectStoragePath, literal
from pydantic import BaseModel

from airflow_provider_sai import (
    SaiHook,
    SaiInvalidRequestError,
    SaiStructuredTaskOperator,
    SaiUnreadableError,
)
from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.result import build_output
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.execution.submission import validate_attachment
from airflow_provider_sai.schema import build_output_schema
from benchmarks.inside.parse_time import INVOICE, INVOICES

Timing = tuple[float, str]


class Invoice(BaseModel):
    number: str
    date: datetime.date
    total: Decimal
    currency: str = "EUR"


def time_schema_check(size: int) -> Timing:
    schema = {"type": "object", "properties": {f"row_{index:04}": INVOICE for index in range(size // 205)}}
    return _time_call(
        lambda: f"{len(build_output_schema(schema).json['properties'])} nested objects accepted"
    )


def time_output_read(turn_id: str) -> Timing:
    def read_output() -> str:
        output = SaiHook().get_turn(turn_id).output
        return f"{len(output):,} rows, {len(build_output_schema(INVOICES).find_errors(output))} errors"

    return _time_call(read_output)


def time_typed_output(turn_id: str) -> Timing:
    """Time the output handling of a task with ``return_model``, and the downstream task's deserialization."""

    def read_output() -> str:
        output, schema = SaiHook().get_turn(turn_id).output, build_output_schema(list[Invoice])
        errors, value = schema.find_errors(output), build_output(output, schema, (), {})[0]
        error_count = len(errors) + bool(schema.get_object_error(value))
        return f"{len(schema.build_object(value)):,} objects, {error_count} errors"

    return _time_call(read_output)


def time_row_render(column_count: int) -> Timing:
    row = {f"Column {index}": f"cell {index}" if index % 3 else "" for index in range(column_count)}
    message = "Pay {{Column_1}}.{% if Column_3 %} {{Column_3}}{% endif %}"
    with DAG("row") as dag:
        task = SaiStructuredTaskOperator(task_id="pay", message=message, inputs=literal(row))

    def render_fields() -> str:
        task.render_template_fields({}, dag.get_template_env())
        return f"{len(task.inputs)} inputs"

    return _time_call(render_fields)


def time_upload(size: int) -> Timing:
    attachment = Path("upload.bin")
    with attachment.open("wb") as file:
        file.truncate(size)

    def upload_file() -> str:
        validate_attachment(attachment)
        return f"{SaiHook().upload(attachment.name, attachment.read_bytes()).size:,} bytes accepted"

    return _time_call(upload_file)


def time_download(path: str) -> tuple[float, int]:
    """Return the duration in seconds, and the growth of this process's peak memory in bytes."""
    from airflow_provider_sai.client.client import ClientContext
    from airflow_provider_sai.downloads.copier import FileCopier
    from airflow_provider_sai.downloads.lease import ControlLease
    from airflow_provider_sai.downloads.paths import DownloadPolicy
    from airflow_provider_sai.downloads.storage import StorageDirectory

    async def download_file() -> None:
        lease = ControlLease(ClientContext("", hook.client, hook.log), "m1")
        output_directory = StorageDirectory(ObjectStoragePath(Path.cwd()))
        with FileCopier(lease, {path: "copy"}, DownloadPolicy(), output_directory, is_windows=True) as copier:
            while not copier.is_done:
                await copier.copy_next_block()

    hook = SaiHook()
    initial_rss, started_at = psutil.Process().memory_info().rss, time.perf_counter()
    asyncio.run(download_file())
    peak_kib = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - started_at, int(peak_kib[1]) * 1024 - initial_rss


def time_archive(turn_id: str) -> Timing:
    from airflow_provider_sai.plugins.archive import write_archive

    def archive_turn() -> str:
        turn, root = SaiHook().get_turn(turn_id), Path("archive", turn_id).absolute()
        summary = TurnSummary(status=turn.status, turn_id=turn_id)
        asyncio.run(
            write_archive(SaiHook(), turn, summary, TurnRedactor(turn, [], ""), ObjectStoragePath(root))
        )
        return f"{len(list(root.rglob('*.jpg')))} screenshots"

    return _time_call(archive_turn)


def time_tab_load(turn_id: str) -> Timing:
    from fastapi.testclient import TestClient

    from airflow_provider_sai.plugins.plugin import get_app
    from tests.plugins.task_tab_stubs import TAB_PATH, stub_task_tries

    with stub_task_tries() as tries, TestClient(get_app()) as client:
        tries[1] = (
            "success",
            {"sai_turn_id": turn_id, "sai_source": {"conn_id": "sai_default", "masks": []}},
        )
        return _time_call(lambda: f"{len(client.get(TAB_PATH).raise_for_status().content) // 1000} KB page")


def _time_call(operation: Callable[[], str]) -> Timing:
    started_at = time.perf_counter()
    try:
        outcome = operation()
    except SaiInvalidRequestError, SaiUnreadableError:
        outcome = "rejected"
    return time.perf_counter() - started_at, outcome
