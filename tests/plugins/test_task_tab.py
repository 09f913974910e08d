"""The routes of a task instance's Sai tab."""

import html
import math
import re

import pytest
from fastapi.openapi.utils import get_openapi
from fastapi.testclient import TestClient

from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.plugins import web
from airflow_provider_sai.plugins.plugin import get_app
from airflow_provider_sai.testing import Ask, Step
from tests.plugins.parsed_html import ParsedHtml
from tests.plugins.task_tab_stubs import TAB_PATH, stub_task_tries
from tests.plugins.turns import FAILING_STEPS, XSS_PAYLOAD, build_xcoms, start_turn


@pytest.fixture
def tries():
    with stub_task_tries() as tries:
        yield tries


@pytest.fixture
def client(tries):
    with TestClient(get_app()) as client:
        yield client


@pytest.fixture
def render_tab(client, tries):
    """Return a function that renders the tab for a task state and XComs, and returns its text."""

    def render(state, xcoms):
        tries[1] = (state, xcoms)
        return ParsedHtml(client.get(TAB_PATH).raise_for_status().text).text

    return render


def get_html_attribute(response, name):
    return html.unescape(re.search(f' {name}="(.*?)"', response.text)[1])


def test_successful_turn_shows_rendered_message_output_criteria_approvals_and_usage(sai, render_tab):
    turn_id = start_turn(
        sai,
        "List {{vendor}}'s invoices; paid: {{paid}}.",
        send_options={
            "inputs": {"vendor": "{{paid}} Ltd", "paid": True},
            "success_criteria": {"listed": "All."},
        },
        output={"total": 12.5},
        evidence=[{"id": "listed", "passed": True, "score": 0.9, "evidence": "Two rows."}],
    )
    xcoms = build_xcoms(
        turn_id,
        approvals=[{"title": "Which?", "outcome": "approved", "by": "admin", "selections": [["a", "b"]]}],
        usage={"input_tokens": 48210, "output_tokens": 1630, "cost_usd": 0.21},
        queued_seconds=0,
        working_seconds=125,
    )

    text = render_tab("success", xcoms)

    for expected in [
        "The turn succeeded",
        "List {{paid}} Ltd's invoices; paid: true.",
        '"total": 12.5',
        "listed Passed · 0.90 Two rows.",
        "Which? Approved a, b admin",
        "48,210 in, 1,630 out",
        "about $0.2100",
        "Queued0 s Duration2 min 5 s",
    ]:
        assert expected in text


@pytest.mark.parametrize(
    ("script", "summary", "expected_prefix"),
    [
        (
            {"fail": "criteria_not_met", "evidence": [{"id": "all", "score": 0.21, "evidence": "October."}]},
            {"error": "Sai turn failed.\nNot retried."},
            "The agent finished, but a check failed criteria_not_met all scored 0.21: October. Not retried.",
        ),
        (
            {"fail": "output_invalid", "output_errors": ["/0 lacks total", "/1 lacks total"]},
            {},
            "The output does not match the schema output_invalid /0 lacks total and 1 more below",
        ),
        (
            {"output": {"total": "many"}},
            {"reason": "output_invalid", "output_errors": ["/total: violates type"]},
            "The output does not match the schema output_invalid /total: violates type",
        ),
        (
            {"fail": "agent_error", "error_code": "insufficient_credits", "raw_answer": "No credit."},
            {},
            "The account is out of credits agent_error · insufficient_credits Final response: No credit.",
        ),
        (
            {"fail": "aborted"},
            {"reason": "timeout", "error": "It ran for 1 h.\nNot retried."},
            "The turn timed out timeout It ran for 1 h. Not retried.",
        ),
        ({"fail": "new_reason", "raw_answer": "Why."}, {}, "The turn failed new_reason Final response: Why."),
        (
            {"duration": math.inf},
            {"reason": "contact_lost"},
            "The connection to Sai was lost contact_lost Sai now reports the turn as running.",
        ),
        ({}, {"reason": "download_failed"}, "The work was done, but a download failed"),
        ({}, {}, "The turn succeeded, but this try failed"),
        ({"duration": math.inf}, {}, "This try has ended, but its turn is still running"),
    ],
)
def test_page_of_failed_task_starts_with_reason(sai, render_tab, script, summary, expected_prefix):
    turn_id = start_turn(
        sai, send_options={"success_criteria": "Done."} if "evidence" in script else {}, **script
    )

    assert render_tab("failed", build_xcoms(turn_id, **summary)).startswith(
        f"Sai {turn_id} {expected_prefix}"
    )


