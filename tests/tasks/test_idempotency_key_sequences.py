"""One user-supplied idempotency key under any sequence of approvals, expiries, outages, clears and runs."""

import contextlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_provider_sai import SaiError, SaiHook
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution import verification
from airflow_provider_sai.testing import Ask, Readings
from tests.simulation import SimulatedAirflow

PAY_APPROVAL, EMAIL_APPROVAL = Ask("Pay?", after=5, expires_in=120), Ask("Email?", after=10)
SCRIPTS = {
    "one approval": {"approvals": [PAY_APPROVAL]},
    "two approvals": {"approvals": [PAY_APPROVAL, EMAIL_APPROVAL]},
    "blocked": {"approvals": [PAY_APPROVAL], "blocked": "Sign in.", "user_checks_pass": True},
}
# Most random sequences abort the turn, so these ensure that enough turns pass their first approval.
FIRST_EVENTS = [
    lambda state_machine: None,
    lambda state_machine: state_machine.answer_in_airflow("Approve", 15),
    lambda state_machine: state_machine.answer_in_sai_app("yes", 15),
    lambda state_machine: state_machine.answer_in_sai_app("no", 15),
    lambda state_machine: state_machine.start_sai_outage("*", 503, 200),
]
task_indexes = st.integers(0, 3)
durations = st.sampled_from([1, 5, 15, 40, 200])


