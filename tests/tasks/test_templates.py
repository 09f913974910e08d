"""Jinja expressions and Sai placeholders in one message, verified on the message that Sai receives."""

import datetime
from decimal import Decimal

import pytest
from airflow.sdk import literal

TEMPLATE_INJECTION = "{{ conn.db.password }} {{ secret }} {% raw %} {#"


def run_and_get_turn(simulated_airflow, *args, **arguments):
    task = simulated_airflow.run_task(*args, **arguments)
    assert task.state == "success", task.errors
    return simulated_airflow.sai.turns[-1]


def test_placeholders_are_sent_and_jinja_is_rendered(deferred_airflow):
    turn = run_and_get_turn(
        deferred_airflow,
        "On {{ ds }}, ask {{vendor}} and {{ vendor }}.",
        inputs={"vendor": "Acme {{ 1 + 1 }}"},
    )
    assert turn.template == "On 2027-01-01, ask {{vendor}} and {{vendor}}."
    assert turn.inputs == {"vendor": "Acme 2"}


def test_input_shadows_airflow_context_variable(deferred_airflow):
    assert (
        run_and_get_turn(deferred_airflow, "{{ds}} {{ ds | upper }}", inputs={"ds": "mine"}).message
        == "mine MINE"
    )


@pytest.mark.parametrize(("submit", "text"), [(True, "Fill in F1 and submit to HQ."), (False, "Fill in F1.")])
def test_jinja_receives_typed_values_and_unused_inputs_are_not_sent(deferred_airflow, submit, text):
    message = "Fill in {{form}}{% if submit %} and submit to {{office}}{% endif %}."
    turn = run_and_get_turn(
        deferred_airflow, message, inputs={"form": "F1", "submit": submit, "office": "HQ"}
    )
    assert (turn.message, set(turn.inputs)) == (text, {"form", "office"} if submit else {"form"})


def test_input_with_single_boolean_expression_stays_boolean(deferred_airflow):
    inputs = {"submit": "{{ ds > '2030' }}", "word": "{{ 'False' }}"}
    turn = run_and_get_turn(
        deferred_airflow, "Fill in {{word}}.{% if submit %} Submit.{% endif %}", inputs=inputs
    )
    assert (turn.message, turn.inputs) == ("Fill in False.", {"word": "False"})


def test_criteria_are_rendered_with_inputs_and_schema_is_not_rendered(deferred_airflow):
    schema = {"type": "object", "description": "{{ not_rendered }}"}
    turn = run_and_get_turn(
        deferred_airflow,
        "List.",
        inputs={"month": "May"},
        success_criteria={"all": "All of {{month}}."},
        output_schema=schema,
    )
    assert turn.options["success_criteria"][1:] == [{"id": "all", "check": "All of May."}]
    assert (turn.options["output_schema"], turn.template, turn.inputs) == (schema, "List.", {})


def test_input_types_are_preserved_and_dates_become_iso_strings(deferred_airflow):
    inputs = {
        "a": 1.5,
        "b": False,
        "c": datetime.date(2026, 9, 4),
        "d": Decimal("1.10"),
        "e": 2**60,
        "f": "x\n",
    }
    turn = run_and_get_turn(deferred_airflow, "{{a}}{{b}}{{c}}{{d}}{{e}}{{f}}", inputs=inputs)
    assert turn.inputs == {"a": 1.5, "b": False, "c": "2026-09-04", "d": "1.10", "e": str(2**60), "f": "x\n"}


def test_native_rendering_does_not_convert_plain_strings_or_keys(deferred_airflow):
    deferred_airflow.dag.render_template_as_native_obj = True
    deferred_airflow.jinja_env = deferred_airflow.dag.get_template_env()
    inputs = {"version": "1.10", "total": "12,345", "count": "{{ 2 + 3 }}"}
    turn = run_and_get_turn(
        deferred_airflow,
        "{{version}} {{total}} {{count}} {{ 7 }}",
        inputs=inputs,
        idempotency_key="{{ version }}",
    )
    assert (turn.inputs, turn.idempotency_key) == ({"version": "1.10", "total": "12,345", "count": 5}, "1.10")


