"""Validate and normalize scalar arguments and the inputs of a message."""

import contextlib
import datetime
import decimal
import enum
import math
import numbers
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from airflow_provider_sai.client.errors import SaiInvalidRequestError

MAX_DIGITS = 400
INPUT_TYPES = (str, numbers.Real, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)
InputValue = str | int | float | bool


def unwrap_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to its Python value. Return any other value unchanged."""
    if type(value).__module__ != "numpy" or getattr(value, "ndim", None) != 0 or is_missing(value):
        return value
    if value.dtype.kind == "f":
        return float(str(value))  # As a double, a 32-bit 0.1 would gain digits.
    if value.dtype.kind in "Mm":
        # With nanosecond precision, item() would return an int.
        value = value.astype(str(value.dtype).replace("[ns]", "[us]"))
    return value.item()


def is_missing(value: Any) -> bool:
    """Whether ``value`` is None, an infinity, or the NaN, NaT or NA of any library."""
    if value is None or isinstance(value, (str, Iterable)):
        return value is None
    if isinstance(value, decimal.Decimal):
        return not value.is_finite()
    try:
        return bool(value != value or value in (math.inf, -math.inf))
    except TypeError:  # pandas' NA is neither equal nor unequal to anything.
        return True


def split_ids(value: str | list[str] | tuple[str, ...]) -> list[str]:
    """Return the distinct ids in a string such as ``"m1, m2"``, or in a list."""
    text = value if isinstance(value, str) else ",".join(value)
    return list(dict.fromkeys(re.findall(r"[^\s,;\[\]'\"]+", text)))


def validate_flag(parameter_name: str, value: Any) -> bool:
    # The string "False" is truthy, and a flag here can skip approvals or allow a second payment.
    if not isinstance(value := unwrap_numpy_scalar(value), bool):
        raise SaiInvalidRequestError(f"{parameter_name} must be True or False, not {value!r}.")
    return value


def validate_text(parameter_name: str, text: Any, max_length: float = math.inf) -> str:
    if not isinstance(text, str):
        raise SaiInvalidRequestError(f"{parameter_name} must be a string, not {type(text).__name__}.")
    if not text.strip():
        raise SaiInvalidRequestError(f"{parameter_name} is empty.")
    if len(text) > max_length:
        raise SaiInvalidRequestError(
            f"{parameter_name} has {len(text):,} characters; Sai accepts at most {max_length:,}."
        )
    return validate_unicode(parameter_name, text)


def validate_unicode(parameter_name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SaiInvalidRequestError(f"{parameter_name} is not valid Unicode text.") from None
    return text


def validate_size(parameter_name: str, value: Any) -> int:
    """Convert an int or a string such as "250 MB" to a number of bytes."""
    from pydantic import ByteSize, TypeAdapter

    with contextlib.suppress(ValueError, OverflowError):
        size = value if type(value) is int else TypeAdapter(ByteSize).validate_python(value)
        if 0 < size < 2**53 and not isinstance(value, bool):
            return int(size)
    raise SaiInvalidRequestError(
        f"{parameter_name} must be a number of bytes, or a string such as '250 MB', not {value!r}."
    )


def validate_input_names(inputs: Any, parameter_name: str = "inputs") -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        raise SaiInvalidRequestError(
            f"{parameter_name} must be a dict of names and values, not {type(inputs).__name__}."
        )
    for name in inputs:
        if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
            raise SaiInvalidRequestError(
                f"The input name {name!r} must be letters, digits and underscores, with no leading digit."
            )
    return inputs


def validate_input(name: str, value: Any) -> InputValue:
    if type(value) is str:
        return validate_unicode(f"The input {name!r}", value)
    if isinstance(value, enum.Enum):
        return validate_input(name, value.value)
    value = unwrap_numpy_scalar(value)
    if is_missing(value) or not isinstance(value, INPUT_TYPES):
        description = repr(value) if is_missing(value) else f"a {type(value).__name__}"
        raise SaiInvalidRequestError(
            f"The input {name!r} is {description}; Sai accepts a string, number, boolean or date."
        )
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, str | uuid.UUID):
        return validate_unicode(f"The input {name!r}", str(value))
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        # Sai parses numbers as doubles, which would round a long account number.
        return int(value) if abs(int(value)) < 2**53 else str(value)
    if isinstance(value, decimal.Decimal) or "e" in repr(float(value)):
        return DecimalString.from_number(f"The input {name!r}", value)
    return float(value)


class DecimalString(str):
    """A number without an exponent, because the agent may type ``1.2E+3`` verbatim. Zero is falsy."""

    @classmethod
    def from_number(cls, parameter_name: str, number: Any) -> DecimalString:
        exact = number if isinstance(number, decimal.Decimal) else decimal.Decimal(repr(float(number)))
        if abs(exact.adjusted()) > MAX_DIGITS:
            raise SaiInvalidRequestError(f"{parameter_name} is a number with more than {MAX_DIGITS} digits.")
        return cls(f"{exact:f}")

    def __bool__(self) -> bool:
        return bool(decimal.Decimal(self))


def validate_inputs(inputs: Any) -> dict[str, InputValue]:
    named_values = validate_input_names({} if inputs is None else inputs)
    return {name: validate_input(name, value) for name, value in named_values.items()}
