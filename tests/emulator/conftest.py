from contextlib import ExitStack

import pytest
import trustme

from airflow_provider_sai.testing import SaiEmulator

from .raw_client import FakeClock, RawClient


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def start_emulator(clock):
    """A factory that starts an emulator with ``clock`` and 60-second turns, and returns its ``RawClient``."""
    with ExitStack() as exit_stack:

        def start_with_client(**arguments):
            sai = exit_stack.enter_context(SaiEmulator(**{"clock": clock, "turn_duration": 60, **arguments}))
            return exit_stack.enter_context(RawClient(sai))

        yield start_with_client


@pytest.fixture
def api(start_emulator):
    return start_emulator()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A certificate authority, and a PEM file with a 127.0.0.1 certificate and its private key."""
    authority = trustme.CA()
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(str(path))
    return authority, path
