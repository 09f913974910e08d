"""Secrets are redacted from logs, errors, XComs and stored state."""

import json
import os

import pytest
from airflow.sdk._shared import secrets_masker
from airflow.sdk.execution_time.context import ConnectionAccessor

from airflow_provider_sai.testing import Ask
from tests.tasks.faults import fail_submissions

SECRET = "hunter2-canary"


def test_api_key_message_and_output_are_not_stored(deferred_airflow):
    deferred_airflow.sai.script(output="output-canary", approvals=[Ask("Go on?")])
    fail_submissions(deferred_airflow.sai, "lost_answer", times=8)
    task = deferred_airflow.run_task(
        "message-canary {{who}}",
        inputs={"who": "input-canary"},
        idempotency_key="{{ who }}",
        on_approval="deny",
    )
    assert task.output == "output-canary"
    assert len(task.persisted_values) > 8
    assert deferred_airflow.sai.turns[0].message == "message-canary input-canary"
    for text in (json.dumps(task.persisted_values), json.dumps(task.xcom), "\n".join(task.log)):
        assert "canary" not in text
        assert deferred_airflow.sai.api_key not in text


def test_trigger_redacts_values_masked_only_on_worker(deferred_airflow):
    secrets_masker.mask_secret(SECRET)
    secrets_masker.mask_secret("in-the-message")
    lines = [f"Typing {SECRET}", "Typing in-the-message", "Typing by-name", "Opening Acme"]
    deferred_airflow.sai.script(progress=lines, duration=100)
    inputs = {"login": f"ops:{SECRET}@portal", "password": "by-name", "vendor": "Acme"}
    task = deferred_airflow.start_task("in-the-message {{login}} {{password}} {{vendor}}", inputs=inputs)
    deferred_airflow.wait_until(lambda: "sai_turn_id" in task.xcom)
    secrets_masker.reset_secrets_masker()
    deferred_airflow.wait_for_tasks()
    assert task.log.find_lines("Sai: ") == ["Sai: Typing ***"] * 3 + ["Sai: Opening Acme"]
    assert SECRET not in json.dumps(task.persisted_values)


def test_evidence_errors_and_approvals_are_redacted(deferred_airflow):
    deferred_airflow.sai.script(
        approvals=[Ask(f"Type {SECRET}?", command=f"login {SECRET}")],
        fail="criteria_not_met",
        raw_answer=f"I typed {SECRET}",
        evidence=[{"id": "in", "passed": False, "score": 0.1, "evidence": f"{SECRET} was refused"}],
    )
    task = deferred_airflow.start_task(
        "Use {{password}}", inputs={"password": SECRET}, success_criteria={"in": "Signed in."}
    )
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert "*** was refused" in str(task.error)
    exposed_values = [
        task.hitl_requests,
        task.xcom,
        task.persisted_values,
        task.log,
        str(task.error),
        task.error.turn.model_dump(),
    ]
    assert SECRET not in json.dumps(exposed_values)
    assert "Type ***?" in task.hitl_requests[0]["subject"]


def test_local_schema_error_contains_no_output_value(deferred_airflow):
    deferred_airflow.sai.script(output={"total": "output-canary"})
    task = deferred_airflow.run_task(output_schema={"properties": {"total": {"type": "number"}}})
    [output_error] = task.xcom["sai_turn"]["output_errors"]
    assert output_error.startswith("/total: ")
    assert ("number" in output_error, "canary" in output_error) == (True, False)
    assert "canary" not in str(task.error)


def dump_visible_data(task):
    error = task.errors and [str(task.error), task.error.turn and task.error.turn.model_dump()]
    return json.dumps(
        [task.hitl_requests, task.xcom, task.persisted_values, task.log, task.output, error],
        ensure_ascii=False,
    )


def set_portal_connection(simulated_airflow, password):
    os.environ["AIRFLOW_CONN_PORTAL"] = json.dumps(
        {"conn_type": "http", "login": "ops", "password": password}
    )
    simulated_airflow.extra_context["conn"] = ConnectionAccessor()


