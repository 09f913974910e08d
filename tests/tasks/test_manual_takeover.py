"""Manual takeover: with ``on_blocked="ask"``, a user operates the live screen and the agent then resumes."""

import json

import pytest
from airflow.sdk import DAG

from airflow_provider_sai import SaiApiError, SaiHook, SaiInvalidRequestError, SaiStructuredTaskOperator
from airflow_provider_sai._airflow.database import build_task_ref
from airflow_provider_sai.client.message import FOLLOW_UP
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.screens import (
    ScreenClosedError,
    answer_takeover,
    create_live_link,
    create_watch_link,
    find_takeover_lock,
)
from airflow_provider_sai.coordination.store import CoordinationStore
from airflow_provider_sai.hooks.sai import get_shared_client
from airflow_provider_sai.testing import Readings
from tests.simulation.task import TaskLog

BLOCKED_RESPONSE = "The bank wants a code from the phone."
SCHEMA = {"type": "object", "properties": {"balance": {"type": "number"}}, "required": ["balance"]}


def start_blocked_task(simulated_airflow, output=None, **arguments):
    simulated_airflow.sai.script(
        blocked=BLOCKED_RESPONSE, until_screen_is_used=True, output=output or {"balance": 12.5}
    )
    task = simulated_airflow.start_task(on_blocked="ask", output_schema=SCHEMA, **arguments)
    wait_for_takeover_request(simulated_airflow, task)
    return task


def wait_for_takeover_request(simulated_airflow, task, request_count=1):
    simulated_airflow.wait_until(
        lambda: len(task.log.find_lines("Sai requests a manual takeover")) == request_count
    )
    simulated_airflow.sleep(1)


def run_outside_task(simulated_airflow, operation):
    async def run_operation():
        client = get_shared_client("sai_default")
        return await operation(
            CoordinationContext(
                "sai_default",
                client,
                TaskLog(),
                CoordinationStore(simulated_airflow.database),
                get_shared_client,
            )
        )

    return simulated_airflow.loop.run_until_complete(run_operation())


def get_link(simulated_airflow, task):
    async def create_link(context):
        return await create_live_link(
            context, await find_takeover_lock(context.locks, build_task_ref(task).key_hash)
        )

    return run_outside_task(simulated_airflow, create_link)


def submit_takeover_answer(simulated_airflow, task, response):
    """Answer the HITL request. A blocking task has none, so answer as the Sai page does."""

    async def answer_on_page(context):
        screen = await find_takeover_lock(context.locks, build_task_ref(task).key_hash)
        await answer_takeover(context.locks, screen, response, "operator")

    if task.operator.deferrable:
        task.submit_response("Carry on" if response == "yes" else "Give up")
    else:
        run_outside_task(simulated_airflow, answer_on_page)


def get_last_outcome(task):
    return task.xcom["sai_turn"]["approvals"][-1]["outcome"]


def sign_in(simulated_airflow, task):
    link = get_link(simulated_airflow, task)
    simulated_airflow.sai.use_screen("m1")
    submit_takeover_answer(simulated_airflow, task, "yes")
    return link


def assert_no_links_or_locks(simulated_airflow):
    simulated_airflow.sleep(30)
    assert simulated_airflow.sai.get_live_links("m1") == []
    assert simulated_airflow.database.list_keys("claims") == []


def test_takeover_resumes_turn_and_link_is_revoked_and_never_stored(simulated_airflow):
    notifications = []
    task = start_blocked_task(
        simulated_airflow,
        success_criteria="A balance is given.",
        notifiers=lambda context: notifications.append(context["sai_approval_text"]),
    )
    link = sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()

    first, second = simulated_airflow.sai.turns
    assert (task.state, task.try_number, task.output) == ("success", 1, {"balance": 12.5})
    assert (second.template, second.session_id) == (FOLLOW_UP, first.session_id)
    assert second.idempotency_key == f"{first.idempotency_key}:sai-retry-1"
    assert [check["id"] for check in first.options["success_criteria"]] == [
        "sai_finished",
        "success_criteria",
    ]
    assert all(first.options[name] == second.options[name] for name in ("success_criteria", "output_schema"))
    assert [(approval["outcome"], approval["by"]) for approval in task.xcom["sai_turn"]["approvals"]] == [
        ("carried_on", "operator")
    ]
    assert [entry.outcome for entry in simulated_airflow.database.turn_history.values()] == [
        "carried_on",
        "succeeded",
    ]
    assert BLOCKED_RESPONSE in notifications[0]
    assert "/sai/dags/dag/runs/run/tasks/task_0/screen" in notifications[0]
    exposed_text = json.dumps(
        [
            task.log,
            task.xcom,
            task.persisted_values,
            task.hitl_requests,
            notifications,
            simulated_airflow.variables,
        ],
        default=str,
    )
    assert link.partition("#")[2] not in exposed_text
    endpoints = [
        request.endpoint
        for request in simulated_airflow.sai.requests
        if request.endpoint in ("message", "live", "revoke-live")
    ]
    assert endpoints[:3] + endpoints[-1:] == ["message", "live", "revoke-live", "message"]
    assert_no_links_or_locks(simulated_airflow)


