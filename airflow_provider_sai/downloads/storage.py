"""Write downloaded files to the user's storage, and describe them in stored state."""

import contextlib
import hashlib
import shutil
import uuid
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import Field

from airflow_provider_sai.utils.stored import StoredModel

# The minimum part size of S3. By default, some file systems buffer 50 MB.
BUFFER_BYTES = 5 * 1024 * 1024


class CopiedFile(StoredModel):
    """A file in the user's storage. ``sai_turn["files"]`` lists these."""

    url: str
    size: int
    sha256: str


class PartialFile(StoredModel):
    """An incomplete download, saved in the user's storage while the task waits for a rate limit."""

    #: The name itself is not stored, because it can contain an input.
    name_hash: Annotated[str, Field(alias="of")]
    #: ``size`` and ``sha256`` are those of the whole file.
    size: int
    sha256: str


class StorageDirectory:
    """
    A directory in the user's storage, to which files are written atomically. Every method blocks.

    :param path: An ``ObjectStoragePath``. Its file system is used directly, so no name is parsed as a URL.
    """

    def __init__(self, path: Any) -> None:
        self._fs, self._path = path.fs, path.path.rstrip("/")
        is_local = path.protocol in ("", "file", "local")
        self._url = (f"file://{Path(self._path or '/').absolute()}" if is_local else str(path)).rstrip("/")
        # An object store has no directories, and makedirs would create a bucket for a misspelled name.
        self._has_directories = path.protocol not in ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")

    def check_writable(self) -> None:
        name = _generate_temporary_name()
        with self._create_file(name):
            pass
        self._delete_file(name)
        # Without permission to list the bucket, S3 reports a missing file as forbidden.
        self.find_file(name)

    def find_file(self, name: str) -> CopiedFile | None:
        self._fs.invalidate_cache()
        try:
            with self._open_file(name, "rb") as file:
                sha256 = hashlib.sha256()
                while chunk := file.read(BUFFER_BYTES):
                    sha256.update(chunk)
                return CopiedFile(url=self.build_url(name), size=file.tell(), sha256=sha256.hexdigest())
        except FileNotFoundError:
            return None

    def write_file(self, name: str, content: IO[bytes]) -> None:
        temporary_name = _generate_temporary_name()
        try:
            content.seek(0)
            with self._create_file(temporary_name) as file:
                shutil.copyfileobj(content, file)
            self._fs.mv(self._build_path(temporary_name), self._build_path(name))
        except BaseException:
            with contextlib.suppress(Exception):
                self._delete_file(temporary_name)
            raise

    def extract_file(self, name: str, destination: IO[bytes]) -> None:
        """If the file exists, copy it to ``destination`` and delete it."""
        with contextlib.suppress(FileNotFoundError):
            with self._open_file(name, "rb") as file:
                shutil.copyfileobj(file, destination)
            self._delete_file(name)

    def build_url(self, name: str) -> str:
        return f"{self._url}/{name}"

    def _create_file(self, name: str) -> Any:
        if self._has_directories:
            self._fs.makedirs(self._path, exist_ok=True)
        return self._open_file(name, "wb")

    def _open_file(self, name: str, mode: str) -> Any:
        return self._fs.open(self._build_path(name), mode, block_size=BUFFER_BYTES)

    def _delete_file(self, name: str) -> None:
        self._fs.rm_file(self._build_path(name))

    def _build_path(self, name: str) -> str:
        return f"{self._path}/{name}"


def _generate_temporary_name() -> str:
    return f".sai-{uuid.uuid4().hex}.part"
