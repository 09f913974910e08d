"""The plugin's import cost, and the operator link."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from airflow.serialization.serialized_objects import OperatorSerialization

from airflow_provider_sai import SaiTurnSensor
from airflow_provider_sai.plugins.plugin import SaiTurnLink

IMPORT_PLUGIN_SCRIPT = """
import json, sys
from airflow.sdk import BaseOperator, BaseOperatorLink, plugins_manager
import airflow.listeners, airflow_provider_sai
before = set(sys.modules)
import airflow_provider_sai.plugins.plugin
print(json.dumps(sorted(set(sys.modules) - before)))
"""


def test_plugin_import_loads_only_required_modules():
    process = subprocess.run(
        [sys.executable, "-c", IMPORT_PLUGIN_SCRIPT], capture_output=True, text=True, check=True
    )

    assert json.loads(process.stdout.splitlines()[-1]) == [
        "airflow_provider_sai.plugins",
        "airflow_provider_sai.plugins.plugin",
    ]


@pytest.mark.parametrize("base_url", ["", "http://localhost:8080", "https://example.com/dags/team-a"])
def test_link_does_not_depend_on_worker_base_url(base_url):
    task_path = "dags/invoices/runs/manual__2026-10-01T03%3A00/tasks/list/mapped/2"
    ti = SimpleNamespace(dag_id="invoices", log_url=f"{base_url}/{task_path}?try_number=2")

    assert SaiTurnLink().get_link(None, ti_key=ti) == f"{task_path}/plugin/sai"


def test_dag_serialized_by_earlier_release_resolves_link():
    """Airflow serializes a link's name and XCom key, but not its class path."""
    stored_links = {"Sai turn": "_link_SaiTurnLink"}
    operator = SaiTurnSensor(task_id="wait", turn_id="turn")
    serialized = OperatorSerialization.serialize_operator(operator)

    assert serialized["_operator_extra_links"] == stored_links
    [link] = OperatorSerialization.deserialize_operator(serialized).operator_extra_links
    assert (link.name, link.xcom_key) == ("Sai turn", "_link_SaiTurnLink")
