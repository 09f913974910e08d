"""Airflow's side of a worker run: the task state store, XComs, Required Actions, notifiers and metrics."""

import asyncio
import copy
import json
import uuid
from datetime import timedelta
from functools import partial
from typing import Any

from airflow.sdk import NEVER_EXPIRE, BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_provider_sai import version_compat
from airflow_provider_sai._airflow import database, runtime, xcom
from airflow_provider_sai.client.models import Answer, Approval, Turn
from airflow_provider_sai.coordination.store import ConcurrencyGroup, CoordinationStore, TaskRef
from airflow_provider_sai.execution import forms
from airflow_provider_sai.execution.redaction import TurnRedactor, find_turn_secrets
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import STATE_KEY, ExecutionState, TurnSummary
from airflow_provider_sai.execution.task_try import ExecutionContext
from airflow_provider_sai.hooks import to_object_storage_path
from airflow_provider_sai.hooks.sai import SaiHook, get_shared_client
from airflow_provider_sai.plugins.plugin import build_screen_url, build_tab_url
from airflow_provider_sai.utils.secrets import Secrets, TextRedactor
from airflow_provider_sai.utils.stored import hash_name, hash_text
from airflow_provider_sai.utils.text import format_log_line

FORM_KEY = "sai_form"
HOOK_RETRY_TIMEOUT_SECONDS = 15


def has_submitted_message(context: Context) -> bool:
    """Whether a message of this task may have reached Sai, and no clear has requested new work since."""
    state: Any = context["task_state_store"].get(STATE_KEY)
    return bool(state and state["max_tries"] == context["ti"].max_tries and state["send"]["posted_at"])


def build_concurrency_group(operator: BaseOperator, task: TaskRef) -> str:
    """Return an id shared by the tasks that get no worker whenever ``task`` gets none."""
    is_limited = operator.max_active_tis_per_dag or operator.max_active_tis_per_dagrun
    limits = [task.dag_id, operator.pool, operator.queue, is_limited and task.task_id]
    shared_id = hash_name(json.dumps(limits))
    dag = operator.get_dag()
    run_limits = (dag.max_active_tasks if dag else 0, operator.max_active_tis_per_dagrun or 0)
    return str(ConcurrencyGroup(shared_id, hash_name(task.run_id), *run_limits))


