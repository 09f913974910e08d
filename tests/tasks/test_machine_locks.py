"""Machine locks and the queue are shared by all Airflow processes through the database."""

import itertools
import json
import math
import time

import pytest

from airflow_provider_sai import SaiHook
from airflow_provider_sai.testing import Ask, Machine
from tests.tasks.faults import is_submission
from tests.tasks.test_queue import MACHINE_IDS, assert_each_ran_once, count_collisions, start_tasks


def get_sent_messages(simulated_airflow):
    return [turn.message for turn in simulated_airflow.sai.turns if not turn.foreign]


def test_task_on_idle_machine_submits_in_first_run_and_releases_lock(deferred_airflow):
    task = deferred_airflow.run_task()
    assert (task.state, task.trigger_names, task.worker_run_count) == ("success", ["SaiTurnTrigger"], 2)
    assert deferred_airflow.database.list_keys("claims") == deferred_airflow.database.list_keys("bids") == []


def test_submission_requires_lock_and_variables_contain_no_message_data(simulated_airflow):
    locks_at_submission = []

    def record_variables(request, phase):
        if phase == "before" and is_submission(request):
            locks_at_submission.append(
                [
                    json.loads(simulated_airflow.variables[key])
                    for key in simulated_airflow.database.list_keys("claims")
                ]
            )
        variable_texts.update(map(str, simulated_airflow.variables.items()))

    variable_texts = set()
    simulated_airflow.sai.add_request_callback(record_variables)
    for number in range(3):
        simulated_airflow.start_task(
            "Pay {{canary}}", inputs={"canary": "canary"}, idempotency_key=f"canary {number}"
        )
    simulated_airflow.wait_for_tasks()
    assert [
        [lock["task"]["task_id"] for lock in locks if lock.get("posted")] for locks in locks_at_submission
    ] == [[task.task_id] for task in simulated_airflow.tasks]
    assert not [text for text in variable_texts if "canary" in text or simulated_airflow.sai.api_key in text]


@pytest.mark.parametrize("triggerers", [1, 3])
def test_simultaneous_tasks_never_share_machine(simulate_each_mode, triggerers):
    simulated_airflow = simulate_each_mode(machines=MACHINE_IDS, triggerers=triggerers)
    simulated_airflow.start_interval = 0.001
    tasks = start_tasks(simulated_airflow, 30, 1, 5, machine_id=MACHINE_IDS)
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)
    assert (count_collisions(simulated_airflow), simulated_airflow.database.list_keys("claims")) == (0, [])


def test_two_connections_to_same_machine_share_queue(deferred_airflow, monkeypatch):
    monkeypatch.setenv(
        "AIRFLOW_CONN_OTHER",
        json.dumps(
            {"conn_type": "sai", "host": "http://localhost:9", "password": deferred_airflow.sai.api_key}
        ),
    )
    for number in range(6):
        deferred_airflow.start_task(f"{number}", sai_conn_id="other" if number % 2 else "sai_default")
    deferred_airflow.wait_for_tasks()
    assert (get_sent_messages(deferred_airflow), count_collisions(deferred_airflow)) == (list("012345"), 0)


@pytest.mark.slow
def test_32_blocking_and_32_deferred_tasks_share_two_machines_and_32_workers(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"], triggerers=2, workers=32)
    simulated_airflow.sai.script(output=lambda turn: turn.message, times=None)
    tasks = [
        simulated_airflow.start_task(f"Job {index}", machine_id=["m1", "m2"], deferrable=index < 32)
        for index in range(64)
    ]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=64 * 60 / 2 * 1.3)
    assert_each_ran_once(simulated_airflow, tasks)
    assert count_collisions(simulated_airflow) == 0


def test_queued_blocking_tasks_yield_worker_to_lock_owner(simulate):
    simulated_airflow = simulate(workers=2)
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=30)])
    approval_task = simulated_airflow.start_task(on_approval=lambda approval: "yes")
    blocking_tasks = [simulated_airflow.start_task(deferrable=False) for _ in range(2)]
    simulated_airflow.wait_until(lambda: approval_task.is_finished, timeout=300)
    simulated_airflow.wait_for_tasks()
    assert [(task.state, task.try_number) for task in (approval_task, *blocking_tasks)] == [
        ("success", 1)
    ] * 3


