"""Handles for a Dag run and its task instances."""

import json
import re
from contextlib import suppress
from urllib.parse import quote

import psutil

from tests.e2e.harness.poll import DEFAULT_TIMEOUT_SECONDS, wait_until

TERMINAL_STATES = {"success", "failed", "upstream_failed", "skipped"}


class Run:
    """One Dag run."""

    def __init__(self, stack, dag_id, run_id):
        self.stack = stack
        self.dag_id = dag_id
        self.run_id = run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"
        self.key = {"dag_id": dag_id, "run_id": run_id}

    def get_task(self, task_id, map_index=-1):
        return Task(self, task_id, map_index)

    def list_tasks(self):
        rows = self.stack.database.select_rows("current_task", "task_id, map_index", **self.key)
        return [self.get_task(*key) for key in sorted((row["task_id"], row["map_index"]) for row in rows)]

    @property
    def state(self):
        return self.stack.database.select_rows("dag_run", "state", **self.key)[0]["state"]

    def wait_for_state(self, state, timeout=DEFAULT_TIMEOUT_SECONDS):
        """Wait for a terminal state, and assert that it is ``state``."""
        wait_until(lambda: self.state in TERMINAL_STATES, self.format_status, timeout)
        assert self.state == state, self.format_status()
        return self

    def format_status(self):
        task_statuses = [task.format_status() for task in self.list_tasks() if task.state != "success"]
        return "\n".join([f"run {self.dag_id}/{self.run_id} in state {self.state}", *task_statuses[:3]])

    def set_state(self, state):
        self.stack.api.patch(self.path, state=state)

    def clear(self):
        self._wait_until_clearable()
        self.stack.api.post(f"{self.path}/clear", dry_run=False)

    def clear_tasks(self, *task_ids):
        """Clear task instances. Pass a mapped task instance as ``[task_id, map_index]``."""
        self._wait_until_clearable()
        self.stack.api.post(
            f"/dags/{self.dag_id}/clearTaskInstances",
            dag_run_id=self.run_id,
            task_ids=task_ids,
            only_failed=False,
            dry_run=False,
        )

    def delete(self):
        self.stack.api.delete(self.path)

    def _wait_until_clearable(self):
        # A scheduler that is finalizing the run overwrites the cleared state, so the task never starts.
        def is_finalizing():
            has_only_finished_tasks = all(task.state in TERMINAL_STATES for task in self.list_tasks())
            return has_only_finished_tasks and self.state not in TERMINAL_STATES

        wait_until(lambda: not is_finalizing(), self.format_status)
        # A worker can still write to the state store after its task has reached a terminal state.
        for task in self.list_tasks():
            if task.state in TERMINAL_STATES:
                task.wait_for_worker_exit()


