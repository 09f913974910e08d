import os
import subprocess
import sys

USER_TEST_MODULE = """
import json, os, sys
import pytest

pytestmark = pytest.mark.sai(api_key="sapi_module", machines=["unused"])


def test_dependencies_are_not_imported_before_fixture_is_used():
    assert not {"httpx", "uvicorn", "jsonschema", "airflow"} & sys.modules.keys()


@pytest.mark.sai(machines=["a", "b"])
def test_connection_targets_emulator_configured_by_markers(sai):
    import httpx

    connection = json.loads(os.environ["AIRFLOW_CONN_SAI_DEFAULT"])
    assert (connection["conn_type"], connection["password"]) == ("sai", "sapi_module")
    url = connection["host"] + "/v1/agents/machines"
    page = httpx.get(url, headers={"Authorization": "Bearer sapi_module"}, trust_env=False, timeout=30).json()
    assert [machine["machineId"] for machine in page["machines"]] == ["a", "b"]


def test_previous_connection_is_restored():
    assert os.environ["AIRFLOW_CONN_SAI_DEFAULT"] == "before"


def test_emulator_imports_neither_airflow_nor_client():
    assert "airflow" not in sys.modules
    subpackages = {name.split(".")[1] for name in sys.modules if name.startswith("airflow_provider_sai.")}
    assert subpackages == {"testing"}
"""


def test_sai_fixture_works_in_separate_project(tmp_path):
    (tmp_path / "test_user_project.py").write_text(USER_TEST_MODULE)
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--strict-markers",
            "-p",
            "airflow_provider_sai.testing.pytest_plugin",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "AIRFLOW_CONN_SAI_DEFAULT": "before"},
        capture_output=True,
        text=True,
    )
    assert "4 passed" in process.stdout, process.stdout + process.stderr