@pytest.mark.parametrize(
    ("script", "expected_headline"),
    [
        ({"duration": math.inf}, "Sai is working running"),
        ({"duration": math.inf, "status": "future_status"}, "Sai is working future_status"),
        ({"duration": math.inf, "approvals": [Ask("Pay?")]}, "Sai is waiting for a user"),
        ({"finalizing": math.inf}, "Sai is generating the output"),
    ],
)
def test_running_turn_shows_status_without_events_requests(sai, render_tab, script, expected_headline):
    assert expected_headline in render_tab("deferred", build_xcoms(start_turn(sai, **script)))
    assert sai.count("events") == 0


@pytest.mark.parametrize(
    ("state", "xcoms", "expected"),
    [
        ("deferred", {}, "This try has no Sai turn yet"),
        (None, {}, "The task is not scheduled yet"),
        ("queued", {}, "The task is waiting for a worker"),
        ("skipped", {}, "The task was skipped"),
        ("upstream_failed", {}, "An upstream task failed"),
        ("success", {}, "It was marked as a success"),
        (
            "failed",
            {"sai_turn": {"status": "not_sent", "reason": "queue_timeout", "error": "m1 stayed busy."}},
            "Nothing was sent to Sai queue_timeout m1 stayed busy.",
        ),
        (
            "failed",
            {"sai_turn": {"status": "unknown", "reason": "contact_lost"}},
            "The connection to Sai was lost",
        ),
        ("success", {"sai_turn_id": "s3://x/1", "sai_source": "s3://x/2"}, "an XCom backend"),
        ("success", {"sai_turn_id": "t", "sai_source": {"conn_id": "c", "masks": ["a:b"]}}, "were edited"),
    ],
)
def test_try_without_turn_shows_task_state_without_requests(sai, render_tab, state, xcoms, expected):
    assert expected in render_tab(state, xcoms)
    assert len(sai.requests) == 0


def test_summary_in_custom_xcom_backend_does_not_hide_output(sai, render_tab):
    text = render_tab(
        "success", build_xcoms(start_turn(sai, output="The answer")) | {"sai_turn": "s3://xcoms/1"}
    )

    assert "The answer" in text
    assert ": sai_turn." in text


def test_unrecorded_turn_suggests_record_trajectory(sai, render_tab):
    text = render_tab("success", build_xcoms(start_turn(sai, send_options={"record_trajectory": False})))

    assert "record_trajectory=True" in text
    assert sai.count("trajectory") == 0


@pytest.mark.parametrize(("step_count", "is_truncated"), [(499, False), (500, True), (620, True)])
def test_trajectory_at_step_limit_shows_truncation_notice(sai, render_tab, step_count, is_truncated):
    text = render_tab("success", build_xcoms(start_turn(sai, steps=step_count)))

    assert ("at 500 steps" in text) is is_truncated


def test_large_output_is_truncated_with_notice(sai, render_tab):
    text = render_tab("success", build_xcoms(start_turn(sai, output={"rows": ["x" * 100] * 5000})))

    assert "100,000 characters]" in text
    assert len(text) < 110_000


def test_untrusted_text_is_escaped(sai, client, tries):
    def render_page_with_text(text):
        turn_id = start_turn(
            sai,
            "Open {{page}}.",
            send_options={"inputs": {"page": text}},
            steps=[Step(text, text, text, text)],
            fail=text,
            raw_answer=text,
        )
        fields = dict.fromkeys(("title", "outcome", "by", "at"), text)
        xcoms = build_xcoms(
            turn_id,
            error=f"{text}\n{text}",
            archive=text,
            evidence=[{"id": text, "evidence": text}],
            output_errors=[text],
            approvals=[{**fields, "selections": [[text]]}],
        )
        tries[1] = ("failed", xcoms)
        return ParsedHtml(client.get(TAB_PATH, params={"other": text}).text)

    page = render_page_with_text(f"{XSS_PAYLOAD}\u202e\x1b")

    assert page.tags == render_page_with_text("plain").tags
    assert page.text.count(f"{XSS_PAYLOAD}\\u202e\\x1b") > 15
    assert not {"\u202e", "\x1b"} & set(page.text)


