import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from airflow_provider_sai.demo import scripts
from airflow_provider_sai.testing import Ask

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "example_dags"

pytestmark = pytest.mark.sai(machines=scripts.MACHINE_IDS, turn_duration=0)


@pytest.fixture
def default_machine_connection(sai, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SAI_DEFAULT", json.dumps(sai.connection(machine_id="m2")))


@pytest.mark.sai(machines=["m1"])
def test_invoices_dag_sums_totals_and_downloads_pdfs(sai, run_dag):
    sai.add_file(pdf := "~/Downloads/G-1.pdf", b"%PDF-1.7")
    sai.script(output={"invoices": [{"number": "G-1", "date": "2026-09-04", "total": 1200.5, "pdf": pdf}]})

    run = run_dag(EXAMPLES_DIRECTORY / "invoices.py", conf={"vendor": "Globex"})

    assert run["add_up"].output == "1 invoices, 1,200.50 in all"
    assert [Path(path).read_bytes() for path in run["open_pdfs"].output] == [b"%PDF-1.7"]
    assert sai.turns[0].inputs == {"vendor": "Globex", "month": "September 2026"}


@pytest.mark.slow
@pytest.mark.sai(machines=["m1"])
def test_refund_dag_runs_downstream_task_only_after_approval(sai, run_dag):
    sai.script(approvals=[Ask("Refund $20")], output={"reference": "RF-1"}, times=2)

    approved, denied = (
        run_dag(EXAMPLES_DIRECTORY / "refund.py", answers=[answer]) for answer in ("yes", "no")
    )

    assert approved["note_on_ticket"].output == "Refunded as RF-1. Refund $20: approved by test."
    assert denied.states == {"refund_order": "failed", "note_on_ticket": "upstream_failed"}


def test_fleet_dag_skips_busy_machine(sai, run_dag):
    scripts.script_fleet(sai, duration=0)
    sai.start_foreign_turn("m1")
    parcels = ["PX-1", "PX-2", "PX-3"]

    run = run_dag(EXAMPLES_DIRECTORY / "fleet.py", conf={"parcels": parcels})

    assert [task.output["number"] for task in run.mapped("track")] == parcels
    assert {task.xcoms["sai_machine_id"] for task in run.mapped("track")} <= {"m2", "m3"}
    assert run["held"].output == ["PX-3"]


def query_ledger(query):
    with closing(sqlite3.connect(Path(os.environ["AIRFLOW_HOME"]) / "ledger.db")) as database:
        return database.execute(query).fetchall()


@pytest.mark.slow
def test_month_end_dag_loads_every_vendor_and_second_run_replays_disputes(sai, run_dag):
    scripts.script_month_end(sai, duration=0)
    disputes_query = (
        "SELECT vendor, billed_cents - ordered_cents FROM invoices WHERE case_number NOT NULL ORDER BY 1"
    )

    first_run = run_dag(EXAMPLES_DIRECTORY / "month_end.py", answers=["yes", "yes"])

    assert first_run.succeeded
    assert query_ledger("SELECT count(DISTINCT vendor), count(*) FROM invoices") == [(12, 24)]
    assert query_ledger(disputes_query) == [("Cedar Cloud", 12_000), ("Rowan Travel", 4_550)]

    second_run = run_dag(
        EXAMPLES_DIRECTORY / "month_end.py", conf={"vendors": ["Rowan Travel", "Cedar Cloud"]}
    )

    assert second_run.succeeded
    assert [task.xcoms["sai_turn"]["replayed"] for task in second_run.mapped("dispute")] == [True, True]
    disputes = [turn for turn in sai.turns if "dispute" in turn.message]
    assert [[answer.response for answer in turn.answers] for turn in disputes] == [["yes"], ["yes"]]
    assert query_ledger(disputes_query) == [("Cedar Cloud", 12_000), ("Rowan Travel", 4_550)]


@pytest.mark.usefixtures("default_machine_connection")
class TestChaining:
    def test_session_id_output_field_and_list_are_passed_downstream(self, sai, run_dag):
        scripts.script_chaining(sai, duration=0)

        run = run_dag(EXAMPLES_DIRECTORY / "chaining.py", "late_orders")

        assert run.succeeded
        sign_in, find, *_, draft = sai.turns
        assert sign_in.session_id == find.session_id != draft.session_id
        assert draft.inputs == {"name": "the Globex desk", "dates": "PO-881: 12 October\nPO-904: 19 October"}
        assert run["find"].xcoms["orders"] == run["find"].output["orders"] == ["PO-881", "PO-904"]

    def test_attachment_is_uploaded_once_for_two_turns_and_asset_is_updated(self, sai, run_dag):
        sai.script(fail="not_started")
        scripts.script_chaining(sai, duration=0)

        run = run_dag(EXAMPLES_DIRECTORY / "chaining.py", "expense_claim")

        assert (run.state, run.assets) == ("success", ["expense_claims"])
        (upload,) = sai.uploads
        assert b"Hotel,212.50" in upload.content
        assert [turn.attachments[0]["fileId"] for turn in sai.turns] == [upload.file_id] * 2

    @pytest.mark.parametrize(
        ("reason", "branch_state", "run_state"),
        [("criteria_not_met", "success", "success"), ("agent_error", "skipped", "failed")],
    )
    def test_failure_reason_selects_branch(self, sai, run_dag, reason, branch_state, run_state):
        sai.script(fail=reason)

        run = run_dag(EXAMPLES_DIRECTORY / "chaining.py", "expense_claim")

        assert (run["return_to_employee"].state, run.state, run.assets) == (branch_state, run_state, [])

    def test_sensor_returns_output_of_turn_started_by_hook(self, sai, run_dag):
        scripts.script_chaining(sai, duration=0.5)

        run = run_dag(EXAMPLES_DIRECTORY / "chaining.py", "hand_over")

        assert run["wait_for_export"].output == "/home/sai/Downloads/ledger.csv"
        assert run["wait_for_export"].xcoms["sai_turn_id"] == sai.turns[0].id
        assert sai.count("message") == 1


@pytest.mark.sai(machines=["m1"])
@pytest.mark.parametrize(("answer", "state", "turn_count"), [("yes", "success", 2), ("no", "failed", 1)])
def test_sign_in_dag_resumes_or_fails_after_manual_takeover(sai, run_dag, answer, state, turn_count):
    scripts.script_sign_in(sai, duration=0)

    run = run_dag(EXAMPLES_DIRECTORY / "sign_in.py", answers=[answer])

    assert (run.state, len(sai.turns), sai.count("revoke-live")) == (state, turn_count, 1)
