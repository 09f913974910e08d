"""The hook, which calls Sai's API through an Airflow connection."""

import asyncio
import functools
import os
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate

from airflow.sdk import BaseHook, ObjectStoragePath

from airflow_provider_sai._airflow import database, runtime
from airflow_provider_sai.client.client import SaiClient, call_with_retries
from airflow_provider_sai.client.errors import (
    SaiAuthError,
    SaiConfigError,
    SaiError,
    SaiInvalidRequestError,
    SaiUnavailableError,
)
from airflow_provider_sai.client.message import (
    Criteria,
    CriteriaSource,
    Message,
    build_structured_template,
    list_criteria,
    split_at_inputs,
    validate_criteria,
    validate_idempotency_key,
    validate_inputs_used,
    validate_placeholders,
    validate_thinking_level,
)
from airflow_provider_sai.client.models import (
    Aborted,
    Account,
    Approved,
    Judgement,
    LiveScreen,
    Machine,
    Response,
    Sent,
    Upload,
)
from airflow_provider_sai.client.settings import ConnectionSettings
from airflow_provider_sai.client.values import split_ids, validate_flag, validate_inputs, validate_text
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.receipts import mark_released, read_receipt, try_write_answer
from airflow_provider_sai.coordination.store import CoordinationStore
from airflow_provider_sai.downloads.paths import DEFAULT_MAX_BYTES
from airflow_provider_sai.downloads.storage import CopiedFile
from airflow_provider_sai.schema import SchemaSource, build_output_schema
from airflow_provider_sai.utils.concurrency import get_shared, run_in_background
from airflow_provider_sai.utils.secrets import TextRedactor, find_used_secrets

MAX_JUDGED_TURNS = 20


