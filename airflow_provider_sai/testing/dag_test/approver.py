"""Scripted answers to approvals, because ``dag.test()`` has no UI."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pendulum
from airflow.triggers.base import TriggerEvent

from airflow_provider_sai._airflow import database, runtime
from airflow_provider_sai.client.models import Answer, Approval, Response
from airflow_provider_sai.coordination.lock_manager import LockManager
from airflow_provider_sai.coordination.screens import answer_takeover, find_takeover_lock
from airflow_provider_sai.coordination.store import CoordinationStore
from airflow_provider_sai.execution.failures import TryFailure
from airflow_provider_sai.execution.forms import (
    APPROVAL_ID_PARAM,
    APPROVE,
    APPROVE_FOR_TURN,
    DENY,
    SCREEN_PREFIX,
    STOP,
    is_takeover_request,
)
from airflow_provider_sai.operators.task_instance import TaskInstanceAdapter

from ..emulator.sai_emulator import SaiEmulator

#: None leaves the approval unanswered.
type ScriptedAnswer = Answer | Response | None
type Answers = ScriptedAnswer | Sequence[ScriptedAnswer] | Callable[[Approval], ScriptedAnswer]

_BUTTON_BY_RESPONSE = {"yes": APPROVE, "task": APPROVE_FOR_TURN, "no": DENY}


class ScriptedApprover:
    """Responds to the HITL request, or calls the emulator directly if Airflow has no such request."""

    def __init__(self, sai: SaiEmulator, answers: Answers) -> None:
        self._sai = sai
        self._get_answer: Callable[[Approval], ScriptedAnswer] = self._pop_answer
        self._queued_answers: list[ScriptedAnswer] = []
        self._hitl_response: dict[str, Any] | None = None
        #: The first error while answering. Raised after the run, because Airflow catches task exceptions.
        self.error: Exception | None = None
        if callable(answers):
            self._get_answer = answers
        elif isinstance(answers, list | tuple):
            self._queued_answers = list(answers)
        else:
            answer = _parse_answer(answers)
            self._get_answer = lambda _: answer

    @contextmanager
    def patch_approvals(self, dag_module: Any) -> Iterator[None]:
        request_approval, run_trigger = TaskInstanceAdapter.request_approval, dag_module._run_inline_trigger

        async def request_and_answer_approval(
            airflow: TaskInstanceAdapter, approval: Approval, rejection: str | None, *, notify: bool
        ) -> None:
            with mock.patch.object(
                runtime, "open_required_action", wraps=runtime.open_required_action
            ) as spy:
                await request_approval(airflow, approval, rejection, notify=notify)
            try:
                await self._answer_approval(
                    approval, airflow._settings.on_denied, has_hitl_request=spy.called
                )
            except Exception as error:
                self.error = self.error or error
                raise TryFailure("unanswered", str(error)) from error

        def respond_or_run_trigger(*args: Any) -> Any:
            payload, self._hitl_response = self._hitl_response, None
            return TriggerEvent(payload) if payload else run_trigger(*args)  # type: ignore[no-untyped-call]

        with (
            mock.patch.object(TaskInstanceAdapter, "request_approval", request_and_answer_approval),
            mock.patch.object(dag_module, "_run_inline_trigger", respond_or_run_trigger),
        ):
            yield

    def _pop_answer(self, approval: Approval) -> ScriptedAnswer:
        if not self._queued_answers:
            raise AssertionError(
                f"run_dag has no answer for the approval {approval.title!r}. "
                "Add one to answers, such as answers=['yes'] or answers='no'."
            )
        return self._queued_answers.pop(0)

    async def _answer_approval(self, approval: Approval, on_denied: str, *, has_hitl_request: bool) -> None:
        if (answer := _parse_answer(self._get_answer(approval))) is None:
            return
        if is_takeover_request(approval):
            await self._answer_takeover(approval, should_resume=answer.response != "no")
        elif has_hitl_request and not (approval.is_link_only and answer.response != "no"):
            self._hitl_response = _build_hitl_response(approval, answer)
        else:
            pending_turn_ids = [turn.id for turn in self._sai.turns if turn.status == "needs_input"]
            if answer.response == "no" and on_denied != "continue":
                self._sai.abort(pending_turn_ids[-1])  # Same behaviour as ``airflow sai answer``.
            else:
                self._sai.answer(pending_turn_ids[-1], answer.response, answer.selections)

    async def _answer_takeover(self, approval: Approval, *, should_resume: bool) -> None:
        locks = LockManager(CoordinationStore(database))
        screen = await find_takeover_lock(locks, approval.approval_id.removeprefix(SCREEN_PREFIX))
        if should_resume:
            self._sai.use_screen(screen.machine_id)
        await answer_takeover(locks, screen, "yes" if should_resume else "no", "test")


def _parse_answer(value: Any) -> Answer | None:
    if value is None or isinstance(value, Answer):
        return value
    if value not in list(_BUTTON_BY_RESPONSE):
        raise ValueError(
            f"answers accepts 'yes', 'no', 'task', an airflow_provider_sai.Answer or None, not {value!r}."
        )
    return Answer(response=value)


def _build_hitl_response(approval: Approval, answer: Answer) -> dict[str, Any]:
    selections = {f"question_{number}": values for number, values in enumerate(answer.selections or (), 1)}
    return {
        "chosen_options": [STOP if approval.is_link_only else _BUTTON_BY_RESPONSE[answer.response]],
        "params_input": {APPROVAL_ID_PARAM: approval.approval_id, **selections},
        "responded_at": pendulum.now("UTC").isoformat(),
        "responded_by_user": {"id": "test", "name": "test"},
    }
