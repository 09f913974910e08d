"""Start harmless turns on one machine, and track them so that all are aborted on exit."""

import asyncio
import dataclasses
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from airflow_provider_sai.client.client import ClientContext, SaiClient, call_with_retries
from airflow_provider_sai.client.errors import SaiError, SaiNotFoundError, SaiUnavailableError
from airflow_provider_sai.client.message import Message
from airflow_provider_sai.client.models import Approval, Sent, Turn
from airflow_provider_sai.coordination.abort import abort_turn
from airflow_provider_sai.coordination.events import TurnTriggerArgs

SAFETY_INSTRUCTION = "This is a test of the API. Open nothing and change nothing."
RETRY_TIMEOUT_SECONDS = 20
TURN_TIMEOUT_SECONDS = 600


class Probe:
    """The API calls that the smoke checks share, for one ``machine_id``."""

    def __init__(self, client: SaiClient, machine_id: str, poll_interval: float) -> None:
        self.client, self.machine_id, self.poll_interval = client, machine_id, poll_interval
        self.client_context = ClientContext("sai_default", client, logging.getLogger(__name__))
        self._turn_ids: list[str] = []
        self._unacknowledged_message: Message | None = None

    async def call_endpoint[T](self, endpoint: Callable[..., Awaitable[T]], *args: Any) -> T:
        return await call_with_retries(lambda: endpoint(*args), RETRY_TIMEOUT_SECONDS)

    async def create_session(self) -> str | None:
        """Return the new session's id, or None on a free-plan machine that has no session yet."""
        try:
            return await self.call_endpoint(self.client.new_session, self.machine_id)
        except SaiNotFoundError:
            return None

    def build_message(
        self, session_id: str | None, text: str = "Reply with the word OK.", **fields: Any
    ) -> Message:
        message = Message(
            template=f"{{{{rules}}}} {text}",
            inputs={"rules": SAFETY_INSTRUCTION, **fields.pop("inputs", {})},
            idempotency_key=f"airflow-smoke-{uuid.uuid4().hex}",
            machine_id=self.machine_id,
            session_id=session_id,
        )
        return dataclasses.replace(message, **fields)

    async def send_message(self, message: Message) -> Sent:
        self._unacknowledged_message = message
        try:
            response = await self.call_endpoint(self.client.send_message, message)
        except SaiError as error:
            # A rejected message started no turn, and aborts are rate-limited.
            self._unacknowledged_message = message if isinstance(error, SaiUnavailableError) else None
            raise
        self._unacknowledged_message = None
        if response.turn_id is None or response.queued:
            raise SaiError(f"POST /message did not start a new turn. {response.reply or ''}")
        if response.turn_id not in self._turn_ids:
            self._turn_ids.append(response.turn_id)
        return response

    async def wait_for_turn(
        self, response: Sent, until: Callable[[Turn], object] = lambda turn: False
    ) -> Turn:
        """Poll the turn until it has ended or ``until(turn)`` is true, and return it."""
        deadline = time.time() + TURN_TIMEOUT_SECONDS
        while True:
            turn = await self.call_endpoint(self.client.get_turn, response.turn_id)
            if turn.ended or until(turn):
                return turn
            if turn.status == "needs_input" or time.time() > deadline:
                raise SaiError(f"Turn {turn.turn_id} needs input or timed out: status={turn.status!r}.")
            await asyncio.sleep(self.poll_interval)

    async def get_pending_approval(self, turn: Turn) -> Approval | None:
        if turn.ended:
            return None
        return (await self.call_endpoint(self.client.get_events, turn.session_id)).approval

    async def abort_turn(self, turn_id: str) -> bool:
        """Abort the turn if it is running. Return True if it is no longer running."""
        if not (await self.call_endpoint(self.client.get_turn, turn_id)).working:
            return True
        await abort_turn(
            self.client_context,
            TurnTriggerArgs(turn_id=turn_id, is_owned=True, poll_interval=self.poll_interval),
        )
        return not (await self.call_endpoint(self.client.get_turn, turn_id)).working

    async def abort_all_turns(self) -> list[str]:
        """Abort every turn that was started. Return the turns and sessions that may still be running."""
        not_aborted = []
        for turn_id in self._turn_ids:
            try:
                if not await self.abort_turn(turn_id):
                    not_aborted.append(f"turn {turn_id}")
            except SaiError:
                not_aborted.append(f"turn {turn_id}")
        if self._unacknowledged_message and (session_id := self._unacknowledged_message.session_id):
            try:
                await self.client.abort(session_id)
            except SaiError:
                not_aborted.append(f"session {session_id}")
        return not_aborted
