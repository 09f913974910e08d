"""A background event loop for blocking callers, and objects and tasks that live as long as their loop."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any, cast

_objects_by_loop: dict[asyncio.AbstractEventLoop, dict[Hashable, object]] = {}
# An event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


def run_in_background[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """
    Run ``coroutine`` on this process's background event loop.

    All calls share that loop's connections, and Airflow's signal handlers interrupt only the caller.
    """
    return asyncio.run_coroutine_threadsafe(coroutine, _get_background_loop(os.getpid()))


@functools.cache
def _get_background_loop(process_id: int) -> asyncio.AbstractEventLoop:
    # Keyed by process, because Airflow forks and a thread does not survive that.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sai", daemon=True).start()
    return loop


def get_shared[T](key: Hashable, create: Callable[[], T]) -> T:
    """Return the running loop's object for ``key``, creating it on first use."""
    loop = asyncio.get_running_loop()
    if loop not in _objects_by_loop:
        _objects_by_loop[loop] = {}
        start_task(asyncio.Event().wait()).add_done_callback(lambda _: _objects_by_loop.pop(loop))
    objects = _objects_by_loop[loop]
    if key not in objects:
        objects[key] = create()
    return cast("T", objects[key])


def start_task[T](coroutine: Coroutine[Any, Any, T], *, keep_context: bool = False) -> asyncio.Task[T]:
    """
    Start a task that outlives its caller.

    Airflow routes log records by context, so a task that serves many triggers needs an empty context.
    """
    task = asyncio.create_task(coroutine, context=None if keep_context else contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def start_task_once(key: Hashable, run: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
    """Return the running task for ``key``, or start one in the caller's logging context."""
    tasks: dict[Hashable, asyncio.Task[None]] = get_shared(start_task_once, dict)
    if key not in tasks:
        tasks[key] = start_task(run(), keep_context=True)
        tasks[key].add_done_callback(lambda _: tasks.pop(key))
    return tasks[key]
