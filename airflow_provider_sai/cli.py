"""The ``airflow sai`` commands. Every ``airflow`` command loads this module, so most imports are lazy."""

import contextlib
import functools
import logging
import re
import sys
import time
from argparse import Namespace
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from airflow_provider_sai.client.errors import SaiError

if TYPE_CHECKING:
    from airflow_provider_sai.client.models import Approval, Machine
    from airflow_provider_sai.coordination.locks import LockAction, MachineLock
    from airflow_provider_sai.coordination.peer_queues import QueueHead
    from airflow_provider_sai.coordination.store import CoordinationStore
    from airflow_provider_sai.hooks.sai import SaiHook

#: Stored as the source of an answer, so it must not change.
ANSWER_SOURCE = "the command line"

log = logging.getLogger(__name__)


def get_cli_commands() -> list[Any]:
    from airflow.cli.cli_config import ActionCommand, Arg, GroupCommand

    def build_argument(flag: str, **options: Any) -> Any:
        return Arg((flag,), **options)  # type: ignore[no-untyped-call]

    conn_id = build_argument("--conn-id", default="sai_default", help="The Sai connection (sai_default)")
    answer_arguments = (
        build_argument("approval_id", type=str.strip, help="From the task's log"),
        build_argument(
            "response",
            type=str.lower,
            choices=("yes", "no", "task"),
            help="'task' also approves the rest of the turn. 'no' aborts the turn",
        ),
        build_argument(
            "--pick",
            action="append",
            nargs="+",
            metavar="VALUE",
            help="For a choice: the values for one question. Repeat it for each question",
        ),
        build_argument(
            "--continue", dest="should_continue", action="store_true", help="After 'no', skip only that step"
        ),
        conn_id,
    )
    turn_arguments = (build_argument("turn_id", type=str.strip, help="From the task's log"), conn_id)
    commands = (
        ActionCommand("answer", "Answer an approval or a takeover request", answer_request, answer_arguments),
        ActionCommand("stop", "Abort one turn, and never a later one", stop_turn, turn_arguments),
        ActionCommand("release", "Allow re-execution of a failed turn", release_turn, turn_arguments),
        ActionCommand("status", "List each computer's locks and next queued task", print_status, (conn_id,)),
        ActionCommand("sweep", "Abort orphaned turns and delete their locks", clean_up_locks, ()),
    )
    return [GroupCommand("sai", "Inspect and manage Sai's computers and turns", commands)]


def answer_request(args: Namespace) -> None:
    from airflow_provider_sai.execution.forms import SCREEN_PREFIX

    if args.approval_id.startswith(SCREEN_PREFIX):
        _answer_takeover(args.approval_id.removeprefix(SCREEN_PREFIX), should_resume=args.response != "no")
    elif args.response == "no" and not args.should_continue:
        _deny_and_abort(args)
    else:
        _answer_approval(args)


def _answer_takeover(task_hash: str, *, should_resume: bool) -> None:
    from airflow_provider_sai.coordination.lock_manager import LockManager
    from airflow_provider_sai.coordination.screens import answer_takeover, find_takeover_lock

    locks = LockManager(_create_store())
    with _exit_on_error():
        lock = _run_blocking(find_takeover_lock(locks, task_hash))
    _run_blocking(answer_takeover(locks, lock, "yes" if should_resume else "no", ANSWER_SOURCE))
    print(f"{lock.task.display_name} will {'resume' if should_resume else 'be cancelled'}.")


def _deny_and_abort(args: Namespace) -> None:
    """After a plain denial, Sai would continue the turn and could report success."""
    hook = _create_hook(args.conn_id)
    with _exit_on_error():
        if (pending := _find_pending_approval(hook, args.approval_id)) is None:
            raise SystemExit(f"The approval {args.approval_id} is not pending. Nothing was sent.")
        _store_answer(args, "denied")
        hook.abort(pending[0])
    print("The request is denied, and its turn is aborted.")


