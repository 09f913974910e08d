"""Download the files that a successful turn's output names, before another task gets its machine."""

import asyncio
import time
from collections.abc import Mapping

from airflow_provider_sai.client import errors
from airflow_provider_sai.coordination.events import QueueTriggerArgs
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.downloads.change_time import OverwriteGuard, TimeRange, TurnEnd
from airflow_provider_sai.downloads.copier import FileCopier, is_windows_machine
from airflow_provider_sai.downloads.lease import ControlLease, close_lease, is_retryable_lease_error
from airflow_provider_sai.downloads.paths import (
    MAX_FILES,
    RESERVED_NAMES,
    DownloadError,
    DownloadPolicy,
    DownloadSettings,
    assign_file_names,
)
from airflow_provider_sai.downloads.storage import CopiedFile, StorageDirectory
from airflow_provider_sai.execution.failures import FIX_AND_CLEAR, NOTHING_SENT, RetryMode, TryFailure
from airflow_provider_sai.execution.machine_lock import is_locked_by_first_run, reacquire_machine
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.text import build_directory_name, format_duration, format_log_line

FIRST_RUN_POLL_SECONDS = 10


async def validate_download(task_try: TaskTry, download: DownloadSettings, machine_id: str) -> None:
    """Before the message is sent, fail the try if its files could not be downloaded."""
    await is_windows_machine(task_try.context, machine_id)
    try:
        root = await asyncio.to_thread(task_try.airflow.to_storage_path, download.destination)
        await asyncio.to_thread(lambda: StorageDirectory(root).check_writable())
    except Exception as error:
        message = f"Can't write to download_to: {_format_error(task_try, error)} {NOTHING_SENT}"
        raise TryFailure("invalid_request", message, RetryMode.SAME_KEY, FIX_AND_CLEAR) from None


async def download_files(task_try: TaskTry) -> Mapping[str, CopiedFile] | QueueTriggerArgs:
    """Return the copy of each path in the output, or a delay after a transient error."""
    submission, schema, download = task_try.submission, task_try.settings.schema, task_try.settings.download
    if not (submission.is_kept_for_download or (schema and schema.has_files)):
        return {}
    submission.ended_at = submission.ended_at or task_try.observation.ended_at or time.time()
    if not (schema and download):
        raise _build_failure(task_try, "output_schema or download_to can't be read now", RetryMode.SAME_KEY)
    paths = [path for _, path in schema.find_files(task_try.turn.output)]
    names = assign_file_names(paths, task_try.redactor, RESERVED_NAMES)
    if len(names) > MAX_FILES:
        raise _build_failure(task_try, f"it names {len(names):,} files, and at most {MAX_FILES:,} are copied")
    copies: dict[str, CopiedFile] = {}
    try:
        root = await asyncio.to_thread(task_try.airflow.to_storage_path, download.destination)
        directory = await asyncio.to_thread(StorageDirectory, root / build_directory_name(task_try.turn_id))
        for path, name in names.items():
            if copy := await asyncio.to_thread(directory.find_file, name):
                copies[path] = copy
        if missing := {path: name for path, name in names.items() if path not in copies}:
            if submission.is_replayed and await is_locked_by_first_run(task_try):
                return _retry_download(task_try, "The run that started the turn is still copying.", None)
            await _copy_files(task_try, download.policy, directory, missing, copies)
    except TryFailure:
        raise
    except Exception as error:
        return _handle_error(task_try, error)
    finally:
        task_try.observation.files = [copies[path] for path in names if path in copies]
    return copies


async def finish_with_machine(task_try: TaskTry) -> None:
    """No download or takeover remains, so close the control lease, and let the lock be released."""
    submission = task_try.submission
    if submission.has_lease and submission.machine_id:
        await close_lease(task_try.context, submission.machine_id)
    submission.is_kept_for_download = submission.has_lease = submission.offers_screen = False