@pytest.mark.parametrize("deferrable", [True, False])
@pytest.mark.long
def test_high_priority_task_overtakes_200_queued_tasks(simulate, deferrable):
    simulated_airflow = simulate(triggerers=2, capacity=100)
    simulated_airflow.sai.script(duration=100)
    start_tasks(simulated_airflow, 201)
    simulated_airflow.sleep(60)
    urgent_task = simulated_airflow.start_task("Urgent", priority_weight=100, deferrable=deferrable)
    simulated_airflow.wait_until(lambda: urgent_task.is_finished)
    assert get_sent_messages(simulated_airflow)[:2] == ["Job 0", "Urgent"]


def test_stored_state_grows_with_machines_and_queues_not_with_queued_tasks(simulate):
    simulated_airflow = simulate(machines=MACHINE_IDS, triggerers=2, turn_duration=math.inf)
    for _ in range(400):
        simulated_airflow.start_task(machine_id=MACHINE_IDS)
    simulated_airflow.sleep(120)
    key_counts = [len(simulated_airflow.database.list_keys(kind)) for kind in ("claims", "computers", "bids")]
    assert key_counts == [3, 3, 2]
    assert len(simulated_airflow.variables) == 8 + 3  # Each running turn has a copy of its execution state.
    assert max(map(len, simulated_airflow.variables.values())) < 1000


@pytest.mark.parametrize("triggerers", [1, 2])
def test_paused_dag_delays_others_under_30_seconds_and_keeps_queue_position(simulate, triggerers):
    simulated_airflow = simulate(triggerers=triggerers)
    simulated_airflow.start_task("First", dag_id="other")
    for number in range(20):
        simulated_airflow.start_task(f"Paused {number}", dag_id="paused")
    for number in range(12):
        simulated_airflow.start_task(f"Other {number}", dag_id="other")
    simulated_airflow.sleep(20)
    simulated_airflow.paused_dag_ids.add("paused")
    simulated_airflow.wait_until(lambda: len(simulated_airflow.sai.turns) == 9)
    turns = simulated_airflow.sai.turns
    idle_intervals = [later.sent_at - earlier.ended_at for earlier, later in itertools.pairwise(turns)]
    assert sum(idle_intervals) - len(idle_intervals) * sorted(idle_intervals)[len(idle_intervals) // 2] < 30
    assert simulated_airflow.tasks[5].log.find_lines("paused", "max_active_tasks")

    simulated_airflow.paused_dag_ids.clear()
    simulated_airflow.wait_for_tasks()
    assert get_sent_messages(simulated_airflow) == [
        "First",
        *(f"Other {number}" for number in range(8)),
        *(f"Paused {number}" for number in range(20)),
        *(f"Other {number}" for number in range(8, 12)),
    ]
    assert {task.try_number for task in simulated_airflow.tasks} == {1}
    assert simulated_airflow.database.list_keys("stalled") == []


def test_slow_scheduler_does_not_livelock_reservations_of_two_dags(simulate):
    simulated_airflow = simulate()
    simulated_airflow.scheduler_delay = 40
    tasks = [simulated_airflow.start_task(dag_id=f"dag_{number % 2}") for number in range(8)]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=8 * (60 + 2 * 40))
    assert ({task.state for task in tasks}, count_collisions(simulated_airflow)) == ({"success"}, 0)


def test_queue_head_of_killed_blocking_task_expires_within_30_seconds(deferred_airflow):
    deferred_airflow.start_task("Running")
    killed_task = deferred_airflow.start_task("Killed", deferrable=False)
    last_task = deferred_airflow.start_task("Last")
    deferred_airflow.sleep(58)
    deferred_airflow.database.unavailable_until = (
        time.time() + 1
    )  # A killed process can't delete its queue head.
    killed_task.kill_worker()
    deferred_airflow.sleep(2)
    assert len(deferred_airflow.database.list_keys("bids")) == 2
    deferred_airflow.wait_for_tasks()
    first_turn, second_turn = deferred_airflow.sai.turns
    assert (last_task.state, second_turn.sent_at - first_turn.ended_at < 35) == ("success", True)