@pytest.mark.parametrize(("input_name", "secret_locations"), [("word", ["word"]), ("password", [])])
def test_secrets_are_redacted(sai, render_tab, input_name, secret_locations):
    turn_id = start_turn(
        sai,
        f"Sign in with {{{{{input_name}}}}}.",
        send_options={"inputs": {input_name: "hunter2"}},
        steps=[Step("Type hunter2", "hunter2", "type('hunter2')", "hunter2 is wrong")],
        output="It was hunter2",
    )

    text = render_tab("success", build_xcoms(turn_id, secret_locations))

    assert "hunter2" not in text
    assert "Sign in with ***." in text
    assert "*** is wrong" in text


def test_text_is_withheld_if_secret_cannot_be_located(sai, render_tab):
    turn_id = start_turn(
        sai, "Type hunter2.", steps=[Step("hunter2")], fail="agent_error", raw_answer="hunter2"
    )

    text = render_tab("failed", build_xcoms(turn_id, ["not_echoed"]))

    assert "hunter2" not in text
    assert "withheld" in text


def test_api_key_is_redacted_from_error_response(sai, render_tab):
    xcoms = build_xcoms(start_turn(sai))
    sai.fault("turn", 403, body={"error": f"The key {sai.api_key} may not"})

    assert "The key *** may not" in render_tab("success", xcoms)


@pytest.mark.parametrize(
    ("status_code", "expected_notice"), [(503, "could not read from Sai"), (404, "no longer has this turn")]
)
def test_reason_is_read_from_xcom_if_turn_request_fails(sai, render_tab, status_code, expected_notice):
    xcoms = build_xcoms(start_turn(sai, fail="agent_error"), error="The portal was down.\nNot retried.")
    sai.fault("turn", status_code, times=None, body={"error": "turn_not_found"})

    text = render_tab("failed", xcoms)

    assert "agent_error The portal was down." in text
    assert expected_notice in text


def test_turn_request_times_out(sai, render_tab, monkeypatch):
    xcoms = build_xcoms(start_turn(sai))
    sai.fault("turn", "hang")
    monkeypatch.setattr(web, "REQUEST_TIMEOUT_SECONDS", 0.2)

    assert " 0.2 s" in render_tab("deferred", xcoms)


def test_missing_connection_is_reported_with_conn_id(sai, render_tab):
    xcoms = {"sai_turn_id": "turn_1", "sai_source": {"conn_id": "undefined", "masks": []}}

    assert "'undefined'" in render_tab("success", xcoms)


def test_finished_turn_returns_304_until_task_changes(sai, client, tries):
    tries[1] = ("success", build_xcoms(start_turn(sai)))
    headers = {"If-None-Match": get_html_attribute(client.get(TAB_PATH), "data-etag")}
    request_count = len(sai.requests)

    assert client.get(TAB_PATH, headers=headers).status_code == 304
    assert len(sai.requests) == request_count
    tries[1] = (None, {})
    assert client.get(TAB_PATH, headers=headers).status_code == 200


def test_latest_try_is_shown_unless_it_is_up_for_retry(sai, client, tries):
    first_turn_id = start_turn(sai, fail="machine_unavailable")
    tries |= {1: ("failed", build_xcoms(first_turn_id)), 2: ("up_for_retry", {})}
    assert first_turn_id in client.get(TAB_PATH).text

    second_turn_id = start_turn(sai)
    tries[2] = ("success", build_xcoms(second_turn_id))
    assert second_turn_id in client.get(TAB_PATH).text
    assert first_turn_id in client.get(TAB_PATH, params={"try_number": 1}).text


