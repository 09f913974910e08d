import json
import re

import pytest

from airflow_provider_sai.testing import Machine, Readings

from .raw_client import get_error


def build_criteria_options(check_count=1, **overrides):
    return {
        "success_criteria": [
            {"id": f"c{index}", "check": "Done?", **overrides} for index in range(check_count)
        ]
    }


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"text": " "}, "message is required"),
        ({"wait": True}, "wait: false"),
        ({"machineId": 7}, "machineId"),
        ({"idempotency_key": "k"}, "inside options"),
        ({"attachments": [{"fileId": "file_x"}]}, "/upload"),
        ({"model": "nope"}, "unknown_model"),
        ({"options": {"record_trajectory": True}}, "Unknown option"),
        ({"options": {"recordTrajectory": "yes"}}, "recordTrajectory"),
        ({"options": {"thinkingLevel": "max"}}, "thinkingLevel"),
        ({"options": {"idempotency_key": ""}}, "255"),
        ({"options": {"idempotency_key": "k" * 256}}, "255"),
        ({"text": "{{a}}", "options": {"inputs": {"a": None}}}, "string, number or boolean"),
        ({"text": "{{a}}", "options": {"inputs": {"a": [1]}}}, "string, number or boolean"),
        ({"text": "{{a}}", "options": {"success_criteria": "Done."}}, "invalid_template"),
        ({"options": {"inputs": {"unused": 1}}}, "invalid_template"),
        ({"options": {"success_criteria": "x" * 4001}}, "4,000"),
        ({"options": build_criteria_options(0)}, "1 to 20"),
        ({"options": build_criteria_options(21)}, "1 to 20"),
        ({"options": build_criteria_options(id="has space")}, "id must be"),
        ({"options": build_criteria_options(id="x" * 65)}, "id must be"),
        ({"options": build_criteria_options(2, id="same")}, "same id"),
        ({"options": build_criteria_options(check="x" * 1001)}, "1,000"),
        ({"options": {"output_schema": []}}, "invalid_output_schema"),
        ({"options": {"output_schema": {"type": "text"}}}, "invalid_output_schema"),
        ({"options": {"output_schema": {"items": {"pattern": "(?=a)b"}}}}, "invalid_output_schema"),
        ({"options": {"output_schema": {"patternProperties": {r"(a)\1": {}}}}}, "invalid_output_schema"),
        ({"options": {"output_schema": {"$ref": "#/$defs/gone"}}}, "invalid_output_schema"),
        ({"options": {"output_schema": {"nullable": True}}}, "invalid_output_schema"),
    ],
)
def test_invalid_message_returns_400_with_cause_and_starts_no_turn(api, fields, expected_message):
    response = api.post_message(**fields)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]
    assert api.sai.turns == []


def test_remote_reference_is_rejected_without_fetching(api):
    response = api.post_message(options={"output_schema": {"$ref": f"{api.sai.url}/v1/agents/auth"}})
    assert get_error(response) == (400, "invalid_output_schema")
    assert api.sai.count() == 1


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"message": "a", "wait": false, "x": NaN}'])
def test_body_that_is_not_json_object_is_rejected(api, content):
    assert get_error(api.post("message", content=content)) == (400, "The body must be a JSON object.")


@pytest.mark.parametrize(
    "options",
    [
        {"idempotency_key": "k" * 255, "thinkingLevel": "xhigh", "success_criteria": "x" * 4000},
        build_criteria_options(20, check="x" * 1000),
        build_criteria_options(id="x" * 64),
        {"output_schema": {"properties": {"pattern": {"const": {"pattern": "(?=data)"}}}}},
    ],
)
def test_message_at_size_limits_is_accepted(api, options):
    assert api.post_message(options=options).status_code == 202


@pytest.mark.parametrize("limit", [32_000, 32_768])
def test_schema_limit_counts_bytes_of_compact_json(start_emulator, limit):
    api = start_emulator(readings=Readings(schema_limit=limit))
    title = "é" + "x" * (limit - len(json.dumps({"title": ""}, separators=(",", ":"))) - 2)
    assert (
        get_error(api.post_message(options={"output_schema": {"title": title + "x"}}))[1]
        == "invalid_output_schema"
    )
    assert api.post_message(options={"output_schema": {"title": title}}).status_code == 202


def test_placeholders_are_substituted_in_one_pass(api):
    api.start_turn("{{a}} {{b}} {{c}} {{a}}", {"inputs": {"a": r"{{b}}\1", "b": True, "c": 1.5}})
    assert api.sai.turns[0].message == r"{{b}}\1 true 1.5 {{b}}\1"


