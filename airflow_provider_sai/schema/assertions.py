"""Predicates for the assertion keywords in which ``jsonschema`` differs from Sai or is not linear in time."""

import datetime
import decimal
import functools
import re
from collections.abc import Callable, Hashable
from decimal import Decimal
from typing import Any

_UNSUPPORTED_PATTERN_SYNTAX = ("(?=", "(?!", "(?<=", "(?<!", *(f"\\{group}" for group in "123456789k"))
_EXACT_CONTEXT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)

# The standard library's parsers accept "20260904" and "2026-W36" and reject a leap second, unlike Ajv.
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)", re.ASCII)
_TIME = re.compile(
    r"([01]\d|2[0-3]):[0-5]\d(:([0-5]\d|60)(\.\d+)?)?([Zz]|[+-]([01]\d|2[0-3])(:?[0-5]\d)?)?", re.ASCII
)
_UUID = re.compile(r"(urn:uuid:)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.ASCII | re.IGNORECASE)
_EMAIL = re.compile(r'(".*"|[^\s@]+)@[^\s@"]+')
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:[^\s<>\\]*")


def has_match(text: str, pattern: str) -> bool:
    """Search with RE2, as Sai does. The time is linear for any ``pattern``."""
    # For a str, the re2 module also converts the match offsets to characters, which is slow.
    return _compile_pattern(pattern).search(text.encode(errors="replace")) is not None


def get_pattern_error(pattern: str) -> str | None:
    """Return RE2's error message for ``pattern``, or None if it compiles."""
    import re2  # Most schemas have no pattern, so the import is deferred to keep Dag parsing fast.

    try:
        _compile_pattern(pattern)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        if reason.partition(": ")[2].startswith(_UNSUPPORTED_PATTERN_SYNTAX):
            return f"{reason}. Sai supports no lookahead, lookbehind or backreference."
        return f"{reason}."
    return None


@functools.lru_cache(maxsize=4096)
def _compile_pattern(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return re2.compile(pattern.encode(), options)


def _is_date(text: str) -> bool:
    if not (match := _DATE.fullmatch(text)):
        return False
    year, month, day = map(int, match.groups())
    try:
        # Python has no year 0, which has the same calendar as 2000.
        datetime.date(year or 2000, month, day)
    except ValueError:
        return False
    return True


def _is_date_time(text: str) -> bool:
    date, separator, time = text[:10], text[10:11], text[11:]
    return _is_date(date) and (separator in "Tt" or separator.isspace()) and bool(_TIME.fullmatch(time))


_FORMAT_PREDICATES: dict[str, Callable[[str], object]] = {
    "date": _is_date,
    "date-time": _is_date_time,
    "time": _TIME.fullmatch,
    "uuid": _UUID.fullmatch,
    "email": _EMAIL.fullmatch,
    "uri": _URI.fullmatch,
}


def has_format(text: str, format_name: str) -> bool:
    """Accept a superset of what Ajv accepts for ``format_name``, and any text for an unknown format."""
    return format_name not in _FORMAT_PREDICATES or bool(_FORMAT_PREDICATES[format_name](text))


def convert_to_decimal(number: float) -> Decimal:
    """Return the value of the JSON literal, such as 19.99, instead of the nearest binary fraction."""
    return Decimal(repr(number)) if isinstance(number, float) else Decimal(number)


def is_integer(value: Any) -> bool:
    if isinstance(value, float):
        number = convert_to_decimal(value)
        return number == number.to_integral_value()
    return isinstance(value, int) and not isinstance(value, bool)


def is_multiple(number: float, step: float) -> bool:
    dividend, divisor = convert_to_decimal(number), convert_to_decimal(step)
    # Trailing zeros of the dividend only add factors of 2 and 5, and the divisor has fewer than four of
    # each per digit. Dropping the excess zeros avoids expanding 1e999999999.
    _, digits, exponent = divisor.as_tuple()
    excess_zeros = int(dividend.as_tuple().exponent) - int(exponent) - 4 * len(digits)
    return not _EXACT_CONTEXT.remainder(dividend.scaleb(-max(excess_zeros, 0), _EXACT_CONTEXT), divisor)


class ValueInterner:
    """Assigns one id to equal JSON values, so that they are compared in a set instead of pairwise."""

    def __init__(self) -> None:
        self._ids_by_content: dict[Hashable, int] = {}
        self._ids_by_address: dict[int, int] = {}
        self._item_ids_by_address: dict[int, frozenset[int]] = {}

    def is_equal(self, value: Any, expected: Any) -> bool:
        return self._get_id(value) == self._get_id(expected)

    def is_member(self, value: Any, options: list[Any]) -> bool:
        return self._get_id(value) in self._get_item_ids(options)

    def has_unique_items(self, items: list[Any], is_required: bool) -> bool:
        return not is_required or len(self._get_item_ids(items)) == len(items)

    def _get_id(self, value: Any) -> int:
        if id(value) not in self._ids_by_address:
            value_id = self._ids_by_content.setdefault(self._build_key(value), len(self._ids_by_content))
            self._ids_by_address[id(value)] = value_id
        return self._ids_by_address[id(value)]

    def _get_item_ids(self, items: list[Any]) -> frozenset[int]:
        if id(items) not in self._item_ids_by_address:
            self._item_ids_by_address[id(items)] = frozenset(map(self._get_id, items))
        return self._item_ids_by_address[id(items)]

    def _build_key(self, value: Any) -> Hashable:
        match value:
            case dict():
                return frozenset(zip(value, map(self._get_id, value.values()), strict=True))
            case list():
                return tuple(map(self._get_id, value))
            case str() | bool() | None:
                return value
        return ("number", str(convert_to_decimal(value).normalize(_EXACT_CONTEXT) or 0))
