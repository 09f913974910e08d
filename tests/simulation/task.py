"""
A simulated task instance that goes through Airflow's task lifecycle.

The operator, its rendering, the triggers and Airflow's serializer are real. The scheduler, the state store,
XComs and Required Actions are simulated, to match the behaviour that ``tests/e2e`` observes in real Airflow.
"""

import asyncio
import copy
import json
import math
import time
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow.sdk import NEVER_EXPIRE
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.sdk.serde import deserialize, serialize

from airflow_provider_sai.execution.state_machine import confirm_delivery
from airflow_provider_sai.operators.runner import TaskRunner
from tests.simulation.clock import SimulatedProcess

SCHEDULER_DELAY_SECONDS = 2
RETENTION_SECONDS = 30 * 86_400
TERMINAL_STATES = ("success", "failed", "skipped", "gone")


def roundtrip_serde(value):
    return deserialize(json.loads(json.dumps(serialize(value))))


class TaskLog(list):
    def info(self, message, *args):
        self.append(message % args if args else message)

    warning = info

    def find_lines(self, *substrings):
        """Return the lines that contain all of ``substrings``."""
        return [line for line in self if all(substring in line for substring in substrings)]


class TaskStateStore(dict):
    def __init__(self, task):
        self._task, self.expires_at = task, {}

    def get(self, key):
        return super().get(key) if time.time() < self.expires_at.get(key, math.inf) else None

    def set(self, key, value, retention=None):
        self._task.crash_if_scheduled()
        self.expires_at[key] = math.inf if retention is NEVER_EXPIRE else time.time() + RETENTION_SECONDS
        self[key] = json.loads(json.dumps(value))
        self._task.persisted_values.append(self[key])


