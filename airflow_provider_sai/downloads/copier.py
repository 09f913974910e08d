"""Copy files chunk by chunk through a temporary file, and verify each against its hash on the machine."""

import asyncio
import contextlib
import hashlib
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Self

from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.errors import SaiDownloadError, SaiInvalidRequestError
from airflow_provider_sai.downloads import blocks
from airflow_provider_sai.downloads.change_time import TimeRange
from airflow_provider_sai.downloads.lease import ControlLease
from airflow_provider_sai.downloads.paths import PART_NAME, DownloadError, DownloadPolicy
from airflow_provider_sai.downloads.storage import CopiedFile, PartialFile, StorageDirectory
from airflow_provider_sai.utils.stored import hash_name
from airflow_provider_sai.utils.text import format_log_line

PROGRESS_INTERVAL_SECONDS = 10
MIN_RESULT_BYTES = 4000
# A block can fail transiently, for example if the machine is slow or its REPL restarts.
MAX_BLOCK_ATTEMPTS = 3


async def is_windows_machine(context: ClientContext, machine_id: str) -> bool:
    """Raise ``SaiInvalidRequestError`` if the plan or the machine does not support downloads."""
    plan = (await context.call(context.client.get_account)).plan
    if plan is None or plan.free:
        raise SaiInvalidRequestError(
            "Files can't be downloaded on a free plan, because Sai deletes its computer afterwards."
        )
    machines = {machine.machine_id: machine for machine in await context.call(context.client.list_machines)}
    if machine_id not in machines:
        raise SaiInvalidRequestError(f"The account has no computer with machine_id={machine_id!r}.")
    os_name = (machines[machine_id].os or "windows").lower()
    if os_name not in ("windows", "linux", "macos"):
        raise SaiInvalidRequestError(
            f"Files can't be downloaded from machine_id={machine_id!r}, which runs {os_name}. "
            "Use a Windows, Linux or macOS computer."
        )
    return os_name == "windows"


@dataclass
class _Transfer:
    """A file in progress. ``size`` and ``sha256`` are those of the whole file."""

    size: int
    sha256: str | None
    content: IO[bytes] = field(default_factory=tempfile.TemporaryFile)


class FileCopier:
    """
    Call ``copy_next_block`` until ``is_done``. After a ``SaiError``, it resumes at the same offset.

    :param names: Maps each path on the machine to its name in ``directory``.
    :param validate_change_time: Receives each file's last change time, and raises to reject the file.
    """

    def __init__(
        self,
        lease: ControlLease,
        names: Mapping[str, str],
        policy: DownloadPolicy,
        directory: StorageDirectory,
        *,
        is_windows: bool,
        validate_change_time: Callable[[TimeRange], Awaitable[None]] | None = None,
    ) -> None:
        self._lease, self._names, self._policy, self._directory = lease, names, policy, directory
        self._is_windows, self._validate_change_time = is_windows, validate_change_time
        self._max_result_bytes = blocks.MAX_RESULT_BYTES
        self._progress_logged_at = time.time()
        self._pending_paths = deque(names)
        self._transfer: _Transfer | None = None
        self.copied_files: dict[str, CopiedFile] = {}
        for path in names:
            with _attach_path_to_error(path):
                blocks.validate_remote_path(path, policy, is_windows=is_windows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._transfer:
            self._transfer.content.close()

    @property
    def is_done(self) -> bool:
        return not self._pending_paths

    async def copy_next_block(self) -> None:
        paths = list(self._pending_paths)[: blocks.MAX_FILES_PER_BLOCK]
        try:
            chunks = await self._fetch_chunks(paths)
        except blocks.TruncatedResultError:
            self._max_result_bytes //= 2
            if self._max_result_bytes < MIN_RESULT_BYTES:
                raise SaiDownloadError("The computer repeatedly returned a truncated result.") from None
            return
        for chunk in chunks:
            path = paths[-1] if self.is_done else self._pending_paths[0]
            with _attach_path_to_error(path):
                is_expected_file = paths[chunk.file_index : chunk.file_index + 1] == [path]
                if self.is_done or not is_expected_file or chunk.offset != self._offset:
                    raise DownloadError("corrupt")
                # The hash in the first chunk pins the content, so later chunks need no timestamp.
                if self._validate_change_time and self._transfer is None:
                    await self._validate_change_time(chunk.get_change_time(is_windows=self._is_windows))
                await asyncio.to_thread(self._append_chunk, path, chunk)
        self._log_progress()

    def save_partial_file(self) -> PartialFile | None:
        """Store the file in progress, so that another worker can resume it. This call blocks."""
        if not (transfer := self._transfer):
            return None
        self._directory.write_file(PART_NAME, transfer.content)
        # If the first chunk had no hash, the empty one makes the resumed copy fail verification.
        sha256 = transfer.sha256 or ""
        return PartialFile(name_hash=hash_name(self._current_name), size=transfer.size, sha256=sha256)

    def resume_partial_file(self, partial_file: PartialFile | None) -> None:
        if partial_file and not self.is_done and partial_file.name_hash == hash_name(self._current_name):
            self._transfer = _Transfer(partial_file.size, partial_file.sha256)
            self._directory.extract_file(PART_NAME, self._transfer.content)

    @property
    def _current_name(self) -> str:
        return self._names[self._pending_paths[0]]

    @property
    def _offset(self) -> int:
        return self._transfer.content.tell() if self._transfer else 0

    async def _fetch_chunks(self, paths: list[str]) -> list[blocks.Chunk]:
        offsets = [(path, 0 if index else self._offset) for index, path in enumerate(paths)]
        code = blocks.build_block(offsets, self._policy, self._max_result_bytes, is_windows=self._is_windows)
        for _ in range(MAX_BLOCK_ATTEMPTS):
            block, requested_at, received_at = await self._lease.run_block(code)
            if block.error is None:
                return blocks.parse_chunks(block.result, TimeRange(requested_at, received_at))
            message = format_log_line(block.error.message, 500)
        raise SaiDownloadError(f"The download script failed {MAX_BLOCK_ATTEMPTS} times: {message}")

    def _append_chunk(self, path: str, chunk: blocks.Chunk) -> None:
        size, sha256, content = chunk.decode_content()
        if size > self._policy.max_size:
            raise DownloadError("too_large", str(size))
        transfer = self._transfer = self._transfer or _Transfer(size, sha256)
        transfer.content.write(content)
        if size != transfer.size or sha256 not in (None, transfer.sha256):
            raise DownloadError("changed")
        if size and not content:
            raise DownloadError("corrupt")
        if self._offset < size:
            return
        transfer.content.seek(0)
        digest = hashlib.file_digest(transfer.content, "sha256").hexdigest()  # type: ignore[call-overload]
        if digest != sha256:
            raise DownloadError("corrupt")
        name = self._names[path]
        self._directory.write_file(name, transfer.content)
        transfer.content.close()
        self.copied_files[path] = CopiedFile(url=self._directory.build_url(name), size=size, sha256=digest)
        self._transfer = None
        self._pending_paths.popleft()

    def _log_progress(self) -> None:
        if self._transfer and time.time() >= self._progress_logged_at + PROGRESS_INTERVAL_SECONDS:
            self._progress_logged_at = time.time()
            name, file_count = format_log_line(self._current_name), len(self._pending_paths)
            progress = f"{self._offset / 1e6:.1f} of {self._transfer.size / 1e6:.1f} MB"
            self._lease.context.log.info(
                "Downloading %s: %s. Files remaining: %d.", name, progress, file_count
            )


@contextlib.contextmanager
def _attach_path_to_error(path: str) -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        error.path = path
        raise
