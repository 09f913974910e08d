import contextlib

import pytest
from airflow.sdk._shared import secrets_masker

from tests.simulation import SimulatedAirflow
from tests.tasks.faults import require_fault_injection


@pytest.fixture
def simulate():
    """A ``SimulatedAirflow`` factory. The test fails if a fault that it configures is never injected."""

    def create_simulation(**settings):
        simulated_airflow = stack.enter_context(SimulatedAirflow(**settings))
        stack.enter_context(require_fault_injection(simulated_airflow.sai))
        return simulated_airflow

    with contextlib.ExitStack() as stack:
        stack.callback(secrets_masker.reset_secrets_masker)
        yield create_simulation


@pytest.fixture(params=["deferred", "blocking"])
def simulate_each_mode(request, simulate):
    return lambda **settings: simulate(defaults={"deferrable": request.param == "deferred"}, **settings)


@pytest.fixture
def simulated_airflow(simulate_each_mode):
    """A simulated Airflow with one machine. The test runs once deferred and once blocking."""
    return simulate_each_mode()


@pytest.fixture
def deferred_airflow(simulate):
    return simulate()
