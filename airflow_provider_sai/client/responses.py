"""Decode an HTTP response within fixed limits, and convert it to a model or a typed error."""

import contextlib
import email.utils
import json
import math
import re
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import httpx
from pydantic import BaseModel

from airflow_provider_sai.client import errors

MAX_RESPONSE_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100
#: For an HTTP 429 response that specifies no delay.
DEFAULT_RETRY_AFTER_SECONDS = 60.0

# An escaped backslash and a complete surrogate pair are matched only to skip them.
_LONE_SURROGATE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_LEADING_STATUS = re.compile(rb'\s*\{[^{\[]*?"status"\s*:\s*"(\w+)"')
_MAX_EXACT_FLOAT_DIGITS = 15
# int() raises ValueError above 4,300 digits.
_MAX_INTEGER_DIGITS = 4000

_ERROR_BY_STATUS: dict[int, type[errors.SaiApiError]] = {
    401: errors.SaiAuthError,
    403: errors.SaiForbiddenError,
    404: errors.SaiNotFoundError,
    408: errors.SaiUnavailableError,
    409: errors.SaiConflictError,
    429: errors.SaiRateLimitError,
}
_DETAIL_FIELDS = ("scope", "resetsAt", "allowedModels", "machines", "errorId")
_ENDPOINTS_WITHOUT_404_CODE = ("new-session", "approve", "live")


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    content: bytes


class RoundedNumber(float):
    """A number that a float can't represent. Its ``repr`` is the JSON text, for exact comparisons."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def decode_json(content: bytes) -> Any:
    """Raises ``ValueError``. A lone surrogate, which Sai leaves when it truncates text, becomes U+FFFD."""
    text = content.decode("utf-8-sig", errors="replace")
    text = _LONE_SURROGATE.sub(lambda match: "\ufffd" if match[1] else match[0], text)
    depth_limit = f"{MAX_DEPTH} levels of nesting"
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise build_too_large_error(content, depth_limit) from None
    if text.count("[") + text.count("{") <= MAX_DEPTH or not isinstance(value, dict):
        return value
    # A field that is too deep is dropped, so that the output stays readable.
    fields = {name: field for name, field in value.items() if _compute_depth(field) <= MAX_DEPTH}
    if "output" in value.keys() - fields.keys():
        raise build_too_large_error(content, depth_limit)
    return fields


def build_too_large_error(
    content: bytes, limit: str = f"{MAX_RESPONSE_BYTES >> 20} MB"
) -> errors.SaiResponseTooLargeError:
    status = _LEADING_STATUS.match(content[:4096])
    return errors.SaiResponseTooLargeError(
        f"Sai's response exceeds this provider's limit of {limit}.", code=status and status[1].decode()
    )


def _compute_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _parse_float(text: str) -> float:
    number = float(text)
    if len(text) <= _MAX_EXACT_FLOAT_DIGITS and "e" not in text and "E" not in text:
        return number
    try:
        return number if Decimal(text) == Decimal(repr(number)) else RoundedNumber(text)
    except ArithmeticError:
        return number


def _parse_integer(text: str) -> float:
    return int(text) if len(text) < _MAX_INTEGER_DIGITS else RoundedNumber(text)


_DECODER = json.JSONDecoder(parse_float=_parse_float, parse_int=_parse_integer, strict=False)


def parse_response[M: BaseModel](model: type[M], response: HttpResponse) -> M:
    try:
        return model.model_validate(decode_json(response.content))
    except ValueError:
        is_html = response.content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
        # The cause is dropped because it would quote the body, which can contain secrets.
        raise (errors.SaiUnavailableError if is_html else errors.SaiUnreadableError)(
            f"The response (HTTP {response.status}) is not the JSON that Sai's API returns.",
            status=response.status,
        ) from None


def build_api_error(
    method: str, endpoint: str, response: HttpResponse, redact: Callable[[str], str]
) -> errors.SaiApiError:
    """Only an error in Sai's own format is permanent. Any other comes from a gateway, and is transient."""
    status, body = response.status, _decode_error_body(response)
    error = body["error"] if isinstance(body.get("error"), str) else ""
    code = error if re.fullmatch(r"[a-z0-9_]+", error) else None
    is_from_sai = bool(error) and status < 500 and (status != 404 or _is_404_from_sai(endpoint, error, code))
    error_type = _ERROR_BY_STATUS.get(status, errors.SaiApiError)
    message = ": ".join(str(part) for part in (error, body.get("message")) if part)
    message = redact(message or httpx.codes.get_reason_phrase(status)).rstrip(".")
    details = "".join(f" {name}: {body[name]}." for name in _DETAIL_FIELDS if body.get(name))
    retry_after = _parse_retry_after(response, body)
    return (error_type if is_from_sai or status == 429 else errors.SaiUnavailableError)(
        f"Sai returned HTTP {status} for {method} /{endpoint}: {message}.{redact(details)}",
        status=status,
        code=code,
        retry_after=DEFAULT_RETRY_AFTER_SECONDS if retry_after is None and status == 429 else retry_after,
        body=body,
    )


def _is_404_from_sai(endpoint: str, error: str, code: str | None) -> bool:
    is_reason_phrase = re.fullmatch(r"(404\W*)?not.?found\.?", error, re.IGNORECASE)
    return not is_reason_phrase and (code is not None or endpoint in _ENDPOINTS_WITHOUT_404_CODE)


def _decode_error_body(response: HttpResponse) -> dict[str, Any]:
    with contextlib.suppress(ValueError, errors.SaiUnreadableError):
        if isinstance(body := decode_json(response.content), dict):
            return body
    return {}


def _parse_retry_after(response: HttpResponse, body: dict[str, Any]) -> float | None:
    text = str(response.headers.get("retry-after") or body.get("retryAfterSeconds"))
    with contextlib.suppress(ValueError):
        return max(0.0, float(text)) if math.isfinite(float(text)) else None
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(text).timestamp() - time.time())
    return None
