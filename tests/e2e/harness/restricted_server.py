from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx

from airflow_provider_sai.demo.home import find_free_port
from tests.e2e.harness.poll import wait_until

# Airflow's simple auth manager has no per-Dag permissions.
PER_DAG_AUTH_MANAGER = """
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

class Manager(SimpleAuthManager):
    def is_authorized_dag(self, *, user, access_entity=None, details=None, **kwargs):
        requested = (user.username, details and details.id, access_entity and access_entity.name)
        if requested == ("viewer", "vendor_invoices", "XCOM") or requested[:2] == ("viewer", "payments"):
            return False
        return super().is_authorized_dag(user=user, access_entity=access_entity, details=details, **kwargs)
"""


@contextmanager
def run_restricted_server(stack):
    """
    Run a second API server under a path prefix.

    Its user ``viewer`` can read neither the Dag ``payments`` nor the XComs of ``vendor_invoices``.
    """
    (stack.home.root / "config").mkdir(exist_ok=True)
    (stack.home.root / "config" / "per_dag_auth.py").write_text(PER_DAG_AUTH_MANAGER)
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/team/airflow"
    config = {"api.port": port, "api.base_url": url, "core.auth_manager": "per_dag_auth.Manager"}
    server = stack.airflow.add_component(
        "restricted-api-server", "api-server", "--apps", "core", config=config
    )

    def is_ready():
        assert server.is_running, server.read_log()
        with suppress(httpx.HTTPError):
            return httpx.get(f"{url}/api/v2/version", trust_env=False).is_success

    server.start()
    try:
        wait_until(is_ready, "the second API server")
        yield SimpleNamespace(url=url, passwords=stack.home.passwords)
    finally:
        stack.airflow.components.pop(server.name).kill()
