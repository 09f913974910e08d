"""Tasks that share machines through the queue."""

import itertools
import math
import random
import time

import pytest

from airflow_provider_sai import SaiTaskRetryableError
from airflow_provider_sai.testing import Ask, Machine, Readings

READINGS = [
    Readings(busy_machine=busy_mode, replaced_session=replaced, refused_messages_count=counted)
    for busy_mode, replaced, counted in itertools.product(
        ["wait", "conflict"], ["open", "closed"], [True, False]
    )
]
MACHINE_IDS = ["m1", "m2", "m3"]


def start_tasks(simulated_airflow, count, min_duration=20, max_duration=90, **arguments):
    duration_generator = random.Random(count)
    for _ in range(count):
        simulated_airflow.sai.script(
            duration=duration_generator.uniform(min_duration, max_duration), output=lambda turn: turn.message
        )
    return [simulated_airflow.start_task(f"Job {index}", **arguments) for index in range(count)]


def assert_each_ran_once(simulated_airflow, tasks):
    assert [(task.state, task.try_number, task.output) for task in tasks] == [
        ("success", 1, task.operator.message) for task in tasks
    ]
    assert sum(turn.acted and not turn.foreign for turn in simulated_airflow.sai.turns) == len(tasks)


def count_collisions(simulated_airflow):
    return sum(
        turn.sent_to_busy_machine for turn in simulated_airflow.sai.turns
    ) + simulated_airflow.sai.count("message", 409)


@pytest.mark.parametrize("readings", READINGS, ids=repr)
def test_tasks_sharing_machines_send_one_message_and_open_one_session_each(simulate, readings):
    simulated_airflow = simulate(machines=MACHINE_IDS, readings=readings)
    tasks = start_tasks(simulated_airflow, 30, machine_id=MACHINE_IDS)
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    assert count_collisions(simulated_airflow) == 0
    assert simulated_airflow.sai.count("message") == 30
    assert simulated_airflow.sai.count("new-session") == 30
    assert max(task.worker_seconds for task in tasks) < 2


@pytest.mark.parametrize("readings", READINGS, ids=repr)
@pytest.mark.parametrize("settings", [{"triggerers": 2}, {"defaults": {"deferrable": False}}], ids=repr)
def test_multiple_processes_keep_queue_order_without_collisions(simulate, readings, settings):
    simulated_airflow = simulate(machines=MACHINE_IDS, readings=readings, **settings)
    tasks = start_tasks(simulated_airflow, 15, machine_id=MACHINE_IDS)
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    assert count_collisions(simulated_airflow) == 0
    assert [turn.message for turn in simulated_airflow.sai.turns] == [f"Job {index}" for index in range(15)]
    assert simulated_airflow.sai.count("*", 429) == 0


def test_queue_order_is_kept_across_triggerer_restarts(simulate):
    simulated_airflow = simulate()
    tasks = start_tasks(simulated_airflow, 10)
    for _ in range(12):
        simulated_airflow.sleep(37)
        assert any(task.state == "deferred" for task in tasks)
        simulated_airflow.restart_triggerers()
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    assert count_collisions(simulated_airflow) == 0
    assert [turn.message for turn in simulated_airflow.sai.turns] == [f"Job {index}" for index in range(10)]


def test_task_with_expired_reservation_is_requeued_and_runs_once(simulate):
    simulated_airflow = simulate()
    tasks = start_tasks(simulated_airflow, 3)
    simulated_airflow.sleep(1)
    simulated_airflow.scheduler_delay = 400
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    assert count_collisions(simulated_airflow) == 0
    assert any(task.log.find_lines("reservation", "expired") for task in tasks)


def test_queue_is_fifo_and_pinned_task_is_not_starved(simulate):
    simulated_airflow = simulate(machines=MACHINE_IDS)
    for index in range(24):
        simulated_airflow.sai.script(duration=60 + index)
        simulated_airflow.start_task(f"{index}", machine_id="m2" if index == 6 else MACHINE_IDS)
        simulated_airflow.sleep(1)
    simulated_airflow.wait_for_tasks()
    order = [int(turn.message) for turn in simulated_airflow.sai.turns]
    assert [index for index in order if index != 6] == [index for index in range(24) if index != 6]
    assert order.index(6) <= 8


def test_queued_task_logs_position_and_is_dequeued_when_killed(deferred_airflow):
    _, killed, last = start_tasks(deferred_airflow, 3, 100, 100)
    deferred_airflow.sleep(20)
    assert last.log[-1] == "Position 2 in the queue for m1 (busy)."
    killed.mark_state("failed")
    deferred_airflow.wait_for_tasks()
    assert last.log.find_lines("Position 1 in the queue")
    first_turn, next_turn = deferred_airflow.sai.turns
    assert (first_turn.message, next_turn.message) == ("Job 0", "Job 2")
    assert next_turn.sent_at - first_turn.ended_at < 7


