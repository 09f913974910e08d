"""A user-supplied idempotency key that an earlier release sent still replays its turn."""

import json
from pathlib import Path

import pytest

from airflow_provider_sai.demo import AirflowHome
from tests import releases

DAG_DIRECTORY = Path(__file__).parent / "dags"


@pytest.mark.slow
@pytest.mark.sai(turn_duration=0)
@pytest.mark.parametrize("version", releases.COMMIT_BY_VERSION)
def test_old_keys_replay_without_conflict_or_new_turn(sai, run_dag, tmp_path, monkeypatch, version):
    env = releases.extract_release(tmp_path / "old", version) | {"PORTAL_PASSWORD": "the-old-one"}
    old_home = AirflowHome(
        tmp_path, [DAG_DIRECTORY], env=env | {"AIRFLOW_CONN_SAI_DEFAULT": json.dumps(sai.connection())}
    )
    old_home.migrate_database()
    for dag_id in ("keys", "native_keys"):
        old_home.run_command("dags", "test", dag_id)
    old_turn_ids = {turn.id for turn in sai.turns}
    assert "sai_digest" not in str([turn.body for turn in sai.turns]), "The current release sent the turns."
    monkeypatch.setenv("PORTAL_PASSWORD", "the-new-one")

    runs = [run_dag(DAG_DIRECTORY / "keys.py", dag_id) for dag_id in ("keys", "native_keys")]

    assert [run.errors for run in runs] == [{}, {}]
    assert {task.xcoms["sai_turn_id"] for run in runs for task in run.tasks} == old_turn_ids
    assert len(sai.turns) == len(old_turn_ids) == 32
