"""Passwords are redacted in every encoding from the log, the XComs, the task tab and the archive."""

import html
import json
import re
import tempfile
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from airflow.sdk import literal
from airflow.sdk._shared import secrets_masker
from fastapi import Request
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_sai.plugins import task_tab
from airflow_provider_sai.testing import Step
from tests.plugins.task_tab_stubs import stub_task_tries
from tests.simulation import SimulatedAirflow


def escape_json(text, **options):
    return json.dumps(text, **options)[1:-1]


def escape_javascript(text):
    escaped = re.sub(r"[\\'`$/]", r"\\\g<0>", text)
    return re.sub(
        r"[&<\x80-\xff]|([^\0-\xff])",
        lambda match: (r"\u{%x}" if match[1] else r"\x%02X") % ord(match[0]),
        escaped,
    )


ENCODERS = {
    "none": str,
    "JSON": escape_json,
    "JSON, not ASCII": lambda text: escape_json(text, ensure_ascii=False),
    "nested JSON": lambda text: escape_json(escape_json(text)),
    "JavaScript": escape_javascript,
    "HTML": html.escape,
    "HTML numeric references": lambda text: "".join(f"&#{ord(character)};" for character in text),
    "HTML in JSON": lambda text: escape_json(html.escape(text)).replace("&", r"\u0026"),
    "URL": lambda text: quote(text, safe=""),
    "form": lambda text: re.sub("%..", lambda match: match[0].lower(), quote_plus(text)),
    "JSON in a URL": lambda text: quote(escape_json(text)),
}
CHARACTERS = st.sampled_from("\"'\\&<>%+/ #;$`{}é€😀") | st.characters(categories=["L", "N", "P", "S"])
# The fixed prefix and suffix reveal a partial leak, regardless of how the middle is encoded.
PASSWORDS = st.text(CHARACTERS, max_size=12).map(lambda middle: f"Qz7{middle}Xw9")
LEAK_MARKERS = ("Qz7", "Xw9", "&#81;", "#57;")


def render_task_tab(simulated_airflow, task):
    # Called directly, since FastAPI's threads do not run in simulated time.
    with stub_task_tries() as tries:
        tries[1] = (task.state, task.xcom)
        page = task_tab.show_task_tab(
            Request({"type": "http", "query_string": b""}), task_tab.select_try("dag", "run", "task")
        )
        return simulated_airflow.loop.run_until_complete(page).body.decode()


@pytest.mark.parametrize("encoding", ENCODERS)
@settings(derandomize=True, deadline=None, max_examples=8)
@given(password=PASSWORDS, only_in_criteria=st.booleans())
def test_password_is_redacted_from_every_output(encoding, password, only_in_criteria):
    agent_text = f"Typed [{ENCODERS[encoding](password)}]"
    with (
        tempfile.TemporaryDirectory() as archive_directory,
        SimulatedAirflow(turn_duration=20) as simulated_airflow,
    ):
        evidence = [{"id": "in", "passed": False, "evidence": agent_text}]
        simulated_airflow.sai.script(
            blocked=agent_text,
            raw_answer=agent_text,
            evidence=evidence,
            steps=[Step(agent_text, agent_text, agent_text, agent_text)],
        )
        task = simulated_airflow.start_task(
            "Sign in." if only_in_criteria else "Sign in with {{p}}.",
            secret_inputs={"p": literal(password)},
            success_criteria={"in": "Typed {{p}}."},
            trajectory_path=archive_directory,
        )
        simulated_airflow.wait_until(lambda: "sai_turn_id" in task.xcom)
        secrets_masker.reset_secrets_masker()
        simulated_airflow.wait_for_tasks()
        secrets_masker.reset_secrets_masker()
        outputs = {
            "log": "\n".join([*task.log, str(task.error)]),
            "XComs": json.dumps(task.xcom["sai_turn"]),
            "tab": render_task_tab(simulated_airflow, task),
            **{path.name: path.read_text() for path in Path(archive_directory).glob("*/*.*")},
        }
    assert len(outputs) == 6
    for name, text in outputs.items():
        assert ("Typed [***]" in text, [marker for marker in LEAK_MARKERS if marker in text]) == (True, []), (
            name
        )