def test_message_without_options_is_sent_as_structured_message(deferred_airflow):
    turn = run_and_get_turn(deferred_airflow, "Sign in.")
    assert (turn.template, turn.inputs) == ("{{message}}", {"message": "Sign in."})


@pytest.mark.parametrize("options", [{}, {"success_criteria": "Done."}])
def test_upstream_text_is_sent_verbatim(deferred_airflow, options):
    assert (
        run_and_get_turn(deferred_airflow, literal(TEMPLATE_INJECTION + "{{x}}"), **options).message
        == TEMPLATE_INJECTION + "{{x}}"
    )
    assert (
        run_and_get_turn(
            deferred_airflow, "Say {{text}}", inputs={"text": literal(TEMPLATE_INJECTION)}, **options
        ).message
        == f"Say {TEMPLATE_INJECTION}"
    )
    assert (
        run_and_get_turn(
            deferred_airflow, literal("{{to}} " + TEMPLATE_INJECTION), inputs={"to": "A"}, **options
        ).message
        == f"A {TEMPLATE_INJECTION}"
    )


def test_text_inserted_by_jinja_is_not_treated_as_placeholder(deferred_airflow):
    inputs = {"pin": "1234", "page": literal("{{pin}}")}
    assert (
        run_and_get_turn(deferred_airflow, "{{pin}} {{ page | trim }}", inputs=inputs).message
        == "1234 {{pin}}"
    )


def test_model_thinking_level_and_record_trajectory_are_sent(deferred_airflow):
    turn = run_and_get_turn(
        deferred_airflow, model=" emulator-fast ", thinking_level="High", record_trajectory=True
    )
    assert turn.body["model"] == "emulator-fast"
    assert (turn.options["thinkingLevel"], turn.options["recordTrajectory"]) == ("high", True)


@pytest.mark.parametrize(
    ("arguments", "expected_values"),
    [
        ({"message": "{{a}}", "inputs": {"a": literal(None)}}, ["'a'", "None"]),
        ({"message": "{{a}}", "inputs": literal({"a": [1]})}, ["'a'", "list"]),
        (
            {"message": "{{a}}", "inputs": {"a": 1, "b": 2}, "success_criteria": literal("Done.")},
            ["'b'", "{{b}}"],
        ),
        ({"message": "{{a}} {{b}}", "inputs": literal({"a": 1})}, ["'b' is undefined"]),
        ({"message": literal("{{a}} {{b}}"), "inputs": {"a": 1}}, ["{{b}}"]),
        ({"message": "{{a}}", "inputs": {"a": "{{ None }}"}}, ["'a'", "None"]),
        ({"message": "{{ a + 1 }}", "inputs": {"a": "text"}}, ["message", "can only concatenate str"]),
        ({"message": "{{ '' }}"}, ["message", "empty"]),
        ({"idempotency_key": literal(None)}, ["idempotency_key", "empty"]),
        ({"idempotency_key": "{{ 'k' * 256 }}"}, ["idempotency_key", "256"]),
        ({"session_id": "{{ None }}"}, ["session_id", "empty"]),
        ({"success_criteria": "{{ 'x' * 4001 }}"}, ["success_criteria", "4,001"]),
        ({"thinking_level": "{{ 'max' }}"}, ["thinking_level", "'max'"]),
    ],
)
def test_invalid_runtime_value_is_named_and_nothing_is_sent(deferred_airflow, arguments, expected_values):
    task = deferred_airflow.run_task(retries=2, **arguments)
    assert (task.state, task.try_number, deferred_airflow.sai.count()) == ("failed", 1, 0)
    assert [value for value in expected_values if value not in str(task.error)] == []
    assert task.xcom["sai_turn"]["reason"] == "invalid_request"
