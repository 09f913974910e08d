"""
Compare the emulator's records with the data that Airflow stored and logged.

A turn is a duplicate if the agent had already acted for its unit of work; a clear, or a failure with
``safe_to_repeat``, allows one more. Turns and locks count as left two minutes after the last task finished.
The API key and a masked input must not occur in any table or log. The message, inputs and output must not
occur in any trigger, event, execution state, lock or XCom except ``return_value``; database triggers record
every version of those rows.

A downloaded file must have the content that its turn wrote. If an external turn overwrote the path, the task
may fail with ``download_failed`` instead. A replay must report the reason and approvals of its first run.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.chaos.cluster import API_SERVERS
from tests.chaos.workload import CANARIES, PROGRESS, SESSION_STEPS, build_file_content

#: These must not contain the message, inputs or output. No location may contain the API key or password.
INTERNAL_LOCATIONS = ("trigger kwargs", "trigger events", "state store", "XComs", "locks")
#: The events in Airflow's audit log for marking a task or a run.
MARK_EVENTS = ("patch_task_instance", "patch_dag_run")
MASKED_PROGRESS = PROGRESS.replace(CANARIES["password"], "***")


@dataclass
class Evidence:
    """
    The data that one chaos run produced.

    :param jobs: The task instances, in their final states.
    :param turns: The emulator's turn records.
    :param texts: Database rows and log lines, by location.
    :param rejected_messages: The POST /message requests that received HTTP 409.
    :param lock_keys: The Variable keys of the remaining locks.
    :param files: The content of each downloaded file, by URL.
    :param kill_counts: The number of kills, by component.
    :param uses_marks: False for a seed that must not mark any task.
    """

    jobs: list
    turns: list
    texts: dict
    rejected_messages: list = field(default_factory=list)
    lock_keys: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    kill_counts: Counter = field(default_factory=Counter)
    uses_marks: bool = True

    def group_turns_by_work_id(self):
        turns_by_work_id = defaultdict(list)
        for turn in self.turns:
            turns_by_work_id[turn.inputs.get("job")].append(turn)
        return turns_by_work_id

    def count_log_lines(self, text):
        logs = (lines for location, lines in self.texts.items() if location.startswith("log "))
        # A partially written line is collected again when it is complete, so count only complete lines.
        return sum(text in line and line.endswith("\n") for lines in logs for line in lines)


def find_violations(evidence):
    """Return the descriptions of all violations, by category."""
    return {
        "duplicate turns": list(_find_duplicate_turns(evidence)),
        "wrong or lost outputs": list(_find_wrong_outputs(evidence)),
        "turns left running": [
            _format_turn(turn) for turn in evidence.turns if turn.ended_at is None and not turn.foreign
        ],
        "external turns aborted": list(_find_unexpected_aborts(evidence)),
        "canaries leaked": list(_find_leaks(evidence)),
        "messages sent during an owned turn": list(_find_collisions(evidence)),
        "other tasks' turns during a session lock": list(_find_session_lock_violations(evidence)),
        "locks left": evidence.lock_keys,
        "wrong or lost files": list(_find_wrong_files(evidence)),
        "successes on denied or expired turns": list(_find_unapproved_successes(evidence)),
        "idempotency keys with a second turn": list(_find_repeated_keys(evidence)),
        "replays that differ from the first run": list(_find_different_replays(evidence)),
    }


def find_coverage_gaps(evidence):
    """Return the unmet preconditions without which a violation count of zero proves nothing."""
    turn_ids = [turn.id for turn in evidence.turns]
    approval_statuses = {status for turn in evidence.turns for _, status in turn.approvals}
    has_marks = any(event in row for row in evidence.texts.get("table log", []) for event in MARK_EVENTS)
    preconditions = {
        "no turn was aborted": any(turn.aborted for turn in evidence.turns),
        "no external turn ran": any(turn.foreign and turn.acted for turn in evidence.turns),
        "no session ran": any(len(turns) > 1 for turns in _group_session_turns(evidence)),
        "no log contains the masked input": evidence.count_log_lines(MASKED_PROGRESS),
        "no file was downloaded": evidence.files,
        "the API server was not restarted": all(evidence.kill_counts[name] for name in API_SERVERS),
        f"{'no task' if evidence.uses_marks else 'a task'} was marked": has_marks == evidence.uses_marks,
    }
    for status in ("approved", "denied", "expired"):
        preconditions[f"no approval was {status}"] = status in approval_statuses
    for location in INTERNAL_LOCATIONS:
        text = "".join(evidence.texts.get(location, []))
        preconditions[f"no turn id is readable in the {location}"] = any(
            turn_id in text for turn_id in turn_ids
        )
    return [gap for gap, is_met in preconditions.items() if not is_met]


def _find_duplicate_turns(evidence):
    turns = evidence.group_turns_by_work_id()
    limit_by_work_id = {
        job.work_id: job.kind.max_acting_turns + (job.stop_action == "cleared") for job in evidence.jobs
    }
    for work_id, limit in limit_by_work_id.items():
        yield from map(_format_turn, [turn for turn in turns[work_id] if turn.acted][limit:])


def _find_wrong_outputs(evidence):
    turns = evidence.group_turns_by_work_id()
    for job in evidence.jobs:
        if (job.stop_action, job.state) == ("deleted", "deleted"):
            continue
        is_marked = job.stop_action in ("failed", "success")
        expected_state = job.stop_action if is_marked else job.kind.expected_state
        output, reason = job.xcoms.get("return_value"), _get_summary(job).get("reason")
        if job.kind.is_overwritten and reason == "download_failed":
            expected_state = "failed"
        if job.state != expected_state:
            yield f"{job} has state {job.state}, expected {expected_state}"
        elif job.kind.reason and reason != job.kind.reason:
            yield f"{job} failed with reason {reason}, expected {job.kind.reason}"
        elif is_marked or expected_state == "failed":
            if output is not None:
                yield f"{job} has an output but no succeeded turn"
            elif not turns[job.work_id]:
                yield f"{job} finished without a turn"
        else:
            results = [(turn.id, turn.output) for turn in turns[job.work_id] if turn.status == "succeeded"]
            if job.kind.has_file:
                results = [(turn_id, _omit_file(turn_output)) for turn_id, turn_output in results]
                output = _omit_file(output)
            if (job.xcoms.get("sai_turn_id"), output) not in results:
                yield f"{job} succeeded with {output}, which none of its turns returned"


def _get_summary(job):
    return job.xcoms.get("sai_turn") or {}


def _omit_file(output):
    """Drop ``file``, which is a path in the turn's output and a URL in the task's."""
    return output and {name: value for name, value in output.items() if name != "file"}


def _find_wrong_files(evidence):
    """A failed task may have no downloaded file, but must not have a wrong one."""
    turns = evidence.group_turns_by_work_id()
    for job in (job for job in evidence.jobs if job.kind.has_file):
        urls = {url for url in evidence.files if any(f"/{turn.id}/" in url for turn in turns[job.work_id])}
        if job.state == "success":
            urls.add((job.xcoms.get("return_value") or {}).get("file"))
        for url in urls:
            if evidence.files.get(url) != build_file_content(job.work_id):
                yield f"{job} has {url}, which is missing or is not the file of its turn"


def _find_unapproved_successes(evidence):
    turns = evidence.group_turns_by_work_id()
    for job in (job for job in evidence.jobs if job.state == "success"):
        for turn in turns[job.work_id]:
            if statuses := {status for _, status in turn.approvals} & {"denied", "expired"}:
                yield f"{job} succeeded, but an approval of {turn.id} was {min(statuses)}"


def _find_repeated_keys(evidence):
    turns = evidence.group_turns_by_work_id()
    for work_id in sorted({job.work_id for job in evidence.jobs if "idempotency_key" in job.kind.options}):
        if len(turns[work_id]) > 1:
            yield f"{work_id} has the turns {', '.join(turn.id for turn in turns[work_id])}"


def _find_different_replays(evidence):
    first_jobs = {job.work_id: job for job in evidence.jobs if not job.kind.same_work_as}
    for job in (job for job in evidence.jobs if job.kind.is_replay):
        actual, expected = _get_reported_outcome(job), _get_reported_outcome(first_jobs[job.work_id])
        if actual != expected:
            yield f"{job} reports {actual}, and the first run {expected}"


def _get_reported_outcome(job):
    summary = _get_summary(job)
    outcomes = [(approval["title"], approval["outcome"]) for approval in summary.get("approvals", [])]
    return summary.get("reason"), outcomes


def _find_unexpected_aborts(evidence):
    """Find aborts of external turns, and of turns whose task gave no reason for an abort."""
    turns = evidence.group_turns_by_work_id()
    aborting_jobs = [
        job for job in evidence.jobs if job.stop_action or (job.kind.is_endless and not job.kind.is_stopped)
    ]
    aborting_jobs += [job for job in evidence.jobs if job.kind.reason and not job.kind.is_denied_externally]
    abortable_turns = [turn for job in aborting_jobs for turn in turns[job.work_id][:1]]
    yield from (_format_turn(turn) for turn in evidence.turns if turn.aborted and turn not in abortable_turns)


def _find_collisions(evidence):
    owned_turns = [turn for turn in evidence.turns if not turn.foreign]
    submissions = [(turn.machine_id, turn.sent_at, turn.id) for turn in owned_turns]
    submissions += [
        (request.body.get("machineId"), request.at, "a rejected message")
        for request in evidence.rejected_messages
    ]
    for machine_id, sent_at, name in submissions:
        for turn in owned_turns:
            if (
                turn.machine_id == machine_id
                and turn.id != name
                and turn.sent_at <= sent_at < _get_end_time(turn)
            ):
                yield f"{name} was sent during {_format_turn(turn)}"


def _group_session_turns(evidence):
    """Return one list of turns per ``SaiSession``."""
    turns, turns_by_session = evidence.group_turns_by_work_id(), defaultdict(list)
    for job in evidence.jobs:
        if job.task_id in SESSION_STEPS:
            turns_by_session[job.run_id, job.map_index] += turns[job.work_id]
    return [turns for turns in turns_by_session.values() if turns]


def _find_session_lock_violations(evidence):
    """Find other tasks' turns during a session lock. The lock can't exclude external turns."""
    for session_turns in _group_session_turns(evidence):
        if len({(turn.machine_id, turn.session_id) for turn in session_turns}) > 1:
            yield f"the session of {_format_turn(session_turns[0])} changed its machine_id or session_id"
        started_at = min(turn.sent_at for turn in session_turns)
        ended_at = max(map(_get_end_time, session_turns))
        for turn in evidence.turns:
            is_of_other_task = (
                turn.machine_id == session_turns[0].machine_id
                and not turn.foreign
                and turn not in session_turns
            )
            if is_of_other_task and started_at <= turn.sent_at < ended_at:
                yield _format_turn(turn)


def _get_end_time(turn):
    return math.inf if turn.ended_at is None else turn.ended_at


def _find_leaks(evidence):
    for location, texts in evidence.texts.items():
        for name in CANARIES if location in INTERNAL_LOCATIONS else ("key", "password"):
            if any(CANARIES[name] in text for text in texts):
                yield f"the {name}, in {location}"


def _format_turn(turn):
    return f"{turn.id} on {turn.machine_id}, of {turn.inputs.get('job', 'an external client')}"
