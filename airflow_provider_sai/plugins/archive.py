"""Save a turn, its steps and its screenshots in object storage, with an HTML page that works offline."""

import asyncio
import json
import re
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_provider_sai.client.errors import SaiError, SaiNotFoundError
from airflow_provider_sai.client.models import Step, Turn
from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.plugins.report import (
    TurnReport,
    build_screenshot_path,
    has_recording,
    render_report,
)
from airflow_provider_sai.utils.text import build_directory_name

ARCHIVE_VERSION = 1
MAX_CONCURRENT_SCREENSHOTS = 16


async def write_archive(
    hook: SaiHook, turn: Turn, summary: TurnSummary, redactor: TurnRedactor, root: ObjectStoragePath
) -> str:
    """
    Write a directory for the unredacted ``turn`` under ``root``, and return its URL.

    If a request to Sai fails, its data is omitted and the archive has a notice. A storage error is raised.
    """
    directory = root / build_directory_name(turn.turn_id)
    url = re.sub(r"(?<=://)[^/]*@", "", str(directory), count=1)
    # The original run's archive has the approvals, durations and cost, which a replay lacks.
    if summary.replayed and await asyncio.to_thread(_has_ended_turn, directory):
        return url
    await asyncio.to_thread((directory / "screenshots").mkdir, parents=True, exist_ok=True)

    report = TurnReport(turn.turn_id, summary)
    report.add_turn(turn, redactor)
    try:
        steps = (await hook.aget_trajectory(turn.turn_id)).steps if has_recording(turn) else []
    except SaiError as error:
        report.notices.append(f"The steps could not be read. {redactor(str(error))}")
    else:
        report.add_steps(steps, redactor)

    expected = [step for step in report.steps or () if step.screenshot]
    if missing := await _copy_screenshots(hook, turn.turn_id, expected, directory):
        report.notices.append(f"{len(missing)} of {len(expected)} screenshots could not be fetched from Sai.")
    for step in missing:
        step.screenshot = None
    await asyncio.to_thread(_write_report, report, summary.model_dump() | {"archive": url}, directory)
    return url


def _has_ended_turn(directory: ObjectStoragePath) -> bool:
    try:
        return Turn.model_validate(json.loads((directory / "turn.json").read_bytes())["turn"]).ended
    except FileNotFoundError, KeyError, ValueError:
        return False


async def _copy_screenshots(
    hook: SaiHook, turn_id: str, steps: list[Step], directory: ObjectStoragePath
) -> list[Step]:
    """Return the steps whose screenshot was not copied."""
    pending_steps, copied_indexes, consecutive_errors = iter(steps), set(), 0

    async def copy_pending_screenshots() -> None:
        nonlocal consecutive_errors
        # Each error takes the hook's whole retry_for, so 500 screenshots would take hours in an outage.
        while consecutive_errors < MAX_CONCURRENT_SCREENSHOTS and (step := next(pending_steps, None)):
            try:
                jpeg = await hook.aget_screenshot(turn_id, step.index)
            except SaiError as error:
                consecutive_errors += not isinstance(error, SaiNotFoundError)
                continue
            consecutive_errors = 0
            await asyncio.to_thread((directory / build_screenshot_path(step.index)).write_bytes, jpeg)
            copied_indexes.add(step.index)

    try:
        async with asyncio.TaskGroup() as task_group:
            for _ in range(MAX_CONCURRENT_SCREENSHOTS):
                task_group.create_task(copy_pending_screenshots())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [step for step in steps if step.index not in copied_indexes]


def _write_report(report: TurnReport, summary: dict[str, Any], directory: ObjectStoragePath) -> None:
    def write_json(name: str, **content: Any) -> None:
        (directory / name).write_bytes(json.dumps({"version": ARCHIVE_VERSION, **content}).encode())

    write_json("steps.json", steps=report.steps and [step.model_dump() for step in report.steps])
    (directory / "index.html").write_bytes(render_report(report))
    # Written last, because it marks the archive as complete.
    turn = report.turn and report.turn.model_dump()
    write_json("turn.json", turn=turn, summary=summary, notices=report.notices)
