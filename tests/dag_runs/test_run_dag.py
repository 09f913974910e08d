"""The ``run_dag`` fixture: timing, results, approvals and isolation from the user's Airflow."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk import DAG, dag, task

from airflow_provider_sai import Answer, SaiStructuredTaskOperator, SaiTaskFailedError
from airflow_provider_sai.testing import Ask


def build_single_task_dag(**arguments):
    with DAG("single_task") as single_task_dag:
        SaiStructuredTaskOperator(task_id="pay", message="Pay the bill.", **arguments)
    return single_task_dag


def test_retry_delay_and_poll_interval_are_skipped(sai, run_dag):
    sai.script(fail="machine_unavailable")
    sai.script(output="Paid.", duration=0.5)
    day = timedelta(days=1)

    run = run_dag(build_single_task_dag(retries=1, retry_delay=day, poll_interval=day))

    assert (run.states, run.errors) == ({"pay": "success"}, {})
    assert (run["pay"].tries, run["pay"].output) == (2, "Paid.")
    assert run["pay"].xcoms["sai_turn_id"] == sai.turns[1].id


def test_failed_run_exposes_exception(sai, run_dag):
    sai.script(fail="criteria_not_met")

    run = run_dag(build_single_task_dag(retries=3, success_criteria="It is paid."))

    assert (run.state, run["pay"].tries) == ("failed", 1)
    assert isinstance(run["pay"].error, SaiTaskFailedError)
    assert "criteria_not_met" in repr(run)
    with pytest.raises(KeyError, match=r"typo.*pay"):
        run["typo"]


def test_dag_function_receives_conf_and_logical_date(run_dag):
    @dag(params={"vendor": "Acme"})
    def plain():
        @task
        def echo(params, ds):
            return f"{params['vendor']} {ds}"

        echo()

    run = run_dag(plain, conf={"vendor": "Globex"}, logical_date=datetime(2026, 9, 1, tzinfo=UTC))

    assert run["echo"].output == "Globex 2026-09-01"


def test_file_without_exactly_one_dag_is_rejected(run_dag, tmp_path):
    (tmp_path / "two.py").write_text("from airflow.sdk import DAG\na, b = DAG('a'), DAG('b')")
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(LookupError, match=r"\b(a, b|b, a)\b"):
        run_dag(tmp_path / "two.py")
    with pytest.raises(ImportError, match="ZeroDivisionError"):
        run_dag(tmp_path / "broken.py")
    with pytest.raises(FileNotFoundError):
        run_dag(tmp_path / "missing.py")


@pytest.mark.parametrize("deferrable", [True, False])
def test_answers_are_delivered_in_order(sai, run_dag, deferrable):
    account_question = Ask("Which?", questions=[{"message": "Account", "options": ["main", "savings"]}])
    sai.script(approvals=[account_question, Ask("Pay?"), Ask("Sign in", link_only=True)])

    answers = [Answer(response="yes", selections=[["savings"]]), "no", "yes"]
    run = run_dag(build_single_task_dag(deferrable=deferrable, on_denied="continue"), answers=answers)

    assert run.succeeded
    assert sai.turns[0].answers == [
        ("Which?", "yes", [["savings"]]),
        ("Pay?", "no", None),
        ("Sign in", "yes", None),
    ]
    assert run["pay"].xcoms["sai_turn"]["approvals"][0]["by"] == ("test" if deferrable else None)


def test_approval_without_answer_raises_assertion_error(sai, run_dag):
    sai.script(approvals=[Ask("Pay?")])
    with pytest.raises(AssertionError, match=r"'Pay\?'"):
        run_dag(build_single_task_dag(retries=2))


def test_answers_none_lets_approval_time_out(sai, run_dag):
    sai.script(approvals=[Ask("Pay?")])
    run = run_dag(build_single_task_dag(approval_timeout=0.2), answers=None)
    assert run["pay"].error.reason == "approval_timeout"


USER_TEST_MODULE = """
import signal
from airflow import settings
from airflow.sdk import DAG, Connection, Variable, task

with DAG("user_dag") as user_dag:
    @task
    def list_secrets():
        visible = [name for name in ("shell", "vault", "test") if Variable.get(name, None)]
        try:
            return [*visible, Connection.get("sai_prod").password]
        except Exception:
            return visible

    @task.sai
    def send_greeting():
        return "Hello"

    list_secrets(), send_greeting()


def test_only_variables_set_by_test_are_visible(sai, run_dag, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TEST", "1")
    run = run_dag(user_dag)
    assert (run.state, run["list_secrets"].output, len(sai.turns)) == ("success", ["test"], 1)


def test_user_configuration_is_restored():
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert settings.engine.url.database.endswith("user.db")
    assert (Variable.get("shell"), Variable.get("vault")) == ("real", "real")
"""


@pytest.mark.long
def test_user_database_and_secrets_are_isolated(tmp_path):
    (tmp_path / "test_user_dag.py").write_text(USER_TEST_MODULE)
    (tmp_path / "vault.json").write_text('{"vault": "real"}')
    (tmp_path / "airflow.cfg").write_text(
        f"[database]\nsql_alchemy_conn = sqlite:///{tmp_path}/user.db\n"
        "[secrets]\nbackend = airflow.secrets.local_filesystem.LocalFilesystemBackend\n"
        f'backend_kwargs = {{"variables_file_path": "{tmp_path}/vault.json"}}\n'
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW_VAR_SHELL": "real",
        "AIRFLOW_CONN_SAI_PROD": "sai://:sapi_real@127.0.0.1:1",
    }

    process = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, env=env, capture_output=True, text=True
    )

    assert "2 passed" in process.stdout, process.stdout + process.stderr
    assert not (tmp_path / "user.db").exists()
