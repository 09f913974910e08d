"""Rendering of an approval as a HITL form or a log line, and parsing of a submitted form."""

import shlex

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from airflow_provider_sai.client.models import Answer, Approval
from airflow_provider_sai.execution.forms import (
    build_answer_instructions,
    build_form,
    describe_approval,
    parse_answer,
)

QUESTIONS = [
    {
        "message": "Format?",
        "options": [{"value": "f1", "label": "CSV"}, {"value": "a b"}],
        "allowOther": True,
    },
    {"message": "Regions?", "options": [{"value": "north"}, {"value": "west"}], "multiple": True},
    {"message": "Name?"},
]
DENY_DESCRIPTION = "**Deny** stops the turn and fails the task."
MARKDOWN_FRAGMENTS = [
    "```",
    "````",
    "~~~",
    "\n",
    "\r",
    "\t",
    " " * 79,
    "x" * 79,
    "[a](b)",
    "![a](b)",
    "<b>",
    "<a:b>",
    "# ",
]


def build_approval(**fields):
    return Approval.model_validate({"approvalId": "appr_1", "title": "Go on", **fields})


def parse_submission(option, **fields):
    return parse_answer({"chosen_options": [option], "params_input": fields})


def parse_inline_tokens(form):
    tokens = MarkdownIt().parse(form["body"])
    assert {token.type for token in tokens} == {"paragraph_open", "inline", "paragraph_close"}
    return [child for token in tokens for child in token.children or ()]


def get_code_spans(form):
    return [child.content for child in parse_inline_tokens(form) if child.type == "code_inline"]


def get_plain_text(form):
    return [token.content for token in parse_inline_tokens(form) if token.type == "text" and token.content]


def build_form_with_text(text):
    approval = build_approval(title=text, description=text, command=text, cwd=text)
    return build_form(approval, text, approvers=[text])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MARKDOWN_FRAGMENTS), min_size=1).map("".join))
def test_untrusted_text_cannot_escape_code_spans(text):
    form = build_form_with_text(f"{text}\nx")
    reference_form = build_form_with_text("canary\ncanary")

    assert get_plain_text(form) == get_plain_text(reference_form)
    assert "canary" not in "".join(get_plain_text(reference_form))
    assert {token.type for token in parse_inline_tokens(form)} == {
        "text",
        "strong_open",
        "strong_close",
        "code_inline",
        "hardbreak",
    }


def test_command_preserves_whitespace_and_marks_line_breaks():
    code_spans = get_code_spans(build_form(build_approval(command=" echo   `a`\t&& rm -r /\n\nls"), None))

    assert [line.replace("\xa0", "_") for line in code_spans] == ["_echo__ `a`⇥&& rm -r /↵", "↵", "ls"]


def test_control_and_bidi_characters_in_command_are_escaped():
    assert get_code_spans(build_form(build_approval(command="ls\x1b[2K\u202e"), None)) == [
        "ls\\x1b[2K\\u202e"
    ]


def test_body_repeats_title_only_if_subject_is_truncated():
    assert build_form(build_approval(), None)["body"] == DENY_DESCRIPTION
    form = build_form(build_approval(title="word " * 60 + "END"), None)
    assert form["subject"].endswith("…")
    assert get_code_spans(form)[0].endswith("END")


@pytest.mark.parametrize(
    ("url", "expected_target"),
    [
        ("https://sai.example/a>![b](c) d", "<https://sai.example/a%3E!%5Bb%5D%28c%29%20d>"),
        ("javascript:alert(1)", "the Sai app"),
        (None, "the Sai app"),
    ],
)
def test_link_only_approval_links_only_to_http_url(url, expected_target):
    form = build_form(build_approval(isLinkOnly=True, approvalUrl=url), None)

    assert form["body"].startswith(f"Complete this at {expected_target}.")
    assert form["options"] == ["Stop the turn"]


def test_default_form_values_are_valid_and_can_be_denied():
    params = build_form(build_approval(questions=QUESTIONS), None)["params"]

    for param in params.values():
        jsonschema.validate(param["value"], param["schema"])
    default_values = {name: param["value"] for name, param in params.items()}
    assert parse_submission("Deny", **default_values) == Answer(response="no")
    assert parse_submission("Approve", **default_values).selections is None


def test_form_rejects_other_approval_id():
    approval_id_param = build_form(build_approval(), None)["params"]["sai_approval_id"]

    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate("appr_2", approval_id_param["schema"])


@pytest.mark.parametrize(
    ("option", "expected_response"),
    [
        ("Approve", "yes"),
        ("Approve for the rest of this turn", "task"),
        ("Deny", "no"),
        ("Stop the turn", "no"),
    ],
)
def test_each_option_maps_to_its_response(option, expected_response):
    assert parse_submission(option, sai_approval_id="appr_1") == Answer(response=expected_response)


@pytest.mark.parametrize("form", [{}, {"chosen_options": []}, {"chosen_options": ["Closed"]}])
def test_form_without_known_option_has_no_answer(form):
    assert parse_answer(form) is None


def test_selections_and_free_text_are_ordered_by_question_number():
    fields = {f"question_{number}": f"option {number}" for number in range(3, 12)}

    answer = parse_submission(
        "Approve", **fields, question_2=["a", "b"], question_1=None, question_1_other=" own "
    )

    assert answer.selections == [["own"], ["a", "b"], *([selection] for selection in fields.values())]


def test_text_lists_valid_answers_for_each_question():
    assert describe_approval(build_approval(questions=QUESTIONS)).split(" | ") == [
        "Request: Go on",
        "Question 1: Format? (one of: f1 for CSV, 'a b', or any text)",
        "Question 2: Regions? (one or more of: north, west)",
        "Question 3: Name? (any text)",
    ]


def test_text_truncates_long_description_and_keeps_command():
    text = describe_approval(build_approval(description="word\n" * 5000, command="rm -r /"))

    assert text.endswith("… | Command: rm -r /")
    assert "\n" not in text


def test_answer_command_shell_quotes_ids():
    instructions = build_answer_instructions(
        build_approval(approvalId="a; rm $x", questions=QUESTIONS[:1]), "my conn"
    )

    argv = shlex.split(instructions.partition("run: ")[2])
    assert argv[2:] == ["answer", "--conn-id", "my conn", "a; rm $x", "yes", "--pick", "ANSWER_1"]
