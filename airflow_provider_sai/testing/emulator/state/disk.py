"""
A machine's scripted files, and the result that the provider's download block would return for them.

The emulator executes no code. It parses the request on the block's last line, and uses the block's format.
"""

import base64
import gzip
import hashlib
import json
import math
import posixpath
import re
from typing import Any

#: Every machine has this file. Sample data uses its path for each file field.
SAMPLE_PATH, SAMPLE_CONTENT = "~/Downloads/sample.txt", b"A sample file from the Sai emulator.\n"
_HOME_DIRECTORIES = {"windows": "C:/Users/sai", "macOS": "/Users/sai"}
_CHUNK_OVERHEAD_BYTES = 200
_MAX_CHUNK_BYTES = 8 * 1024 * 1024


class Disk:
    def __init__(self, os_name: str | None) -> None:
        self._is_windows = os_name in ("windows", None)
        self._home_directory = _HOME_DIRECTORIES.get(os_name or "windows", "/home/sai")
        self._files: dict[str, bytes] = {}
        self._modified_at: dict[str, float] = {}
        self.write_file(SAMPLE_PATH, SAMPLE_CONTENT, 0)

    def write_file(self, path: str, content: bytes | None, now: float) -> None:
        if content is None:
            self._files.pop(self._resolve_path(path), None)
        else:
            self._files[self._resolve_path(path)] = content
            self._modified_at[self._resolve_path(path)] = now

    def handle_block(self, code: str, now: float) -> dict[str, Any]:
        try:
            request = json.loads(code.rpartition("\n")[2][1:-1])
            chunks = [chunk | {"startMs": 0, "endMs": 0} for chunk in self._read_chunks(request, now)]
            return {"result": {"chunks": chunks, "durationMs": 0}}
        except ValueError, KeyError, TypeError:
            return {"error": {"kind": "exception", "message": "The emulator runs no code."}}

    def _read_chunks(self, request: dict[str, Any], now: float) -> list[dict[str, Any]]:
        chunks, remaining_bytes = list[dict[str, Any]](), request["maxResultBytes"]
        for file_index, requested_file in enumerate(request["files"]):
            path = self._resolve_path(_decode_base64(requested_file["path"]))
            offset = requested_file["offset"]
            if rejection_reason := self._get_rejection_reason(path, request):
                output = f"rejected {rejection_reason} end"
                return [*chunks, {"fileIndex": file_index, "offset": offset, "output": output}]
            content = self._files[path]
            encoded_chunk = _encode_chunk(content, offset, remaining_bytes - _CHUNK_OVERHEAD_BYTES)
            if encoded_chunk is None:
                break
            end, data = encoded_chunk
            sha256 = hashlib.sha256(content).hexdigest() if offset == 0 or end >= len(content) else "-"
            output = f"ok {len(content)} {sha256} {self._get_age_ms(path, now)} {data} end"
            chunks.append({"fileIndex": file_index, "offset": offset, "output": output})
            remaining_bytes -= len(data) + _CHUNK_OVERHEAD_BYTES
            if end < len(content):
                break
        return chunks

    def _get_age_ms(self, path: str, now: float) -> int:
        if self._is_windows:
            return math.ceil((now - self._modified_at[path]) * 1000)
        return (int(now) - int(self._modified_at[path]) + 1) * 1000

    def _get_rejection_reason(self, path: str, request: dict[str, Any]) -> str | None:
        if path not in self._files:
            is_directory = any(file_path.startswith(f"{path}/") for file_path in self._files)
            return "not_file" if is_directory else "missing"
        allowed_directories = [
            self._resolve_path(_decode_base64(directory)).rstrip("/") for directory in request["directories"]
        ]
        if allowed_directories and not any(
            path.startswith(f"{directory}/") for directory in allowed_directories
        ):
            return "outside"
        return f"too_large {size}" if (size := len(self._files[path])) > request["maxFileBytes"] else None

    def _resolve_path(self, path: str) -> str:
        path = re.sub(r"^~(?=/|$)", ".", path.replace("\\", "/"))
        absolute_path = posixpath.normpath(
            path if re.match(r"/|[A-Za-z]:/", path) else f"{self._home_directory}/{path}"
        )
        return absolute_path.lower() if self._is_windows else absolute_path


def _encode_chunk(content: bytes, offset: int, max_bytes: int) -> tuple[int, str] | None:
    """Return the end offset and base64 text of a gzip chunk of at most ``max_bytes``, or None."""
    length = max(0, max_bytes) * 3 // 4
    if sample := content[offset : offset + length]:
        length = min(_MAX_CHUNK_BYTES, int(0.98 * length * len(sample) / len(gzip.compress(sample, 6))))
    while length > 0:
        data = base64.b64encode(gzip.compress(content[offset : offset + length], 6)).decode()
        if len(data) <= max_bytes:
            return offset + length, data
        length = length * 9 // 10
    return None


def _decode_base64(text: str) -> str:
    return base64.b64decode(text).decode()