def test_takeover_keeps_machine_locked_and_occupies_no_worker(deferred_airflow):
    deferred_airflow.sai.script(blocked=BLOCKED_RESPONSE, until_screen_is_used=True, finalizing=20)
    task = deferred_airflow.start_task(on_blocked="ask", approval_timeout=5 * 3600, turn_timeout=100)
    other = deferred_airflow.start_task("Something else.", priority_weight=9)
    wait_for_takeover_request(deferred_airflow, task)
    deferred_airflow.sleep(4 * 3600)
    sign_in(deferred_airflow, task)
    deferred_airflow.wait_for_tasks()

    assert [turn.message for turn in deferred_airflow.sai.turns] == [
        "Do the work.",
        FOLLOW_UP,
        "Something else.",
    ]
    assert (task.state, other.state, task.worker_seconds < 10) == ("success", "success", True)


@pytest.mark.parametrize(("response", "expected_outcome"), [("no", "gave_up"), (None, "unanswered")])
def test_cancelled_or_unanswered_takeover_fails_as_blocked_and_revokes_link(
    simulated_airflow, response, expected_outcome
):
    task = start_blocked_task(
        simulated_airflow, approval_timeout=600, retries=2, retry_on="blocked" if response else None
    )
    get_link(simulated_airflow, task)
    if response:
        submit_takeover_answer(simulated_airflow, task, response)
    simulated_airflow.wait_for_tasks()

    assert task.state == "failed"
    assert task.try_number == 1
    assert task.error.reason == "blocked"
    assert len(simulated_airflow.sai.turns) == 1
    assert get_last_outcome(task) == expected_outcome
    assert ("operator" in str(task.error)) == (expected_outcome == "gave_up")
    assert BLOCKED_RESPONSE in str(task.error)
    assert simulated_airflow.sai.get_live_links("m1") == []
    assert task.hitl_request is None
    assert_no_links_or_locks(simulated_airflow)


def test_turn_is_resumed_at_most_three_times(simulated_airflow):
    task = start_blocked_task(simulated_airflow)
    for request_count in (1, 2, 3):
        wait_for_takeover_request(simulated_airflow, task, request_count)
        submit_takeover_answer(simulated_airflow, task, "yes")
    simulated_airflow.wait_for_tasks()

    assert (task.error.reason, len(simulated_airflow.sai.turns)) == ("blocked", 4)
    assert get_last_outcome(task) == "carried_on"


def test_failed_user_check_offers_no_takeover(simulated_airflow):
    simulated_airflow.sai.script(fail="criteria_not_met")
    task = simulated_airflow.run_task(
        on_blocked="ask", success_criteria={"all_pages": "Every page was read."}
    )

    assert task.error.reason == "criteria_not_met"
    for expected_value in ("'all_pages'", "0.21", "Every page was read."):
        assert expected_value in str(task.error)
    assert_no_links_or_locks(simulated_airflow)


@pytest.mark.parametrize("triggerers", [1, 0])
@pytest.mark.parametrize("stop_method", ["mark", "clear", "timeout"])
def test_stopping_task_revokes_links_even_without_triggerer(deferred_airflow, stop_method, triggerers):
    task = start_blocked_task(deferred_airflow, approval_timeout=200 if stop_method == "timeout" else 3600)
    get_link(deferred_airflow, task)
    deferred_airflow.restart_triggerers(triggerers)
    deferred_airflow.paused_dag_ids.add("dag")
    deferred_airflow.sleep(200 if stop_method == "timeout" else 1)
    {"mark": lambda: task.mark_state("failed"), "clear": task.clear, "timeout": list}[stop_method]()
    deferred_airflow.sleep(45)

    assert deferred_airflow.sai.get_live_links("m1") == []
    with pytest.raises(ScreenClosedError):
        get_link(deferred_airflow, task)


def test_answer_revokes_links_before_worker_is_available(deferred_airflow):
    task = start_blocked_task(deferred_airflow)
    deferred_airflow.paused_dag_ids.add("dag")
    sign_in(deferred_airflow, task)
    deferred_airflow.sleep(2)
    assert deferred_airflow.sai.get_live_links("m1") == []

    deferred_airflow.sleep(7200)
    deferred_airflow.paused_dag_ids.clear()
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"


