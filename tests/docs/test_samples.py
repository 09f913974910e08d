"""Run the Python samples of the README, the start page and the topic pages unmodified."""

import json
from pathlib import Path

import pytest
from airflow.sdk import DAG

from airflow_provider_sai.testing import Ask
from tests.docs.pages import PAGES, ROOT, extract_samples, save_dags

pytestmark = pytest.mark.sai(turn_duration=0, machines=["m1", "m2"])


# For each topic page: the emulator's script, the user's answers, and the expected output of the last task.
TOPIC_SAMPLES = {
    "approvals.md": ({"approvals": [Ask("Refund?")], "output": "Refunded."}, ["yes"], "refund", "Refunded."),
    "archive.md": ({"output": "Entered."}, [], "enter", "Entered."),
    "business-keys.md": ({"output": "Paid."}, [], "pay", "Paid."),
    "hook.md": ({}, [], "list_machine_ids", ["m1", "m2"]),
    "judge.md": ({}, [], "review_turn", "passed"),
    "messages.md": ({"when": "Acme portal. Use the EU site.", "output": "12"}, [], "read_total", "12"),
    "operator.md": ({"when": "Acme", "output": {"value": 3}}, [], "count_orders", 3),
    "outcomes.md": ({"output": "Open."}, [], "read_status", "Open."),
    "output.md": ({"output": {"total": "9.50"}}, [], "read_balance", {"total": "9.50", "currency": "EUR"}),
    "secrets.md": ({"output": "I typed pw-1234."}, [], "sign_in", "I typed ***."),
    "sensor.md": ({"output": "Open."}, [], "wait", "Open."),
    "sessions.md": ({"when": "Count", "output": "3"}, [], "acme.count", "3"),
    "takeover.md": (
        {"blocked": "A code.", "until_screen_is_used": True, "output": "In."},
        ["yes"],
        "sign_in",
        "In.",
    ),
}
SEPARATELY_TESTED_PAGES = {"README.md", "files.md", "machines.md", "recipes.md", "start.md", "testing.md"}


@pytest.fixture(autouse=True)
def connections(sai, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_ACME", '{"conn_type": "http", "password": "pw-1234"}')
    monkeypatch.setenv("AIRFLOW_CONN_SAI_DEFAULT", json.dumps(sai.connection(machine_id="m1")))


@pytest.fixture
def save_topic_dag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save_dag(page_name):
        assert save_dags(ROOT / "docs" / page_name, tmp_path) == []
        (dag_path,) = tmp_path.glob("dags/*.py")
        return dag_path

    return save_dag


def test_only_tested_pages_have_samples():
    assert {page.name for page in PAGES if extract_samples(page)} == {
        *TOPIC_SAMPLES,
        *SEPARATELY_TESTED_PAGES,
    }


@pytest.mark.long
@pytest.mark.parametrize("page_name", TOPIC_SAMPLES)
def test_topic_sample_returns_output(sai, run_dag, save_topic_dag, page_name):
    script, answers, task_id, expected_output = TOPIC_SAMPLES[page_name]
    sai.script(**script, times=None)

    run = run_dag(save_topic_dag(page_name), answers=answers)

    assert (run.errors, run[task_id].output) == ({}, expected_output)


@pytest.mark.long
def test_files_sample_returns_url_of_copy(sai, run_dag, save_topic_dag):
    sai.add_file("~/Downloads/report.csv", b"a,b")
    sai.script(output={"value": "~/Downloads/report.csv"})

    url = run_dag(save_topic_dag("files.md"))["fetch"].output

    assert Path.from_uri(url).read_bytes() == b"a,b"


@pytest.mark.long
def test_machines_sample_runs_each_row(sai, run_dag, save_topic_dag):
    assert [task.state for task in run_dag(save_topic_dag("machines.md")).mapped("track")] == ["success"] * 2
    assert sorted(turn.inputs["number"] for turn in sai.turns) == ["PX-1", "PX-2"]


@pytest.mark.long
def test_testing_sample_passes(sai, run_dag, save_topic_dag):
    save_topic_dag("approvals.md")
    (sample,), namespace = extract_samples(ROOT / "docs/testing.md"), {}
    exec(sample, namespace)

    namespace["test_denied_refund_is_skipped"](sai, run_dag)

    assert sai.turns[0].aborted


def test_readme_sample_returns_output(sai, run_dag):
    sai.script(output={"value": "312.50"})
    (sample,) = extract_samples(ROOT / "README.md")
    with DAG("readme") as dag:
        exec(sample, {})

    assert run_dag(dag)["read_balance"].output == "312.50"


def test_start_page_dag_succeeds(sai, run_dag, tmp_path):
    assert save_dags(ROOT / "docs/start.md", tmp_path) == []

    assert run_dag(tmp_path / "dags/open_invoices.py").states == {
        "read": "success",
        "print_balance": "success",
    }
