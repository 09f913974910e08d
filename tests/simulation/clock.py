"""An event loop whose clock skips to the next timer, and whose tasks belong to simulated processes."""

import asyncio
import contextlib
import selectors
import weakref

START_TIMESTAMP = 1_800_000_000.0


class _VirtualTimeSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Deadlock: every task is blocked and no timer is scheduled."
        # Always advance, as a real clock does. A smaller step would be lost in a float Unix timestamp.
        self.now += timeout + 1e-6
        return []


class SimulatedProcess:
    """The asyncio tasks and the shared objects of one worker or triggerer process."""

    def __init__(self):
        self.tasks = weakref.WeakKeyDictionary()
        self.shared_objects = None

    def kill(self):
        for task in list(self.tasks):
            task.cancel()


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _VirtualTimeSelector()
        super().__init__(self._clock)
        self._process_by_task = weakref.WeakKeyDictionary()
        self._default_process = SimulatedProcess()

    def time(self):
        return self._clock.now

    def wall_time(self):
        return START_TIMESTAMP + self._clock.now

    @property
    def process(self):
        current_task = asyncio.current_task(self)
        return (
            self._process_by_task.get(current_task, self._default_process)
            if current_task
            else self._default_process
        )

    def create_task(self, coro, *, process=None, **options):
        task = super().create_task(coro, **options)
        self._process_by_task[task] = process = process or self.process
        process.tasks[task] = None
        return task

    def run_in_executor(self, executor, func, *args):
        # Run inline, because the virtual clock would advance by hours while a real thread ran.
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def shut_down(self):
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                self.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self.close()


class ProcessLocalRegistry:
    """Replaces the provider's per-event-loop registry of shared objects with one per simulated process."""

    def __contains__(self, loop):
        return loop.process.shared_objects is not None

    def __getitem__(self, loop):
        return loop.process.shared_objects

    def __setitem__(self, loop, shared_objects):
        loop.process.shared_objects = shared_objects

    def pop(self, loop):
        pass
