"""The tasks of one batch and their expected results, shared by the Dag file and the audit."""

import math
import random
from dataclasses import dataclass, field

from airflow_provider_sai.testing import Ask

DAG_IDS = ("batch_a", "batch_b")
REPLAY_DAG_ID = "replays"
CANARIES = {
    "key": "sapi_canary-in-key",
    "password": "canary-in-password",
    "message": "canary-in-message",
    "input": "canary-in-input",
    "output": "canary-in-output",
}
PROGRESS = f"Typed {CANARIES['password']} into the form"


def list_machine_ids(account):
    """Return machine ids that are unique across accounts, as Sai's are."""
    return [f"{account}-{number}" for number in range(1, 9)]


@dataclass(frozen=True)
class TaskKind:
    """
    The configuration and the expected result of one mapped task.

    :param count: The number of map indexes.
    :param options: Arguments for the operator.
    :param first_turn_script: Arguments for the emulator's script of the first turn. Later turns succeed.
    :param expected_state: The task's terminal state, unless it is stopped.
    :param max_acting_turns: The maximum number of turns in which the agent acts, unless the task is cleared.
    :param is_stopped: Whether the task is marked, cleared or deleted during its turn.
    :param same_work_as: The task id whose idempotency keys it reuses.
    :param is_replay: Whether it starts in a later Dag run, after ``same_work_as`` has finished.
    :param reason: The expected ``sai_turn["reason"]`` of a failure. With None, the reason is not audited.
    :param hitl_option: The option to choose in its Required Action.
    :param is_denied_externally: Whether its approval is denied outside Airflow.
    :param has_file: Whether its output names a file to download.
    :param is_overwritten: Whether an external turn overwrites that file, in a race with the download.
    """

    count: int = 1
    options: dict = field(default_factory=dict)
    first_turn_script: dict = field(default_factory=dict)
    expected_state: str = "success"
    max_acting_turns: int = 1
    is_stopped: bool = False
    same_work_as: str | None = None
    is_replay: bool = False
    reason: str | None = None
    hitl_option: str | None = None
    is_denied_externally: bool = False
    has_file: bool = False
    is_overwritten: bool = False

    @property
    def is_endless(self):
        return self.first_turn_script == ENDLESS


ENDLESS = {"duration": math.inf}
BLOCKING = {"deferrable": False}
IDEMPOTENCY_KEY = {"idempotency_key": "pay/{{job}}"}
SHARED_SESSION = {"new_session": False}
TIMEOUT = {"turn_timeout": 20}

TASK_KINDS = {
    "plain": TaskKind(8),
    "keyed": TaskKind(3, IDEMPOTENCY_KEY),
    "keyed_again": TaskKind(1, IDEMPOTENCY_KEY, same_work_as="keyed"),
    "shared_session": TaskKind(1, SHARED_SESSION),
    "blocking": TaskKind(1, BLOCKING),
    "blocking_keyed": TaskKind(1, BLOCKING | IDEMPOTENCY_KEY),
    "unavailable_machine": TaskKind(first_turn_script={"fail": "machine_unavailable"}),
    "repeatable": TaskKind(
        options={"safe_to_repeat": True}, first_turn_script={"fail": "agent_error"}, max_acting_turns=2
    ),
    "check_fails": TaskKind(first_turn_script={"fail": "criteria_not_met"}, expected_state="failed"),
    "times_out": TaskKind(
        options=TIMEOUT | SHARED_SESSION, first_turn_script=ENDLESS, expected_state="failed"
    ),
    "blocking_times_out": TaskKind(
        options=TIMEOUT | BLOCKING, first_turn_script=ENDLESS, expected_state="failed"
    ),
    "file": TaskKind(has_file=True),
    "blocking_file": TaskKind(options=BLOCKING, has_file=True),
    "overwritten_file": TaskKind(has_file=True, is_overwritten=True),
    "stopped": TaskKind(first_turn_script=ENDLESS, is_stopped=True),
    "blocking_stopped": TaskKind(options=BLOCKING, first_turn_script=ENDLESS, is_stopped=True),
}
#: The tasks of a ``SaiSession``, in order. Each map index is a separate session.
SESSION_STEPS = {
    "visit.session.sign_in": TaskKind(2),
    "visit.session.work": TaskKind(2, IDEMPOTENCY_KEY),
    "visit.session.sign_out": TaskKind(2, BLOCKING),
}


def build_approval_kind(expires_in=None, **fields):
    first_turn_script = {"approvals": [Ask("Submit the payment", expires_in=expires_in)]}
    return TaskKind(options=IDEMPOTENCY_KEY, first_turn_script=first_turn_script, **fields)


APPROVAL_KINDS = {
    "approved": build_approval_kind(hitl_option="Approve"),
    "denied": build_approval_kind(hitl_option="Deny", expected_state="failed", reason="denied"),
    "denied_externally": build_approval_kind(
        is_denied_externally=True, expected_state="failed", reason="denied"
    ),
    "expired": build_approval_kind(30, expected_state="failed", reason="approval_timeout"),
    # Shorter than poll_interval, so the turn usually continues and succeeds at Sai.
    "expired_unobserved": build_approval_kind(1, expected_state="failed", reason="approval_timeout"),
}
REPLAY_KINDS = {
    f"{task_id}_replay": TaskKind(
        options=IDEMPOTENCY_KEY,
        expected_state=kind.expected_state,
        reason=kind.reason,
        same_work_as=task_id,
        is_replay=True,
    )
    for task_id, kind in APPROVAL_KINDS.items()
}
TASK_KINDS |= SESSION_STEPS | APPROVAL_KINDS | REPLAY_KINDS
BATCH_SIZE = sum(kind.count for kind in TASK_KINDS.values())


def build_work_id(run_id, task_id, map_index):
    """Return the id of a unit of work, which is sent to Sai as the input ``job``."""
    return f"{run_id}/{TASK_KINDS[task_id].same_work_as or task_id}/{map_index}"


def get_file_path(work_id):
    return f"~/Downloads/{work_id.replace('/', '-')}.pdf"


def build_file_content(work_id):
    """Return bytes that are unique to ``work_id`` and span three download blocks."""
    return random.Random(work_id).randbytes(400_000)


@dataclass
class Job:
    """One task instance."""

    run_id: str
    task_id: str
    map_index: int = 0
    #: "failed", "success", "cleared" or "deleted", after the runner has stopped the task.
    stop_action: str | None = None
    state: str | None = None
    try_number: int = 0
    xcoms: dict = field(default_factory=dict)

    @property
    def kind(self):
        return TASK_KINDS[self.task_id]

    @property
    def work_id(self):
        return build_work_id(self.run_id, self.task_id, self.map_index)

    @property
    def dag_id(self):
        """A task that will be stopped has a separate Dag, so that its run can be deleted."""
        if self.kind.is_replay:
            return REPLAY_DAG_ID
        return self.task_id if self.kind.is_stopped else DAG_IDS[int(self.run_id[-2:]) // 2 % len(DAG_IDS)]

    @property
    def key(self):
        return self.run_id, self.task_id, self.map_index

    def __str__(self):
        return f"{self.run_id}/{self.task_id}[{self.map_index}]"


def build_batch(run_id):
    return [
        Job(run_id, task_id, index) for task_id, kind in TASK_KINDS.items() for index in range(kind.count)
    ]
