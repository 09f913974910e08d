"""Trigger the batches while killing components, stopping tasks, pausing Dags and starting external turns."""

import itertools
import random
import time
from collections import Counter, deque
from contextlib import suppress

import psutil

from tests.chaos.accounts import script_job
from tests.chaos.cluster import READY_MESSAGE_BY_COMPONENT
from tests.chaos.killer import ComponentKiller
from tests.chaos.logs import LogCollector
from tests.chaos.workload import (
    CANARIES,
    DAG_IDS,
    REPLAY_DAG_ID,
    build_batch,
    get_file_path,
    list_machine_ids,
)
from tests.e2e.approval_steps import submit_response
from tests.e2e.harness.runs import TERMINAL_STATES

#: The next batch starts when at most this many tasks are unfinished.
MAX_BACKLOG_SIZE = 40
EXTERNAL_TURN_INTERVAL_RANGE_SECONDS = (5, 15)
PAUSE_DURATION_RANGE_SECONDS = (20, 50)
PAUSE_INTERVAL_RANGE_SECONDS = (40, 100)
#: Pairs of whether to kill the process that polls the task's turn first, and the stop action.
STOP_CASES = list(itertools.product((True, False), ("failed", "cleared", "deleted", "success")))
STOP_CASES_WITHOUT_MARKS = list(itertools.product((True, False), ("deleted", "cleared")))
#: The time that orphan cleanup has for turns and locks after the last task has finished.
CLEANUP_TIMEOUT_SECONDS = 120