def test_store_outage_is_transient_and_never_treated_as_idle_machine(simulated_airflow):
    simulated_airflow.sai.script(duration=400)
    first_task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(first_task)
    simulated_airflow.database.unavailable_until = time.time() + 600
    second_task = simulated_airflow.start_task()
    simulated_airflow.sleep(590)
    assert (first_task.state, len(simulated_airflow.sai.turns)) == ("success", 1)
    assert second_task.log.find_lines("Connection refused")
    simulated_airflow.wait_for_tasks()
    assert second_task.state == "success"
    assert second_task.try_number == 1
    assert simulated_airflow.database.list_keys("claims") == []


def test_programming_error_in_store_call_fails_task_without_retrying(simulated_airflow):
    simulated_airflow.expected_errors = (AttributeError,)
    simulated_airflow.database.error = AttributeError("no attribute 'keys'")
    simulated_airflow.database.unavailable_until = math.inf
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until(lambda: task.is_finished, timeout=30)
    assert task.state == "failed"
    assert task.error == simulated_airflow.database.error
    assert simulated_airflow.sai.turns == []


@pytest.mark.parametrize("outage_offset", [0.01 * step for step in range(0, 60, 3)])
def test_store_outage_at_any_point_of_submission_is_recovered(simulated_airflow, outage_offset):
    tasks = start_tasks(simulated_airflow, 2, 30, 30)
    simulated_airflow.sleep(simulated_airflow.scheduler_delay + outage_offset)
    simulated_airflow.database.unavailable_until = time.time() + 20
    simulated_airflow.wait_for_tasks()
    simulated_airflow.sleep(30)
    assert_each_ran_once(simulated_airflow, tasks)
    assert (count_collisions(simulated_airflow), simulated_airflow.database.list_keys("claims")) == (0, [])


@pytest.mark.parametrize("value", [None, "", "[1]", '{"kind": "taken"}'])
def test_deleted_or_corrupt_variables_cause_no_duplicate_or_abort(simulate_each_mode, value):
    simulated_airflow = simulate_each_mode(triggerers=2)
    tasks = start_tasks(simulated_airflow, 6)
    while not all(task.is_finished for task in tasks):
        simulated_airflow.sleep(17)
        for key in list(simulated_airflow.variables):
            if value is None:
                del simulated_airflow.variables[key]
            else:
                simulated_airflow.variables[key] = value
        simulated_airflow.variables.update(
            {"sai/v1/line/bids/x/y/z/w": "", "sai/v1/line/claims/malformed": ""}
        )
    assert_each_ran_once(simulated_airflow, tasks)
    assert not any(turn.aborted for turn in simulated_airflow.sai.turns)


def test_new_task_avoids_machine_that_recently_failed_to_start(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=[Machine("m1", fails_to_start=True), "m2"])
    assert simulated_airflow.run_task(machine_id=["m1", "m2"]).error.reason == "machine_unavailable"
    assert simulated_airflow.run_task(machine_id=["m1", "m2"]).xcom["sai_machine_id"] == "m2"


def test_external_turn_awaiting_approval_is_logged_with_deny_command(simulated_airflow):
    simulated_airflow.sai.script(approvals=[Ask("Wire $9,000?")])
    submission = simulated_airflow.loop.run_until_complete(SaiHook().asend_message("External turn."))
    task = simulated_airflow.start_task()
    simulated_airflow.sleep(300)
    [line] = task.log.find_lines("'Wire $9,000?'")
    events = simulated_airflow.loop.run_until_complete(SaiHook().aget_events(submission.session_id))
    assert submission.session_id in line
    assert line.endswith(f"airflow sai answer --conn-id sai_default {events.approval.approval_id} no")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"triggerers": 2}, {"capacity": 100}], ids=repr)
def test_1000_tasks_at_upload_limit_do_not_block_tasks_without_attachments(simulate, tmp_path, settings):
    simulated_airflow = simulate(machines=MACHINE_IDS, turn_duration=20, **settings)
    (tmp_path / "a.pdf").write_text("a")
    for _ in range(1000):
        simulated_airflow.start_task(
            "File", attachments=tmp_path / "a.pdf", machine_id=MACHINE_IDS, dag_id="uploads"
        )
    simulated_airflow.wait_until(lambda: simulated_airflow.sai.count("upload", 429))
    simulated_airflow.sleep(30)
    plain_tasks = [
        simulated_airflow.start_task("Plain", machine_id=MACHINE_IDS, deferrable=number % 2 == 0)
        for number in range(6)
    ]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in plain_tasks), timeout=120)
    assert {task.state for task in plain_tasks} == {"success"}


