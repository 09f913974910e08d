"""``python -m benchmarks [section ...]``: print the tables and write ``build/bench.json``."""

import argparse
import compileall
import functools
import json
import os
import platform
import resource
import signal
import sys
import time
from importlib.metadata import version

import psutil

from benchmarks import downloads, goals, handover, live_triggerer, operations, overhead, pages, trigger_cost
from benchmarks.report import print_table
from benchmarks.testbed import BUILD_DIRECTORY, REPOSITORY

SECTIONS = {
    "waits": ("1,000 triggers", trigger_cost.measure_1000_triggers),
    "few-waits": ("10 and 100 triggers", trigger_cost.measure_10_and_100_triggers),
    "churn": ("Before and after 10,000 short-lived triggers", trigger_cost.measure_churn),
    "live": ("1,000 triggers in a live triggerer", live_triggerer.measure_live_triggerer),
    "handover": ("A machine's idle time between turns", handover.measure_handover),
    "handover-at-once": (
        "Idle time between turns without a finalizing phase",
        functools.partial(handover.measure_handover, 0),
    ),
    "overhead": ("A single task's duration, minus its turn's", overhead.measure_overhead),
    "blocks": ("Blocks per download", downloads.count_blocks),
    "copy-memory": ("A worker's memory during a download", downloads.measure_memory),
    "pages": ("Page loads with 100,000 past turns and 1,000 queued tasks", pages.measure_page_loads),
    "imports": ("Importing the operator", operations.measure_import_time),
    "parsing": ("Parsing 5,000 tasks", operations.measure_parse_time),
    "sizes": ("Operations at 1x and 10x their typical input size", operations.measure_input_sizes),
    "demo": ("The demo", operations.measure_demo),
}
PACKAGES = ("apache-airflow", "apache-airflow-providers-http", "apache-airflow-providers-dbt-cloud", "httpx")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Runs on loopback only.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    section_names = parser.parse_args().sections or list(SECTIONS)
    if unknown_names := set(section_names) - SECTIONS.keys():
        parser.error(f"unknown section {unknown_names.pop()!r}; choose from {', '.join(SECTIONS)}")

    # Each component has its own process session and misses this signal, so exit through the cleanup code.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # The peers open one socket per trigger, which exceeds the default limit of 1,024 file descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    # An installed package has bytecode, and a checkout may not.
    compileall.compile_dir(REPOSITORY / "airflow_provider_sai", quiet=1)
    BUILD_DIRECTORY.mkdir(exist_ok=True)

    host, results = _describe_host(), {}
    for name in section_names:
        title, measure = SECTIONS[name]
        started_at = time.monotonic()
        results[name] = list(measure())
        print_table(f"{title} ({name}, took {time.monotonic() - started_at:.0f} s)", results[name])
        goal_rows = list(goals.evaluate_goals(results))
        report = {
            "ratios": goals.compute_ratios(results),
            "goals": goal_rows,
            "machine": host,
            "results": results,
        }
        (BUILD_DIRECTORY / "bench.json").write_text(json.dumps(report, indent=2))
    if goal_rows:
        print_table("Goals", goal_rows)


def _describe_host() -> dict[str, object]:
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "load_at_start": os.getloadavg()[0],
        "python": platform.python_version(),
    } | {package: version(package) for package in PACKAGES}


if __name__ == "__main__":
    main()
