"""Approval requests: who receives them, which response reaches Sai, and when the HITL request is closed."""

import math

import pytest
from airflow.sdk import BaseNotifier

from airflow_provider_sai import Answer, SaiHook, version_compat
from airflow_provider_sai.testing import Ask

SIZE_QUESTION = {"message": "Which size?", "options": ["S", "M"], "multiple": False, "allowOther": False}


def wait_for_hitl_request(simulated_airflow, task, request_count=1):
    simulated_airflow.wait_until(
        lambda: len(task.hitl_requests) == request_count and task.hitl_request and task.state == "deferred"
    )
    simulated_airflow.sleep(1)
    return task


def start_task_with_approval(simulated_airflow, *approvals, **arguments):
    simulated_airflow.sai.script(approvals=approvals or [Ask("Pay?")])
    return wait_for_hitl_request(simulated_airflow, simulated_airflow.start_task(**arguments))


def get_approval_answers(simulated_airflow):
    return [(answer.title, answer.response) for answer in simulated_airflow.sai.turns[0].answers]


def test_each_approval_in_turn_opens_hitl_request(deferred_airflow):
    task = start_task_with_approval(
        deferred_airflow,
        Ask("Pay?", command="pay --all"),
        Ask("Delete?"),
        Ask("Mail?"),
        Ask("Print?"),
        on_denied="continue",
    )
    task.submit_response("Approve", by="finance")
    wait_for_hitl_request(deferred_airflow, task, 2).submit_response("Deny")
    wait_for_hitl_request(deferred_airflow, task, 3).submit_response("Approve for the rest of this turn")
    deferred_airflow.wait_for_tasks()
    assert (task.state, deferred_airflow.sai.count("abort")) == ("success", 0)
    assert get_approval_answers(deferred_airflow)[:3] == [
        ("Pay?", "yes"),
        ("Delete?", "no"),
        ("Mail?", "task"),
    ]
    history = task.xcom["sai_turn"]["approvals"]
    assert [entry["outcome"] for entry in history] == ["approved", "denied", "approved_task"]
    assert (history[0]["by"], history[0]["at"][:4]) == ("finance", "2027")
    assert task.log.find_lines("'Pay?'", "approved", "finance", "yes", "2027")
    assert task.worker_seconds < 5


def test_approval_wait_does_not_count_toward_turn_timeout(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, turn_timeout=100)
    deferred_airflow.sleep(3000)
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert task.xcom["sai_turn"]["working_seconds"] < 80
    assert deferred_airflow.sai.count("events") < 45


def test_invalid_selection_reopens_request_with_error(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Order", questions=[SIZE_QUESTION]))
    task.submit_response("Approve", question_1="XXL")
    assert "422" in wait_for_hitl_request(deferred_airflow, task, 2).hitl_request["body"]
    task.submit_response("Approve", question_1="M")
    deferred_airflow.wait_for_tasks()
    assert deferred_airflow.sai.turns[0].answers == [("Order", "yes", [["M"]])]


def test_request_answered_outside_airflow_is_closed(deferred_airflow):
    task = start_task_with_approval(deferred_airflow)
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.sleep(10)
    assert "elsewhere" in task.hitl_requests[0]["closed"]
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.xcom["sai_turn"]["approvals"][0]["outcome"]) == ("success", "closed_elsewhere")


def test_approval_replaced_between_polls_is_detected(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("First?"), Ask("Second?"))
    deferred_airflow.sleep(600)
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.sleep(130)
    assert "Second?" in task.hitl_request["subject"]


