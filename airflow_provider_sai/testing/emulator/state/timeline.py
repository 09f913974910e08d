"""The agent's actions in a turn, each with its offset in running time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..scripts import Ask, Script, Step

_SAMPLE_STEPS = (
    Step(
        "Open the portal's sign-in page",
        "The task starts in the browser, so the portal comes first.",
        "await machine.browser.newtab('https://portal.example/login')",
    ),
    Step(
        "Open the list of records",
        "The records that the task names should be on this page.",
        "await page.goto('https://portal.example/records')",
    ),
    Step(
        "Read the details of the record",
        "The list leaves some values out, so I open the record itself.",
        "await page.goto('https://portal.example/records/1043')",
    ),
)


class TimelineEntry(NamedTuple):
    offset_seconds: float
    action: str | Step | Ask
    """A string is a progress message."""


def build_timeline(script: Script, duration: float) -> list[TimelineEntry]:
    """Distribute steps and progress messages evenly over ``duration`` seconds, and insert the approvals."""
    steps = _build_steps(script)
    progress_messages = [step.title for step in steps] if script.progress is None else script.progress
    timeline = [
        *_distribute_evenly(progress_messages, duration),
        *_distribute_evenly(steps, duration),
        *(TimelineEntry(ask.after, ask) for ask in script.approvals),
    ]
    return sorted(timeline, key=lambda entry: entry.offset_seconds)


def _distribute_evenly(actions: Sequence[str | Step], duration: float) -> list[TimelineEntry]:
    return [TimelineEntry(duration * index / len(actions), action) for index, action in enumerate(actions)]


def _build_steps(script: Script) -> Sequence[Step]:
    if isinstance(script.steps, Sequence):
        return script.steps
    if script.steps is None:
        steps = list(_SAMPLE_STEPS)
    else:
        samples = (_SAMPLE_STEPS[index % len(_SAMPLE_STEPS)] for index in range(script.steps))
        steps = [
            replace(step, title=f"{step.title} ({number})") for number, step in enumerate(samples, start=1)
        ]
    if steps and script.fail == "agent_error":
        steps[-1] = replace(steps[-1], error="The page did not load.")
    return steps
