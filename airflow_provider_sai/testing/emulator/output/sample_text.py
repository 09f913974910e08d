"""Generate strings that satisfy a schema's ``format``, ``pattern`` and length limits."""

import re
from collections.abc import Iterator
from functools import lru_cache
from string import ascii_letters, digits, punctuation
from typing import Any

from ..state.disk import SAMPLE_PATH
from .keywords import compile_pattern

MAX_STRING_LENGTH = 10_000
_FORMATS = {
    "date": "2026-09-{day:02}",
    "date-time": "2026-09-{day:02}T09:30:00Z",
    "time": "09:{day:02}:00Z",
    "duration": "PT{ordinal}M",
    "email": "sample{ordinal}@example.com",
    "hostname": "host{ordinal}.example.com",
    "uri": "https://example.com/{ordinal}",
    "uri-reference": "/{ordinal}",
    "uuid": "00000000-0000-4000-8000-{ordinal:012}",
    "ipv4": "192.0.2.{day}",
    "ipv6": "2001:db8::{day}",
}
_ALPHABET = digits[1:] + "0" + ascii_letters + punctuation + " "
_QUANTIFIER_BOUNDS = {"*": "0,", "+": "1,", "?": "0,1"}
# RE2 has already validated the pattern, so this only tokenizes it.
_TOKEN = re.compile(
    r"""
      (?P<flags> \(\?[a-zA-Z-]*\) )
    | (?P<open> \( (?: \?P?<\w+> | \?[a-zA-Z-]*: )? )
    | (?P<close> \) )
    | (?P<bar> \| )
    | (?P<repeat> (?: [*+?] | \{\d+,?\d*\} ) \?? )
    | (?P<quoted> \\Q .*? (?: \\E | $ ) )
    | (?P<character>
        \[ \^? \]? (?: \[:\^?\w+:\] | \\. | [^\]] )* \]
        | \\[pPx]\{.*?\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\. | .
      )
    """,
    re.VERBOSE | re.DOTALL,
)


def generate_string(schema: dict[str, Any], name: str, ordinal: int) -> str:
    if "full path of this file" in str(schema.get("description")):
        return SAMPLE_PATH
    min_length, max_length = int(schema.get("minLength", 0)), schema.get("maxLength")
    formatted_samples = {
        key: template.format(ordinal=ordinal, day=(ordinal - 1) % 28 + 1)
        for key, template in _FORMATS.items()
    }
    label = f"sample {name} {ordinal}"
    # Truncate from the left, so that ``ordinal`` keeps array items distinct.
    truncated_label = label[max(0, len(label) - int(max_length)) :] if max_length is not None else label
    preferred = formatted_samples.get(schema.get("format", ""), truncated_label.ljust(min_length, "x"))
    if "pattern" not in schema:
        return preferred
    pattern = compile_pattern(schema["pattern"])
    # Prefer valid dates to generated digits, which could produce month 13.
    for text in _generate_candidates(
        [preferred, *formatted_samples.values()], schema["pattern"], min_length, ordinal
    ):
        if (
            len(text) >= min_length
            and (max_length is None or len(text) <= max_length)
            and pattern.search(text)
        ):
            return text
    return preferred


def _generate_candidates(predefined: list[str], pattern: str, min_length: int, ordinal: int) -> Iterator[str]:
    yield from predefined
    yield predefined[1][: len("2026-09")]
    for target_repeat_count in (3, 1, 0, *range(2, min(min_length, 64)), min_length):
        text = _expand_pattern(_TOKEN.finditer(pattern), target_repeat_count, ordinal)
        yield from (text, text.ljust(min_length, "x"))


def _expand_pattern(tokens: Iterator[re.Match[str]], target_repeat_count: int, ordinal: int) -> str:
    """Return a match for ``tokens`` up to the end of the current group, using its first alternative."""
    branches: list[list[str]] = [[""]]
    for token in tokens:
        fragments = branches[-1]
        match token.lastgroup:
            case "open":
                fragments.append(_expand_pattern(tokens, target_repeat_count, ordinal))
            case "close":
                break
            case "bar":
                branches.append([""])
            case "repeat":
                bounds = _QUANTIFIER_BOUNDS.get(token[0][0], token[0].strip("{}?")).split(",")
                repeat_count = min(
                    max(target_repeat_count, int(bounds[0])), int(bounds[-1] or MAX_STRING_LENGTH)
                )
                fragments[-1] = (fragments[-1] * repeat_count)[:MAX_STRING_LENGTH]
            case "quoted":
                fragments += token[0][2:].removesuffix(r"\E")
            case "character":
                allowed = _get_matching_characters(token[0])
                fragments.append(allowed[(ordinal - 1) % len(allowed)] if allowed else "")
    return "".join(branches[0])


@lru_cache(maxsize=256)
def _get_matching_characters(atom: str) -> list[str]:
    """Return characters that RE2 matches with ``atom``: a literal, escape or class. Empty for an anchor."""
    pattern = compile_pattern(atom)
    common_characters = [
        character for character in dict.fromkeys(_ALPHABET + atom) if pattern.fullmatch(character)
    ]
    if common_characters or pattern.fullmatch("") or atom == r"\b":
        return common_characters
    match = pattern.search("".join(map(chr, range(0xD800))))
    return [match[0]] if match else []
