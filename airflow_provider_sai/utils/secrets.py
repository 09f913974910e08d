"""Detect secrets, redact them in any encoding, and encrypt them for storage."""

import base64
import functools
import hashlib
import html.entities
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "***"
#: A shorter secret, such as a PIN, also occurs by chance inside other words and numbers.
MIN_DISTINCT_LENGTH = 5

# An escape character can itself be escaped, as in HTML inside JSON, or JSON inside a URL.
_PERCENT = "%(?:25)*"
_BACKSLASH = rf"(?:\\|{_PERCENT}5[cC])"
_AMPERSAND = rf"(?:&|{_BACKSLASH}+u0026|{_PERCENT}26)(?:amp(?:;|{_PERCENT}3[bB]))*"
_SEMICOLON = f"(?:;|{_PERCENT}3[bB])"
_HASH = f"(?:#|{_PERCENT}23)"
_LETTER_ESCAPES = {"\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r", "\0": "0"}


class TextRedactor:
    """
    Replaces each secret with ``***``: whole or trimmed, plain or escaped for JSON, JavaScript, HTML or a URL.

    :param whole_words: Do not redact a short secret inside a longer word or number.
    """

    def __init__(self, secrets: Iterable[str] = (), *, whole_words: bool = False) -> None:
        self.secrets = {secret.strip() for secret in secrets} - {""}
        self._whole_words = whole_words

    def __call__(self, text: str) -> str:
        parts, start = [], 0
        for span_start, end in self.find_spans(text):
            parts.append(text[start:span_start])
            start = end
        return REDACTED.join([*parts, text[start:]])

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the spans that contain a secret, in order. Overlapping spans are merged."""
        if not self.secrets:
            return []
        text = text.encode(errors="replace").decode()
        spans: list[tuple[int, int]] = []
        matches = (match for pattern in self._patterns for match in pattern.finditer(text))
        for start, end in sorted(match.span() for match in matches):
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            elif not (self._whole_words and _is_inside_word(text, start, end)):
                spans.append((start, end))
        return spans

    @functools.cached_property
    def _patterns(self) -> list[Any]:
        # RE2 runs in linear time on untrusted text. The import is lazy, because most tasks have no secret.
        import re2

        options = re2.Options()
        options.longest_match, options.never_capture, options.log_errors = True, True, False
        options.max_mem = 1 << 28
        return [re2.compile(_build_secret_pattern(secret), options) for secret in self.secrets]


def _build_secret_pattern(secret: str) -> str:
    """A long secret, such as a private key, is matched by its prefix and suffix, so that RE2 compiles it."""
    parts = [secret] if len(secret) <= 256 else [secret[:128], secret[-128:]]
    return "(?s:.*)".join("".join(map(_build_character_pattern, part)) for part in parts)


def _is_inside_word(text: str, start: int, end: int) -> bool:
    is_adjacent_to_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
    return end - start < MIN_DISTINCT_LENGTH and is_adjacent_to_word


@functools.lru_cache(maxsize=1024)
def _build_character_pattern(character: str) -> str:
    """Return a pattern that matches each encoding of ``character``."""
    code = ord(character)
    code_units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [f"{_BACKSLASH}+".join(f"u(?i:{unit})" for unit in code_units), rf"u\{{0*(?i:{code:x})\}}"]
    escapes += [f"x(?i:{code:02x})"] if code < 256 else [f"U(?i:{code:08x})"]
    escapes += [_LETTER_ESCAPES[character]] if character in _LETTER_ESCAPES else []
    entities = [f"{_HASH}0*{code}", f"{_HASH}(?i:x0*{code:x})", *_get_entity_names().get(character, ())]
    encodings = [
        rf"\x{{{code:x}}}",
        f"{_BACKSLASH}+(?:{'|'.join(escapes)})",
        f"{_AMPERSAND}(?:{'|'.join(entities)}){_SEMICOLON}",
        "".join(f"{_PERCENT}(?i:{byte:02x})" for byte in character.encode(errors="surrogatepass")),
        *([rf"(?:\+|{_PERCENT}2[bB])"] if character == " " else []),
    ]
    # A quote or a slash can be preceded by backslashes.
    return f"{'' if character.isalnum() else f'{_BACKSLASH}*'}(?:{'|'.join(encodings)})"


@functools.cache
def _get_entity_names() -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, text in html.entities.html5.items():
        if name.endswith(";"):
            names.setdefault(text, []).append(name[:-1])
    return names


@dataclass(frozen=True, repr=False)
class Secrets:
    """The secrets in one message."""

    #: Entries of ``secret_inputs`` and values that Airflow masks. These are also redacted from the output.
    explicit: frozenset[str] = frozenset()
    #: Inputs that only have a sensitive name, which is too weak a signal to modify the output.
    inferred: frozenset[str] = frozenset()

    @property
    def all(self) -> frozenset[str]:
        return self.explicit | self.inferred


def find_used_secrets(texts: Iterable[str], masked_values: Iterable[str]) -> frozenset[str]:
    """Return the ``masked_values`` that occur in ``texts``: whole, trimmed or as part of a URL."""
    text, trimmed = "\0".join(texts), {value.strip() for value in masked_values} - {""}
    return frozenset(
        value
        for value in trimmed
        for raw in [value.encode(errors="replace")]
        if any(form in text for form in (value, quote(raw), quote(raw, safe=""), quote_plus(raw)))
    )


def encrypt_value(value: Any, api_key: str) -> str:
    """Return a token that can be decrypted only with the same Sai API key."""
    return str(_build_cipher(api_key).encrypt(json.dumps(value).encode()).decode())


def decrypt_value(token: str, api_key: str) -> Any:
    """Return None if ``token`` was encrypted with another API key."""
    from cryptography.fernet import InvalidToken

    try:
        return json.loads(_build_cipher(api_key).decrypt(token))
    except InvalidToken:
        return None


def _build_cipher(api_key: str) -> Any:
    from cryptography.fernet import Fernet  # Lazy, because few tasks need it.

    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"sai masks {api_key}".encode()).digest()))