def test_known_idempotency_key_replays_turn_before_busy_check(api, clock):
    options = {"idempotency_key": "k", "inputs": {}}
    api.sai.script(fail="agent_error")
    turn_id, _ = api.start_turn("First", options)
    for status in ("running", "failed"):
        replay = api.post_message("Second", options)
        assert (replay.status_code, replay.json()["status"]) == (200, status)
        assert replay.json() == api.get_turn(turn_id) | {"idempotent_replay": True}
        clock.advance(60)
    assert [turn.message for turn in api.sai.turns] == ["First"]


def test_unstructured_message_is_merged_into_running_turn(api):
    turn_id, session_id = api.start_turn()
    body = api.post_message("And this").json()
    assert body == {"sessionId": session_id, "machineId": "m1", "queued": True, "turnId": turn_id}
    assert [turn.joined for turn in api.sai.turns] == [["And this"]]


@pytest.mark.parametrize("options", [{"inputs": {}}, {"thinkingLevel": "low"}, {"recordTrajectory": True}])
def test_session_busy_consumes_neither_idempotency_key_nor_script(api, clock, options):
    options = {**options, "idempotency_key": "k"}
    api.start_turn()
    api.sai.script(output="kept", duration=0)
    assert get_error(api.post_message(options=options)) == (409, "session_busy")
    clock.advance(60)
    assert api.get_turn(api.start_turn(options=options)[0])["output"] == "kept"


def test_scripted_reply_starts_no_turn(api):
    api.sai.script(reply="Hello")
    response = api.post_message()
    assert (response.status_code, response.json(), api.sai.turns) == (
        200,
        {"handled": True, "reply": "Hello"},
        [],
    )


def test_queued_script_returns_external_turn(api):
    api.sai.script(queued=True)
    body = api.post_message("Mine", {"inputs": {}}).json()
    assert body["queued"] is True
    assert (api.sai.get_turn(body["turnId"]).foreign, api.sai.get_turn(body["turnId"]).joined) == (
        True,
        ["Mine"],
    )


def test_account_with_several_machines_requires_machine_id_or_session_id(start_emulator):
    api = start_emulator(machines=["m1", Machine("m2", name="Desk")])
    error_response = api.post_message()
    assert error_response.status_code == 400
    assert error_response.json()["machines"] == [{"machineId": "m1"}, {"machineId": "m2", "name": "Desk"}]
    assert api.post_message(machineId="m3").status_code == 403
    assert get_error(api.post_message(sessionId="cs_gone")) == (404, "session_not_found")
    assert get_error(api.post_message(sessionId=api.create_session("m2"), machineId="m1")) == (
        400,
        "session_machine_mismatch",
    )
    assert api.post_message(sessionId=api.create_session("m2")).json()["machineId"] == "m2"


def test_model_persists_in_session_and_is_restricted_by_plan(start_emulator, clock):
    api = start_emulator(plan="free")
    error_response = api.post_message(model="emulator-smart")
    assert get_error(error_response) == (403, "model_not_allowed_for_plan")
    assert error_response.json()["allowedModels"] == ["auto"]
    api = start_emulator()
    api.start_turn(model="emulator-fast")
    clock.advance(60)
    assert list(api.get_events(api.start_turn()[1])["usage"]["byModel"]) == ["emulator-fast"]


def test_attachment_must_equal_upload_response(api):
    body = api.post_upload(b"%PDF", "r%C3%A9%20%231.pdf").json()
    assert (body["mime"], body["size"]) == ("application/pdf", 4)
    assert re.fullmatch(r"ré__1-\d{13}\.pdf", body["name"])
    assert api.post_message(attachments=[body | {"name": "other"}]).status_code == 400
    api.start_turn(attachments=[body])
    assert (api.sai.turns[0].attachments, api.sai.uploads[0].content) == ([body], b"%PDF")


@pytest.mark.parametrize(("size", "status"), [(0, 400), (25 * 2**20, 200), (25 * 2**20 + 1, 413)])
def test_upload_size_must_be_between_1_byte_and_25_mb(api, size, status):
    assert api.post_upload(bytes(size)).status_code == status


@pytest.mark.parametrize("headers", [{"x-filename": "a.txt"}, {"content-type": "text/plain"}])
def test_upload_requires_filename_and_content_type(api, headers):
    assert api.post("upload", content=b"x", headers=headers).status_code == 400


def test_digest_inputs_are_echoed_but_omitted_from_the_turn_record(api):
    template = "Pay {{payee}}{{note}} {{sai_digest_files_0a1b}}"
    inputs = {"payee": "Acme", "note": "", "sai_digest_files_0a1b": ""}
    turn_id, _ = api.start_turn(template, {"inputs": inputs})
    turn_body, record = api.get_turn(turn_id), api.sai.get_turn(turn_id)
    assert (turn_body["template"], turn_body["inputs"]) == (template, inputs)
    assert (record.body["message"], record.options["inputs"]) == (template, inputs)
    assert (record.template, record.inputs) == ("Pay {{payee}}{{note}} ", {"payee": "Acme", "note": ""})
