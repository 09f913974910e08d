"""A trigger that samples the CPU time, memory and event loop stalls of its process."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil
from airflow.triggers.base import BaseTrigger, TriggerEvent


class ProbeTrigger(BaseTrigger):
    """Appends a sample to the file ``samples_path`` every ``interval`` seconds."""

    def __init__(self, samples_path: str, interval: float) -> None:
        super().__init__()
        self.samples_path, self.interval = samples_path, interval
        self._max_iteration_seconds = 0.0

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.ProbeTrigger", {"samples_path": self.samples_path, "interval": self.interval}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        self._instrument_event_loop(asyncio.get_running_loop()._selector)
        process, started_at = psutil.Process(), time.time()
        for sample_count in itertools.count(1):
            self._append_sample(
                at=time.time(),
                cpu=time.process_time(),
                memory=process.memory_info().rss,
                stall=self._max_iteration_seconds,
            )
            self._max_iteration_seconds = 0
            await asyncio.sleep(started_at + sample_count * self.interval - time.time())
        yield

    def _append_sample(self, **sample: float) -> None:
        with Path(self.samples_path).open("a") as samples_file:
            print(json.dumps(sample), file=samples_file)

    def _instrument_event_loop(self, selector: Any) -> None:
        # Wrap select(), because a periodic timer would add CPU time and miss part of each stall.
        select, woke_at = selector.select, time.perf_counter()

        def select_with_timing(timeout: float | None = None) -> Any:
            nonlocal woke_at
            self._max_iteration_seconds = max(self._max_iteration_seconds, time.perf_counter() - woke_at)
            ready = select(timeout)
            woke_at = time.perf_counter()
            return ready

        selector.select = select_with_timing
