"""
Share a session's secrets between the tasks that use the session, so that each of them redacts all.

Each machine has one Variable, which only the holder of its lock writes. The format version is in its key.
"""

import contextlib
import hmac
import json
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from airflow_provider_sai.client.errors import TRANSIENT_ERRORS, SaiError, SaiUnavailableError
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution.redaction import (
    UNKNOWN_SECRET_LOCATION,
    build_encrypted_locations,
    resolve_secrets,
)
from airflow_provider_sai.execution.settings import MessageRequest
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.secrets import Secrets, decrypt_value, encrypt_value
from airflow_provider_sai.utils.stored import StoredModel, hash_name

KEY_PREFIX = "sai/v1/secrets/"
#: Beyond these limits, the least recently used are evicted. Tasks that send the same secrets share one set.
MAX_SECRET_SETS, MAX_SESSIONS = 500, 5000
_RECENT_SESSION_COUNT = 10


class SecretSet(StoredModel):
    """The secrets of one message."""

    #: The explicit secrets and those inferred from an input's name, encrypted with the API key.
    encrypted: str
    #: Hashes of session ids, oldest first.
    sessions: list[str] = []
    #: ``ExecutionState.id`` of each task that has posted it to a session that Sai has not identified yet.
    pending_senders: list[str] = []
    #: A turn that echoes the secrets, and their locations in it, for a reader that has another API key.
    turn_id: str | None = None
    secret_locations: Annotated[list[str], Field(alias="masks")] = []
    output_secret_locations: Annotated[list[str], Field(alias="output_masks")] = []

    def is_in_session(self, session_id: str | None) -> bool:
        """A pending message can be in any session."""
        return bool(self.pending_senders or (session_id and hash_session_id(session_id) in self.sessions))

    def decrypt(self, api_key: str) -> Secrets | None:
        value = decrypt_value(self.encrypted, api_key)
        return Secrets(*map(frozenset, value)) if value else None


