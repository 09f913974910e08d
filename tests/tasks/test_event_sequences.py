"""The at-most-once invariants hold for any sequence of crashes, lost responses, retries and clears."""

import math
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_provider_sai.execution.state import ExecutionState
from airflow_provider_sai.testing import Readings
from tests.simulation import SimulatedAirflow
from tests.tasks.faults import count_worker_crashes

# Duplicated from the documented retry table, not imported, so that the test is independent of the code.
NOT_EXECUTED_REASONS = {"machine_unavailable", "not_started"}
REPEATABLE_REASONS = {"agent_error", "output_invalid", "criteria_unchecked"}
OUTCOMES = [
    None,
    None,
    "endless",
    "criteria_not_met",
    "aborted",
    *sorted(NOT_EXECUTED_REASONS | REPEATABLE_REASONS),
]
task_indexes = st.integers(0, 2)


class RandomEventStateMachine(RuleBasedStateMachine):
    """Three tasks on two machines. With user-supplied idempotency keys, the first two share a key."""

    airflow = None

    def __init__(self, coverage):
        super().__init__()
        self.coverage = coverage

    @initialize(
        has_user_key=st.booleans(),
        safe_to_repeat=st.booleans(),
        deferrable=st.booleans(),
        busy_machine=st.sampled_from(["wait", "conflict"]),
        triggerers=st.integers(1, 2),
        outcomes=st.lists(st.sampled_from(OUTCOMES), max_size=6),
    )
    def start_tasks(self, has_user_key, safe_to_repeat, deferrable, busy_machine, triggerers, outcomes):
        readings = Readings(busy_machine=busy_machine)
        self.airflow = SimulatedAirflow(
            machines=["m1", "m2"], readings=readings, triggerers=triggerers, latency=0.4
        )
        self.sai, self.has_user_key, self.safe_to_repeat = self.airflow.sai, has_user_key, safe_to_repeat
        self.clear_counts = Counter()
        for outcome in outcomes:
            self.sai.script(
                fail=None if outcome == "endless" else outcome,
                duration=math.inf if outcome == "endless" else 15,
                output=lambda turn: f"{turn.message} by {turn.id}",
            )
        self.sai.script(duration=15, output=lambda turn: f"{turn.message} by {turn.id}", times=None)
        self.tasks = [
            self.airflow.start_task(
                message,
                idempotency_key=message if has_user_key else None,
                machine_id=["m1", "m2"],
                safe_to_repeat=safe_to_repeat,
                deferrable=deferrable,
                retries=3,
                retry_delay=5,
                turn_timeout=90,
            )
            for message in (["A", "A", "B"] if has_user_key else ["A", "B", "C"])
        ]

    @rule(seconds=st.sampled_from([0.3, 1, 2, 5, 20, 100]))
    def advance_time(self, seconds):
        self.airflow.sleep(seconds)

    @rule(index=task_indexes, save_count=st.integers(0, 5))
    def schedule_crash_at_save(self, index, save_count):
        self.tasks[index].saves_before_crash = save_count

    @rule(index=task_indexes)
    def kill_worker(self, index):
        self.tasks[index].kill_worker()

    @rule(
        endpoint=st.sampled_from(["message", "message", "*", "turn", "abort", "new-session"]),
        kind=st.sampled_from(["lost_answer", "lost_answer", 503, 429, "hang"]),
        times=st.integers(1, 8),
    )
    def inject_fault(self, endpoint, kind, times):
        self.sai.fault(endpoint, kind, times=times)

    @rule(index=task_indexes, keep_store=st.booleans())
    def clear_task(self, index, keep_store):
        if self.tasks[index].try_number:
            self.clear_counts[self.tasks[index].operator.message] += not self.has_user_key
            self.tasks[index].clear(keep_store)

    @rule(index=task_indexes)
    def mark_task_failed(self, index):
        if not self.tasks[index].is_finished:
            self.tasks[index].mark_state("failed")

    @rule()
    def restart_triggerers(self):
        self.airflow.restart_triggerers(len(self.airflow.triggerers))

    @rule(machine_id=st.sampled_from(["m1", "m2"]))
    def start_external_turn(self, machine_id):
        self.sai.start_foreign_turn(machine_id, duration=20)

    @invariant()
    def check_execution_count(self):
        for message in "ABC":
            turns = [turn for turn in self.sai.turns if turn.message == message]
            final_turns = [turn for turn in turns if not self._can_be_repeated(turn)]
            assert len(final_turns) <= 1 + self.clear_counts[message], (
                f"{message} was executed {len(final_turns)} times"
            )

    @invariant()
    def check_successful_task_output(self):
        for task in self.tasks:
            if task.state == "success":
                turn = self.sai.get_turn(task.xcom["sai_turn_id"])
                assert (turn.status, task.output) == ("succeeded", f"{task.operator.message} by {turn.id}")

    @invariant()
    def check_external_turns_not_aborted(self):
        assert not any(turn.foreign and turn.aborted for turn in self.sai.turns)

    def teardown(self):
        if self.airflow:
            with self.airflow:
                self.airflow.wait_for_tasks()
                self.check_execution_count()
                self.check_successful_task_output()
                self.check_external_turns_not_aborted()
                self._update_coverage()

    def _update_coverage(self):
        self.coverage.update(
            count_worker_crashes=sum(count_worker_crashes(task) for task in self.tasks),
            faults=sum(request.fault is not None for request in self.sai.requests),
            clears=self.clear_counts.total(),
            aborts=sum(turn.aborted for turn in self.sai.turns),
            external_turns=sum(turn.foreign for turn in self.sai.turns),
            successful_tasks=sum(task.state == "success" for task in self.tasks),
        )

    def _can_be_repeated(self, turn):
        # An aborted turn is repeatable only after a timeout or by another run, not after a scripted abort.
        is_repeatable = turn.reason_code in REPEATABLE_REASONS or (
            turn.reason_code == "aborted" and (turn.aborted or self.has_user_key)
        )
        return turn.reason_code in NOT_EXECUTED_REASONS or (self.safe_to_repeat and is_repeatable)


def explore_sequences(example_count):
    hypothesis_settings = settings(
        max_examples=example_count,
        stateful_step_count=25,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    coverage = Counter()
    run_state_machine_as_test(
        seed(2027)(lambda: RandomEventStateMachine(coverage)), settings=hypothesis_settings
    )
    return coverage


@pytest.mark.slow
def test_invariants_hold_for_random_event_sequences():
    coverage = explore_sequences(150)
    # A rule has no effect if its precondition is not met, such as a kill with no worker running.
    assert min(coverage.values()) >= 10, coverage


def test_exploration_detects_idempotency_key_that_changes_between_tries(mocker):
    mocker.patch.object(
        ExecutionState,
        "build_key",
        lambda record, key: f"{key or record.id}:{record.key_number}:{record.current_try.number}",
    )
    with pytest.raises(AssertionError, match=r"was executed \d times"):
        explore_sequences(150)
