"""
Build the block of code that reads files on a machine, and parse its result.

A path is untrusted, because it comes from an agent that reads web pages. It is sent as base64, and its
decoded form is passed only to the machine's file functions.
"""

import base64
import binascii
import functools
import json
import math
import re
import string
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from airflow_provider_sai.downloads.change_time import TimeRange
from airflow_provider_sai.downloads.paths import (
    DEFAULT_DIRECTORIES,
    DownloadError,
    DownloadPolicy,
    normalize_remote_path,
)

# Sai truncates a result above "256 KB", which may mean 256,000 bytes.
MAX_RESULT_BYTES = 255_000
MAX_CHUNK_BYTES = 8 * 1024 * 1024
# Keeps a block far below Sai's limit of 200,000 characters.
MAX_FILES_PER_BLOCK = 50
# cmd accepts 8,191 characters, and -EncodedCommand needs 8 for every 3 of the script.
MAX_WINDOWS_SCRIPT_LENGTH = 3000
MAX_ENCODED_PATH_LENGTH = 3000
# read.sh subtracts two times in whole seconds, and rounds up.
POSIX_AGE_RESOLUTION_SECONDS = 2

_WINDOWS_SHELL = "powershell -NoProfile -NonInteractive -EncodedCommand "
_OUTPUT_PATTERN = re.compile(
    r"ok (?P<size>\d+) (?P<sha256>-|[0-9a-f]{64}) (?P<age>-?\d*) (?P<data>[A-Za-z0-9+/=]*) end"
)


class TruncatedResultError(Exception):
    """A block's result is incomplete."""


@dataclass(frozen=True)
class Chunk:
    #: An index into the files that the block requested.
    file_index: int
    offset: int
    #: The standard output of read.sh or read.ps1.
    output: str
    #: The bounds of the time at which that script ran.
    read_time: TimeRange

    def decode_content(self) -> tuple[int, str | None, bytes]:
        """Return the file's size, its SHA-256 if this is its first or last chunk, and the chunk's bytes."""
        match = self._parse_output()
        try:
            compressed = base64.b64decode(match["data"])
            content = zlib.decompressobj(wbits=31).decompress(compressed, MAX_CHUNK_BYTES)
        except binascii.Error, zlib.error:
            raise DownloadError("corrupt") from None
        return int(match["size"]), match["sha256"].strip("-") or None, content

    def get_change_time(self, *, is_windows: bool) -> TimeRange:
        """Return when the file last changed. A missing or future timestamp gives no lower bound."""
        if not (age_ms := self._parse_output()["age"]).isdecimal():
            return TimeRange(-math.inf, self.read_time.latest)
        resolution = 0 if is_windows else POSIX_AGE_RESOLUTION_SECONDS
        return self.read_time.subtract_age(int(age_ms) / 1000, resolution)

    def _parse_output(self) -> re.Match[str]:
        if self.output.startswith("rejected "):
            _, reason, *details, _ = self.output.split()
            raise DownloadError(reason, *details[:1])
        if not (match := _OUTPUT_PATTERN.fullmatch(self.output)):
            raise DownloadError("corrupt")
        return match


def validate_remote_path(path: str, policy: DownloadPolicy, *, is_windows: bool) -> None:
    """Raise ``DownloadError`` if a block can't request ``path``."""
    max_length = MAX_ENCODED_PATH_LENGTH
    if is_windows:
        max_length = MAX_WINDOWS_SCRIPT_LENGTH - len(_build_script(policy, is_windows))
    if len(_encode_path(path, policy, is_windows)) > max_length:
        raise DownloadError("path_too_long")


def build_block(
    offsets: Sequence[tuple[str, int]], policy: DownloadPolicy, max_result_bytes: int, *, is_windows: bool
) -> str:
    """:param offsets: Each path, with the offset at which to start reading it."""
    request = {
        "files": [
            {"path": _encode_path(path, policy, is_windows), "offset": offset} for path, offset in offsets
        ],
        "maxResultBytes": max_result_bytes,
        "isWindows": is_windows,
        "shell": _WINDOWS_SHELL if is_windows else "sh -c ",
        "script": _build_script(policy, is_windows),
        # The script contains these two. They are repeated for the emulator, which executes no code.
        "directories": _encode_directories(policy, is_windows),
        "maxFileBytes": policy.max_size,
    }
    return f"{_load_script('block.js')}\n({json.dumps(request)})"


def parse_chunks(result: Any, block_time: TimeRange) -> list[Chunk]:
    """:param block_time: From the block's request to its response."""
    try:
        chunks = [
            Chunk(
                file_index=int(chunk["fileIndex"]),
                offset=int(chunk["offset"]),
                output=str(chunk["output"]),
                read_time=TimeRange(
                    block_time.earliest + chunk["startMs"] / 1000,
                    block_time.latest - (result["durationMs"] - chunk["endMs"]) / 1000,
                ),
            )
            for chunk in result["chunks"]
        ]
    except TypeError, KeyError, ValueError:
        raise TruncatedResultError from None
    if not chunks:
        raise TruncatedResultError
    return chunks


def _build_script(policy: DownloadPolicy, is_windows: bool) -> str:
    values = {
        "DIRECTORIES": " ".join(_encode_directories(policy, is_windows)),
        "IS_UNRESTRICTED": int(not policy.directories),
        "HAS_DEFAULT_DIRECTORIES": int(tuple(policy.directories) == DEFAULT_DIRECTORIES),
        "MAX_FILE_BYTES": policy.max_size,
    }
    script = _load_script("read.ps1" if is_windows else "read.sh")
    return re.sub(f"@({'|'.join(values)})@", lambda match: str(values[match[1]]), script)


def _encode_directories(policy: DownloadPolicy, is_windows: bool) -> list[str]:
    unrestricted = DownloadPolicy(directories=())
    return [_encode_path(directory, unrestricted, is_windows) for directory in policy.directories]


def _encode_path(path: str, policy: DownloadPolicy, is_windows: bool) -> str:
    path = normalize_remote_path(path, policy, is_windows=is_windows)
    return base64.b64encode(path.encode(errors="replace")).decode()


@functools.cache
def _load_script(name: str) -> str:
    """Return a script without its comments and indentation."""
    lines = (line.strip() for line in (files(__package__) / "scripts" / name).read_text().splitlines())
    script = "\n".join(line for line in lines if line and not line.startswith(("#", "//")))
    return _minify_powershell(script) if name.endswith(".ps1") else script


def _minify_powershell(script: str) -> str:
    """Shorten the names of functions and lowercase variables, so that a longer path fits in the command."""
    for index, name in enumerate(re.findall(r"function ([\w-]+)", script)):
        script = script.replace(name, f"f{index}")
    variable_pattern = re.compile(r"(\$(?:script:)?)([a-z]\w*)")
    names = dict.fromkeys(name for _, name in variable_pattern.findall(script))
    letters = dict(zip(names, string.ascii_lowercase, strict=False))
    return variable_pattern.sub(lambda match: match[1] + letters[match[2]], script)
