"""
A trigger that detects whether the provider's code blocks the triggerer's event loop.

Airflow's warning does not identify the blocking code, and Airflow itself causes it: in a new triggerer, the
"trigger starting" log calls block on a full socket during the first connection lookup.
"""

import asyncio
import sys
import threading
import time
import traceback
from pathlib import Path

from airflow.triggers.base import BaseTrigger

SAMPLE_INTERVAL_SECONDS = 0.01
# Airflow warns at 0.2 s. Counting samples instead of seconds avoids false positives from CPU starvation.
MAX_SAMPLE_COUNT = 20


class LoopProbe(BaseTrigger):
    """Creates ``report_path``, and appends a stack trace whenever the provider blocks the event loop."""

    def __init__(self, report_path):
        super().__init__()
        self.report_path = report_path
        self.samples_since_tick = 0

    def serialize(self):
        return "loop_probe.LoopProbe", {"report_path": self.report_path}

    async def run(self):
        threading.Thread(target=self.sample_stacks, args=[threading.get_ident()], daemon=True).start()
        while True:
            self.samples_since_tick = 0
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)
        yield

    def sample_stacks(self, loop_thread_id):
        with Path(self.report_path).open("w", buffering=1) as report:
            while True:
                time.sleep(SAMPLE_INTERVAL_SECONDS)
                top_frame = sys._current_frames()[loop_thread_id]
                modules = (
                    frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top_frame)
                )
                if any(module.startswith("airflow_provider_sai") for module in modules):
                    self.samples_since_tick += 1
                    if self.samples_since_tick == MAX_SAMPLE_COUNT:
                        report.write("".join(traceback.format_stack(top_frame)))
