"""The queue on the Sai page: its order, each task's blocked reason and its estimated start time."""

import math

import pytest

from airflow_provider_sai.coordination.locks import ActiveLock, ReservedLock, SessionLock
from airflow_provider_sai.coordination.peer_queues import QueueHead
from airflow_provider_sai.coordination.store import QueuePriority, TaskRef
from airflow_provider_sai.execution.state import QueueRequirements
from airflow_provider_sai.plugins.fleet import MachineState, MachineView
from airflow_provider_sai.plugins.forecast import QueuedTask, TurnDurations, estimate_start_times

NOW = 10_000
TASK = TaskRef(dag_id="dag", run_id="run", task_id="task")
TEN_MINUTE_DURATIONS = TurnDurations({("dag", "task"): 595})


def build_queued_task(
    owner_id, machine_ids=("m1",), arrived_at=0, session_lock_id=None, blocked_reason=None, **requirements
):
    return QueuedTask(
        TASK,
        None,
        owner_id,
        arrived_at,
        QueueRequirements(**requirements),
        list(machine_ids),
        session_lock_id,
        blocked_reason,
    )


def build_lock(lock_type, owner_id, **fields):
    return lock_type(machine_id="m1", owner_id=owner_id, task=TASK, conn_id="c", written_at=0, **fields)


def build_busy_machine(machine_id, elapsed_seconds):
    lock = build_lock(ActiveLock, "other", is_submitted=True)
    return MachineView(
        machine_id, state=MachineState.WORKING, task_lock=lock, busy_since=NOW - elapsed_seconds
    )


def estimate_queue(queue, *machines, rate_limits=(), durations=TEN_MINUTE_DURATIONS):
    estimate_start_times(
        queue, {machine.machine_id: machine for machine in machines}, rate_limits, durations, NOW
    )
    return [(task.owner_id, task.start_delay_seconds) for task in queue]


def test_tasks_are_ordered_by_weight_then_arrival_and_use_first_available_machine():
    machine_ids = ("m1", "m2")
    queue = [
        build_queued_task("late", machine_ids, 2),
        build_queued_task("early", machine_ids, 1),
        build_queued_task("urgent", machine_ids, 3, weight=9),
    ]

    assert estimate_queue(queue, build_busy_machine("m1", 100), build_busy_machine("m2", 400)) == [
        ("urgent", 200),
        ("early", 500),
        ("late", 800),
    ]
    assert (queue[2].wait_reason, queue[2].start_estimate) == (
        "m1 is working, m2 is working. 2 tasks are ahead.",
        "in about 13 min",
    )


def test_blocked_task_does_not_delay_later_tasks():
    queue = [
        build_queued_task("paused", blocked_reason="Its Dag is paused."),
        build_queued_task("next", arrived_at=1),
    ]

    assert estimate_queue(queue, build_busy_machine("m1", 0)) == [("paused", math.inf), ("next", 600)]
    assert [task.wait_reason for task in queue] == ["Its Dag is paused.", "m1 is working."]


@pytest.mark.parametrize(
    "state",
    [MachineState.AWAITING_USER, MachineState.OFFLINE, MachineState.EXTERNAL_TURN, MachineState.STOPPING],
)
def test_start_time_is_unknown_if_machine_state_has_no_expected_end(state):
    estimate_queue(queue := [build_queued_task("task")], MachineView("m1", state=state))

    assert (queue[0].start_estimate, queue[0].wait_reason) == ("unknown", f"m1 is {state.value}.")


def test_start_time_is_unknown_without_turn_history():
    queue, machine = [build_queued_task("task")], build_busy_machine("m1", 5)

    assert estimate_queue(queue, machine, durations=TurnDurations.from_history([])) == [("task", math.inf)]


def test_session_locked_machine_is_available_only_to_tasks_of_that_session():
    lock = build_lock(SessionLock, "session_lock", release_task=TASK)
    locked_machine = MachineView("m1", state=MachineState.SESSION_LOCKED, session_lock=lock)
    queue = [
        build_queued_task("outside"),
        build_queued_task("inside", arrived_at=1, session_lock_id="session_lock"),
    ]

    assert estimate_queue(queue, locked_machine) == [("outside", math.inf), ("inside", 0)]


def test_rate_limit_delays_only_tasks_that_need_limited_endpoint():
    rate_limit = QueueHead(
        priority=QueuePriority(0, 0, ""),
        machine_ids=["m1", "m2"],
        blocked_by="upload",
        blocked_until=NOW + 1800,
    )
    queue = [
        build_queued_task("files", calls=["message", "upload"]),
        build_queued_task("plain", ["m2"], arrived_at=1),
    ]

    assert estimate_queue(queue, MachineView("m1"), MachineView("m2"), rate_limits=[rate_limit]) == [
        ("files", 1800),
        ("plain", 0),
    ]
    assert queue[0].wait_reason == "Sai's rate limit on uploads is reached."


def test_hourly_session_limit_is_lower_bound_of_start_time():
    queue = [build_queued_task(f"{index:03}", calls=["message", "new-session"]) for index in range(201)]

    assert estimate_queue(queue, MachineView("m1"), durations=TurnDurations(default_seconds=0))[-2:] == [
        ("199", 995),
        ("200", 3600),
    ]


def test_task_with_reservation_starts_immediately():
    reserved_machine = MachineView(
        "m1", state=MachineState.STARTING, task_lock=build_lock(ReservedLock, "task"), busy_since=NOW
    )
    queue = [build_queued_task("task"), build_queued_task("next", arrived_at=1)]

    assert estimate_queue(queue, reserved_machine) == [("task", 0), ("next", 600)]
