"""A delayed download delivers the file that the turn wrote, or fails with ``download_failed``."""

import math
import random
import time

import pytest

from airflow_provider_sai.testing import Readings
from tests.tasks.test_files import REMOTE_PATH, SINGLE_FILE_SCHEMA, call_before_block_request, read_file_url

# Two blocks each.
CONTENT, OTHER_CONTENT = (random.Random(seed).randbytes(200_000) for seed in range(2))
DELAYS = ("paused_dag", "dead_triggerer", "retry", "rate_limit")
SENDERS = ("other_session", "same_session")
UPDATED_AT_MODES = ("events", "restless", "still")


class DelayedDownload:
    """A task whose turn wrote ``REMOTE_PATH`` and ended. Its download is delayed until ``resume``."""

    def __init__(self, simulate, directory, delay, updated_at="events", clock_skew=0, **arguments):
        self.airflow = simulated_airflow = simulate(
            readings=Readings(updated_at=updated_at),
            rate_limits={"block": (1, 3600)} if delay == "rate_limit" else True,
            clock=lambda: time.time() + clock_skew,
        )
        self.sai, self._delay = simulated_airflow.sai, delay
        self.sai.script(when="Fetch", output={"pdf": REMOTE_PATH}, duration=math.inf)
        self.task = simulated_airflow.start_task(
            "Fetch it.",
            output_schema=SINGLE_FILE_SCHEMA,
            download_to=directory,
            retries=2,
            retry_delay=1200,
            **arguments,
        )
        simulated_airflow.wait_until_polling(self.task)
        self.turn = self.sai.turns[0]
        if delay == "paused_dag":
            simulated_airflow.paused_dag_ids.add("dag")
        elif delay == "dead_triggerer":
            simulated_airflow.restart_triggerers(0)
        elif delay == "retry":
            call_before_block_request(simulated_airflow, 2, self.task.kill_worker)
        simulated_airflow.sleep(100)
        self.sai.add_file(REMOTE_PATH, CONTENT)
        simulated_airflow.sleep(10)
        self.sai.finish_turn(self.turn.id)

    def start_external_turn(self, sender):
        if sender == "other_session":
            return self.sai.start_foreign_turn("m1", 200, another_key=True)
        return self.sai.start_foreign_turn("m1", 200, session_id=self.turn.session_id)

    def resume(self):
        self.airflow.paused_dag_ids.clear()
        if self._delay == "dead_triggerer":
            self.airflow.restart_triggerers()
        self.airflow.wait_for_tasks()

    def assert_download_failed(self, directory, expected_text="the turn ended"):
        task, summary = self.task, self.task.xcom["sai_turn"]
        assert task.state == "failed"
        assert summary["reason"] == "download_failed"
        assert summary["output"] == {"pdf": REMOTE_PATH}
        assert expected_text in str(task.error)
        assert task.try_number <= task.max_tries, "The failure is not retryable."
        assert list(directory.rglob("*.pdf")) == []
        assert [turn.id for turn in self.sai.turns if not turn.foreign or turn.aborted] == [self.turn.id]
        assert self.airflow.database.list_keys("claims") == []

    def assert_downloaded(self):
        assert self.task.state == "success", self.task.errors
        assert read_file_url(self.task.output["pdf"]) == CONTENT


@pytest.mark.parametrize("updated_at", UPDATED_AT_MODES)
@pytest.mark.parametrize("writer", [*SENDERS, "user"])
@pytest.mark.parametrize("delay", DELAYS)
def test_overwrite_during_delay_fails_the_download(simulate, tmp_path, delay, writer, updated_at):
    download = DelayedDownload(simulate, tmp_path, delay, updated_at)
    download.airflow.sleep(60)
    if writer != "user":
        download.start_external_turn(writer)
    download.airflow.sleep(150)
    download.sai.add_file(REMOTE_PATH, OTHER_CONTENT)
    download.airflow.sleep(600)
    download.resume()
    download.assert_download_failed(tmp_path, "changed")


@pytest.mark.parametrize("updated_at", UPDATED_AT_MODES)
@pytest.mark.parametrize("sender", SENDERS)
@pytest.mark.parametrize("delay", ["paused_dag", "dead_triggerer"])
@pytest.mark.parametrize("is_running", [True, False])
def test_immediate_overwrite_by_next_turn_fails_the_download(
    simulate, tmp_path, delay, sender, updated_at, is_running
):
    download = DelayedDownload(simulate, tmp_path, delay, updated_at)
    external_turn_id = download.start_external_turn(sender)
    download.sai.add_file(REMOTE_PATH, OTHER_CONTENT)
    download.airflow.sleep(1)
    if not is_running:
        download.sai.finish_turn(external_turn_id)
    download.resume()
    download.assert_download_failed(tmp_path)


