"""Time the import, the Dag parse, the demo, and common operations at 1x and 10x their typical input size."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.report import Row
from benchmarks.testbed import create_testbed

OPERATOR = "airflow_provider_sai:SaiStructuredTaskOperator"
HTTP_OPERATOR = "airflow.providers.http.operators.http:HttpOperator"
ROUND_COUNT = 5
ROW_BYTES = 66


def measure_import_time() -> Iterator[Row]:
    yield from _compare_operators("import_ms", "import_time.time_import")


def measure_parse_time() -> Iterator[Row]:
    yield from _compare_operators("parse_ms", "parse_time.time_parse", 5000)


def _compare_operators(column: str, function_path: str, *arguments: Any) -> Iterator[Row]:
    with create_testbed() as testbed:
        # Interleave the operators, so that a change in system load affects both.
        rounds = [
            {
                name: testbed.call_in_subprocess(function_path, name, *arguments)
                for name in (OPERATOR, HTTP_OPERATOR)
            }
            for _ in range(ROUND_COUNT)
        ]
    for name in rounds[0]:
        yield {
            "contender": name.partition(":")[2],
            column: statistics.median(seconds[name] for seconds in rounds) * 1000,
        }


def measure_input_sizes() -> Iterator[Row]:
    with create_testbed() as testbed:

        def run_workload(label: str, function_name: str, *arguments: Any) -> Row:
            seconds, outcome = testbed.call_in_subprocess(f"workloads.{function_name}", *arguments)
            return {"what": label, "ms": seconds * 1000, "outcome": outcome}

        def create_ended_turn(**script: Any) -> str:
            return testbed.server.start_turns(1, duration=0, **script)[0]["turnId"]

        for scale in (1, 10):
            step_count = 500 * scale
            yield run_workload(f"Check a {32 * scale} KB schema", "time_schema_check", 32_000 * scale)
            large_turn_id = create_ended_turn(output=_generate_invoices(5_000_000 * scale))
            # The emulator computes the output on the first read, so exclude that read from the timing.
            testbed.call_in_subprocess("workloads.time_output_read", large_turn_id)
            yield run_workload(f"Read and check a {5 * scale} MB output", "time_output_read", large_turn_id)
            typed_turn_id = create_ended_turn(output={"value": _generate_invoices(ROW_BYTES * 2000 * scale)})
            yield run_workload(f"Build {2000 * scale:,} typed rows", "time_typed_output", typed_turn_id)
            yield run_workload(f"Render a row of {30 * scale} columns", "time_row_render", 30 * scale)
            yield run_workload(f"Upload {25 * scale} MB", "time_upload", 25 * 2**20 * scale)
            recorded_turn_id = create_ended_turn(steps=step_count)
            yield run_workload(f"Archive {step_count:,} steps", "time_archive", recorded_turn_id)
            yield run_workload(f"Serve the tab for {step_count:,} steps", "time_tab_load", recorded_turn_id)


def measure_demo() -> Iterator[Row]:
    started_at = time.perf_counter()
    command = [sys.executable, "-m", "airflow_provider_sai.demo"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            if process.wait(timeout=180):
                raise RuntimeError("The demo exited with a nonzero status.")
        finally:
            # SIGKILL would leave the demo's Airflow running.
            process.terminate()
    yield {"what": "The demo, after the install", "seconds": time.perf_counter() - started_at}


def _generate_invoices(size: int) -> list[dict[str, Any]]:
    return [
        {"number": f"INV-{index:07}", "date": "2026-09-14", "total": 1000.25 + index % 9000}
        for index in range(size // ROW_BYTES)
    ]
