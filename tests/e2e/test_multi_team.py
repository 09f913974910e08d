"""A team's tasks can't see other teams' locks, so they must not acquire a machine."""

import json
from pathlib import Path

import pytest

from airflow_provider_sai.testing import SaiEmulator
from tests.e2e.harness import Stack


@pytest.mark.slow
def test_team_task_fails_before_any_post(tmp_path, pytestconfig):
    bundle = {
        "name": "finance",
        "team_name": "finance",
        "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
        "kwargs": {"path": str(Path(__file__).with_name("team_dags"))},
    }
    options = {
        "config": {"core.multi_team": True, "dag_processor.dag_bundle_config_list": json.dumps([bundle])},
        "teams": ["finance"],
        "users": {"admin": "admin:finance"},
    }
    database_cache = pytestconfig.cache.mkdir("airflow-database")
    with SaiEmulator() as emulator, Stack.start(tmp_path, emulator, database_cache, **options) as stack:
        task = stack.trigger_dag("team_task").get_task("work").wait_for_state("failed")

        assert (task.try_number, task.get_xcom("sai_turn")["reason"]) == (1, "invalid_request")
        assert task.find_log_lines("'finance'", "[core] multi_team")
        assert [request.path for request in emulator.requests if request.method == "POST"] == []
        assert stack.list_lock_keys() == []