def test_link_created_during_revocation_is_not_returned(deferred_airflow):
    task = start_blocked_task(deferred_airflow)
    deferred_airflow.sai.add_request_callback(
        lambda request, phase: (
            (request.endpoint, phase) == ("live", "before") and task.submit_response("Give up")
        )
    )

    with pytest.raises(ScreenClosedError):
        get_link(deferred_airflow, task)


def test_machine_stays_locked_while_revocation_fails(simulated_airflow):
    task = start_blocked_task(simulated_airflow)
    other = simulated_airflow.start_task("Something else.")
    simulated_airflow.sai.fault("revoke-live", 503, seconds=600)
    links_at_next_submission = []
    simulated_airflow.sai.add_request_callback(
        lambda request, _: (
            "Something else" in str(request.body)
            and links_at_next_submission.extend(simulated_airflow.sai.get_live_links("m1"))
        )
    )
    sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()

    assert (task.state, other.state, links_at_next_submission) == ("success", "success", [])


@pytest.mark.parametrize("fault", [429, 503, "lost_answer", "html", 409])
def test_transient_follow_up_error_keeps_machine_locked_and_task_succeeds(simulated_airflow, fault):
    task = start_blocked_task(simulated_airflow)
    simulated_airflow.start_task("Something else.")
    simulated_airflow.sai.fault("message", fault, times=8)
    sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()

    assert (task.state, task.try_number) == ("success", 1)
    assert [turn.message for turn in simulated_airflow.sai.turns] == [
        "Do the work.",
        FOLLOW_UP,
        "Something else.",
    ]


def test_rejected_follow_up_fails_as_blocked_without_retry(simulated_airflow):
    task = start_blocked_task(simulated_airflow, retries=2)
    simulated_airflow.sai.fault("message", 403, body={"error": "spend_cap_reached"})
    sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()

    assert (task.error.reason, task.try_number, len(simulated_airflow.sai.turns)) == ("blocked", 1, 1)
    assert "spend_cap_reached" in str(task.error)
    assert_no_links_or_locks(simulated_airflow)


@pytest.mark.parametrize("reason", ["not_started", "machine_unavailable"])
def test_follow_up_that_never_started_does_not_repeat_first_message(simulated_airflow, reason):
    simulated_airflow.sai.script(blocked=BLOCKED_RESPONSE)
    simulated_airflow.sai.script(fail=reason)
    task = simulated_airflow.start_task(on_blocked="ask", retries=2)
    wait_for_takeover_request(simulated_airflow, task)
    submit_takeover_answer(simulated_airflow, task, "yes")
    simulated_airflow.wait_for_tasks()

    assert task.state == "failed"
    assert [turn.message for turn in simulated_airflow.sai.turns] == ["Do the work.", FOLLOW_UP]


@pytest.mark.parametrize("save_count", range(12))
def test_crash_at_any_state_save_runs_work_once(deferred_airflow, save_count):
    deferred_airflow.sai.script(blocked=BLOCKED_RESPONSE, until_screen_is_used=True, output="Done.")
    task = deferred_airflow.start_task(on_blocked="ask", retries=1)
    task.saves_before_crash = save_count
    while not task.is_finished:
        deferred_airflow.wait_until(
            lambda: task.is_finished or (task.hitl_request and task.state == "deferred")
        )
        if not task.is_finished:
            sign_in(deferred_airflow, task)

    assert task.output == "Done."
    assert [turn.message for turn in deferred_airflow.sai.turns] == ["Do the work.", FOLLOW_UP]
    assert_no_links_or_locks(deferred_airflow)


@pytest.mark.parametrize("is_status_read_failing", [False, True])
def test_turn_is_not_resumed_after_another_task_used_machine(deferred_airflow, is_status_read_failing):
    task = start_blocked_task(deferred_airflow)
    for key in deferred_airflow.database.list_keys("claims"):
        del deferred_airflow.variables[key]
    deferred_airflow.paused_dag_ids.add("dag")
    other = deferred_airflow.start_operator_task(
        SaiStructuredTaskOperator, dag_id="other", message="Something else."
    )
    deferred_airflow.wait_until(lambda: other.is_finished)
    deferred_airflow.database.unreadable_keys.update(
        deferred_airflow.database.list_keys("computers") if is_status_read_failing else ()
    )
    deferred_airflow.paused_dag_ids.clear()
    deferred_airflow.sleep(30)
    deferred_airflow.database.unreadable_keys.clear()
    deferred_airflow.wait_for_tasks()

    assert (task.error.reason, len(deferred_airflow.sai.turns)) == ("blocked", 2)
    assert get_last_outcome(task) == "computer_lost"


