"""
Redact a message's secrets from Sai's responses.

Only the submitting worker knows the secrets. It stores each secret's *location* in the message, and other
processes read the secret at that location in the turn, which echoes the message. A secret that Sai does not
echo, such as one in ``success_criteria``, is stored encrypted with the API key.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

from pydantic import BaseModel

from airflow_provider_sai.client.message import Message
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.utils.secrets import (
    REDACTED,
    Secrets,
    TextRedactor,
    decrypt_value,
    encrypt_value,
    find_used_secrets,
)

# An input name can't start with these characters.
_TEMPLATE_NAME, _ENCRYPTED_PREFIX = "@", "!"
#: A location that never resolves, so that the turn's text is withheld.
UNKNOWN_SECRET_LOCATION = "?"
# These fields contain no free text, and redacting them would corrupt a turn.
_CODE_FIELDS = frozenset(
    {
        "turn_id",
        "session_id",
        "machine_id",
        "approval_id",
        "approval_type",
        "status",
        "reason_code",
        "error_code",
    }
)


def get_message_texts(message: Message | Turn) -> dict[str, str]:
    """Return the texts that a secret location can refer to, by name."""
    texts = {
        name: str(value) for name, value in (message.inputs or {}).items() if not isinstance(value, bool)
    }
    return texts if message.template is None else texts | {_TEMPLATE_NAME: message.template}


def find_turn_secrets(
    turn: Turn, masked_values: Iterable[str], is_sensitive: Callable[[str], bool]
) -> Secrets:
    """Find the secrets of a turn without stored locations, from masked values and sensitive input names."""
    texts = get_message_texts(turn)
    inferred = frozenset(text for name, text in texts.items() if is_sensitive(name))
    return Secrets(find_used_secrets(texts.values(), masked_values), inferred)


def locate_secrets(message: Message | Turn, secrets: Collection[str], api_key: str) -> list[str]:
    """Return ``name`` for a whole input, ``name:start:end`` for a substring, and ``!...`` otherwise."""
    redactor, locations, located_secrets = TextRedactor(secrets, whole_words=True), [], set()
    for name, text in get_message_texts(message).items():
        for start, end in redactor.find_spans(text):
            locations.append(name if text[start:end] == text.strip() else f"{name}:{start}:{end}")
            located_secrets.add(text[start:end])
    return locations + build_encrypted_locations(redactor.secrets - located_secrets, api_key)


def build_encrypted_locations(secrets: Collection[str], api_key: str) -> list[str]:
    return [_ENCRYPTED_PREFIX + encrypt_value(sorted(secrets), api_key)] if secrets else []


def resolve_secrets(turn: Turn, locations: Sequence[str], api_key: str) -> tuple[set[str], bool]:
    """Return the secrets at ``locations``, and whether every location was resolved."""
    texts, secrets, resolved_count = get_message_texts(turn), set[str](), 0
    for location in locations:
        name, *span = location.split(":")
        if location.startswith(_ENCRYPTED_PREFIX):
            decrypted = decrypt_value(location.removeprefix(_ENCRYPTED_PREFIX), api_key) or ()
            secrets.update(decrypted)
            resolved_count += bool(decrypted)
        elif name in texts:
            secrets.add(texts[name][slice(*map(int, span)) if span else slice(None)])
            resolved_count += 1
    return secrets, resolved_count == len(locations)


def decrypt_secrets(locations: Sequence[str], api_key: str) -> frozenset[str]:
    """Return only the secrets that are stored encrypted in ``locations``."""
    empty_turn = Turn.model_validate({"turn_id": "", "status": ""})
    return frozenset(resolve_secrets(empty_turn, locations, api_key)[0])


class TurnRedactor:
    """
    Replaces a turn's secrets with ``***`` in text, JSON and models.

    :param known_secrets: Secrets to redact in addition to those at ``locations``.
    :param redact: Airflow's masker, which is also applied to all text.
    """

    def __init__(
        self,
        turn: Turn | None,
        locations: Sequence[str],
        api_key: str,
        known_secrets: Iterable[str] = (),
        redact: Callable[[str], str] | None = None,
    ) -> None:
        # is_complete is False if Sai did not echo a secret or the API key has changed. Withhold text then.
        self.secrets, self.is_complete = resolve_secrets(turn, locations, api_key) if turn else (set(), False)
        self.text_redactor = TextRedactor({*self.secrets, *known_secrets})
        self._redact = redact

    def __call__[T](self, value: T) -> T:
        return cast("T", self._redact_value(value)) if self.text_redactor.secrets or self._redact else value

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._redact(self.text_redactor(value)) if self._redact else self.text_redactor(value)
        if isinstance(value, list):
            return [self._redact_value(item) for item in value]
        if isinstance(value, dict):
            return {self._redact_value(key): self._redact_value(item) for key, item in value.items()}
        if isinstance(value, BaseModel):
            # Numeric fields are skipped, so that a PIN does not match a score or a token count.
            redacted_fields = {
                name: self._redact_value(item)
                for name, item in value
                if name == "output" or not (name in _CODE_FIELDS or isinstance(item, int | float))
            }
            return value.model_copy(update=redacted_fields)
        return REDACTED if type(value) in (int, float) and str(value) in self.text_redactor.secrets else value