def test_new_task_does_not_overtake_rate_limited_tasks(simulate):
    simulated_airflow = simulate(rate_limits={"new-session": (1, 600)}, turn_duration=5)
    for number in range(3):
        simulated_airflow.start_task(f"{number}")
    simulated_airflow.wait_until(lambda: simulated_airflow.sai.count("new-session", 429))
    for number in range(3, 6):
        simulated_airflow.sleep(199)
        simulated_airflow.start_task(f"{number}", deferrable=False)
    simulated_airflow.wait_for_tasks()
    assert get_sent_messages(simulated_airflow) == list("012345")


def test_queued_tasks_use_half_of_triggerer_capacity_and_rest_are_rescheduled(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"], capacity=20)
    tasks = start_tasks(simulated_airflow, 100, machine_id=["m1", "m2"])
    max_queued_triggers = 0
    while not all(task.is_finished for task in tasks):
        simulated_airflow.sleep(1)
        max_queued_triggers = max(
            max_queued_triggers,
            sum(task.state == "deferred" and task.trigger_names[-1] == "SaiQueueTrigger" for task in tasks),
        )
    turns = simulated_airflow.sai.turns
    busy_seconds = sum(turn.ended_at - turn.started_at for turn in turns)
    job_numbers = [int(message.split()[1]) for message in get_sent_messages(simulated_airflow)]
    assert_each_ran_once(simulated_airflow, tasks)
    assert max_queued_triggers in (10, 11)  # One more trigger may be exiting.
    assert busy_seconds / (2 * (turns[-1].ended_at - turns[0].sent_at)) > 0.9
    assert max(abs(position - number) for position, number in enumerate(job_numbers)) <= 5
    assert sum(task.reschedule_count for task in tasks) / len(tasks) < 8


def test_small_run_is_not_rescheduled_behind_large_run_that_is_cancelled(simulate):
    simulated_airflow = simulate(capacity=20)
    large_run_tasks = start_tasks(simulated_airflow, 300, dag_id="large")
    small_run_task = simulated_airflow.start_task("Small")
    simulated_airflow.sleep(100)
    for task in large_run_tasks:
        task.mark_state("failed")
    simulated_airflow.wait_until(lambda: small_run_task.is_finished, timeout=120)
    assert (small_run_task.state, small_run_task.reschedule_count) == ("success", 0)


def test_rescheduled_task_keeps_queue_timeout(simulate):
    simulated_airflow = simulate(capacity=2, turn_duration=math.inf)
    started_at = time.time()
    *_, last_task = [simulated_airflow.start_task(queue_timeout=500) for _ in range(5)]
    simulated_airflow.wait_until(lambda: last_task.is_finished)
    assert (last_task.error.reason, last_task.reschedule_count > 0) == ("queue_timeout", True)
    assert time.time() - started_at == pytest.approx(520, abs=20)


def test_trigger_event_of_another_task_is_ignored(deferred_airflow):
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    task._interrupt({"kind": "stop_tried", "ticket": "another", "turn_id": "turn_other"})
    task.state = "scheduled"
    deferred_airflow.wait_for_tasks()
    assert (task.state, deferred_airflow.sai.count("abort")) == ("success", 0)


def test_trigger_limit_for_queued_tasks_holds_during_sai_outage(simulate):
    simulated_airflow = simulate(capacity=20)
    simulated_airflow.sai.fault("*", 503, seconds=600)
    tasks = start_tasks(simulated_airflow, 40, 5, 5)
    simulated_airflow.sleep(500)
    assert sum(task.state == "deferred" for task in tasks) == 10
    simulated_airflow.wait_for_tasks()
    assert_each_ran_once(simulated_airflow, tasks)


def test_large_queue_starts_promptly_after_external_turns_and_keeps_machines_busy(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"], capacity=20)
    external_turn_ids = [
        simulated_airflow.sai.start_foreign_turn(machine_id, duration=300) for machine_id in ("m1", "m2")
    ]
    start_tasks(simulated_airflow, 100, 10, 10, machine_id=["m1", "m2"])
    simulated_airflow.wait_for_tasks()
    first_turn, *_, last_turn = simulated_airflow.sai.turns[2:]
    assert first_turn.sent_at - simulated_airflow.sai.get_turn(external_turn_ids[0]).ended_at < 40
    assert last_turn.ended_at - first_turn.sent_at < 1.2 * 100 * (10 + 5) / 2