class Task:
    """One task instance, across all of its tries."""

    def __init__(self, run, task_id, map_index):
        self.run = run
        self.task_id = task_id
        self.map_index = map_index
        self.path = f"{run.path}/taskInstances/{task_id}"
        self.key = {**run.key, "task_id": task_id, "map_index": map_index}
        self._api = run.stack.api
        self._database = run.stack.database

    def __getitem__(self, column):
        """Return a column of the ``task_instance`` row, or None before a mapped task is expanded."""
        rows = self._database.select_rows("current_task", column, **self.key)
        return rows[0][column] if rows else None

    @property
    def state(self):
        return self["state"]

    @property
    def try_number(self):
        return self["try_number"]

    @property
    def state_history(self):
        """All states of the task instance, oldest first."""
        return [row["state"] for row in self._database.select_rows("state_history", "state", **self.key)]

    @property
    def page_url(self):
        map_suffix = f"/mapped/{self.map_index}" if self.map_index >= 0 else ""
        return f"{self.run.stack.url}{self._ui_path}{map_suffix}"

    @property
    def tab_path(self):
        """The route of the Sai tab, for a task that is not mapped."""
        return f"/sai{self._ui_path}/"

    @property
    def _ui_path(self):
        return f"/dags/{self.run.dag_id}/runs/{quote(self.run.run_id, safe='')}/tasks/{self.task_id}"

    def wait_for_state(self, state, try_number=None, timeout=DEFAULT_TIMEOUT_SECONDS):
        """Wait for ``state`` in try ``try_number`` or later. Fail immediately on another terminal state."""

        def has_expected_state():
            rows = self._database.select_rows("current_task", "state, try_number", **self.key)
            if not rows or rows[0]["try_number"] < (try_number or 0):
                return False
            actual = rows[0]["state"]
            assert actual == state or actual not in TERMINAL_STATES, (
                f"Expected state {state} of {self.format_status()}"
            )
            return actual == state

        wait_until(has_expected_state, lambda: f"state {state} of {self.format_status()}", timeout)
        return self

    def wait_for_xcom(self, key):
        def has_xcom():
            return bool(self._database.select_rows("current_xcom", "key", key=key, **self.key))

        wait_until(has_xcom, lambda: f"XCom {key} of {self.format_status()}")
        return self.get_xcom(key)

    def wait_for_log(self, text, try_number=None):
        wait_until(
            lambda: text in self.read_log(try_number),
            lambda: f"{text!r} in the log of {self.format_status()}",
        )

    def wait_for_worker_exit(self):
        if pid := self["pid"]:
            wait_until(lambda: has_process_exited(pid), lambda: f"exit of pid {pid}, {self.format_status()}")

    def format_status(self):
        name = f"{self.task_id}[{self.map_index}]"
        return f"task {name}, try {self.try_number}, states {self.state_history}:\n{self.read_log()[-5000:]}"

    def get_xcom(self, key="return_value"):
        return self._api.get(f"{self.path}/xcomEntries/{key}", map_index=self.map_index)["value"]

    def get_xcoms(self):
        entries = self._api.get(f"{self.path}/xcomEntries", map_index=self.map_index)["xcom_entries"]
        return {entry["key"]: self.get_xcom(entry["key"]) for entry in entries}

    def list_log_files(self, try_number=None):
        """Return the worker and trigger log files of ``try_number``, by default of the latest try."""
        directory = self.run.stack.home.root / f"logs/dag_id={self.run.dag_id}/run_id={self.run.run_id}"
        directory /= f"task_id={self.task_id}"
        if self.map_index >= 0:
            directory /= f"map_index={self.map_index}"
        return sorted(directory.glob(f"attempt={try_number or self.try_number}.log*"))

    def read_log(self, try_number=None):
        """Return the messages and exceptions in the log files of ``try_number``, one per line."""
        lines = []
        for path in self.list_log_files(try_number):
            for record in _parse_log_records(path):
                lines.append(str(record.get("event")))
                errors = record.get("error_detail") or []
                lines += [f"{error['exc_type']}: {error['exc_value']}" for error in errors]
        return "\n".join(lines)

    def find_log_lines(self, *values):
        """Return the log lines of the latest try that contain all of ``values``."""
        return [line for line in self.read_log().splitlines() if all(value in line for value in values)]

    def set_state(self, state):
        map_suffix = f"/{self.map_index}" if self.map_index >= 0 else ""
        self._api.patch(self.path + map_suffix, new_state=state)

    def clear(self):
        """If a worker is running the task, Airflow delays the next try by ``retry_delay``."""
        self.run.clear_tasks([self.task_id, self.map_index] if self.map_index >= 0 else self.task_id)

    def delete_run(self):
        """Fail the run, as the API requires, and delete it. Airflow would recreate a deleted task."""
        self.run.set_state("failed")
        # The scheduler crashes if a run is deleted during the pass that loaded it.
        self._database.wait_for_scheduler_pass()
        self.run.delete()

    def get_process(self):
        """Return the process that is executing the task."""
        assert self.state == "running", self.format_status()
        return psutil.Process(self["pid"])

    def kill_worker(self):
        """Send SIGKILL to the task process and its supervisor, so that neither reports the failure."""
        process = self.get_process()
        process.parent().kill()
        with suppress(psutil.NoSuchProcess):
            process.kill()

    def get_hitl_request(self):
        """Return the task's Required Action, with or without a response, or None."""
        details = self._api.get(f"{self.run.path}/hitlDetails", task_id=self.task_id)["hitl_details"]
        return next((item for item in details if item["task_instance"]["map_index"] == self.map_index), None)

    def send_hitl_response(self, *chosen_options, **params_input):
        return self._api.patch(
            f"{self.path}/{self.map_index}/hitlDetails",
            chosen_options=chosen_options,
            params_input=params_input,
        )


def has_process_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _parse_log_records(path):
    # The last record can be incomplete, and each deferral overwrites the previous one's records and newlines.
    for text in re.split(r'(?=\{"timestamp":)', path.read_text(errors="replace")):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(text)[0]