def _answer_approval(args: Namespace) -> None:
    from airflow_provider_sai.client.client import call_with_retries
    from airflow_provider_sai.execution.forms import PICK_PLACEHOLDER

    is_denial = args.response == "no"
    # The logged command still has its placeholders if the user changed only 'yes' to 'no'.
    selections = None if is_denial else args.pick
    for value in (value for values in selections or () for value in values):
        if re.fullmatch(rf"{PICK_PLACEHOLDER}\d+", value):
            raise SystemExit(f"Replace {value} with your answer to that question. Nothing was sent.")
    hook = _create_hook(args.conn_id)
    with _exit_on_error():
        if not is_denial and not selections:
            _require_no_questions(hook, args.approval_id)
        request = functools.partial(hook.client.approve, args.approval_id, args.response, selections)
        status = _run_blocking(call_with_retries(request, hook.retry_for)).status
        # With --continue the user accepts the turn without this step, regardless of the task's on_denied.
        _store_answer(args, "closed_elsewhere" if is_denial else status)
    if status == "denied" and not is_denial:
        raise SystemExit("Sai recorded the answer as a denial: a choice needs a --pick for each question.")
    print(f"Sai accepted the answer: {status or args.response}.")


def _store_answer(args: Namespace, outcome: str | None) -> None:
    from airflow_provider_sai.coordination.receipts import try_write_answer

    _run_blocking(try_write_answer(_create_store(), args.approval_id, args.response, outcome, ANSWER_SOURCE))


def _require_no_questions(hook: SaiHook, approval_id: str) -> None:
    # The lookup is rate-limited, and its failure must not block an approval.
    with contextlib.suppress(SaiError):
        if (pending := _find_pending_approval(hook, approval_id)) and pending[1].questions:
            raise SystemExit("A choice needs a --pick for each question. Nothing was sent.")


def _find_pending_approval(hook: SaiHook, approval_id: str) -> tuple[str, Approval] | None:
    """Return the session id and the approval. Each machine's newest session is searched first."""
    from airflow_provider_sai.coordination.machines import SESSIONS_TO_CHECK

    candidates = [
        (index, -(session.updated_at or 0), session.session_id)
        for machine in hook.list_machines()
        for index, session in enumerate(hook.list_sessions(machine.machine_id)[:SESSIONS_TO_CHECK])
    ]
    for *_, session_id in sorted(candidates):
        if (approval := hook.get_events(session_id).approval) and approval.approval_id == approval_id:
            return session_id, approval
    return None


def stop_turn(args: Namespace) -> None:
    from airflow_provider_sai.client.client import ClientContext
    from airflow_provider_sai.coordination.abort import abort_turn
    from airflow_provider_sai.coordination.events import TurnTriggerArgs

    hook = _create_hook(args.conn_id)
    with _exit_on_error():
        hook.get_turn(args.turn_id)  # Report an invalid turn id or API key before any retry delay.
        context = ClientContext(args.conn_id, hook.client, log)
        _run_blocking(abort_turn(context, TurnTriggerArgs(turn_id=args.turn_id, is_owned=True)))
        turn = hook.get_turn(args.turn_id)
    if turn.working:
        raise SystemExit(f"Turn {turn.turn_id} could not be aborted, and may still run. Retry later.")
    print(f"Turn {turn.turn_id} has ended: {turn.reason_code or turn.status}.")


def release_turn(args: Namespace) -> None:
    with _exit_on_error():
        _create_hook(args.conn_id).release(args.turn_id)
    print(f"Turn {args.turn_id} is released. The next run with its idempotency_key starts a new turn.")


def print_status(args: Namespace) -> None:
    machines = []
    try:
        machines = _create_hook(args.conn_id, retry_for=3).list_machines()
    except SaiError as error:
        print(f"Only computers with a lock or a queued task are listed. {error}", file=sys.stderr)
    print(*_run_blocking(build_status_lines(_create_store(), machines)), sep="\n")


async def build_status_lines(store: CoordinationStore, machines: list[Machine]) -> list[str]:
    """:param machines: The account's machines. Any other with a lock or a queue entry is listed too."""
    from airflow_provider_sai.coordination.lock_manager import LockManager, describe_unreadable_lock
    from airflow_provider_sai.coordination.peer_queues import read_live_queues
    from airflow_provider_sai.utils.text import format_log_line

    manager, snapshot = LockManager(store), await store.get_snapshot()
    locks, errors = await manager.read_all(snapshot.lock_keys)
    locks.sort(key=lambda lock: lock.kind)
    queues = await read_live_queues(store, snapshot)
    heads = sorted((head for queue in queues for head in queue.heads), key=lambda head: head.priority)
    idle_states = {machine.machine_id: "offline" if machine.out_of_reach else "free" for machine in machines}
    machine_ids = {*idle_states, *(lock.machine_id for lock in locks)}
    machine_ids.update(*(head.machine_ids for head in heads))
    width, lines = max(map(len, machine_ids), default=0), []
    for machine_id in sorted(machine_ids):
        machine_locks = [lock for lock in locks if lock.machine_id == machine_id]
        states = [_describe_lock(lock, await manager.evaluate(lock, snapshot)) for lock in machine_locks]
        states += ["locked by an unreadable lock" for key in snapshot.list_locks(machine_id) if key in errors]
        states = states or [idle_states.get(machine_id, "free")]
        for index, text in enumerate([*states, *_describe_queue_head(machine_id, heads)]):
            lines.append(f"{'' if index else format_log_line(machine_id):{width}}  {format_log_line(text)}")
    lines += map(describe_unreadable_lock, errors.values())
    return [*lines, f"Queued: {sum(queue.entry_count for queue in queues)}, excluding rescheduled tasks."]