class TaskInstanceAdapter:
    """Implements ``AirflowTask``."""

    redact_text, mask_value = staticmethod(runtime.redact_text), staticmethod(runtime.mask_value)
    to_storage_path = staticmethod(to_object_storage_path)

    def __init__(self, task: BaseOperator, settings: TaskSettings, context: Context) -> None:
        self._task, self._settings, self._context, self._log = task, settings, context, task.log
        self._ti: Any = context["ti"]
        self._store = context["task_state_store"]
        self.try_number: int = self._ti.try_number
        self.max_tries: int = self._ti.max_tries
        self.retries = task.retries or 0
        self.has_retries_left = self.try_number <= self.max_tries
        self.ref = database.build_task_ref(self._ti, self.max_tries)
        self.region = database.get_region(self._ti)
        self.concurrency_group = build_concurrency_group(task, self.ref)
        self.min_reschedule_seconds: float = runtime.MIN_RESCHEDULE_SECONDS
        #: Airflow overwrites each trigger's log with the next one, unless it has uploaded the log.
        self.keeps_trigger_logs = not settings.deferrable or runtime.has_remote_logging()
        #: Cached, because a task that was cleared or deleted must abort a turn that the store no longer has.
        self.stored_state: Any = self._store.get(STATE_KEY)
        #: Set if the next trigger must close the Required Action.
        self.form_close_reason: str | None = None
        # A template can render another connection by now, or none. The turn is on the stored connection.
        stored: Any = self.stored_state or {}
        conn_id = stored.get("conn_id")
        if not (conn_id and stored["this_try"]["number"] == self.try_number):
            conn_id = settings.conn_id or conn_id or ""
        self._hook = SaiHook(conn_id, retry_for=HOOK_RETRY_TIMEOUT_SECONDS)

    def build_context(self) -> ExecutionContext:
        hook, store = self._hook, CoordinationStore(database)
        hook.client.redactor = TextRedactor(self._settings.secrets.all)
        return ExecutionContext(hook.sai_conn_id, hook.client, self._log, store, get_shared_client, self)

    @property
    def started_at(self) -> float:
        """When this try first ran. Airflow keeps it across deferrals."""
        return float(self._ti.start_date.timestamp())

    @property
    def tab_url(self) -> str:
        return build_tab_url(self._ti)

    @property
    def screen_url(self) -> str:
        return build_screen_url(self._ti)

    def build_state_id(self) -> str:
        """The id is derived from the task instance, so that a retry finds the turn even without its state."""
        if not (run := self._context.get("dag_run")):
            return uuid.uuid4().hex
        # The run's times distinguish it from a deleted run with the same id. A clear changes max_tries.
        ti = self._ti
        identity = (ti.dag_id, ti.run_id, ti.task_id, ti.map_index, getattr(ti, "region_id", None))
        region_index = getattr(ti, "region_index", None)
        instance = (run.run_after, run.start_date, region_index, self.max_tries, self.retries)
        return hash_text(json.dumps([*identity, *instance], default=str))[:32]

    def save_state(self, state: ExecutionState) -> None:
        if (stored := state.model_dump(mode="json")) != self.stored_state:
            self.stored_state = stored
            self._store.set(STATE_KEY, stored, retention=NEVER_EXPIRE)

    def increment_counter(self, name: str) -> int:
        """Increment a counter of this try, and return its new value."""
        count: Any = self._store.get(key := f"{name}_{self.try_number}") or 0
        self._store.set(key, count + 1)
        return int(count + 1)

    def push_xcom(self, key: str, value: Any) -> None:
        self._ti.xcom_push(key, value)

    def is_still_running(self) -> bool:
        """A task that a user stopped is no longer "running". One that still is only loses its worker."""
        try:
            return database.get_task_status(self.ref).state == "running"
        except Exception:
            return False

    def get_xcom_error(self, output: Any) -> str | None:
        """Describe the part of ``output`` that XCom can't store, if there is one."""
        if not self._task.do_xcom_push:
            return None
        as_fields = self._task.multiple_outputs and output is not None
        can_round_trip = partial(xcom.can_round_trip_xcom, self._ti)
        error = xcom.get_output_error(output, can_round_trip, as_fields=as_fields)
        return error or xcom.get_mapping_error(self._task, self._ti, output)

    def is_final_error(self, error: Exception) -> bool:
        """Whether Airflow ends the task on this error, even if retries are left."""
        return isinstance(error, AirflowFailException | AirflowSkipException)

    def find_secrets(self, turn: Turn) -> Secrets:
        return find_turn_secrets(turn, runtime.get_masked_values(), runtime.is_sensitive_name)

    async def apply_approval_policy(self, approval: Approval) -> Answer | None:
        """Return the answer of ``on_approval``, or None to ask a user."""
        if not callable(policy := self._settings.on_approval):
            return Answer(response="no") if policy == "deny" else None
        try:
            answer = await asyncio.to_thread(policy, approval)
            if answer is None or isinstance(answer, Answer):
                return answer
            response = ("yes" if answer else "no") if isinstance(answer, bool) else answer
            return Answer.model_validate({"response": response})
        except Exception as error:
            self._log.warning("on_approval failed, so a user is asked: %s", self._format_error(error))
            return None

    async def request_approval(self, approval: Approval, rejection: str | None, *, notify: bool) -> None:
        """
        Show a redacted approval in the log and as a Required Action.

        :param rejection: Why the previous answer was rejected.
        """
        request = forms.describe_approval(approval)
        request += f" | The previous answer was rejected: {rejection}" if rejection else ""
        conn_id = self._hook.sai_conn_id
        instructions = forms.build_answer_instructions(approval, conn_id, self._settings.on_denied)
        if self._open_form(approval, rejection) and not approval.is_link_only:
            instructions = "Answer it under Required Actions in Airflow."
        subject = "a manual takeover" if forms.is_takeover_request(approval) else "an approval"
        self._log.warning("Sai requests %s. %s", subject, request)
        self._log.warning("%s", instructions)
        extra = {"sai_approval": approval, "sai_approval_text": f"{request}\n{instructions}"}
        for notifier in self._settings.notifiers if notify else ():
            try:
                # A notifier renders its fields in place, so a reused one would render the agent's text.
                await asyncio.to_thread(copy.copy(notifier), {**self._context, **extra})
            except Exception as error:
                self._log.warning("A notifier failed: %s", self._format_error(error))

    def close_form(self, reason: str) -> None:
        """Have the next trigger close the Required Action, if one is open."""
        form: Any = self._store.get(FORM_KEY)
        if form and (form["try"] == self.try_number or not version_compat.CAN_REPLACE_REQUIRED_ACTION):
            self.form_close_reason = self.form_close_reason or reason

    async def publish_summary(self, summary: TurnSummary, turn: Turn | None, redact: TurnRedactor) -> None:
        if turn and self._settings.archive_root is not None:
            summary.archive = await self._archive_turn(summary, turn, redact)
        self.push_xcom("sai_turn", summary.model_dump())
        _emit_metrics(summary, {"dag_id": self._ti.dag_id, "task_id": self._ti.task_id})

    def _open_form(self, approval: Approval, rejection: str | None) -> bool:
        if not self._settings.shows_forms:
            return False
        if not version_compat.CAN_REPLACE_REQUIRED_ACTION:
            first_form: Any = self._store.get(FORM_KEY)
            if first_form and first_form["approval_id"] != approval.approval_id:
                return False
        shown_form: Any = {"approval_id": approval.approval_id, "try": self.try_number}
        self._store.set(FORM_KEY, shown_form, retention=NEVER_EXPIRE)
        self.form_close_reason = None
        approver_names = [user["name"] for user in self._settings.approvers or ()]
        form = forms.build_form(approval, rejection, self._settings.on_denied, approver_names)
        runtime.open_required_action(self._ti, assigned_users=self._settings.approvers, **form)
        return True

    async def _archive_turn(self, summary: TurnSummary, turn: Turn, redact: TurnRedactor) -> str | None:
        from airflow_provider_sai.plugins.archive import write_archive  # Few tasks need the HTML templates.

        try:
            root = self.to_storage_path(self._settings.archive_root)
            location = await write_archive(self._hook, turn, summary, redact, root)
        except Exception as error:
            self._log.warning("The turn could not be archived: %s", self._format_error(error))
            return None
        self._log.info("The turn is archived in %s", location)
        return location

    def _format_error(self, error: Exception) -> str:
        return format_log_line(self.redact_text(self._hook.client.redactor(repr(error))))


def _emit_metrics(summary: TurnSummary, tags: dict[str, str]) -> None:
    stats = runtime.stats
    if not summary.replayed:
        stats.timing("sai.queue_time", timedelta(seconds=summary.queued_seconds or 0), tags=tags)
    if summary.turn_id is None:
        return
    # The outcome is in the metric's name, since plain StatsD has no tags.
    outcome = "replayed" if summary.replayed else summary.reason or "succeeded"
    stats.incr(f"sai.turns.{stats.normalize_name_for_stats(outcome)}", tags=tags)
    if summary.working_seconds is not None:
        stats.timing("sai.turn_time", timedelta(seconds=summary.working_seconds), tags=tags)
        usage = summary.usage
        for kind, token_count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if token_count:
                stats.incr(f"sai.tokens.{kind}", count=token_count, tags=tags)