class SimulatedTask:
    run_id, map_index = "run", -1
    #: While True, the task stays "scheduled", as it does at an Airflow concurrency limit.
    is_blocked = False

    def __init__(self, simulated_airflow, operator, retry_delay, dag_id):
        self.dag_id = dag_id
        self.airflow, self.operator, self.task_id = simulated_airflow, operator, operator.task_id
        self.retry_delay, self._start_delay = retry_delay, simulated_airflow.allocate_start_delay()
        self.try_number, self.max_tries = 0, operator.retries
        self.state = self.hitl_request = self.output = None
        self.state_store, self.xcom, self.log = TaskStateStore(self), {}, TaskLog()
        #: Every value written to Airflow's database, except XComs.
        self.persisted_values = []
        self.errors, self.hitl_requests, self.trigger_names = [], [], []
        self.worker_seconds = self.worker_run_count = self.reschedule_count = 0
        self.saves_before_crash = None
        self.dag_run = SimpleNamespace(run_after=time.time(), start_date=time.time())
        self._interruption = None
        self._driver = simulated_airflow.loop.create_task(self._run_until_finished())

    @property
    def log_url(self):
        return f"http://127.0.0.1:9/dags/{self.dag_id}/runs/run/tasks/{self.task_id}?try_number={self.try_number}"

    @property
    def error(self):
        return self.errors[-1]

    @property
    def is_finished(self):
        if self._driver.done():
            self._driver.result()
        return self._driver.done()

    def xcom_push(self, key, value):
        self.xcom[key] = roundtrip_serde(value)

    def crash_if_scheduled(self):
        if self.saves_before_crash is not None:
            self.saves_before_crash -= 1
            if self.saves_before_crash < 0:
                self.saves_before_crash = None
                raise asyncio.CancelledError

    # External events: user actions and infrastructure failures

    def mark_state(self, state):
        self.state = state
        self._interrupt("stopped")

    def clear(self, keep_store=True):
        self.max_tries = self.try_number + self.operator.retries
        self.state = None
        if not keep_store:
            self.state_store.clear()
        if self._driver.done():
            self._driver = self.airflow.loop.create_task(self._run_until_finished())
        else:
            self._interrupt("stopped")

    def kill_worker(self):
        if self.state == "running":
            self._interrupt("killed")

    def evict_worker(self):
        assert self.state == "running"
        self._interrupt("stopped")

    def move_trigger(self, calls_on_kill=False):
        if self.state == "deferred":
            self._interrupt("moved with on_kill" if calls_on_kill else "moved")

    def submit_response(self, option, by="operator", hitl_request=None, **fields):
        assert self.state == "deferred"
        assert self.hitl_request, "No Required Action is open."
        params = {
            name: param["value"] for name, param in (hitl_request or self.hitl_request)["params"].items()
        }
        self.hitl_request, self.state = None, "scheduled"
        self._interrupt(
            {
                "chosen_options": [option],
                "params_input": params | fields,
                "responded_at": datetime.fromtimestamp(time.time(), UTC),
                "responded_by_user": {"id": by, "name": by},
                "timedout": False,
            }
        )

    def _interrupt(self, cause):
        if self._interruption and not self._interruption.done():
            self._interruption.set_result(cause)

    # Scheduler, worker and triggerer

    async def _run_until_finished(self):
        await asyncio.sleep(self._start_delay)
        self._start_delay = 0
        while self.state not in TERMINAL_STATES:
            if self.state == "up_for_retry":
                await self._run_interruptibly(asyncio.sleep(self.retry_delay))
                if self.state in TERMINAL_STATES:
                    return
            self.try_number += 1
            self.xcom, self.hitl_request = {}, None
            await self._run_try()

    def _can_start(self):
        return not self.is_blocked and self.dag_id not in self.airflow.paused_dag_ids

    async def _run_try(self):
        event = {"kind": "start"}
        while event:
            self.state = "scheduled"
            await asyncio.sleep(self.airflow.scheduler_delay)
            while self.state == "scheduled" and not self._can_start():  # noqa: ASYNC110
                await asyncio.sleep(5)
            async with self.airflow.worker_slots:
                if self.state != "scheduled":
                    return
                started_at = time.time()
                if event == {"kind": "start"}:
                    self.start_date = datetime.fromtimestamp(started_at, UTC)
                deferral = await self._run_on_worker(event)
                self.worker_seconds += time.time() - started_at
            if isinstance(deferral, AirflowRescheduleException):
                await self._run_interruptibly(
                    asyncio.sleep(deferral.reschedule_date.timestamp() - time.time())
                )
                event, self.xcom = {"kind": "start"}, {}
            else:
                event = deferral and await self._run_trigger(deferral)
            if self.state not in ("deferred", "scheduled", "up_for_reschedule"):
                return

    async def _run_interruptibly(self, awaitable, process=None, timeout=None):
        """Run ``awaitable``. Return its asyncio task and the cause of the interruption, or None."""
        asyncio_task = self.airflow.loop.create_task(awaitable, process=process)
        self._interruption = interruption = self.airflow.loop.create_future()
        await asyncio.wait([asyncio_task, interruption], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        asyncio_task.cancel()
        await asyncio.wait([asyncio_task])
        return asyncio_task, interruption.result() if interruption.done() else None

    async def _run_on_worker(self, event):
        self.state, process = "running", SimulatedProcess()
        self.worker_run_count += 1
        operator = copy.copy(self.operator)
        operator._log, operator._lock_for_execution = self.log, True
        context = {"ti": self, "task_state_store": self.state_store, "dag": operator.dag, "ds": "2027-01-01"}
        context |= {"dag_run": self.dag_run, "outlet_events": {}, **self.airflow.extra_context}
        operator.render_template_fields(context, self.airflow.jinja_env)
        runner = TaskRunner(operator, operator.resolve_settings(context, event), context, event)
        try:
            if operator._pre_execute_hook:
                operator._pre_execute_hook(context)
            asyncio_task, interruption = await self._run_interruptibly(runner.advance_task(), process)
            if interruption == "stopped":
                asyncio_task = self.airflow.loop.create_task(
                    runner.interrupt_task(is_signalled=True), process=process
                )
                await asyncio.wait([asyncio_task])
            if interruption == "killed" or asyncio_task.cancelled():
                raise RuntimeError("The worker was killed.")
            output = runner.apply_result(asyncio_task.result())
            if self.state == "running":
                # The real operator does this in a success callback.
                await self.airflow.loop.create_task(confirm_delivery(runner._context), process=process)
        except TaskDeferred as deferral:
            self._set_state_if_running("deferred")
            return deferral if self.state == "deferred" else None
        except AirflowRescheduleException as reschedule:
            self._set_state_if_running("up_for_reschedule")
            self.reschedule_count += 1
            return reschedule if self.state == "up_for_reschedule" else None
        except AirflowSkipException:
            self._set_state_if_running("skipped")
        except Exception as error:
            if not isinstance(error, self.airflow.expected_errors):
                raise
            self.errors.append(error)
            is_final = isinstance(error, AirflowFailException) or self.try_number > self.max_tries
            self._set_state_if_running("failed" if is_final else "up_for_retry")
        else:
            self.output = roundtrip_serde(output)
            self._set_state_if_running("success")
        finally:
            process.kill()
        return None

    def _set_state_if_running(self, state):
        if self.state == "running":
            self.state = state

    async def _run_trigger(self, deferral):
        class_path, kwargs = deferral.trigger.serialize()
        self.persisted_values.append(kwargs)
        self.trigger_names.append(class_path.rpartition(".")[2])
        timeout_at = deferral.timeout and time.time() + deferral.timeout
        while True:
            trigger = type(deferral.trigger)(**roundtrip_serde(kwargs))
            trigger._log, trigger.task_instance = self.log, self
            triggerer = self.airflow.select_triggerer()
            awaitable = anext(trigger.run()) if triggerer else asyncio.Event().wait()
            asyncio_task, interruption = await self._run_interruptibly(
                _await_result(awaitable), triggerer, timeout_at and timeout_at - time.time()
            )
            if triggerer and interruption not in (None, "moved"):
                self.airflow.loop.create_task(trigger.on_kill(), process=triggerer)
            if interruption == "stopped" or isinstance(interruption, dict):
                return interruption if isinstance(interruption, dict) else None
            if not asyncio_task.cancelled():
                self.persisted_values.append(payload := roundtrip_serde(asyncio_task.result().payload))
                return payload
            if timeout_at and time.time() >= timeout_at:
                return {"kind": "trigger_lost", "detail": "Trigger timeout"}


async def _await_result(awaitable):
    return await awaitable