def test_unused_reservation_is_released_within_seconds(deferred_airflow):
    deferred_airflow.sai.fault("message", 400, body={"error": "unknown_model"})
    started_at = time.time()
    rejected, other = deferred_airflow.start_task(), deferred_airflow.start_task()
    deferred_airflow.wait_for_tasks()
    assert (rejected.state, other.state) == ("failed", "success")
    assert deferred_airflow.sai.turns[0].sent_at - started_at < 15


def test_machine_is_released_when_turn_is_finalizing(deferred_airflow):
    deferred_airflow.sai.script(finalizing=100)
    deferred_airflow.start_task(), deferred_airflow.start_task()
    deferred_airflow.wait_for_tasks()
    first, second = deferred_airflow.sai.turns
    assert second.sent_at - first.ended_at < 7


def test_machine_stays_locked_during_pending_approval(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?")])
    approval_task, queued_task = deferred_airflow.start_task(), deferred_airflow.start_task()
    deferred_airflow.sleep(1800)
    approval_task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert (queued_task.state, count_collisions(deferred_airflow)) == ("success", 0)


def test_machine_that_fails_to_start_gets_cooldown(simulate):
    simulated_airflow = simulate(machines=[Machine("m1", fails_to_start=True), "m2"])
    tasks = start_tasks(simulated_airflow, 4, 30, 30, machine_id=["m1", "m2"], retries=1)
    simulated_airflow.wait_for_tasks()
    assert {task.state for task in tasks} == {"success"}
    assert [turn.machine_id for turn in simulated_airflow.sai.turns].count("m1") == 1


def test_retry_avoids_machine_that_failed_to_start(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=[Machine("m1", fails_to_start=True), "m2"])
    task = simulated_airflow.run_task(machine_id=["m1", "m2"], retries=1, retry_delay=7200)
    assert task.state == "success"
    assert [turn.machine_id for turn in simulated_airflow.sai.turns] == ["m1", "m2"]


def test_task_waits_for_external_turn(simulated_airflow):
    simulated_airflow.sai.start_foreign_turn("m1", duration=2000)
    task = simulated_airflow.run_task()
    external_turn, owned_turn = simulated_airflow.sai.turns
    assert (task.state, count_collisions(simulated_airflow), external_turn.aborted) == ("success", 0, False)
    assert owned_turn.sent_at - external_turn.ended_at < 40
    assert task.log.find_lines("m1 (busy with an external turn)")


def test_external_turn_started_after_reservation_requeues_task(deferred_airflow):
    first, task = deferred_airflow.start_task(), deferred_airflow.start_task()
    deferred_airflow.wait_until(lambda: task.trigger_names and task.state == "scheduled")
    assert first.trigger_names == ["SaiTurnTrigger"]
    deferred_airflow.sai.start_foreign_turn("m1", duration=200)
    deferred_airflow.wait_for_tasks()
    assert (task.state, count_collisions(deferred_airflow)) == ("success", 0)
    assert task.trigger_names.count("SaiQueueTrigger") > 1


@pytest.mark.parametrize("busy_mode", ["wait", "conflict"])
def test_task_succeeds_with_few_sessions_when_busy_checks_are_rate_limited(simulate, busy_mode):
    simulated_airflow = simulate(readings=Readings(busy_machine=busy_mode))
    simulated_airflow.sai.start_foreign_turn("m1", duration=1500)
    simulated_airflow.sai.fault("events", 429, times=None)
    task = simulated_airflow.run_task()
    assert (task.state, task.try_number) == ("success", 1)
    assert simulated_airflow.sai.count("message") < 15
    assert simulated_airflow.sai.count("new-session") == (1 if busy_mode == "conflict" else 3)


@pytest.mark.parametrize(("update_delay", "state"), [(300, "success"), (3000, "failed")])
def test_queue_tolerates_api_key_rotation_but_fails_on_revoked_key(deferred_airflow, update_delay, state):
    deferred_airflow.sai.start_foreign_turn("m1", duration=100)
    tasks = start_tasks(deferred_airflow, 3)
    deferred_airflow.sleep(30)
    deferred_airflow.sai.api_key = "sapi_rotated"
    deferred_airflow.sleep(update_delay)
    deferred_airflow.save_connection()
    deferred_airflow.wait_for_tasks()
    assert [task.state for task in tasks] == [state] * 3
    assert deferred_airflow.sai.count("*", 401)


def test_free_plan_rate_limits_delay_whole_queue(simulate):
    simulated_airflow = simulate(plan="free")
    tasks = start_tasks(simulated_airflow, 50, 5, 10)
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    rate_limit_times = [request.at for request in simulated_airflow.sai.requests if request.status == 429]
    assert rate_limit_times
    assert min(later - earlier for earlier, later in itertools.pairwise(rate_limit_times)) > 4
    assert len(rate_limit_times) < 130
    assert tasks[-1].log.find_lines("POST /new-session")


def test_transient_error_does_not_serialize_later_submissions(simulate):
    simulated_airflow = simulate(machines=MACHINE_IDS)
    simulated_airflow.sai.fault("new-session", 503, seconds=12)
    simulated_airflow.run_task(machine_id=MACHINE_IDS)
    start_tasks(simulated_airflow, 3, machine_id=MACHINE_IDS)
    simulated_airflow.wait_for_tasks()
    assert simulated_airflow.sai.turns[-1].sent_at - simulated_airflow.sai.turns[1].sent_at < 1
    assert len(simulated_airflow.sai.turns) == 4


def test_upload_rate_limit_blocks_only_tasks_with_attachments(simulate, tmp_path):
    simulated_airflow = simulate(rate_limits={"upload": (1, 3600)})
    (tmp_path / "a.pdf").write_text("a")
    tasks = [
        simulated_airflow.start_task(name, attachments=tmp_path / "a.pdf" if "file" in name else None)
        for name in ("file 1", "file 2", "plain")
    ]
    simulated_airflow.wait_for_tasks()
    assert [turn.message for turn in simulated_airflow.sai.turns] == ["file 1", "plain", "file 2"]
    assert {(task.state, task.try_number) for task in tasks} == {("success", 1)}


def test_machine_id_is_required_with_multiple_machines_unless_connection_sets_it(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=MACHINE_IDS)
    error = simulated_airflow.run_task(retries=2).error
    assert (error.reason, "machine_id" in str(error)) == ("invalid_request", True)
    simulated_airflow.save_connection(extra={"machine_id": " m3 "})
    simulated_airflow.sleep(60)
    assert simulated_airflow.run_task().xcom["sai_machine_id"] == "m3"


def test_unknown_machine_id_fails_without_retry_and_is_named(simulated_airflow):
    task = simulated_airflow.run_task(machine_id="m1, m9", retries=2)
    assert (task.state, task.try_number, simulated_airflow.sai.count("message")) == ("failed", 1, 0)
    assert task.error.reason == "invalid_request"
    assert ("'m9'" in str(task.error), "m1" in str(task.error)) == (True, True)


def test_offline_own_machine_fails_without_retry_unless_another_is_listed(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=[Machine("laptop", kind="own", online=False), "m2"])
    single_machine_task = simulated_airflow.run_task(machine_id="laptop", retries=2)
    assert single_machine_task.state == "failed"
    assert single_machine_task.try_number == 1
    assert single_machine_task.error.reason == "machine_offline"
    assert simulated_airflow.run_task(machine_id=["laptop", "m2"]).xcom["sai_machine_id"] == "m2"


def test_session_is_continued_on_its_machine(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=MACHINE_IDS, extras={"machine_id": "m1"})
    first = simulated_airflow.run_task(machine_id="m3")
    second = simulated_airflow.run_task(session_id=first.xcom["sai_session_id"])
    assert second.xcom["sai_machine_id"] == "m3"
    assert second.xcom["sai_session_id"] == first.xcom["sai_session_id"]
    assert simulated_airflow.sai.count("new-session") == 1


def test_unknown_session_id_fails_without_retry(simulated_airflow):
    task = simulated_airflow.run_task(session_id="cs_gone", retries=2)
    assert (task.state, task.try_number, task.error.reason) == ("failed", 1, "session_not_found")


def test_new_session_false_reuses_current_session(simulated_airflow):
    first, second = simulated_airflow.run_task(), simulated_airflow.run_task(new_session=False)
    assert second.xcom["sai_session_id"] == first.xcom["sai_session_id"]


@pytest.mark.slow
def test_request_count_is_equal_for_100_and_1000_queued_tasks(simulate):
    def count_requests_while_queued(queued_count):
        machine_ids = [f"m{index}" for index in range(10)]
        with simulate(machines=machine_ids, turn_duration=math.inf, capacity=2000) as simulated_airflow:
            for machine_id in machine_ids:
                simulated_airflow.sai.start_foreign_turn(machine_id)
            for _ in range(queued_count):
                simulated_airflow.start_task(machine_id=machine_ids)
            simulated_airflow.sleep(300)
            sai, store_requests = simulated_airflow.sai, simulated_airflow.database.request_counts
            initial_sai_count, initial_store_count = sai.count(), store_requests.total()
            simulated_airflow.sleep(1800)
            assert [task.state for task in simulated_airflow.tasks] == ["deferred"] * queued_count
            return sai.count() - initial_sai_count, store_requests.total() - initial_store_count

    assert count_requests_while_queued(1000) == pytest.approx(count_requests_while_queued(100), rel=0.03)


@pytest.mark.slow
def test_1000_tasks_keep_10_machines_busy_within_paid_plan_rate_limits(simulate, record_property):
    machine_ids = [f"m{index}" for index in range(10)]
    simulated_airflow = simulate(machines=machine_ids, keep_requests=0)
    tasks = start_tasks(simulated_airflow, 1000, 120, 600, machine_id=machine_ids)
    simulated_airflow.wait_for_tasks()
    turns = simulated_airflow.sai.turns
    first_sent_at, last_sent_at = turns[0].sent_at, turns[-1].sent_at
    busy_seconds = sum(min(turn.ended_at, last_sent_at) - turn.started_at for turn in turns[:-1])
    record_property("utilization", utilization := busy_seconds / (10 * (last_sent_at - first_sent_at)))
    assert_each_ran_once(simulated_airflow, tasks)
    assert (simulated_airflow.sai.count("*", 429), count_collisions(simulated_airflow)) == (0, 0)
    assert utilization >= 0.95


@pytest.mark.parametrize("machines_with_newer_sessions", [["m2"], ["m1", "m2", "m3"]])
def test_unlisted_session_is_continued_on_its_machine(simulate_each_mode, machines_with_newer_sessions):
    simulated_airflow = simulate_each_mode(machines=MACHINE_IDS)
    session_id = simulated_airflow.run_task(machine_id="m2").xcom["sai_session_id"]
    for machine_id in machines_with_newer_sessions * 20:
        simulated_airflow.sai.start_foreign_turn(machine_id, 0, another_key=True)
    task = simulated_airflow.run_task(session_id=session_id)
    assert task.state == "success"
    assert task.xcom["sai_machine_id"] == "m2"
    assert task.xcom["sai_session_id"] == session_id
    assert (
        simulated_airflow.run_task(session_id=session_id, machine_id=["m1", "m3"]).error.reason
        == "session_not_found"
    )


@pytest.mark.parametrize("busy_mode", ["wait", "conflict"])
@pytest.mark.parametrize("updated_at", ["restless", "still"])
def test_tasks_are_submitted_in_every_updated_at_mode(simulate_each_mode, updated_at, busy_mode):
    simulated_airflow = simulate_each_mode(readings=Readings(busy_machine=busy_mode, updated_at=updated_at))
    for duration in (0, 0, 0, 0, 0, 1500):
        simulated_airflow.sai.start_foreign_turn("m1", duration, another_key=True)
    simulated_airflow.sai.script(output=lambda turn: turn.message, times=None)
    tasks = [simulated_airflow.start_task(f"Job {index}") for index in range(4)]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=3000)
    assert_each_ran_once(simulated_airflow, tasks)
    assert sum(len(task.log.find_lines("started outside Airflow")) for task in tasks) < 10 * len(tasks)


