"""Build a large Dag, in a process that has imported Airflow and no provider."""

import pkgutil
import time
from typing import Any

from airflow.sdk import DAG, BaseOperator  # noqa: F401

INVOICE = {
    "type": "object",
    "properties": {
        "number": {"type": "string"},
        "date": {"type": "string", "pattern": r"^\d{4}-\d{2}-\d{2}$"},
        "total": {"type": "number", "minimum": 0},
    },
    "required": ["number", "date", "total"],
}
INVOICES = {"type": "array", "items": INVOICE}


def time_parse(operator: str, task_count: int) -> float:
    """Time ``task_count`` tasks with distinct inputs, plus the import, which every real parse repeats."""

    started_at, operator_class = time.perf_counter(), pkgutil.resolve_name(operator)
    with DAG("many"):
        for index in range(task_count):
            values = {"vendor": f"Vendor {index}", "month": "{{ dag_run.run_after.strftime('%B %Y') }}"}
            operator_class(task_id=f"task_{index}", **_build_arguments(operator, values))
    return time.perf_counter() - started_at


def _build_arguments(operator: str, values: dict[str, str]) -> dict[str, Any]:
    if "Http" in operator:
        return {"endpoint": "invoices", "data": values, "headers": {"accept": "application/json"}}
    return {
        "message": "Sign in to the {{vendor}} portal and list the invoices dated in {{month}}.",
        "inputs": values,
        "output_schema": INVOICES,
        "success_criteria": {"all_listed": "Every invoice dated in the month is in the answer."},
    }