def _describe_lock(lock: MachineLock, action: LockAction) -> str:
    from airflow_provider_sai.coordination.locks import LockAction, ReservedLock, ScreenLock, SessionLock
    from airflow_provider_sai.utils.text import format_duration

    task_name = lock.task.display_name
    if isinstance(lock, SessionLock):
        text = f"locked for {format_duration(time.time() - lock.written_at)} by the session of {task_name}"
    elif isinstance(lock, ScreenLock):
        text = f"live screen open for {task_name}"
    elif isinstance(lock, ReservedLock):
        text = f"reserved for {task_name}, which is waiting for a worker"
    else:
        text = f"running turn {lock.turn_id} for {task_name}" if lock.turn_id else f"in use by {task_name}"
    if action is LockAction.KEEP:
        return text
    attempts = f", after {lock.cleanup_attempts} failed attempts" if lock.cleanup_attempts else ""
    return f"{text}; cleanup pending{attempts}" + (f". {lock.cleanup_error}" if lock.cleanup_error else "")


def _describe_queue_head(machine_id: str, heads: list[QueueHead]) -> list[str]:
    """Return one line, or none if no task is queued for ``machine_id``."""
    from airflow_provider_sai.utils.text import format_duration

    for head in heads:
        if machine_id in head.machine_ids and head.task:
            duration = format_duration(time.time() - head.priority.arrived_at)
            rate_limit = f", blocked by the rate limit of POST /{head.blocked_by}" if head.blocked_by else ""
            return [f"next: {head.task.display_name}, queued for {duration}{rate_limit}"]
    return []


def clean_up_locks(args: Namespace) -> None:
    """Schedulers, triggerers and API servers also run this command, when they detect an orphaned lock."""
    from airflow_provider_sai.coordination.cleanup import clean_up_orphaned_locks
    from airflow_provider_sai.coordination.lock_manager import CoordinationContext, describe_unreadable_lock

    get_client = functools.cache(lambda conn_id: _create_hook(conn_id).client)
    context = CoordinationContext("", get_client(""), log, _create_store(), get_client)
    remaining = _run_blocking(clean_up_orphaned_locks(context))
    for lock in remaining:
        message = f"The lock of {lock.task.display_name} on {lock.machine_id} is not cleaned up yet."
        print(f"{message} {lock.cleanup_error}" if lock.cleanup_error else message)
    lock_keys = _run_blocking(context.store.get_snapshot()).lock_keys
    _, errors = _run_blocking(context.locks.read_all(lock_keys))
    for error in errors.values():
        print(describe_unreadable_lock(error))
    if errors or any(lock.next_cleanup_at <= time.time() for lock in remaining):
        raise SystemExit("This process can't clean up some of the locks.")
    print("Airflow will retry the cleanup." if remaining else "There are no orphaned locks.")


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except SaiError as error:
        raise SystemExit(str(error)) from None


def _run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    from airflow_provider_sai.utils.concurrency import run_in_background

    return run_in_background(coroutine).result()


def _create_store() -> CoordinationStore:
    from airflow_provider_sai._airflow import database
    from airflow_provider_sai.coordination.store import CoordinationStore

    return CoordinationStore(database)


def _create_hook(conn_id: str, retry_for: float = 30) -> SaiHook:
    from airflow_provider_sai._airflow import runtime
    from airflow_provider_sai.hooks.sai import SaiHook

    class CommandHook(SaiHook):
        get_connection = staticmethod(runtime.read_connection)

    return CommandHook(conn_id, retry_for=retry_for)
