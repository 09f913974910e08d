"""The paths that can be downloaded from a machine, the names of their copies, and the errors of one file."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

DEFAULT_DIRECTORIES = ("~/Downloads", "~/Documents", "~/Desktop")
DEFAULT_MAX_BYTES = 100 * 1024 * 1024
MAX_FILES = 1000
#: The name under which a partial download is saved.
PART_NAME = ".sai-waiting.part"
#: A turn's archive can be written to the same directory as its downloads.
RESERVED_NAMES = (PART_NAME, "index.html", "turn.json", "steps.json", "screenshots")
# Most file systems allow 255 bytes, and a duplicate name gets a number.
MAX_NAME_BYTES = 240

_ERROR_MESSAGES = {
    "missing": "does not exist",
    "not_file": "is a directory or a device, not a regular file",
    "outside": "is outside download_from after symbolic links and '..' are resolved",
    "unreadable": "can't be opened for reading",
    "too_large": "has {} bytes, which exceeds max_download_size",
    "path_too_long": "has a path that is too long",
    "changed": "changed while it was being copied",
    "overwritten": "changed after the turn ended, so it may not be the file that the turn wrote",
    "later_turn": "changed close to the time when the turn ended, and a later turn has run on that machine",
    "unknown_order": (
        "may have changed after the turn ended: the turn was not polled at the time, or the file's timestamp "
        "is unusable. With record_trajectory=True, Sai reports when a turn ended"
    ),
    "corrupt": "was corrupted in transfer",
}


class DownloadError(Exception):
    """One file can't be downloaded. The message completes a sentence whose subject is the file."""

    #: The file's path on the machine. ``FileCopier`` sets it.
    path = ""

    def __init__(self, reason: str, size: str = "too many") -> None:
        super().__init__(_ERROR_MESSAGES.get(reason, _ERROR_MESSAGES["corrupt"]).format(size))
        self.reason = reason
        self.is_retryable = reason in ("corrupt", "unreadable")


@dataclass(frozen=True)
class DownloadPolicy:
    #: If empty, every directory is allowed.
    directories: Sequence[str] = DEFAULT_DIRECTORIES
    max_size: int = DEFAULT_MAX_BYTES


@dataclass(frozen=True)
class DownloadSettings:
    #: A ``pathlib.Path`` or an ``ObjectStoragePath``.
    destination: Any
    policy: DownloadPolicy


def normalize_remote_path(path: str, policy: DownloadPolicy, *, is_windows: bool) -> str:
    """Normalize a path from an agent or a user. A relative result is relative to the home directory."""
    path = _strip_quotes(path)
    if not path.strip() or "\0" in path:
        raise DownloadError("missing")
    path = re.sub(r"^~([/\\]+|$)", "./", path.replace("\\", "/") if is_windows else path)
    # To resolve a UNC path, Windows would authenticate to its server, which may be untrusted.
    if is_windows and path.startswith(("//", "/??/")) and policy.directories:
        prefixes = (entry.replace("\\", "/").rstrip("/").lower() + "/" for entry in policy.directories)
        if not any(prefix.startswith("//") and path.lower().startswith(prefix) for prefix in prefixes):
            raise DownloadError("outside")
    return path


def assign_file_names(
    paths: Sequence[str], redact: Callable[[str], str] = str, reserved_names: Collection[str] = ()
) -> dict[str, str]:
    """Map each path to a file name that has no path traversal and is unique, ignoring case."""
    names: dict[str, str] = {}
    used_names = set(reserved_names)
    for path in dict.fromkeys(paths):
        name = redact(re.split(r"[/\\]", _strip_quotes(path))[-1]).replace("***", "_")
        # "?" and "#" would end the path of a URL, and fsspec parses "::" as a chain of file systems.
        name = re.sub(r"[\x00-\x1f\x7f?#]|:(?=:)", "_", name)
        stem, dot, suffix = name.rpartition(".") if re.search(r".\.[^.]{1,19}$", name) else (name, "", "")
        max_stem_bytes = MAX_NAME_BYTES - len(f"{dot}{suffix}".encode(errors="replace"))
        stem = stem.encode(errors="replace")[:max_stem_bytes].decode(errors="ignore")
        if not name.strip(". "):
            stem = "file"
        name, copy_number = f"{stem}{dot}{suffix}", 1
        while name.casefold() in used_names:
            copy_number += 1
            name = f"{stem} ({copy_number}){dot}{suffix}"
        names[path] = name
        used_names.add(name.casefold())
    return names


def _strip_quotes(path: str) -> str:
    """Remove the quotes that "Copy as path" adds on Windows."""
    path = path.strip("\r\n")
    return path[1:-1] if re.fullmatch(r'"([~/\\]|[A-Za-z]:).*"', path, re.DOTALL) else path
