"""Time an import after ``airflow.sdk`` is loaded, as in a Dag file."""

import pkgutil
import time


def time_import(name: str) -> float:
    from airflow.sdk import DAG, BaseOperator  # noqa: F401

    started_at = time.perf_counter()
    pkgutil.resolve_name(name)
    return time.perf_counter() - started_at