@pytest.mark.parametrize("on_blocked", ["ask", "fail"])
@pytest.mark.parametrize("replay_start", ["during takeover", "after takeover", "after release"])
def test_user_key_replays_follow_up(simulate_each_mode, on_blocked, replay_start):
    simulated_airflow = simulate_each_mode(machines=["m1", "m2"])
    replay_arguments = {
        "idempotency_key": "balance/1",
        "output_schema": SCHEMA,
        "machine_id": "m2",
        "on_blocked": on_blocked,
    }
    task = start_blocked_task(simulated_airflow, idempotency_key="balance/1", machine_id="m1")
    replay = simulated_airflow.start_task(**replay_arguments) if replay_start == "during takeover" else None
    simulated_airflow.sleep(100)
    sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()
    if replay_start == "after release":
        simulated_airflow.loop.run_until_complete(SaiHook().arelease(simulated_airflow.sai.turns[0].id))
    replay = replay or simulated_airflow.run_task(**replay_arguments)

    assert replay.output == {"balance": 12.5}
    assert replay.xcom["sai_turn"]["replayed"] is True
    assert len(simulated_airflow.sai.turns) == 2
    assert not replay.log.find_lines("Sai asks")


def test_user_key_of_cancelled_takeover_fails_until_released(simulated_airflow):
    task = start_blocked_task(simulated_airflow, idempotency_key="balance/1")
    submit_takeover_answer(simulated_airflow, task, "no")
    simulated_airflow.wait_for_tasks()
    replay = simulated_airflow.run_task(idempotency_key="balance/1", output_schema=SCHEMA, on_blocked="ask")
    simulated_airflow.loop.run_until_complete(SaiHook().arelease(simulated_airflow.sai.turns[0].id))
    last = simulated_airflow.run_task(idempotency_key="balance/1", output_schema=SCHEMA, on_blocked="ask")

    assert (replay.error.reason, last.state, len(simulated_airflow.sai.turns)) == ("blocked", "success", 2)


def test_secret_of_first_message_is_redacted_in_takeover_request_and_follow_up(simulated_airflow):
    simulated_airflow.sai.script(
        blocked="It refused fig-Tree-77.",
        until_screen_is_used=True,
        output="I used fig-Tree-77.",
        progress=["Typed fig-Tree-77"],
    )
    task = simulated_airflow.start_task(
        "Sign in with {{pin}}.", secret_inputs={"pin": "fig-Tree-77"}, on_blocked="ask"
    )
    wait_for_takeover_request(simulated_airflow, task)
    sign_in(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()

    assert task.output == "I used ***."
    assert len(task.log.find_lines("Typed ***")) == 2
    assert "fig-Tree" not in json.dumps([task.log, task.xcom, task.persisted_values, task.hitl_requests])


def test_viewer_link_is_revoked_at_turn_end_before_next_task_starts(simulated_airflow):
    task, other = simulated_airflow.start_task(), simulated_airflow.start_task("Something else.")
    simulated_airflow.wait_until_polling(task)
    lock = ActiveLock.model_validate_json(
        simulated_airflow.variables[simulated_airflow.database.list_keys("claims")[0]]
    )
    link, links_at_next_submission = (
        run_outside_task(simulated_airflow, lambda context: create_watch_link(context, lock)),
        [],
    )
    simulated_airflow.sai.add_request_callback(
        lambda request, _: (
            "Something else" in str(request.body)
            and links_at_next_submission.extend(simulated_airflow.sai.get_live_links("m1"))
        )
    )
    simulated_airflow.sleep(40)
    assert simulated_airflow.sai.get_live_links("m1") == [link]
    simulated_airflow.wait_for_tasks()

    assert (task.state, other.state, links_at_next_submission) == ("success", "success", [])


def test_server_without_live_links_raises_api_error(simulate):
    simulated_airflow = simulate(readings=Readings(has_live_url=False))

    with pytest.raises(SaiApiError, match="link"):
        get_link(simulated_airflow, start_blocked_task(simulated_airflow))


@pytest.mark.parametrize(
    ("arguments", "expected_pattern"),
    [
        ({"on_blocked": "wait"}, "on_blocked.*'fail'.*'ask'"),
        (
            {"on_blocked": "ask", "success_criteria": "a" * 1001},
            "1,000",
        ),
        ({"on_blocked": " Ask", "success_criteria": {f"c{n}": "Done." for n in range(20)}}, r"\b19\b"),
    ],
)
def test_invalid_takeover_arguments_fail_dag_parsing(arguments, expected_pattern):
    with DAG("dag"), pytest.raises(SaiInvalidRequestError, match=expected_pattern):
        SaiStructuredTaskOperator(task_id="task", message="Go.", **arguments)