def test_response_to_replaced_approval_is_not_applied_to_new_one(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Read?"), Ask("Delete everything?"))
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"], "no")
    task.submit_response("Approve")
    assert "Delete everything?" in wait_for_hitl_request(deferred_airflow, task, 2).hitl_request["subject"]
    assert get_approval_answers(deferred_airflow) == [("Read?", "no")]


def test_stale_hitl_response_is_not_applied_to_newer_approval(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Read?"), Ask("Delete everything?"))
    task.submit_response("Approve")
    wait_for_hitl_request(deferred_airflow, task, 2).submit_response(
        "Approve", hitl_request=task.hitl_requests[0]
    )
    wait_for_hitl_request(deferred_airflow, task, 3).submit_response("Approve", hitl_request={"params": {}})
    wait_for_hitl_request(deferred_airflow, task, 4)
    assert get_approval_answers(deferred_airflow) == [("Read?", "yes")]


def test_request_is_closed_when_turn_ends(deferred_airflow):
    task = start_task_with_approval(deferred_airflow)
    deferred_airflow.sai.finish_turn(task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()
    assert (task.error.reason, "closed" in task.hitl_requests[0]) == ("denied", True)


@pytest.mark.parametrize(
    ("approval", "approval_timeout"), [(Ask("Pay?"), 200), (Ask("Pay?", expires_in=200), 3600)]
)
def test_approval_timeout_aborts_turn_and_fails_without_retry(simulated_airflow, approval, approval_timeout):
    simulated_airflow.sai.script(approvals=[approval], duration=600)
    task = simulated_airflow.run_task(approval_timeout=approval_timeout, safe_to_repeat=True, retries=2)
    (turn,) = simulated_airflow.sai.turns
    assert task.state == "failed"
    assert task.try_number == 1
    assert task.error.reason == "approval_timeout"
    assert turn.aborted is True
    assert turn.ended_at - turn.started_at == pytest.approx(200, abs=15)
    assert all("closed" in request for request in task.hitl_requests)
    assert len(task.hitl_requests) == task.operator.deferrable


@pytest.mark.parametrize("fault", [429, 503, "reset"])
def test_response_is_resent_after_transient_error(deferred_airflow, fault):
    task = start_task_with_approval(deferred_airflow)
    deferred_airflow.sai.fault("approve", fault, seconds=900)
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert get_approval_answers(deferred_airflow) == [("Pay?", "yes")]
    assert len(task.hitl_requests) == 1


def test_saved_response_is_sent_after_worker_crash(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, retries=1, on_denied="continue")
    deferred_airflow.sai.fault("approve", "hang")
    task.submit_response("Deny")
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.count("approve"))
    task.kill_worker()
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert get_approval_answers(deferred_airflow) == [("Pay?", "no")]
    assert len(task.hitl_requests) == 1
    assert (task.try_number, str(task.error)) == (2, "The worker was killed.")


def test_request_stays_answerable_after_retry_and_triggerer_restart(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?")])
    task = deferred_airflow.start_task(retries=1)
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.turns, poll_interval=0.01)
    task.kill_worker()
    wait_for_hitl_request(deferred_airflow, task)
    deferred_airflow.restart_triggerers()
    deferred_airflow.sleep(30)
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert task.try_number == 2
    assert len(deferred_airflow.sai.turns) == 1
    assert len(task.hitl_requests) == 1


def test_replaying_task_opens_hitl_request(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"])
    owner_task = start_task_with_approval(simulated_airflow, idempotency_key="invoice", machine_id="m1")
    wait_for_hitl_request(
        simulated_airflow, simulated_airflow.start_task(idempotency_key="invoice", machine_id="m2")
    ).submit_response("Approve")
    simulated_airflow.wait_for_tasks()
    assert (owner_task.state, "closed" in owner_task.hitl_requests[0]) == ("success", True)


def test_replay_is_not_queued_behind_pending_approval_of_same_key(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?")])
    deferred_airflow.loop.run_until_complete(
        SaiHook().asend_message("Do the work.", idempotency_key="invoice")
    )
    other_key_task, same_key_task = (
        deferred_airflow.start_task(idempotency_key="another invoice"),
        deferred_airflow.start_task(idempotency_key="invoice"),
    )
    wait_for_hitl_request(deferred_airflow, same_key_task)
    assert (len(deferred_airflow.sai.turns), other_key_task.is_finished) == (1, False)
    same_key_task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert same_key_task.state == "success"
    assert other_key_task.state == "success"
    assert len(deferred_airflow.sai.turns) == 2


def test_immediate_retry_after_response_is_not_treated_as_clear(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, retries=1, retry_delay=0)
    deferred_airflow.sai.fault("approve", "hang")
    task.submit_response("Approve")
    deferred_airflow.sleep(6)
    task.kill_worker()
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.try_number, deferred_airflow.sai.count("abort")) == ("success", 2, 0)


def test_marking_task_failed_aborts_turn_and_closes_request(deferred_airflow):
    task = start_task_with_approval(deferred_airflow)
    task.mark_state("failed")
    deferred_airflow.sleep(5)
    assert (deferred_airflow.sai.turns[0].aborted, "closed" in task.hitl_requests[0]) == (True, True)


def test_link_only_request_shows_url_and_resumes_without_response(deferred_airflow):
    task = start_task_with_approval(
        deferred_airflow, Ask("Connect", link_only=True, url="https://sai.example/connect")
    )
    assert "https://sai.example/connect" in task.hitl_request["body"]
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()
    assert (task.state, deferred_airflow.sai.count("approve")) == ("success", 0)


def test_user_can_abort_turn_from_link_only_request(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Connect", link_only=True))
    task.submit_response("Stop the turn")
    deferred_airflow.wait_for_tasks()
    assert (task.error.reason, deferred_airflow.sai.turns[0].aborted) == ("approval_required", True)


def test_deny_policy_responds_no_and_turn_continues(simulated_airflow):
    simulated_airflow.sai.script(approvals=[Ask("Pay?"), Ask("Order", questions=[SIZE_QUESTION])])
    task = simulated_airflow.run_task(on_approval="deny")
    assert task.state == "success"
    assert get_approval_answers(simulated_airflow) == [("Pay?", "no"), ("Order", "no")]
    assert task.hitl_requests == []


@pytest.mark.parametrize(
    ("policy", "approval"), [("fail", Ask("Pay?")), ("deny", Ask("Connect", link_only=True))]
)
def test_fail_policy_and_denied_link_only_request_abort_turn(simulated_airflow, policy, approval):
    simulated_airflow.sai.script(approvals=[approval])
    task = simulated_airflow.run_task(on_approval=policy, retries=2, safe_to_repeat=True)
    assert task.try_number == 1
    assert task.error.reason == "approval_required"
    assert simulated_airflow.sai.turns[0].aborted is True


def test_on_approval_callable_provides_response(simulated_airflow):
    responses = {"A?": True, "B?": "no", "Order": Answer(response="yes", selections=[["S"]])}
    simulated_airflow.sai.script(approvals=[Ask("A?"), Ask("B?"), Ask("Order", questions=[SIZE_QUESTION])])
    task = simulated_airflow.run_task(
        on_approval=lambda approval: responses[approval.title], on_denied="continue"
    )
    assert simulated_airflow.sai.turns[0].answers == [
        ("A?", "yes", None),
        ("B?", "no", None),
        ("Order", "yes", [["S"]]),
    ]
    assert task.xcom["sai_turn"]["approvals"][0]["by"] == "on_approval"


@pytest.mark.parametrize(
    ("on_approval", "questions"),
    [
        (lambda _: None, None),
        (lambda _: 1 / 0, None),
        (lambda _: "sure", None),
        (lambda _: True, [SIZE_QUESTION]),
    ],
    ids=["none", "raises", "invalid string", "yes without selections"],
)
def test_invalid_callable_result_falls_back_to_hitl_request(deferred_airflow, on_approval, questions):
    start_task_with_approval(deferred_airflow, Ask("Pay?", questions=questions), on_approval=on_approval)
    assert get_approval_answers(deferred_airflow) == []


def test_autonomous_is_sent_and_opens_no_request(simulated_airflow):
    simulated_airflow.sai.script(approvals=[Ask("Pay?")])
    task = simulated_airflow.run_task(autonomous=True)
    assert (task.state, task.hitl_requests) == ("success", [])
    assert simulated_airflow.sai.turns[0].body["autonomous"] is True


def test_approvers_are_assigned_to_hitl_request(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, approvers=["finance", {"id": 7, "name": "Treasury"}])
    assert task.hitl_request["assigned_users"] == [
        {"id": "finance", "name": "finance"},
        {"id": "7", "name": "Treasury"},
    ]


def test_notifiers_run_once_per_request_without_rendering_its_text(simulated_airflow):
    notifications = []

    class RecordingNotifier(BaseNotifier):
        template_fields = ("text",)
        text = "{{ sai_approval.title }}"

        def notify(self, context):
            notifications.append(self.text)

    simulated_airflow.sai.script(approvals=[Ask("{{ 6 * 7 }}"), Ask("Second?")])
    task = simulated_airflow.start_task(notifiers=[lambda context: 1 / 0, RecordingNotifier()])
    for request_count in (1, 2):
        simulated_airflow.wait_until(lambda request_count=request_count: len(notifications) == request_count)
        simulated_airflow.sleep(300)
        simulated_airflow.sai.answer(task.xcom["sai_turn_id"])
    simulated_airflow.wait_for_tasks()
    assert (task.state, notifications) == ("success", ["{{ 6 * 7 }}", "Second?"])
    assert len(task.log.find_lines("notifier", "division by zero")) == 2


def test_blocking_task_logs_request_and_answer_command(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", command="pay --all")], duration=math.inf)
    task = deferred_airflow.start_task(deferrable=False)
    deferred_airflow.sleep(30)
    assert task.hitl_requests == []
    assert task.log.find_lines("pay --all")
    assert task.log.find_lines(
        f"airflow sai answer --conn-id sai_default {task.xcom['sai_turn_id']}-approval-1 yes"
    )


def test_second_request_is_only_logged_on_airflow_3_3(deferred_airflow, mocker):
    mocker.patch.object(version_compat, "CAN_REPLACE_REQUIRED_ACTION", False)
    task = start_task_with_approval(deferred_airflow, Ask("First?"), Ask("Second?"))
    task.submit_response("Approve")
    deferred_airflow.sleep(30)
    assert (len(task.hitl_requests), len(task.log.find_lines("airflow sai answer"))) == (1, 1)
    mocker.stopall()