async def _copy_files(
    task_try: TaskTry,
    policy: DownloadPolicy,
    directory: StorageDirectory,
    names: Mapping[str, str],
    copies: dict[str, CopiedFile],
) -> None:
    """Add each completed copy to ``copies``, also if a later one fails."""
    submission = task_try.submission
    if not await reacquire_machine(task_try):
        cause = "this run only replays it" if submission.is_replayed else "another task has used the machine"
        name = format_log_line(next(iter(names.values())))
        raise _build_failure(task_try, f"{name!r} is not in download_to, and {cause}, so it may have changed")
    is_windows = await is_windows_machine(task_try.context, task_try.machine_id)
    observed_at = submission.ended_at or time.time()
    last_working_at = submission.last_working_at or submission.submitted_at or 0
    work_end = TimeRange(last_working_at, submission.first_idle_at or observed_at)
    turn_end = TurnEnd(work_end, observed_at, task_try.settings.poll_interval)
    guard = OverwriteGuard(task_try.context, task_try.turn, task_try.machine_id, turn_end)
    lease = ControlLease(task_try.context, task_try.machine_id)
    with FileCopier(
        lease,
        names,
        policy,
        directory,
        is_windows=is_windows,
        validate_change_time=guard.validate_change_time,
    ) as copier:
        submission.has_lease = True
        task_try.save()
        await asyncio.to_thread(copier.resume_partial_file, submission.partial_file)
        submission.partial_file = None
        try:
            while not copier.is_done:
                if time.time() >= task_try.try_deadline:
                    raise _build_failure(task_try, "execution_timeout elapsed", RetryMode.SAME_KEY)
                await copier.copy_next_block()
                task_try.state.current_try.error_count = 0
        except errors.SaiError as error:
            if is_retryable_lease_error(error):
                submission.partial_file = await asyncio.to_thread(copier.save_partial_file)
            raise
        finally:
            copies |= copier.copied_files


def _handle_error(task_try: TaskTry, error: Exception) -> QueueTriggerArgs:
    if isinstance(error, DownloadError):
        path = format_log_line(task_try.redactor(error.path))
        retry_mode = RetryMode.SAME_KEY if error.is_retryable else RetryMode.NEVER
        raise _build_failure(task_try, f"the file {path!r} {error}", retry_mode)
    message = _format_error(task_try, error)
    if isinstance(error, StoreError) or is_retryable_lease_error(error):
        return _retry_download(task_try, message, error)
    if isinstance(error, errors.SaiApiError) and error.code == "own_computer_access_off":
        message = f"its owner has not enabled code execution in Sai's settings. {message}"
    is_rejection = isinstance(error, errors.SaiApiError | errors.SaiInvalidRequestError)
    retry_mode = RetryMode.NEVER if is_rejection else RetryMode.SAME_KEY
    raise _build_failure(task_try, message.rstrip("."), retry_mode)


def _retry_download(task_try: TaskTry, message: str, error: Exception | None) -> QueueTriggerArgs:
    now = time.time()
    retry_at = task_try.record_error(error) if error else now + FIRST_RUN_POLL_SECONDS
    started_at = max(task_try.submission.ended_at or now, task_try.state.current_try.started_at)
    if retry_at > min(task_try.try_deadline, started_at + task_try.settings.queue_timeout):
        raise _build_failure(task_try, f"the download timed out. {message.rstrip('.')}", RetryMode.SAME_KEY)
    task_try.log.info("%s The download continues in %s.", message, format_duration(retry_at - now))
    return task_try.build_delay_args(retry_at)


def _build_failure(task_try: TaskTry, cause: str, retry_mode: RetryMode = RetryMode.NEVER) -> TryFailure:
    return TryFailure(
        "download_failed",
        f"Sai turn {task_try.turn_id} succeeded, but its files were not all copied: download_failed. On "
        f"{task_try.submission.machine_id}, {cause}. The agent's output is in the sai_turn XCom, and "
        "SaiHook.download can fetch a file by its path.",
        retry_mode,
    )


def _format_error(task_try: TaskTry, error: Exception) -> str:
    is_own_error = isinstance(error, errors.SaiError | StoreError)
    message = str(error) if is_own_error else f"{type(error).__name__}: {error}."
    return format_log_line(task_try.airflow.redact_text(task_try.client.redactor(message)))