@pytest.mark.parametrize(
    ("arguments", "secret_text"),
    [
        ({"message": "Use {{ conn.portal.password | upper }}"}, "HUNTER2-CANARY"),
        ({"message": "Use {{ conn.portal.password.strip().title() }}"}, "Hunter2-Canary"),
        ({"message": "Use {{ conn.portal.password[2:12] }}"}, "nter2-cana"),
        (
            {"message": "{% set p = conn.portal.password | trim | reverse %}Use {{ ds }} {{ p }}"},
            "yranac-2retnuh",
        ),
        ({"message": "Use {{ ('a b ' ~ conn.portal.password) | upper }}"}, "HUNTER2-CANARY"),
        ({"message": "Use {{ conn.portal.password.split('-')[1] }}"}, "canary"),
        ({"message": "Use {{ conn.portal.password.strip().encode().hex() }}"}, SECRET.encode().hex()),
        (
            {"message": "Use {{p}}", "inputs": {"p": "{{ conn.portal.password | replace('-', '_') }}"}},
            "hunter2_canary",
        ),
        ({"message": "Use {{p}}", "inputs": {"p": "{{ conn.portal.password }}"}}, SECRET),
        ({"message": "Use {{ p | upper }}", "secret_inputs": {"p": "other-canary"}}, "OTHER-CANARY"),
        ({"message": "Use it", "success_criteria": "Typed {{ conn.portal.password }}"}, SECRET),
        (
            {"message": "Use it", "success_criteria": "Typed {{p}}", "secret_inputs": {"p": "other-canary"}},
            "other-canary",
        ),
    ],
)
def test_secret_is_redacted_in_every_field_and_transformation(deferred_airflow, arguments, secret_text):
    set_portal_connection(deferred_airflow, f"{SECRET}\n")
    deferred_airflow.sai.script(
        progress=[f"Typing {secret_text} as ops"], output=f"Signed in with {secret_text}."
    )
    task = deferred_airflow.start_task(**arguments)
    deferred_airflow.wait_until(lambda: "sai_turn_id" in task.xcom)
    secrets_masker.reset_secrets_masker()
    set_portal_connection(deferred_airflow, "rotated-password")
    deferred_airflow.wait_for_tasks()
    assert (task.log.find_lines("Sai: "), task.output) == (["Sai: Typing *** as ops"], "Signed in with ***.")
    assert secret_text not in dump_visible_data(task)


def test_filter_result_that_does_not_contain_secret_is_not_redacted(deferred_airflow):
    set_portal_connection(deferred_airflow, SECRET)
    deferred_airflow.sai.script(output=lambda turn: turn.message)
    message = (
        "{{ 'Acme' | default(conn.portal.password) }} {{ conn.portal.login | upper }} "
        "{{ conn.portal.password | length }}"
    )
    assert deferred_airflow.run_task(message).output == "Acme OPS 14"


def test_output_redacts_explicit_secrets_with_warning_and_keeps_inferred_secrets(
    simulated_airflow,
):
    output = {"said": ["With fig-Tree-77."], "fig-Tree-77": 4711, "invoice": "N47110", "by": "bearer-bond"}
    simulated_airflow.sai.script(output=output)
    task = simulated_airflow.run_task(
        "{{p}} {{pin}} {{token}}",
        inputs={"token": "bearer-bond"},
        secret_inputs={"p": "fig-Tree-77", "pin": 4711},
    )
    assert task.output == {"said": ["With ***."], "***": "***", "invoice": "N47110", "by": "bearer-bond"}
    assert task.log.find_lines("/said/0, /***")


