"""Print the statistics of a run and the violations that the audit found."""

import statistics
from collections import Counter

from tests.chaos.audit import MASKED_PROGRESS
from tests.e2e import messages

MAX_PRINTED_VIOLATIONS = 10


def print_report(runner, evidence, violations):
    requests = [request for sai in runner.accounts.values() for request in sai.requests]
    fault_counts = Counter(str(request.fault) for request in requests if request.fault)
    owned_turns = [turn for turn in evidence.turns if not turn.foreign]
    stop_times = runner.stop_time_by_turn_id
    abort_delays = [
        turn.ended_at - stop_times[turn.id] for turn in owned_turns if turn.id in stop_times and turn.ended_at
    ]
    busy_count = sum(turn.sent_to_busy_machine for turn in owned_turns) + len(evidence.rejected_messages)
    rows = {
        "tasks": _format_counts(job.state or "not started" for job in evidence.jobs),
        "tries": sum(job.try_number for job in evidence.jobs),
        "tasks stopped during a turn": _format_counts(
            job.stop_action for job in evidence.jobs if job.stop_action
        ),
        "of those, after a process kill": runner.stop_after_kill_count,
        "seconds from stop to abort": _format_distribution(abort_delays),
        "Dag pauses": runner.pause_count,
        "turns": _format_counts(turn.reason_code or turn.status for turn in owned_turns),
        "approvals": _format_counts(status for turn in owned_turns for _, status in turn.approvals),
        "files downloaded": len(evidence.files),
        "external turns": len(evidence.turns) - len(owned_turns),
        "kills": _format_counts(runner.killer.kill_counts),
        "requests": f"{len(requests)}, of which {fault_counts.total() / max(1, len(requests)):.1%} failed",
        "faults": _format_counts(fault_counts),
        "masked progress lines": evidence.count_log_lines(MASKED_PROGRESS),
        "messages sent to a busy machine": busy_count,
        "expired reservations": evidence.count_log_lines(messages.LOG_RESERVATION_EXPIRED),
    }
    print()
    for name, value in rows.items():
        print(f"{name:44}{value}")
    print()
    for name, descriptions in violations.items():
        print(f"{name:44}{len(descriptions)}")
        for description in descriptions[:MAX_PRINTED_VIOLATIONS]:
            print(f"    {description}")


def _format_distribution(values):
    return f"median {statistics.median(values):.0f}, max {max(values):.0f}" if values else "none"


def _format_counts(items):
    counts = Counter(items)
    return f"{counts.total()} ({', '.join(f'{name}: {count}' for name, count in counts.most_common())})"