def test_screenshot_is_served_only_for_displayed_turn(sai, client, tries):
    turn_id = start_turn(sai, steps=FAILING_STEPS)
    tries[1] = ("success", build_xcoms(turn_id))
    query = get_html_attribute(client.get(TAB_PATH), "data-query")

    response = client.get(f"{TAB_PATH}screenshots/0001.jpg{query}")
    assert (response.headers["content-type"], response.content) == (
        "image/jpeg",
        SaiHook().get_screenshot(turn_id, 1),
    )
    assert client.get(f"{TAB_PATH}screenshots/0004.jpg{query}").status_code == 404
    assert client.get(f"{TAB_PATH}screenshots/-1.jpg{query}").status_code == 422

    tries[1] = ("success", build_xcoms(start_turn(sai, steps=3)))
    assert client.get(f"{TAB_PATH}screenshots/0001.jpg{query}").status_code == 404


def test_query_parameters_cannot_select_turn_or_connection(sai, client, tries):
    own_turn_id, other_turn_id = start_turn(sai, output="Own answer"), start_turn(sai, output="Other answer")
    tries[1] = ("success", build_xcoms(own_turn_id))

    text = client.get(
        TAB_PATH, params={"turn_id": other_turn_id, "sai_turn_id": other_turn_id, "conn_id": "other"}
    ).text

    assert "Own answer" in text
    assert "Other answer" not in text


@pytest.mark.parametrize(
    ("map_index", "expected_status"), [("{MAP_INDEX}", 200), (3, 200), ("x", 422), (2**70, 422)]
)
def test_map_index_accepts_integer_or_unsubstituted_placeholder(client, tries, map_index, expected_status):
    tries[1] = (None, {})

    assert client.get(TAB_PATH, params={"map_index": map_index}).status_code == expected_status


def test_unknown_task_instance_returns_404_with_message(client):
    response = client.get(TAB_PATH)

    assert response.status_code == 404
    assert "no such task instance" in response.text


def test_response_forbids_external_resources_and_caching(client):
    headers = client.get(TAB_PATH).headers

    sources = {
        source
        for directive in headers["content-security-policy"].split("; ")
        for source in directive.split()[1:]
    }
    assert {source for source in sources if not source.startswith("'sha256-")} == {"'none'", "'self'"}
    assert "default-src 'none'" in headers["content-security-policy"]
    assert headers["cache-control"] == "no-store"


def test_every_route_rejects_unauthenticated_request():
    paths = get_openapi(title="Sai", version="1", routes=get_app().routes)["paths"]
    requests = [
        (method, re.sub(r"\{\w+\}", "1", path)) for path, methods in paths.items() for method in methods
    ]

    assert [TestClient(get_app()).request(*request).status_code for request in requests] == [401] * 10


@pytest.mark.parametrize(
    ("summary", "expected_prefix"),
    [
        ({"replayed": True}, "Replayed an earlier turn that succeeded"),
        (
            {"approvals": [{"title": "Refund", "outcome": "denied", "by": "admin"}]},
            "The turn succeeded without a denied step Denied: Refund (admin).",
        ),
        ({"approvals": [{"outcome": "carried_on"}]}, "The turn succeeded after a manual takeover"),
    ],
)
def test_banner_reports_replay_denial_or_manual_takeover(sai, render_tab, summary, expected_prefix):
    turn_id = start_turn(sai)

    assert render_tab("success", build_xcoms(turn_id, **summary)).startswith(
        f"Sai {turn_id} {expected_prefix}"
    )


def test_failed_criterion_shows_its_text(sai, render_tab):
    criterion = {"id": "all", "score": 0.2, "check": "Every page was read.", "evidence": "One was."}
    text = render_tab("failed", build_xcoms(start_turn(sai, fail="criteria_not_met"), evidence=[criterion]))

    assert "all Every page was read. scored 0.2: One was." in text


def test_downloaded_files_are_listed_as_escaped_text(sai, render_tab):
    file = {"url": "s3://finance/turn/<b>May.pdf", "size": 48_000, "sha256": "ab" * 32}
    text = render_tab("success", build_xcoms(start_turn(sai), files=[file]))
    assert [part for part in ("48.0 kB", file["url"], f"SHA-256 {file['sha256']}") if part not in text] == []