@pytest.mark.parametrize("updated_at", UPDATED_AT_MODES)
@pytest.mark.parametrize("sender", [*SENDERS, None])
@pytest.mark.parametrize("delay", DELAYS)
def test_delay_without_overwrite_succeeds(simulate, tmp_path, delay, sender, updated_at):
    # The end time of an unpolled turn comes from updatedAt or, if that is unusable, from the trajectory.
    needs_trajectory = delay == "dead_triggerer" and (updated_at != "events" or sender == "same_session")
    download = DelayedDownload(simulate, tmp_path, delay, updated_at, record_trajectory=needs_trajectory)
    download.airflow.sleep(60)
    if sender:
        download.start_external_turn(sender)
    download.sai.add_file("~/Downloads/unrelated.pdf", OTHER_CONTENT)
    download.airflow.sleep(600)
    download.resume()
    download.assert_downloaded()


@pytest.mark.parametrize("clock_skew", [-7200, 7200])
@pytest.mark.parametrize("is_overwritten", [True, False])
@pytest.mark.parametrize(("updated_at", "record_trajectory"), [("events", False), ("still", True)])
def test_server_clock_skew_does_not_change_result(
    simulate, tmp_path, updated_at, record_trajectory, is_overwritten, clock_skew
):
    download = DelayedDownload(
        simulate, tmp_path, "dead_triggerer", updated_at, clock_skew, record_trajectory=record_trajectory
    )
    download.airflow.sleep(15)
    if is_overwritten:
        download.sai.add_file(REMOTE_PATH, OTHER_CONTENT)
    download.airflow.sleep(600)
    download.resume()
    if is_overwritten:
        download.assert_download_failed(tmp_path, "changed after the turn ended")
    else:
        download.assert_downloaded()


def test_unknown_end_time_fails_the_download_and_names_record_trajectory(simulate, tmp_path):
    download = DelayedDownload(simulate, tmp_path, "dead_triggerer", "still")
    download.airflow.sleep(600)
    download.resume()
    download.assert_download_failed(tmp_path, "record_trajectory=True")


def test_transient_errors_while_reading_turn_end_time_do_not_change_result(simulate, tmp_path):
    download = DelayedDownload(simulate, tmp_path, "dead_triggerer")
    download.airflow.sleep(600)
    for endpoint in ("sessions", "auth", "events"):
        download.sai.fault(endpoint, 503, times=12)
    download.resume()
    download.assert_downloaded()
    assert download.task.try_number == 1


@pytest.mark.parametrize("content", [OTHER_CONTENT, CONTENT + b"appended"], ids=["replaced", "appended"])
def test_overwrite_during_download_is_not_retried(simulated_airflow, tmp_path, content):
    simulated_airflow.sai.add_file(REMOTE_PATH, CONTENT)
    simulated_airflow.sai.script(output={"pdf": REMOTE_PATH})
    task = simulated_airflow.start_task(
        output_schema=SINGLE_FILE_SCHEMA, download_to=tmp_path, retries=1, safe_to_repeat=True
    )
    call_before_block_request(
        simulated_airflow, 2, lambda: simulated_airflow.sai.add_file(REMOTE_PATH, content)
    )
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("failed", 1, 1)
    assert "changed while it was being copied" in str(task.error)


@pytest.mark.parametrize("updated_at", UPDATED_AT_MODES)
@pytest.mark.parametrize("new_session", [True, False])
@pytest.mark.parametrize("poll_interval", [3, 120])
def test_immediate_download_of_file_written_at_turn_end_succeeds(
    simulate_each_mode, tmp_path, updated_at, new_session, poll_interval
):
    simulated_airflow = simulate_each_mode(readings=Readings(updated_at=updated_at))
    simulated_airflow.run_task()

    def write_file(turn):
        simulated_airflow.sai.add_file(REMOTE_PATH, turn.id)
        return {"pdf": REMOTE_PATH}

    simulated_airflow.sai.script(output=write_file, duration=200, finalizing=45)
    task = simulated_airflow.run_task(
        output_schema=SINGLE_FILE_SCHEMA,
        download_to=tmp_path,
        new_session=new_session,
        poll_interval=poll_interval,
    )
    assert task.state == "success", task.errors
    assert read_file_url(task.output["pdf"]).decode() == simulated_airflow.sai.turns[1].id
