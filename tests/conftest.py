import os
import tempfile

import pytest

# This must run before Airflow is imported, to isolate tests from local Airflow settings and connections.
_airflow_home = tempfile.TemporaryDirectory(prefix="airflow-home-")
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
os.environ["AIRFLOW_HOME"] = _airflow_home.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run all ``run_dag`` tests in one xdist worker, because each worker builds a database and a task API."""
    for item in items:
        if "run_dag" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("dag_runs"))
