"""Run each sample of ``docs/recipes.md`` unmodified, and check the behaviour that the page describes."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from airflow_provider_sai.testing import Ask
from tests.docs.pages import ROOT, save_dags

pytestmark = pytest.mark.sai(turn_duration=0)


@pytest.fixture(autouse=True)
def other_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_dags(ROOT / "docs/recipes.md", tmp_path)


def test_every_recipe_dag_has_a_test():
    source = Path(__file__).read_text()

    assert [path.name for path in Path("dags").iterdir() if f'"dags/{path.name}"' not in source] == []


def test_portal_rows_are_stored_after_first_turn_fails(sai, run_dag):
    sai.script(fail="agent_error")
    sai.script(output={"value": [{"number": "A-1", "due": "2026-09-30", "total": 19.99}]})

    assert run_dag("dags/portal_table.py").succeeded
    with closing(sqlite3.connect("invoices.db")) as database:
        assert database.execute("SELECT * FROM invoices").fetchall() == [("A-1", "2026-09-30", "19.99")]


def test_payment_is_approved_and_executed_once(sai, run_dag):
    sai.script(approvals=[Ask("Transfer 900.00?")], output="REF-7")
    sai.fault("message", "lost_answer")

    runs = [run_dag("dags/pay.py", answers=answers) for answers in (["yes"], [])]

    assert [run["pay"].output for run in runs] == ["REF-7"] * 2
    assert [turn.approvals for turn in sai.turns] == [[("Transfer 900.00?", "approved")]]


def test_each_row_uses_its_own_credentials_and_xcoms_omit_them(sai, run_dag, monkeypatch):
    rows = "portal,conn_id,note,Owner\r\nAcme,acme,,AP\r\nGlobex,globex,Use the EU site.,\r\n"
    Path("portals.csv").write_text(rows, encoding="utf-8-sig")
    for name in ("acme", "globex"):
        monkeypatch.setenv(
            f"AIRFLOW_CONN_{name.upper()}", json.dumps({"login": f"ap@{name}", "password": f"{name}-pw-42"})
        )

    run = run_dag("dags/each_row.py")

    assert (run.errors, sorted(turn.message for turn in sai.turns)) == (
        {},
        [
            "Sign in to Acme as ap@acme with acme-pw-42, and read our balance.",
            "Sign in to Globex as ap@globex with globex-pw-42, and read our balance. Use the EU site.",
        ],
    )
    assert "pw-42" not in str([task.xcoms for task in run.mapped("balance")])


def test_session_resumes_after_takeover_and_signs_out_after_failure(sai, run_dag):
    sai.script("Sign in", blocked="It wants a code.", until_screen_is_used=True)
    sai.script("open orders", fail="agent_error")

    run = run_dag("dags/visit.py", answers=["yes"])

    assert (run.state, list(run.errors)) == ("failed", ["acme.orders"])
    assert [turn.message.split()[1] for turn in sai.turns] == ["in", "person", "the", "out"]
    assert len({turn.session_id for turn in sai.turns}) == 1


def test_files_are_downloaded(sai, run_dag):
    contents_by_path = {"~/Downloads/a.pdf": b"%PDF-1", "~/Downloads/b.pdf": b"%PDF-1.7"}
    for path, content in contents_by_path.items():
        sai.add_file(path, content)
    sai.script(output={"value": list(contents_by_path)})

    assert [task.output for task in run_dag("dags/statements.py").mapped("get_size")] == [6, 8]


@pytest.mark.parametrize(("failing_indexes", "saved"), [([1], ["PX-0", "PX-2"]), ([0, 1, 2], [])])
def test_successful_rows_are_saved_and_run_fails(sai, run_dag, failing_indexes, saved):
    for index in failing_indexes:
        sai.script(f"PX-{index}.", fail="agent_error")
    sai.script(times=None, output=lambda turn: {"number": turn.inputs["number"], "status": "held"})

    run = run_dag("dags/parcels.py", conf={"count": 3})

    assert (run.state, run["save_statuses"].output) == ("failed", dict.fromkeys(saved, "held"))


def test_downstream_task_runs_only_when_status_changes(sai, run_dag):
    for status in ("open", "open", "shipped"):
        sai.script(output={"value": status})

    assert [run_dag("dags/watch_order.py")["report_status"].state for _ in range(3)] == [
        "success",
        "skipped",
        "success",
    ]


def test_sample_test_passes(sai, run_dag, other_samples):
    (sample,), namespace = other_samples, {}
    exec(sample, namespace)

    (sample_test,) = (value for name, value in namespace.items() if name.startswith("test_"))
    sample_test(sai, run_dag)

    assert sai.turns[0].aborted
