"""Compare the results with the project's performance goals."""

from collections.abc import Iterator, Mapping

from benchmarks.contenders import BARE_HTTPX, PEERS, RAW_STREAMS, SAI, SAI_WITH_LOCK
from benchmarks.downloads import CSV, PDF, SMALL_FILES
from benchmarks.handover import POOL, QUEUE
from benchmarks.overhead import PLAIN_OPERATOR, SAI_OPERATOR
from benchmarks.report import Row

Results = Mapping[str, list[Row]]

# Ratio name -> (section, column, the provider's row, the alternatives' rows, minimum ratio or None).
RATIOS = {
    "handover": ("handover", "mean_idle_seconds", QUEUE, [POOL], 2),
    "handover_without_finalizing": ("handover-at-once", "mean_idle_seconds", QUEUE, [POOL], None),
    "task_overhead": ("overhead", "mean_seconds", SAI_OPERATOR, [PLAIN_OPERATOR], 0.9),
    "parse_time": ("parsing", "parse_ms", SAI_OPERATOR, ["HttpOperator"], 0.8),
    "cpu_per_poll": ("waits", "cpu_ms_per_poll", SAI, PEERS, 8),
    "connections": ("waits", "connections_in_a_minute", SAI, PEERS, 300),
    "memory_per_wait": ("waits", "kib_per_wait", SAI, PEERS, None),
    "import_time": ("imports", "import_ms", SAI_OPERATOR, ["HttpOperator"], 10),
}
DOWNLOAD_BLOCKS_GOAL = 3
MAX_PAGE_LOAD_MS = 1000
MIN_PERCENT_ON_TIME = 98
MAX_STALL_MS = 50
# One allocated block per ten triggers, so a leak of one object per trigger exceeds it.
MAX_ALLOCATED_BLOCKS_GROWTH = 1000


def compute_ratios(results: Results) -> dict[str, float]:
    """Return the best alternative's value divided by the provider's, for each section in ``results``."""
    csv_row = next((row for row in results.get("blocks", ()) if row["what"] == CSV), None)
    return ({"download_blocks": csv_row["plain_blocks"] / csv_row["blocks"]} if csv_row else {}) | {
        name: min(_find_row(results[section], peer)[column] for peer in alternatives)
        / _find_row(results[section], provider)[column]
        for name, (section, column, provider, alternatives, _) in RATIOS.items()
        if section in results
    }


def evaluate_goals(results: Results) -> Iterator[Row]:
    for name, ratio in compute_ratios(results).items():
        goal = RATIOS[name][-1] if name in RATIOS else DOWNLOAD_BLOCKS_GOAL
        if goal:
            yield _check_minimum(f"{name}, alternative / provider", ratio, goal)
        else:
            yield _build_row_without_goal(name, ratio)
    if pages := results.get("pages"):
        max_load_ms = max(row[column] for row in pages for column in ("first_ms", "ms"))
        yield _check_maximum("ms for the slowest page", max_load_ms, MAX_PAGE_LOAD_MS)
    if trigger_rows := results.get("waits"):
        provider_rows = [row for row in trigger_rows if row["contender"] in (SAI, SAI_WITH_LOCK)]
        on_time = min(row["percent_on_time"] for row in provider_rows)
        yield _check_minimum("percent of polls on time, worst run", on_time, MIN_PERCENT_ON_TIME)
        max_stall_ms = max(
            row[column] for row in provider_rows for column in ("start_up_stall_ms", "later_stall_ms")
        )
        yield _check_maximum("longest stall in ms, worst run", max_stall_ms, MAX_STALL_MS)
        for baseline in (BARE_HTTPX, RAW_STREAMS):
            cpu_ratio = (
                _find_row(trigger_rows, SAI)["cpu_ms_per_poll"]
                / _find_row(trigger_rows, baseline)["cpu_ms_per_poll"]
            )
            yield _build_row_without_goal(f"CPU per poll, provider / {baseline}", cpu_ratio)
    if download_rows := {row["what"]: row for row in results.get("blocks", ())}:
        yield _check_maximum(
            "blocks for a PDF, provider / plain",
            download_rows[PDF]["blocks"] / download_rows[PDF]["plain_blocks"],
            1.1,
        )
        yield _check_maximum("blocks for fifty small files", download_rows[SMALL_FILES]["blocks"], 9)
    if "copy-memory" in results:
        yield _check_maximum(
            "MiB of memory growth in a 100 MB download", results["copy-memory"][-1]["mib_grown"], 47
        )
    if "churn" in results:
        before, after = results["churn"]
        for column, maximum in (("allocated_blocks", MAX_ALLOCATED_BLOCKS_GROWTH), ("open_sockets", 0)):
            yield _check_maximum(
                f"{column} growth after 10,000 triggers", after[column] - before[column], maximum
            )


def _find_row(rows: list[Row], contender: str) -> Row:
    return next(row for row in rows if row["contender"] == contender)


def _build_row_without_goal(label: str, measured: float) -> Row:
    return {"what": label, "measured": measured, "goal": "", "met": ""}


def _check_minimum(label: str, measured: float, goal: float) -> Row:
    return {
        "what": label,
        "measured": measured,
        "goal": f">= {goal}",
        "met": _format_status(measured >= goal),
    }


def _check_maximum(label: str, measured: float, goal: float) -> Row:
    return {
        "what": label,
        "measured": measured,
        "goal": f"<= {goal}",
        "met": _format_status(measured <= goal),
    }


def _format_status(is_met: bool) -> str:
    return "yes" if is_met else "NO"