class MachineSecrets(StoredModel):
    #: By a keyed hash of their secrets, least recently used first.
    secret_sets: dict[str, SecretSet] = {}

    def add(self, secrets: Secrets, api_key: str, session_id: str | None, sender_id: str) -> SecretSet:
        explicit = {secret.strip() for secret in secrets.explicit}
        value = [sorted(explicit), sorted({secret.strip() for secret in secrets.inferred} - explicit)]
        set_id = hmac.new(api_key.encode(), json.dumps(value).encode(), "sha256").hexdigest()[:16]
        secret_set = self.secret_sets.pop(set_id, None) or SecretSet(encrypted=encrypt_value(value, api_key))
        if session_id is None and sender_id not in secret_set.pending_senders:
            secret_set.pending_senders = [*secret_set.pending_senders, sender_id][-MAX_SECRET_SETS:]
        elif session_id is not None:
            secret_set.pending_senders = [other for other in secret_set.pending_senders if other != sender_id]
            session_hash = hash_session_id(session_id)
            secret_set.sessions = [*(s for s in secret_set.sessions if s != session_hash), session_hash]
        self.secret_sets[set_id] = secret_set
        self._evict_oldest()
        return secret_set

    def mark_used(self, session_id: str) -> None:
        """Protect a session's secrets from eviction. Recent entries keep their position, to save a write."""
        session_hash = hash_session_id(session_id)
        for set_id in list(self.secret_sets)[: -MAX_SECRET_SETS // 2]:
            if session_hash in self.secret_sets[set_id].sessions:
                self.secret_sets[set_id] = self.secret_sets.pop(set_id)
        for secret_set in self.secret_sets.values():
            if session_hash in secret_set.sessions[:-_RECENT_SESSION_COUNT]:
                secret_set.sessions.remove(session_hash)
                secret_set.sessions.append(session_hash)

    def _evict_oldest(self) -> None:
        self.secret_sets = dict(list(self.secret_sets.items())[-MAX_SECRET_SETS:])
        # From the largest set, so that a batch with one password does not evict the sessions of other work.
        if sum(len(secret_set.sessions) for secret_set in self.secret_sets.values()) > MAX_SESSIONS:
            del max(self.secret_sets.values(), key=lambda secret_set: len(secret_set.sessions)).sessions[0]


def build_secrets_key(machine_id: str) -> str:
    return KEY_PREFIX + hash_name(machine_id)


def hash_session_id(session_id: str) -> str:
    return hash_name(session_id)[:10]


async def share_session_secrets(task_try: TaskTry, request: MessageRequest) -> None:
    """
    Before a POST, store the secrets of ``request``, and add those of its session to the task's locations.

    The latter stay out of ``request``, where they would make different inputs match as the same work.
    """
    state, api_key = task_try.state, task_try.client.api_key
    if _is_in_own_session(task_try) and not request.secrets.all:
        return
    key = build_secrets_key(task_try.machine_id)
    stored = await _read_secrets(task_try, key)
    if not (stored.secret_sets or request.secrets.all):
        return
    updated = stored.model_copy(deep=True)
    session_id = task_try.submission.session_id or await _find_current_session(task_try)
    if not (_is_in_own_session(task_try) or state.has_session_secrets):
        secret_sets = [item for item in stored.secret_sets.values() if item.is_in_session(session_id)]
        _add_locations(task_try, filter(None, (item.decrypt(api_key) for item in secret_sets)))
    if session_id:
        updated.mark_used(session_id)
    if request.secrets.all:
        updated.add(request.secrets, api_key, session_id, state.id)
    await _write_if_changed(task_try, key, stored, updated)


async def merge_session_secrets(task_try: TaskTry, own_secrets: Secrets | None = None) -> None:
    """
    Add the secrets of the turn's session to the task's locations, unless they are there already.

    After a transient error the turn counts as unread, so that the task waits and reports none of its text.

    :param own_secrets: Those of the task's message. By default they are found in the turn.
    """
    state, turn, api_key = task_try.state, task_try.observation.turn, task_try.client.api_key
    if state.has_session_secrets or state.secret_locations is None:
        return
    own_locations = [location for location in state.secret_locations if location != UNKNOWN_SECRET_LOCATION]
    state.secret_locations = [*own_locations, UNKNOWN_SECRET_LOCATION]
    if turn and own_secrets is None:
        explicit = frozenset(resolve_secrets(turn, state.output_secret_locations, api_key)[0])
        own_secrets = Secrets(explicit, frozenset(resolve_secrets(turn, own_locations, api_key)[0]))
    own = own_secrets or Secrets()
    try:
        secret_sets = await _synchronize_store(task_try, own, own_locations)
        if secret_sets and not task_try.submission.session_id:
            # Sai identifies the session on delivery. An undelivered turn can't repeat its secrets.
            if not (turn and turn.ended):
                return
            secret_sets = secret_sets if turn.status == "succeeded" else []
        shared = [item.decrypt(api_key) or await _recover_from_turn(task_try, item) for item in secret_sets]
    except (StoreError, *TRANSIENT_ERRORS) as error:
        read_error = SaiUnavailableError(f"The secrets of the turn's session can't be read. {error}")
        task_try.observation.turn, task_try.observation.read_error = None, read_error
        return
    if None not in shared:
        state.secret_locations = own_locations
    # Before a follow-up, the task's own locations already cover the session's secrets.
    new = (s for s in shared if s and not (s.explicit <= own.explicit and s.inferred <= own.all))
    _add_locations(task_try, new)
    # The turn history has a digest of the locations.
    task_try.submission.is_in_history = False


def _add_locations(task_try: TaskTry, session_secrets: Iterable[Secrets]) -> None:
    state, api_key = task_try.state, task_try.client.api_key
    explicit, inferred = set[str](), set[str]()
    for secrets in session_secrets:
        explicit |= secrets.explicit
        inferred |= secrets.inferred
    added_locations = build_encrypted_locations(explicit | inferred, api_key)
    state.secret_locations = [*(state.secret_locations or []), *added_locations]
    added_locations = build_encrypted_locations(explicit, api_key)
    state.output_secret_locations = [*state.output_secret_locations, *added_locations]
    state.has_session_secrets = True
    task_try.add_secrets(explicit | inferred)


async def _synchronize_store(
    task_try: TaskTry, own_secrets: Secrets, own_locations: list[str]
) -> list[SecretSet]:
    """Store the session and the turn of this task's own secrets, and return the secrets of other tasks."""
    state, submission = task_try.state, task_try.submission
    is_sender = own_secrets.all and state.owns_turn and submission.machine_id
    if _is_in_own_session(task_try) and not is_sender:
        return []
    machine_id = submission.machine_id
    keys = [build_secrets_key(machine_id)] if machine_id else await task_try.store.list_keys(KEY_PREFIX)
    machines = [await _read_secrets(task_try, key) for key in keys]
    own_set = None
    if is_sender:
        stored = machines[0].model_copy(deep=True)
        own_set = machines[0].add(own_secrets, task_try.client.api_key, submission.session_id, state.id)
        if own_set.turn_id is None:
            own_set.turn_id, own_set.secret_locations = submission.turn_id, own_locations
            own_set.output_secret_locations = state.output_secret_locations
        await _write_if_changed(task_try, keys[0], stored, machines[0])
    if _is_in_own_session(task_try):
        return []
    others = [item for machine in machines for item in machine.secret_sets.values() if item is not own_set]
    return [item for item in others if not submission.session_id or item.is_in_session(submission.session_id)]


async def _find_current_session(task_try: TaskTry) -> str | None:
    """Return the session that a message without one will go to. The POST's response overrides it."""
    with contextlib.suppress(SaiError):
        sessions = await task_try.call(task_try.client.list_sessions, task_try.machine_id)
        return next((session.session_id for session in sessions if session.active), None)
    return None


def _is_in_own_session(task_try: TaskTry) -> bool:
    session_id = task_try.submission.session_id
    return session_id is not None and session_id == task_try.state.own_session_id


async def _recover_from_turn(task_try: TaskTry, secret_set: SecretSet) -> Secrets | None:
    """Find secrets that were encrypted with another API key. Return None if Sai does not echo them all."""
    if secret_set.turn_id is None:
        return None
    try:
        turn = await task_try.call(task_try.client.get_turn, secret_set.turn_id)
    except TRANSIENT_ERRORS:
        raise
    except SaiError:
        return None
    secrets, is_complete = resolve_secrets(turn, secret_set.secret_locations, task_try.client.api_key)
    explicit, _ = resolve_secrets(turn, secret_set.output_secret_locations, task_try.client.api_key)
    return Secrets(frozenset(explicit), frozenset(secrets)) if is_complete else None


async def _read_secrets(task_try: TaskTry, key: str) -> MachineSecrets:
    return await task_try.store.read_if_listed(key, MachineSecrets) or MachineSecrets()


async def _write_if_changed(
    task_try: TaskTry, key: str, stored: MachineSecrets, updated: MachineSecrets
) -> None:
    # Compared as JSON, because the order of the sets is significant.
    if updated.model_dump_json() != stored.model_dump_json():
        description = "Encrypted secrets of one Sai machine's sessions. Later tasks in a session redact them."
        await task_try.store.write(key, updated, description)