@pytest.mark.parametrize("endpoint", ["message", "turn", "approve", "abort"])
@pytest.mark.parametrize("status", [400, 500])
def test_error_response_body_is_redacted(simulated_airflow, endpoint, status):
    password = 'say "can\\ary"'
    simulated_airflow.sai.script(approvals=[Ask("Go on?")])
    body = {"error": "bad_request", "message": f"Refused {json.dumps({'p': password})}", "scope": [password]}
    simulated_airflow.sai.fault(endpoint, status, seconds=200, body=body)
    task = simulated_airflow.run_task(
        "Use {{p}}",
        secret_inputs={"p": password},
        on_approval=lambda _: endpoint != "abort",
        approval_timeout=60,
    )
    assert simulated_airflow.sai.count(endpoint, status)
    assert "ary" not in dump_visible_data(task).replace("summary", "")


@pytest.mark.parametrize(
    "arguments",
    [
        {"message": "As ops with {{ conn.portal.password }}, pay {{to}}.", "inputs": {}},
        {"message": "With {{p}}, pay {{to}}.", "inputs": {"p": "ops:{{ conn.portal.password | upper }}"}},
        {
            "message": "With {{p}}, pay {{to}}.",
            "inputs": {},
            "secret_inputs": {"p": "{{ conn.portal.password }}"},
        },
    ],
)
def test_rotated_password_causes_no_key_conflict_and_old_password_stays_redacted(deferred_airflow, arguments):
    def run_payment(password, to="Acme"):
        secrets_masker.reset_secrets_masker()
        set_portal_connection(deferred_airflow, password)
        return deferred_airflow.run_task(
            **arguments | {"inputs": arguments["inputs"] | {"to": to}}, idempotency_key="pay/7"
        )

    deferred_airflow.sai.script(output=lambda turn: turn.message)
    first, replay, conflicting = (
        run_payment(SECRET),
        run_payment("a longer one, with spaces"),
        run_payment("another", to="Globex"),
    )
    assert replay.output == first.output
    assert conflicting.error.reason == "key_conflict"
    assert len(deferred_airflow.sai.turns) == 1
    assert "canary" not in dump_visible_data(replay).lower()
    assert (replay.state, "***" in replay.output) == ("success", True)
    assert SECRET in deferred_airflow.sai.turns[0].message.lower()


def test_idempotency_key_with_secret_input_is_rejected(deferred_airflow):
    task = deferred_airflow.run_task("Use {{p}}", secret_inputs={"p": SECRET}, idempotency_key="pay/{{p}}")
    assert task.error.reason == "invalid_request"
    assert "idempotency_key" in str(task.error)
    assert ("'p'" in str(task.error), deferred_airflow.sai.count()) == (True, 0)


def test_text_that_may_contain_secret_is_withheld_after_api_key_rotation(deferred_airflow):
    deferred_airflow.sai.script(progress=[f"Typing {SECRET}"] * 9, duration=200)
    task = deferred_airflow.start_task(success_criteria="Typed {{p}}", secret_inputs={"p": SECRET})
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.sai.api_key = "sapi_rotated"
    deferred_airflow.save_connection()
    deferred_airflow.wait_for_tasks()
    assert (task.state, SECRET in dump_visible_data(task)) == ("success", False)
    assert deferred_airflow.sai.count("*", 401)
    event_requests = [
        request
        for request in deferred_airflow.sai.requests
        if (request.endpoint, request.status) == ("events", 200)
    ]
    assert "sapi_rotated" in event_requests[-1].headers["authorization"], (
        "No events were read with the new API key."
    )


def test_long_secret_is_redacted_completely(deferred_airflow):
    key = "".join(f'canary "{index}"' for index in range(5000))
    deferred_airflow.sai.script(output=f"Pasted {json.dumps(key.strip())}, and done.")
    assert (
        deferred_airflow.run_task("Paste {{key}}", secret_inputs={"key": key}).output
        == 'Pasted "***", and done.'
    )


def test_template_error_contains_no_secret(deferred_airflow):
    task = deferred_airflow.run_task("Use {{ dag[p] }}", secret_inputs={"p": SECRET})
    assert ("has no attribute '***'" in str(task.error), SECRET in dump_visible_data(task)) == (True, False)
