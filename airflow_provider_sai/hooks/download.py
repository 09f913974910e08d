"""``SaiHook.download``: queue for a machine, lock it, copy one file outside any turn, and release it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Collection
from typing import Any

from airflow.sdk import get_current_context

from airflow_provider_sai._airflow import database
from airflow_provider_sai.client.client import compute_backoff
from airflow_provider_sai.client.errors import SaiDownloadError, SaiError, SaiUnavailableError
from airflow_provider_sai.client.values import validate_size, validate_text
from airflow_provider_sai.coordination.events import MachineReserved, QueueRejected, QueueTriggerArgs
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.locks import PREPARATION_TIMEOUT_SECONDS, ActiveLock, SessionLock
from airflow_provider_sai.coordination.queue_wait import wait_for_machine
from airflow_provider_sai.coordination.store import LockKind, StoreError, TaskRef
from airflow_provider_sai.downloads.copier import FileCopier, is_windows_machine
from airflow_provider_sai.downloads.lease import ControlLease, close_lease, is_retryable_lease_error
from airflow_provider_sai.downloads.paths import DownloadError, DownloadPolicy, assign_file_names
from airflow_provider_sai.downloads.storage import CopiedFile, StorageDirectory
from airflow_provider_sai.hooks import to_object_storage_path, validate_path
from airflow_provider_sai.utils.text import format_log_line

OWNER_ID_PREFIX = "download-"
POLL_INTERVAL_SECONDS = 3
MAX_BACKOFF_SECONDS = 60


async def download(
    context: CoordinationContext, machine_id: str, path: str, to: Any, max_size: Any, timeout: float
) -> CopiedFile:
    machine_id, path = validate_text("machine_id", machine_id).strip(), validate_text("path", path)
    policy = DownloadPolicy(directories=(), max_size=validate_size("max_size", max_size))
    directory, name = await asyncio.to_thread(_resolve_destination, path, to)
    try:
        lock = await _prepare_lock(context, machine_id)
        is_windows = await is_windows_machine(context, machine_id)
        deadline = time.time() + timeout
        await asyncio.to_thread(directory.check_writable)
        lease = ControlLease(context, machine_id)
        with FileCopier(lease, {path: name}, policy, directory, is_windows=is_windows) as copier:
            async with _lock_machine(context, lock, deadline):
                await _copy_with_retries(context, lock, copier, deadline)
    except DownloadError as error:
        raise SaiDownloadError(f"The file {format_log_line(path)!r} on {machine_id} {error}.") from None
    except StoreError as error:
        raise SaiUnavailableError(f"machine_id={machine_id!r} can't be locked. {error}") from error
    return copier.copied_files[path]


def _resolve_destination(path: str, to: Any) -> tuple[StorageDirectory, str]:
    destination = to_object_storage_path(validate_path("to", to))
    if str(to).endswith("/") or destination.is_dir():
        return StorageDirectory(destination), assign_file_names([path])[path]
    return StorageDirectory(destination.parent), destination.name


def _get_current_task() -> tuple[TaskRef, int, Collection[str]]:
    """Return the running task, its try number and the ids of its upstream tasks."""
    try:
        task_context: Any = get_current_context()
    except RuntimeError:
        return TaskRef(dag_id="", run_id="", task_id=""), 0, ()
    ti = task_context["ti"]
    upstream_ids = task_context["dag"].get_task(ti.task_id).get_flat_relative_ids(upstream=True)
    return database.build_task_ref(ti, ti.max_tries), ti.try_number, upstream_ids


async def _prepare_lock(context: CoordinationContext, machine_id: str) -> ActiveLock:
    """Build a lock, under an upstream task's session lock if any, and delete the locks of crashed tries."""
    task, try_number, upstream_ids = _get_current_task()
    try_prefix = f"{OWNER_ID_PREFIX}{try_number}-"
    owner_id = try_prefix + uuid.uuid4().hex
    lock = ActiveLock(
        machine_id=machine_id, owner_id=owner_id, task=task, conn_id=context.conn_id, written_at=0
    )
    for key in (await context.store.get_snapshot()).list_locks(machine_id):
        is_own_download = key.task_hash == task.key_hash and key.owner_id.startswith(OWNER_ID_PREFIX)
        if is_own_download and not key.owner_id.startswith(try_prefix):
            await context.store.delete(key)
        elif key.kind == LockKind.SESSION and (session_lock := await context.store.read(key, SessionLock)):
            owner = session_lock.task
            is_same_run = (owner.dag_id, owner.run_id) == (task.dag_id, task.run_id)
            if is_same_run and owner.task_id in upstream_ids and owner.map_index in (-1, task.map_index):
                lock.session_lock_id = key.owner_id
    return lock


@contextlib.asynccontextmanager
async def _lock_machine(
    context: CoordinationContext, lock: ActiveLock, deadline: float
) -> AsyncIterator[None]:
    queue_args = QueueTriggerArgs(
        owner_id=lock.owner_id,
        task=lock.task,
        arrived_at=time.time(),
        deadline=deadline,
        machine_ids=[lock.machine_id],
        poll_interval=POLL_INTERVAL_SECONDS,
        calls=[],
    )
    try:
        while not await _queue_and_acquire(context, lock, queue_args):
            if time.time() >= deadline:
                raise SaiDownloadError(
                    f"machine_id={lock.machine_id!r} did not become available within timeout. "
                    "Retry later, or increase timeout."
                )
        try:
            yield
        finally:
            await close_lease(context, lock.machine_id)
    finally:
        await context.locks.release(lock)


async def _queue_and_acquire(context: CoordinationContext, lock: ActiveLock, args: QueueTriggerArgs) -> bool:
    if (await context.store.get_snapshot()).get_session_lock_id(lock.machine_id) != lock.session_lock_id:
        lock.session_lock_id = None
    args.session_lock_id = lock.session_lock_id
    event = await wait_for_machine(context, args)
    if isinstance(event, QueueRejected):
        raise SaiDownloadError(event.message)
    if not isinstance(event, MachineReserved):
        return False
    _extend_deadline(lock)
    is_acquired = await context.locks.acquire(lock)
    await context.store.delete(lock.key._replace(kind=LockKind.RESERVED))
    return is_acquired


async def _copy_with_retries(
    context: CoordinationContext, lock: ActiveLock, copier: FileCopier, deadline: float
) -> None:
    error_count = 0
    while not copier.is_done:
        if time.time() > lock.written_at + PREPARATION_TIMEOUT_SECONDS / 10:
            _extend_deadline(lock)
            await context.locks.renew(lock)
        try:
            await copier.copy_next_block()
            error_count = 0
        except SaiError as error:
            error_count += 1
            delay = compute_backoff(error_count, POLL_INTERVAL_SECONDS, MAX_BACKOFF_SECONDS, error)
            if not is_retryable_lease_error(error) or time.time() + delay > deadline:
                raise
            context.log.info("%s The download will be retried.", format_log_line(error))
            await asyncio.sleep(min(delay, PREPARATION_TIMEOUT_SECONDS / 2))


def _extend_deadline(lock: ActiveLock) -> None:
    lock.written_at = time.time()
    lock.deadline = lock.written_at + PREPARATION_TIMEOUT_SECONDS