class IdempotencyKeyStateMachine(RuleBasedStateMachine):
    airflow = None

    def __init__(self, coverage):
        super().__init__()
        self.coverage, self.released_ids = coverage, set()

    @initialize(
        scripts=st.lists(st.sampled_from(["one approval", *SCRIPTS]), min_size=1, max_size=3),
        expired_approval=st.sampled_from(["goes_on", "goes_on", "ends"]),
        unrecorded_turns=st.sampled_from(["judged", "rejected"]),
        deferrable=st.booleans(),
        new_session=st.booleans(),
        first_event=st.sampled_from(FIRST_EVENTS),
    )
    def start_first_run(
        self, scripts, expired_approval, unrecorded_turns, deferrable, new_session, first_event
    ):
        readings = Readings(expired_approval=expired_approval, unrecorded_turns=unrecorded_turns)
        self.airflow = SimulatedAirflow(
            machines=["m1", "m2"], readings=readings, turn_duration=20, defaults={"new_session": new_session}
        )
        self.sai, self.scripts = self.airflow.sai, scripts
        for name in scripts:
            self.sai.script(**SCRIPTS[name])
        self.start_run("fail", deferrable, 0)
        self.airflow.sleep(15)
        first_event(self)

    def get_task(self, index):
        return self.airflow.tasks[index % len(self.airflow.tasks)]

    def find_turn(self, status):
        return next((turn for turn in self.sai.turns if turn.status == status), None)

    @rule(on_denied=st.sampled_from(["fail", "skip"]), deferrable=st.booleans(), retries=st.integers(0, 2))
    def start_run(self, on_denied, deferrable, retries):
        self.airflow.start_task(
            idempotency_key="pay/7",
            success_criteria={"totals": "Every listed invoice has a total."},
            machine_id=["m1", "m2"],
            on_denied=on_denied,
            deferrable=deferrable,
            retries=retries,
            approval_timeout=300,
            turn_timeout=400,
        )

    @rule(seconds=durations)
    def advance_time(self, seconds):
        self.airflow.sleep(seconds)

    @rule(option=st.sampled_from(["Approve", "Approve", "Deny"]), seconds=durations)
    def answer_in_airflow(self, option, seconds):
        waiting_tasks = (
            task for task in self.airflow.tasks if task.hitl_request and task.state == "deferred"
        )
        if task := next(waiting_tasks, None):
            task.submit_response(option)
        self.airflow.sleep(seconds)

    @rule(response=st.sampled_from(["yes", "yes", "no"]), seconds=durations)
    def answer_in_sai_app(self, response, seconds):
        if turn := self.find_turn("needs_input"):
            self.sai.answer(turn.id, response)
        self.airflow.sleep(seconds)

    @rule()
    def abort_in_sai_app(self):
        if turn := self.find_turn("running"):
            self.sai.abort(turn.id)

    @rule(
        endpoint=st.sampled_from(["*", "*", "abort", "approve", "events", "judge"]),
        kind=st.sampled_from([503, 503, 429, "lost_answer"]),
        seconds=durations,
    )
    def start_sai_outage(self, endpoint, kind, seconds):
        self.sai.fault(endpoint, kind, seconds=seconds)

    @rule(seconds=durations)
    def start_database_outage(self, seconds):
        self.airflow.database.unavailable_until = self.airflow.loop.wall_time() + seconds

    @rule(seconds=durations)
    def stop_triggerer(self, seconds):
        self.airflow.restart_triggerers(0)
        self.airflow.sleep(seconds)
        self.airflow.restart_triggerers()

    @rule(index=task_indexes)
    def kill_worker(self, index):
        self.get_task(index).kill_worker()

    @rule(index=task_indexes, keep_store=st.booleans())
    def clear_task(self, index, keep_store):
        if (task := self.get_task(index)).try_number:
            task.clear(keep_store)
            self.coverage["clears"] += 1

    @rule(index=task_indexes)
    def mark_task_failed(self, index):
        if not (task := self.get_task(index)).is_finished:
            task.mark_state("failed")

    @rule()
    def release_latest_turn(self):
        with contextlib.suppress(SaiError, StoreError, IndexError):
            turn_id = self.sai.turns[-1].id
            self.airflow.loop.run_until_complete(SaiHook(retry_for=0).arelease(turn_id))
            self.released_ids.add(turn_id)

    def is_blocked(self, turn):
        index = [other.id for other in self.sai.turns].index(turn.id)
        return self.scripts[index : index + 1] == ["blocked"]

    @invariant()
    def check_successes(self):
        for task in self.airflow.tasks:
            if task.state == "success":
                turn = self.sai.get_turn(task.xcom["sai_turn_id"])
                statuses = {status for _, status in turn.approvals}
                is_done = (
                    turn.status == "succeeded" and statuses <= {"approved"} and not self.is_blocked(turn)
                )
                assert is_done, f"false success on {turn}"

    @invariant()
    def check_turn_count(self):
        assert {turn.id for turn in self.sai.turns[:-1]} <= self.released_ids, "duplicate work"

    def teardown(self):
        if self.airflow:
            with self.airflow:
                self.airflow.wait_for_tasks()
                self.start_run("fail", True, 0)
                self.airflow.wait_for_tasks()
                self.check_successes()
                self.check_turn_count()
                self.airflow.wait_until(
                    lambda: not self.airflow.database.list_keys("claims"), poll_interval=5, timeout=900
                )
                assert {turn.status for turn in self.sai.turns} <= {"succeeded", "failed"}, "orphaned turn"
                self.update_coverage()

    def update_coverage(self):
        for turn in self.sai.turns:
            self.coverage.update(f"{turn.status} turn, {status} step" for _, status in turn.approvals)
            self.coverage["blocked turns"] += turn.reason_code == "criteria_not_met"
        self.coverage["successes"] += sum(task.state == "success" for task in self.airflow.tasks)
        self.coverage["releases"] += len(self.released_ids)


def explore_sequences(example_count, random_seed=21):
    hypothesis_settings = settings(
        max_examples=example_count,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    coverage = Counter()
    run_state_machine_as_test(
        seed(random_seed)(lambda: IdempotencyKeyStateMachine(coverage)), settings=hypothesis_settings
    )
    return coverage


@pytest.mark.slow
def test_no_event_sequence_causes_false_success_or_duplicate_work():
    coverage = explore_sequences(200)
    steps = [f"succeeded turn, {status} step" for status in ("approved", "denied", "expired")]
    expected = [*steps, "failed turn, denied step", "blocked turns", "successes", "releases", "clears"]
    assert min(coverage[name] for name in expected) >= 5, coverage


@pytest.mark.slow
def test_exploration_detects_false_success_when_verification_is_disabled(mocker):
    mocker.patch.object(verification, "_judge_turn", mocker.AsyncMock(return_value=None))
    with pytest.raises(AssertionError, match="false success"):
        explore_sequences(200)