def test_task_waits_for_turn_of_another_api_key(simulated_airflow):
    simulated_airflow.sai.start_foreign_turn("m1", duration=500, another_key=True)
    assert (simulated_airflow.run_task().state, count_collisions(simulated_airflow)) == ("success", 0)


@pytest.mark.parametrize(
    "error_message", ["The computer is unavailable.", "The agent could not take the message."]
)
def test_machines_that_reject_every_message_fail_all_queued_tasks_within_minutes(simulate, error_message):
    simulated_airflow = simulate(machines=["m1", "m2"])
    simulated_airflow.sai.fault("message", 409, times=None, body={"error": error_message})
    tasks = [simulated_airflow.start_task(machine_id=["m1", "m2"]) for _ in range(30)]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=400)
    assert {(task.error.reason, type(task.error)) for task in tasks} == {
        ("machine_unavailable", SaiTaskRetryableError)
    }
    assert simulated_airflow.sai.count("message") < 25


def test_another_machine_is_preferred_to_one_that_rejected_message(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=["m1", "m2"])
    simulated_airflow.sai.start_foreign_turn("m2", duration=900)

    def reject_on_m1(request, phase):
        if (request.endpoint, phase) == ("message", "before") and request.body["machineId"] == "m1":
            simulated_airflow.sai.fault("message", 409, body={"error": "The computer is unavailable."})

    simulated_airflow.sai.add_request_callback(reject_on_m1)
    task = simulated_airflow.run_task(machine_id=["m1", "m2"])
    assert (task.state, task.try_number, task.xcom["sai_machine_id"]) == ("success", 1, "m2")
    assert simulated_airflow.sai.count("message") < 12
    assert simulated_airflow.sai.count("message", 409)