def _add_retries[**P, T](
    endpoint: Callable[Concatenate[SaiClient, P], Awaitable[T]],
) -> Callable[Concatenate[SaiHook, P], Coroutine[Any, Any, T]]:
    @functools.wraps(endpoint)
    async def call_endpoint(hook: SaiHook, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call_with_retries(lambda: endpoint(hook.client, *args, **kwargs), hook.retry_for)

    return call_endpoint


def _make_blocking[**P, T](
    method: Callable[Concatenate[SaiHook, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SaiHook, P], T]:
    def call_method(hook: SaiHook, /, *args: P.args, **kwargs: P.kwargs) -> T:
        future = run_in_background(method(hook, *args, **kwargs))
        try:
            return future.result()
        finally:
            future.cancel()  # After a timeout or Ctrl-C, no further request may be sent.

    return functools.update_wrapper(call_method, method)


class SaiHook(BaseHook):
    """
    Calls Sai's API. Each method has an async variant with the prefix ``a``, such as :meth:`aget_turn`.

    The hook only sends requests. To wait for a turn, abort it with its task and run it at most once, use
    :class:`~airflow_provider_sai.SaiStructuredTaskOperator`.

    :param sai_conn_id: A connection of type ``sai``.
    :param retry_for: Seconds for which a request is retried on HTTP 5xx, 429 and connection errors. If Sai
        requests a longer delay, the error is raised immediately.
    """

    conn_name_attr = "sai_conn_id"
    default_conn_name = "sai_default"
    conn_type = "sai"
    hook_name = "Sai"

    def __init__(self, sai_conn_id: str = default_conn_name, *, retry_for: float = 120) -> None:
        super().__init__()
        self.sai_conn_id = sai_conn_id
        self.retry_for = retry_for
        self.client = SaiClient(lambda: asyncio.to_thread(self._read_settings), _count_rate_limit)

    def get_conn(self) -> SaiClient:
        """Return the async client, which makes one request for each call and never retries."""
        return self.client

    async def asend_message(
        self,
        message: str,
        *,
        inputs: Mapping[str, Any] | None = None,
        output_schema: SchemaSource | None = None,
        success_criteria: CriteriaSource | None = None,
        idempotency_key: str | None = None,
        machine_id: str | None = None,
        session_id: str | None = None,
        model: str | None = None,
        thinking_level: str | None = None,
        autonomous: bool | None = None,
        record_trajectory: bool = False,
        attachments: Sequence[Upload] = (),
    ) -> Sent:
        """
        Start a turn without waiting for it. Rate limit: 600/hour, or 60/hour on a free plan.

        :param idempotency_key: By default one is generated, so that this call's retries start only one turn.
        """
        values = validate_inputs(inputs)
        parts = split_at_inputs(validate_text("message", message), values)
        validate_placeholders(parts, values)
        validate_inputs_used(values, set(parts[1::2]))
        has_options = output_schema is not None or success_criteria is not None
        template, values = build_structured_template(parts, values, has_options=has_options)
        if machine_id is None and session_id is None:
            machine_id = next(iter(split_ids((await self.client.get_settings()).extras.machine_id)), None)
        request = Message(
            template=template,
            inputs=values,
            schema=None if output_schema is None else build_output_schema(output_schema).json,
            criteria=None if success_criteria is None else validate_criteria(success_criteria),
            idempotency_key=_resolve_idempotency_key(idempotency_key),
            machine_id=machine_id,
            session_id=session_id,
            model=model,
            thinking_level=None if thinking_level is None else validate_thinking_level(thinking_level),
            autonomous=None if autonomous is None else validate_flag("autonomous", autonomous),
            record_trajectory=record_trajectory,
            attachments=[upload.as_attachment() for upload in attachments],
        )
        texts = [template, *map(str, values.values())]
        sensitive_values = [str(value) for name, value in values.items() if runtime.is_sensitive_name(name)]
        self._register_secrets(texts, request.criteria, sensitive_values)
        return await call_with_retries(lambda: self.client.send_message(request), self.retry_for)

    async def ajudge_turns(
        self,
        turn_ids: str | Sequence[str],
        criteria: CriteriaSource,
        *,
        task: str | None = None,
        idempotency_key: str | None = None,
    ) -> Judgement:
        """
        Evaluate ended turns against ``criteria``, as one task. Billed. Rate limit: 120/hour.

        :param turn_ids: One turn id, or up to 20 from one session.
        :param criteria: In any format that ``success_criteria`` accepts.
        :param task: The goal of the turns. By default, the first turn's message.
        :param idempotency_key: By default one is generated, so that this call's retries are billed once.
        """
        ids = [turn_ids] if isinstance(turn_ids, str) else list(turn_ids)
        ids = [validate_text("turn_ids", turn_id).strip() for turn_id in ids]
        if not 1 <= len(ids) <= MAX_JUDGED_TURNS:
            raise SaiInvalidRequestError(f"turn_ids has {len(ids)} ids; Sai accepts 1 to {MAX_JUDGED_TURNS}.")
        validated = validate_criteria(criteria)
        task = None if task is None else validate_text("task", task)
        key = _resolve_idempotency_key(idempotency_key)
        self._register_secrets([task] if task else [], validated)
        return await call_with_retries(
            lambda: self.client.judge_turns(ids, validated, key, task), self.retry_for
        )

    async def aabort(self, session_id: str) -> Aborted:
        """Abort the session's current turn. Never retried, because a retry could abort a later turn."""
        return await self.client.abort(session_id)

    async def aapprove(
        self, approval_id: str, response: Response, selections: list[list[str]] | None = None
    ) -> Approved:
        """Answer an approval. For a choice, ``yes`` without ``selections`` counts as a denial."""
        result = await call_with_retries(
            lambda: self.client.approve(approval_id, response, selections), self.retry_for
        )
        await try_write_answer(CoordinationStore(database), approval_id, response, result.status, "SaiHook")
        return result

    async def arelease(self, turn_id: str) -> None:
        """
        Allow re-execution of a failed turn: the next run with its ``idempotency_key`` starts a new turn.

        Review the agent's actions first. A turn that has not ended is rejected. So is one that succeeded,
        unless its task detected that it was blocked or continued without an approval.
        """
        turn = await self.aget_turn(turn_id.strip())
        store = CoordinationStore(database)
        if not (await read_receipt(store, turn.turn_id)).allows_release(turn):
            reason = "succeeded" if turn.ended else "has not ended. Abort it first"
            raise SaiInvalidRequestError(f"Turn {turn.turn_id} can't be released, because it {reason}.")
        await mark_released(store, turn.turn_id)

    async def adownload(
        self,
        machine_id: str,
        path: str,
        to: str | os.PathLike[str] | ObjectStoragePath,
        *,
        max_size: int | str = DEFAULT_MAX_BYTES,
        timeout: float = 3600,
    ) -> CopiedFile:
        """
        Copy a file from a machine. The call queues for the machine like a task, but blocks its worker.

        :param path: Not restricted to any directory, so validate a path that comes from the agent.
        :param to: The destination file; or a directory, if it exists or ends in a slash.
        :param timeout: Seconds to wait for the machine and for Sai's rate limits.
        """
        from airflow_provider_sai.hooks.download import download

        context = CoordinationContext(
            self.sai_conn_id, self.client, self.log, CoordinationStore(database), get_shared_client
        )
        return await download(context, machine_id, path, to, max_size, timeout)

    async def alive_screen(self, machine_id: str) -> LiveScreen:
        """Create a link to a machine's screen, masked in the log. It expires in 30 minutes, or if revoked."""
        screen = await call_with_retries(lambda: self.client.live_screen(machine_id.strip()), self.retry_for)
        if screen.live_url:
            await asyncio.to_thread(runtime.mask_value, screen.live_url.rpartition("#")[2])
        return screen

    arevoke_live_screen = _add_retries(SaiClient.revoke_live_screen)
    aget_turn = _add_retries(SaiClient.get_turn)
    aget_trajectory = _add_retries(SaiClient.get_trajectory)
    aget_screenshot = _add_retries(SaiClient.get_screenshot)
    anew_session = _add_retries(SaiClient.new_session)
    alist_sessions = _add_retries(SaiClient.list_sessions)
    aget_events = _add_retries(SaiClient.get_events)
    aupload = _add_retries(SaiClient.upload)
    aget_auth = _add_retries(SaiClient.get_auth)
    alist_machines = _add_retries(SaiClient.list_machines)
    aget_account = _add_retries(SaiClient.get_account)
    alist_models = _add_retries(SaiClient.list_models)

    send_message = _make_blocking(asend_message)
    judge_turns = _make_blocking(ajudge_turns)
    abort = _make_blocking(aabort)
    release = _make_blocking(arelease)
    download = _make_blocking(adownload)
    live_screen = _make_blocking(alive_screen)
    revoke_live_screen = _make_blocking(arevoke_live_screen)
    get_turn = _make_blocking(aget_turn)
    get_trajectory = _make_blocking(aget_trajectory)
    get_screenshot = _make_blocking(aget_screenshot)
    new_session = _make_blocking(anew_session)
    list_sessions = _make_blocking(alist_sessions)
    get_events = _make_blocking(aget_events)
    approve = _make_blocking(aapprove)
    upload = _make_blocking(aupload)
    get_auth = _make_blocking(aget_auth)
    list_machines = _make_blocking(alist_machines)
    get_account = _make_blocking(aget_account)
    list_models = _make_blocking(alist_models)

    def test_connection(self) -> tuple[bool, str]:
        """Describe the connection's account and machines, or its error."""
        try:
            return run_in_background(self._check_connection()).result()
        except SaiAuthError as error:
            return False, f"The API key was rejected. {error}"
        except SaiError as error:
            # Airflow tests a copy of the connection, with a random conn_id that the user does not know.
            return False, str(error).removeprefix(f"Connection {self.sai_conn_id!r}: ")

    async def _check_connection(self) -> tuple[bool, str]:
        configured_ids = split_ids((await self.client.get_settings()).extras.machine_id)
        account, machines = await self.client.get_account(), await self.client.list_machines()
        description = _describe_account(account, machines)
        machine_ids = {machine.machine_id for machine in machines}
        if unknown_ids := [machine_id for machine_id in configured_ids if machine_id not in machine_ids]:
            return False, f"The account has no computer {unknown_ids[0]}. {description}"
        if not configured_ids and len(machines) > 1:
            description += " The connection has no default computer, so each task needs a machine_id."
        return bool(machines), description

    def _register_secrets(
        self, texts: Sequence[str], criteria: Criteria | None, sensitive_values: Sequence[str] = ()
    ) -> None:
        """An error response can quote the request, in encodings that Airflow's masker does not match."""
        check_texts = [check["check"] for check in list_criteria(criteria)]
        secrets = find_used_secrets([*texts, *check_texts], runtime.get_masked_values())
        self.client.redactor = TextRedactor([*self.client.redactor.secrets, *sensitive_values, *secrets])

    def _read_settings(self) -> ConnectionSettings:
        try:
            connection = self.get_connection(self.sai_conn_id)
        except runtime.AirflowNotFoundException:
            raise SaiConfigError(
                f"There is no connection {self.sai_conn_id!r}. Create one of type Sai, with your API key."
            ) from None
        except Exception as error:
            raise SaiUnavailableError(
                f"Could not read the connection {self.sai_conn_id!r}: {error}"
            ) from error
        try:
            return ConnectionSettings.parse(
                host=connection.host,
                port=connection.port,
                scheme=connection.schema,
                conn_type=connection.conn_type,
                api_key=connection.password,
                extras=connection.extra_dejson,
            )
        except SaiConfigError as error:
            raise SaiConfigError(f"Connection {self.sai_conn_id!r}: {error}") from None


def get_shared_client(conn_id: str) -> SaiClient:
    """Return this event loop's client for a connection, so that all triggers share one read of it."""
    return get_shared((SaiHook, conn_id), lambda: SaiHook(conn_id)).client


def _resolve_idempotency_key(key: str | None) -> str:
    return uuid.uuid4().hex if key is None else validate_idempotency_key(key)


def _count_rate_limit(endpoint: str) -> None:
    runtime.stats.incr("sai.rate_limited", tags={"endpoint": endpoint})


def _describe_account(account: Account, machines: list[Machine]) -> str:
    plan = f" ({account.plan.title or account.plan.id} plan)" if account.plan else ""
    machine_list = ", ".join(
        machine.machine_id
        + (f" ({machine.name})" if machine.name not in (None, machine.machine_id) else "")
        + (" [offline]" if machine.out_of_reach else "")
        for machine in machines
    )
    return f"Connected to the account {account.user_id}{plan}. Computers: {machine_list or 'none'}."
