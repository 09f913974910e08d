"""A simulated Airflow on a virtual clock, so that hours of waits, crashes and outages take milliseconds."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import time
import typing
from unittest import mock

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator, SaiTaskError, version_compat
from airflow_provider_sai._airflow import database as airflow_database
from airflow_provider_sai._airflow import runtime, xcom
from airflow_provider_sai.coordination.store import CoordinationStore, StoreBackend
from airflow_provider_sai.operators.base import BaseSaiTask
from airflow_provider_sai.plugins.monitor import monitor_locks
from airflow_provider_sai.testing import SaiEmulator
from tests.simulation.clock import ProcessLocalRegistry, SimulatedLoop, SimulatedProcess
from tests.simulation.database import SimulatedDatabase
from tests.simulation.task import SCHEDULER_DELAY_SECONDS, SimulatedTask, TaskLog, roundtrip_serde

DAY_SECONDS = 86_400
STORE_METHOD_NAMES = typing.get_protocol_members(StoreBackend)


class SimulatedAirflow(contextlib.ExitStack):
    """
    A scheduler, workers and triggerers that run the provider's tasks against the Sai emulator.

    :param capacity: The maximum number of triggers in one triggerer.
    :param run_orphan_monitor: Whether the scheduler runs the monitor that cleans up orphaned locks.
    :param defaults: Operator arguments that apply to every task.
    :param extras: The extras of the ``sai_default`` connection.
    :param emulator_options: Arguments of ``SaiEmulator``.
    """

    expected_errors = (SaiTaskError, RuntimeError)

    def __init__(
        self,
        *,
        workers=32,
        triggerers=1,
        capacity=1000,
        run_orphan_monitor=True,
        defaults=None,
        extras=None,
        **emulator_options,
    ):
        super().__init__()
        random.seed(0)
        self.loop = SimulatedLoop()
        self.sai = SaiEmulator(
            **{"clock": self.loop.wall_time, "turn_duration": 60, "latency": 0.05} | emulator_options
        )
        self.scheduler_delay = SCHEDULER_DELAY_SECONDS
        #: The delay in seconds between the first runs of tasks that are started at the same time.
        self.start_interval, self._last_start_at = 0.1, 0
        self.worker_slots = asyncio.Semaphore(workers)
        self.triggerers = [SimulatedProcess() for _ in range(triggerers)]
        self.tasks, self.task_by_id, self.paused_dag_ids = [], {}, set()
        self.database = SimulatedDatabase(self)
        self.database.log = TaskLog()
        #: Merged into the template context of every task.
        self.extra_context = {}
        self.variables = self.database.variables
        self._defaults, self._extras = defaults or {}, extras or {}
        self.dag = DAG("dag")
        self._task_ids = (f"task_{number}" for number in itertools.count())
        self.jinja_env = self.dag.get_template_env()
        for patch in (
            mock.patch("time.time", self.loop.wall_time),
            mock.patch("httpx.AsyncHTTPTransport", return_value=self.sai.create_transport()),
            mock.patch("airflow_provider_sai.utils.concurrency._objects_by_loop", ProcessLocalRegistry()),
            mock.patch(
                "airflow_provider_sai.coordination.store._call_backend", self.database.call_with_latency
            ),
            mock.patch.multiple(
                airflow_database, **{name: getattr(self.database, name) for name in STORE_METHOD_NAMES}
            ),
            mock.patch.object(airflow_database, "get_triggerer_capacity", return_value=capacity),
            mock.patch.object(xcom, "read_xcom", lambda task, key: task.xcom.get(key)),
            mock.patch.object(
                xcom, "can_round_trip_xcom", lambda task, value: roundtrip_serde(value) == value
            ),
            mock.patch.object(runtime, "open_required_action", _open_hitl_request),
            mock.patch.object(runtime, "close_required_action", _close_hitl_request),
            # A simulated task log retains the output of every trigger.
            mock.patch.object(runtime, "has_remote_logging", return_value=True),
            # Simulate Airflow 3.4, regardless of the installed version.
            mock.patch.multiple(version_compat, CAN_REPLACE_REQUIRED_ACTION=True, MIN_DEFERRAL_SECONDS=0),
            mock.patch.object(BaseSaiTask, "log", property(lambda operator: operator._log)),
            mock.patch.dict("os.environ"),
        ):
            self.enter_context(patch)
        self.callback(self.loop.shut_down)
        self.save_connection()
        if run_orphan_monitor:
            self.database.direct_access_processes.add(scheduler := SimulatedProcess())
            self.loop.create_task(
                monitor_locks(CoordinationStore(self.database), self.database.launch_cleanup, list),
                process=scheduler,
            )

    def save_connection(self, **changes):
        connection = {"conn_type": "sai", "host": "http://127.0.0.1:9", "password": self.sai.api_key}
        os.environ["AIRFLOW_CONN_SAI_DEFAULT"] = json.dumps(connection | {"extra": self._extras} | changes)

    def start_task(self, message="Do the work.", *, retry_delay=30, **arguments):
        return self.start_operator_task(SaiStructuredTaskOperator, retry_delay, message=message, **arguments)

    def start_operator_task(self, operator_class, retry_delay=30, dag_id="dag", **arguments):
        operator = operator_class(task_id=next(self._task_ids), dag=self.dag, **self._defaults | arguments)
        return self.start_prebuilt_task(operator, retry_delay, dag_id)

    def start_prebuilt_task(self, operator, retry_delay=30, dag_id="dag"):
        self.tasks.append(SimulatedTask(self, operator, retry_delay, dag_id))
        self.task_by_id[operator.task_id] = self.tasks[-1]
        return self.tasks[-1]

    def allocate_start_delay(self):
        self._last_start_at = max(time.time(), self._last_start_at + self.start_interval)
        return self._last_start_at - time.time()

    def run_task(self, *args, **arguments):
        """Start a task and return it after it has finished."""
        task = self.start_task(*args, **arguments)
        self.wait_until(lambda: task.is_finished)
        return task

    def wait_for_tasks(self):
        unfinished_tasks = list(self.tasks)

        def are_all_finished():
            while unfinished_tasks and unfinished_tasks[-1].is_finished:
                unfinished_tasks.pop()
            return not unfinished_tasks

        self.wait_until(are_all_finished, poll_interval=1)

    def sleep(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def wait_until(self, condition, poll_interval=0.25, timeout=3 * DAY_SECONDS):
        async def poll_condition():
            deadline = time.time() + timeout
            while not condition():
                assert time.time() < deadline, (
                    f"The condition was not met within timeout={timeout} seconds. "
                    f"Task logs: {[task.log[-5:] for task in self.tasks[:3]]}"
                )
                await asyncio.sleep(poll_interval)

        self.loop.run_until_complete(poll_condition())

    def wait_until_polling(self, task):
        """Advance the clock until ``task`` has polled its turn for 5 seconds."""
        self.wait_until(lambda: "sai_turn_id" in task.xcom)
        self.sleep(5)

    def select_triggerer(self):
        return random.choice(self.triggerers) if self.triggerers else None

    def restart_triggerers(self, count=1):
        old_triggerers, self.triggerers = self.triggerers, [SimulatedProcess() for _ in range(count)]
        for task in self.tasks:
            task.move_trigger()
        for process in old_triggerers:
            process.kill()


def _open_hitl_request(task, **hitl_request):
    task.hitl_request = hitl_request
    task.hitl_requests.append(hitl_request)


def _close_hitl_request(task, message):
    assert task.airflow.loop.process in task.airflow.triggerers, "Only a triggerer can close a HITL request."
    if task.hitl_request:
        task.hitl_request["closed"], task.hitl_request = message, None
