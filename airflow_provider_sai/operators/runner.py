"""Run the state machine in an Airflow task: its waits become deferrals, and its end a result or an error."""

import concurrent.futures
import math
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseOperator, Context, RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException, AirflowTaskTimeout

from airflow_provider_sai.coordination.abort import ABORT_TIMEOUT_SECONDS
from airflow_provider_sai.coordination.events import (
    QueueTriggerArgs,
    ResumeEvent,
    ScreenTriggerArgs,
    TurnTriggerArgs,
    get_due_time,
    parse_event,
)
from airflow_provider_sai.coordination.queue_wait import wait_for_machine
from airflow_provider_sai.coordination.screens import wait_for_takeover
from airflow_provider_sai.exceptions import SaiTaskFailedError, SaiTaskRetryableError
from airflow_provider_sai.execution import state_machine
from airflow_provider_sai.execution.failures import FailedResult, Reschedule, RunResult, SucceededResult
from airflow_provider_sai.execution.poller import poll_turn
from airflow_provider_sai.execution.settings import SensorSettings, TaskSettings
from airflow_provider_sai.operators.task_instance import TaskInstanceAdapter
from airflow_provider_sai.triggers.sai import build_trigger
from airflow_provider_sai.typed_output import TypedOutput
from airflow_provider_sai.utils.concurrency import run_in_background

# The time for a trigger to abort a turn after its deadline. After that, Airflow resumes the task on a worker.
TRIGGER_TIMEOUT_MARGIN_SECONDS = ABORT_TIMEOUT_SECONDS + 30
# Workers can't share a budget of /events reads as triggers do, so each reads progress only this often.
BLOCKING_PROGRESS_INTERVAL_SECONDS = 60


class TaskRunner:
    """One worker run of a task, from ``execute`` or ``execute_complete``."""

    def __init__(
        self, task: BaseOperator, settings: TaskSettings, context: Context, event: dict[str, Any]
    ) -> None:
        self._task, self._settings, self._event = task, settings, parse_event(event)
        self._airflow = TaskInstanceAdapter(task, settings, context)
        self._context = self._airflow.build_context()

    def run(self, is_killed: Callable[[], bool]) -> Any:
        task = self._task
        if task.retry_policy:
            task.retry_policy = GuardedRetryPolicy(task.retry_policy, self._abort_without_retry)
        result = _wait_for_result(self.advance_task(), is_killed)
        result = result or run_in_background(self.interrupt_task(is_signalled=is_killed())).result()
        output = self.apply_result(result)
        # Airflow pushes the output after this method returns, and the worker can die before that.
        task.on_success_callback = [self._confirm_delivery, *task.on_success_callback]
        return TypedOutput(task.dag_id, task.task_id, output) if self._settings.return_model else output

    async def advance_task(self) -> RunResult:
        """A blocking task waits here, with the same code that a trigger runs."""
        settings, context = self._settings, self._context
        event: ResumeEvent = self._event
        while True:
            if isinstance(settings, SensorSettings):
                result = await state_machine.advance_sensor(settings, context, event)
            else:
                result = await state_machine.advance_task(settings, context, event)
            match result:
                case TurnTriggerArgs() if not settings.deferrable:
                    event = await poll_turn(context, result, BLOCKING_PROGRESS_INTERVAL_SECONDS)
                case ScreenTriggerArgs() if not settings.deferrable:
                    event = await wait_for_takeover(context, result)
                case QueueTriggerArgs() if not settings.deferrable:
                    event = await wait_for_machine(context, result)
                case _:
                    return result

    async def interrupt_task(self, *, is_signalled: bool) -> RunResult:
        is_evicted = is_signalled and self._airflow.is_still_running()
        if isinstance(self._settings, SensorSettings):
            return await state_machine.interrupt_sensor(self._settings, self._context, is_evicted=is_evicted)
        settings, context = self._settings, self._context
        return await state_machine.interrupt_task(settings, context, self._event, is_evicted=is_evicted)

    def apply_result(self, result: RunResult) -> Any:
        """Return the task's output, or raise the exception that defers, reschedules, skips or fails it."""
        match result:
            case SucceededResult():
                return result.output
            case Reschedule():
                raise AirflowRescheduleException(datetime.fromtimestamp(result.until, UTC))  # type: ignore[no-untyped-call]
            case FailedResult(should_skip=True):
                raise AirflowSkipException(result.message)
            case FailedResult():
                if self._task.retry_policy:
                    effect = "may delay or stop the retry" if result.is_retryable else "does not apply"
                    self._task.log.info("The task's retry_policy %s.", effect)
                error_type = SaiTaskRetryableError if result.is_retryable else SaiTaskFailedError
                raise error_type(result.message, result.reason, result.turn)
            case _:
                result.form_close_reason = self._airflow.form_close_reason
                timeout = max(0, get_due_time(result) - time.time()) + TRIGGER_TIMEOUT_MARGIN_SECONDS
                return self._task.defer(
                    trigger=build_trigger(result, self._context.conn_id),
                    method_name="execute_complete",
                    timeout=None if timeout == math.inf else timeout,
                )

    def _abort_without_retry(self) -> None:
        run_in_background(state_machine.abort_without_retry(self._settings, self._context)).result()

    def _confirm_delivery(self, _: Context) -> None:
        run_in_background(state_machine.confirm_delivery(self._context)).result()


class GuardedRetryPolicy(RetryPolicy):
    """
    Lets a task's ``retry_policy`` delay or cancel a retry, but never add a run.

    :param on_cancel: Called if the policy cancels the retry, since a turn may be left running for it.
    """

    def __init__(self, policy: RetryPolicy, on_cancel: Callable[[], None]) -> None:
        self._policy, self._on_cancel = policy, on_cancel

    def evaluate(
        self, exception: BaseException, try_number: int, max_tries: int, context: Context | None = None
    ) -> RetryDecision:
        decision = self._policy.evaluate(
            exception=exception, try_number=try_number, max_tries=max_tries, context=context
        )
        if decision.action.value == "fail" and try_number <= max_tries:
            self._on_cancel()
        # A reschedule runs the task again without using a retry, which would be one more turn than allowed.
        if decision.action.value == "reschedule":
            return RetryDecision.retry(decision.retry_delay, decision.reason)
        return decision


def _wait_for_result(
    coroutine: Coroutine[Any, Any, RunResult], is_killed: Callable[[], bool]
) -> RunResult | None:
    """Return None if the task is killed, or times out, before it has a final result."""
    future, deadline = run_in_background(coroutine), math.inf
    try:
        while not future.done() and not is_killed() and time.time() < deadline:
            try:
                concurrent.futures.wait([future], timeout=0.2)
            except AirflowTaskTimeout:
                # The state machine has the same deadline, and is about to abort the turn and report that.
                deadline = time.time() + ABORT_TIMEOUT_SECONDS + 10
        if future.done() and (not is_killed() or isinstance(future.result(), SucceededResult | FailedResult)):
            return future.result()
        return None
    finally:
        future.cancel()
