"""Download a system file with the same code that tasks use."""

import math
import tempfile

from airflow.sdk import ObjectStoragePath

from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.errors import SaiDownloadError, SaiError, SaiInvalidRequestError
from airflow_provider_sai.downloads.change_time import TimeRange
from airflow_provider_sai.downloads.copier import FileCopier, is_windows_machine
from airflow_provider_sai.downloads.lease import ControlLease, close_lease, is_retryable_lease_error
from airflow_provider_sai.downloads.paths import DownloadError, DownloadPolicy
from airflow_provider_sai.downloads.storage import StorageDirectory
from airflow_provider_sai.smoke.result import SmokeResult

DOWNLOAD_QUESTION = "Can a file be downloaded from the computer?"
# Both are binary, and larger than the result of one block.
WINDOWS_FILE, POSIX_FILE = "C:/Windows/System32/kernel32.dll", "/bin/bash"


async def check_download(context: ClientContext, machine_id: str) -> SmokeResult:
    try:
        is_windows = await is_windows_machine(context, machine_id)
    except SaiInvalidRequestError as error:
        return SmokeResult(DOWNLOAD_QUESTION, str(error), "unknown")
    path = WINDOWS_FILE if is_windows else POSIX_FILE
    allowed_paths = DownloadPolicy(directories=[path.rpartition("/")[0], "/usr/bin"])
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            control_lease = ControlLease(context, machine_id)
            output_directory = StorageDirectory(ObjectStoragePath(temporary_directory))
            with FileCopier(
                control_lease,
                {path: "copy"},
                allowed_paths,
                output_directory,
                is_windows=is_windows,
                validate_change_time=_require_change_time,
            ) as copier:
                while not copier.is_done:
                    await copier.copy_next_block()
    except DownloadError as error:
        return SmokeResult(
            DOWNLOAD_QUESTION, f"{path} {error}", "unknown" if error.reason == "missing" else "BROKEN"
        )
    except SaiError as error:
        is_access_disabled = getattr(error, "code", None) == "own_computer_access_off"
        return SmokeResult(
            DOWNLOAD_QUESTION,
            str(error),
            "unknown" if is_access_disabled or is_retryable_lease_error(error) else "BROKEN",
        )
    finally:
        await close_lease(context, machine_id)
    return SmokeResult(DOWNLOAD_QUESTION, f"yes, {copier.copied_files[path].size:,} bytes")


async def _require_change_time(change_time: TimeRange) -> None:
    if change_time.earliest == -math.inf:
        raise SaiDownloadError("The file's change time is missing or in the future.")