class ChaosRunner:
    def __init__(self, stack, accounts, batch_count, seed):
        self.uses_marks = seed % 2 == 1
        self.output_directory = stack.home.root / "downloads"
        self.stack, self.accounts = stack, accounts
        self.log_collector = LogCollector(stack.home.root)
        self.killer = ComponentKiller(stack.airflow.components, seed)
        self._pending_run_ids = [f"batch-{index:02}" for index in range(batch_count)]
        self._account_by_run_id = dict(zip(self._pending_run_ids, itertools.cycle(accounts)))
        self.jobs = {job.key: job for run_id in self._pending_run_ids for job in build_batch(run_id)}
        self._random = random.Random(seed)
        self._stop_cases_by_task_id = {}
        self._unreplayed_run_ids = list(self._account_by_run_id)
        self._overwritten_turn_ids = set()
        self._next_external_turn_at = self._next_report_at = 0
        self._started_at = time.time()
        self._paused_dag_id, self._next_pause_at = None, time.time() + PAUSE_INTERVAL_RANGE_SECONDS[0]
        self.pause_count = self.stop_after_kill_count = 0
        self.stop_time_by_turn_id = {}

    def run_workload(self, timeout):
        """Run until all tasks have finished or ``timeout`` seconds have passed, then wait for cleanup."""
        self._configure_accounts()
        deadline = self._started_at + timeout
        while (unfinished_jobs := self._refresh_job_states()) and time.time() < deadline:
            if self.killer.is_ready("api-server"):
                self._trigger_next_batch(unfinished_jobs)
                self._trigger_replays(unfinished_jobs)
                self._answer_approvals(unfinished_jobs)
                self._stop_next_task(unfinished_jobs)
                self._toggle_dag_pause()
            self._overwrite_files(unfinished_jobs)
            if component_name := self.killer.kill_next_component():
                self._print_event(f"killed {component_name}")
            self._start_external_turn()
            self._print_progress(unfinished_jobs)
            self._run_tick()
        deadline = time.time() + CLEANUP_TIMEOUT_SECONDS
        while not self.killer.is_ready("api-server") and time.time() < deadline:
            self._run_tick()
        for dag_id in DAG_IDS:
            self.stack.api.patch(f"/dags/{dag_id}", is_paused=False)
        while time.time() < deadline and (
            self.stack.list_lock_keys()
            or any(turn.ended_at is None and not turn.foreign for turn in self.turns)
        ):
            self._run_tick()
        self._refresh_job_states()
        for row in self._select_job_rows("current_xcom", "*"):
            self._get_job(row).xcoms[row["key"]] = row["value"]

    @property
    def turns(self):
        return [turn for sai in self.accounts.values() for turn in sai.turns]

    @property
    def rejected_messages(self):
        """The POST /message requests that received HTTP 409."""
        requests = (request for sai in self.accounts.values() for request in sai.requests)
        return [request for request in requests if (request.endpoint, request.status) == ("message", 409)]

    def _configure_accounts(self):
        self.stack.api.post("/variables", key="portal_password", value=CANARIES["password"])
        for name, sai in self.accounts.items():
            self.stack.add_connection(name, sai, events_per_hour=1200, request_timeout=5)
        for job in self.jobs.values():
            script_job(self._get_emulator(job), job, self._random)

    def _run_tick(self):
        self.stack.airflow.raise_if_crashed()
        self.killer.restart_due_components()
        self.log_collector.read_task_logs()
        time.sleep(1)

    def _refresh_job_states(self):
        for job in self.jobs.values():
            job.state = "deleted" if job.stop_action == "deleted" else job.state
        for row in self._select_job_rows("current_task", "run_id, task_id, map_index, state, try_number"):
            job = self._get_job(row)
            job.state, job.try_number = row["state"], row["try_number"]
        return [job for job in self.jobs.values() if job.state not in (*TERMINAL_STATES, "deleted")]

    def _select_job_rows(self, table, columns):
        rows = self.stack.database.select_rows(table, columns)
        return [row for row in rows if (row["run_id"], row["task_id"], row["map_index"]) in self.jobs]

    def _trigger_next_batch(self, unfinished_jobs):
        backlog_size = sum(job.run_id not in self._pending_run_ids for job in unfinished_jobs)
        if self._pending_run_ids and backlog_size <= MAX_BACKLOG_SIZE:
            run_id = self._pending_run_ids.pop(0)
            for dag_id in sorted({job.dag_id for job in build_batch(run_id)} - {REPLAY_DAG_ID}):
                self._trigger_run(dag_id, run_id)

    def _trigger_replays(self, unfinished_jobs):
        unfinished_work_ids = {job.work_id for job in unfinished_jobs if not job.kind.is_replay}
        for run_id in list(self._unreplayed_run_ids):
            if not any(
                job.kind.is_replay and job.work_id in unfinished_work_ids for job in build_batch(run_id)
            ):
                self._unreplayed_run_ids.remove(run_id)
                self._trigger_run(REPLAY_DAG_ID, run_id)

    def _trigger_run(self, dag_id, run_id):
        params = {"account": self._account_by_run_id[run_id], "output_directory": str(self.output_directory)}
        self.stack.trigger_dag(dag_id, run_id, **params)

    def _answer_approvals(self, unfinished_jobs):
        for job in unfinished_jobs:
            turn = (job.kind.hitl_option or job.kind.is_denied_externally) and self._find_started_turn(job)
            if not (turn and turn.status == "needs_input"):
                continue
            if job.kind.is_denied_externally:
                self._get_emulator(job).answer(turn.id, "no")
            elif job.state == "deferred":
                task = self.stack.get_run(job.dag_id, job.run_id).get_task(job.task_id, job.map_index)
                if (hitl_request := task.get_hitl_request()) and not hitl_request["response_received"]:
                    # HTTP 409 if the task has resumed meanwhile. The next tick retries.
                    with suppress(RuntimeError):
                        submit_response(task, hitl_request, job.kind.hitl_option)

    def _overwrite_files(self, unfinished_jobs):
        for job in unfinished_jobs:
            turn = job.kind.is_overwritten and self._find_started_turn(job)
            if turn and turn.ended_at and turn.id not in self._overwritten_turn_ids:
                self._overwritten_turn_ids.add(turn.id)
                self._get_emulator(job).start_foreign_turn(turn.machine_id, duration=5)
                self._get_emulator(job).add_file(get_file_path(job.work_id), b"Another vendor's statement")

    def _stop_next_task(self, unfinished_jobs):
        for job in unfinished_jobs:
            if job.kind.is_stopped and not job.stop_action and (turn := self._find_started_turn(job)):
                stop_cases = self._stop_cases_by_task_id.setdefault(
                    job.task_id, deque(STOP_CASES if self.uses_marks else STOP_CASES_WITHOUT_MARKS)
                )
                should_kill, action = stop_cases[0]
                task = self.stack.get_run(job.dag_id, job.run_id).get_task(job.task_id, job.map_index)
                if should_kill and not self._kill_polling_process(job, task):
                    continue
                stop_cases.rotate(-1)
                job.stop_action = action
                self.stop_after_kill_count += should_kill
                # Queue an external turn, which an abort that is not scoped to the turn would hit.
                self._get_emulator(job).start_foreign_turn(turn.machine_id, duration=5)
                self._stop_task(task, action)
                self.stop_time_by_turn_id[turn.id] = time.time()
                self._print_event(
                    f"stopped {job} during {turn.id}: {action}{', after a kill' if should_kill else ''}"
                )
                return

    def _stop_task(self, task, action):
        if action == "cleared":
            task.clear()
        elif action != "deleted":
            task.set_state(action)
        elif self.uses_marks:
            task.delete_run()
        else:
            self.stack.database.delete_run(task.run)

    def _find_started_turn(self, job):
        turns = self._get_emulator(job).turns
        return next((turn for turn in turns if turn.acted and turn.inputs.get("job") == job.work_id), None)

    def _kill_polling_process(self, job, task):
        """Kill both triggerers, or the task's worker. Return False if that is not possible yet."""
        if not self.killer.is_cluster_ready:
            return False
        names = []
        if task.state == "deferred":
            names = ["triggerer", "triggerer-2"]
        elif not job.kind.options.get("deferrable", True):
            with suppress(psutil.Error, AssertionError):
                parent_pids = {parent.pid for parent in task.get_process().parents()}
                names = [
                    name
                    for name in READY_MESSAGE_BY_COMPONENT
                    if self.stack.airflow.components[name].pid in parent_pids
                ]
        for name in names:
            self.killer.kill_component(name)
        return bool(names)

    def _toggle_dag_pause(self):
        if time.time() >= self._next_pause_at:
            dag_id = self._paused_dag_id or self._random.choice(DAG_IDS)
            should_pause = not self._paused_dag_id
            self.stack.api.patch(f"/dags/{dag_id}", is_paused=should_pause)
            self._paused_dag_id = dag_id if should_pause else None
            self.pause_count += should_pause
            self._next_pause_at = time.time() + self._random.uniform(
                *(PAUSE_DURATION_RANGE_SECONDS if should_pause else PAUSE_INTERVAL_RANGE_SECONDS)
            )
            self._print_event(f"{'paused' if should_pause else 'unpaused'} {dag_id}")

    def _start_external_turn(self):
        if time.time() >= self._next_external_turn_at:
            choose, uniform = self._random.choice, self._random.uniform
            account = choose(list(self.accounts))
            self.accounts[account].start_foreign_turn(choose(list_machine_ids(account)), uniform(5, 20))
            self._next_external_turn_at = time.time() + uniform(*EXTERNAL_TURN_INTERVAL_RANGE_SECONDS)

    def _print_progress(self, unfinished_jobs):
        if time.time() >= self._next_report_at:
            self._next_report_at = time.time() + 30
            state_counts = Counter(job.state for job in unfinished_jobs if job.state)
            state_summary = "".join(f", {count} {state}" for state, count in state_counts.items())
            finished_count = len(self.jobs) - len(unfinished_jobs)
            self._print_event(f"{finished_count} of {len(self.jobs)} tasks have finished{state_summary}")

    def _print_event(self, text):
        print(f"{time.time() - self._started_at:5.0f} s  {text}")

    def _get_job(self, row):
        return self.jobs[row["run_id"], row["task_id"], row["map_index"]]

    def _get_emulator(self, job):
        return self.accounts[self._account_by_run_id[job.run_id]]
