"""The fixtures. pytest loads this module in every run, so each fixture imports its dependencies lazily."""

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .dag_test.airflow_home import TemporaryAirflowHome
    from .dag_test.runner import DagRunner
    from .emulator.sai_emulator import SaiEmulator

_INHERITED_ENVIRONMENT = pytest.StashKey[dict[str, str]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sai(**arguments): arguments for the SaiEmulator of the sai fixture")
    config.stash[_INHERITED_ENVIRONMENT] = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("AIRFLOW_CONN_", "AIRFLOW_VAR_"))
    }


@pytest.fixture
def sai(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[SaiEmulator]:
    """A running emulator for the ``sai_default`` connection, configured by ``@pytest.mark.sai``."""
    from .emulator.sai_emulator import SaiEmulator

    arguments: dict[str, Any] = {}
    # ``iter_markers`` yields the closest marker first, which overrides class and module markers.
    for marker in request.node.iter_markers("sai"):
        if marker.args:
            raise TypeError('@pytest.mark.sai takes keyword arguments only, such as machines=["m1", "m2"].')
        arguments = dict(marker.kwargs) | arguments
    with SaiEmulator(**arguments) as emulator:
        monkeypatch.setenv("AIRFLOW_CONN_SAI_DEFAULT", json.dumps(emulator.connection()))
        yield emulator


@pytest.fixture
def run_dag(
    sai: SaiEmulator,
    sai_airflow_home: TemporaryAirflowHome,
    pytestconfig: pytest.Config,
    monkeypatch: pytest.MonkeyPatch,
) -> Iterator[DagRunner]:
    """``run_dag(dag)`` runs a Dag or a Dag file against ``sai``, with a temporary Airflow database."""
    # Inherited variables may contain real credentials. Those set by tests and fixtures are kept.
    for name, value in pytestconfig.stash[_INHERITED_ENVIRONMENT].items():
        if os.environ.get(name) == value:
            monkeypatch.delenv(name)
    with sai_airflow_home.activate():
        from .dag_test.runner import DagRunner

        yield DagRunner(sai)


@pytest.fixture(scope="session")
def sai_airflow_home(tmp_path_factory: pytest.TempPathFactory) -> TemporaryAirflowHome:
    """The ``AIRFLOW_HOME`` and database that ``run_dag`` uses."""
    from .dag_test.airflow_home import TemporaryAirflowHome

    return TemporaryAirflowHome(tmp_path_factory.mktemp("airflow"))
