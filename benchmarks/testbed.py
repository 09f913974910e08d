"""The environment of a benchmark: an emulator process, and an Airflow home whose connections point to it."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import certifi
import trustme

from airflow_provider_sai.demo import AirflowHome, LocalAirflow, RestApi
from benchmarks.server import API_KEY, Server, run_server_process

REPOSITORY = Path(__file__).parents[1]
BUILD_DIRECTORY = REPOSITORY / "build"
LATENCY_SECONDS = 0.05
# AirflowHome shortens these intervals for the demo. Restore Airflow's defaults.
AIRFLOW_DEFAULT_INTERVALS = {
    "scheduler.scheduler_idle_sleep_time": 1,
    "triggerer.job_heartbeat_sec": 5,
    "triggerer.triggerer_health_check_threshold": 30,
    "workers.min_heartbeat_interval": 5,
}


@dataclass(frozen=True)
class Testbed:
    server: Server
    home: AirflowHome

    def call_in_subprocess(self, function_path: str, *arguments: Any, timeout: float = 180) -> Any:
        """Call ``module.function`` of ``benchmarks.inside`` in a new Airflow process."""
        io_path = self.home.root / "call.json"
        io_path.write_text(json.dumps(arguments))
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.inside", function_path, io_path],
            env=self.home.env,
            cwd=self.home.root,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            timeout=timeout,
        )
        if process.returncode:
            raise RuntimeError(f"{function_path} failed:\n{process.stderr[-4000:]}")
        return json.loads(io_path.read_text())

    @contextmanager
    def run_airflow(self) -> Iterator[tuple[LocalAirflow, RestApi]]:
        """Run Airflow's components, with the Dags of ``benchmarks/dags`` parsed."""
        self.home.migrate_database(cache_directory=BUILD_DIRECTORY)
        with LocalAirflow(self.home) as airflow, closing(RestApi(self.home)) as api:
            wait_until(lambda: api.get("/dags")["dags"], "the Dags to be parsed")
            yield airflow, api


@contextmanager
def create_testbed(latency: float = LATENCY_SECONDS) -> Iterator[Testbed]:
    with TemporaryDirectory(prefix="sai-bench-") as directory:
        root, authority = Path(directory), trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(root / "server.pem")
        # Include certifi's CA bundle, because loading it is part of a client's start-up time.
        (root / "ca.pem").write_bytes(Path(certifi.where()).read_bytes() + authority.cert_pem.bytes())
        with run_server_process(root / "server.pem", latency) as server:
            env = {"PYTHONPATH": str(REPOSITORY), "SSL_CERT_FILE": str(root / "ca.pem")}
            home = AirflowHome(
                root,
                [Path(__file__).parent / "dags"],
                config=AIRFLOW_DEFAULT_INTERVALS | {"triggerer.capacity": 1001},
                env=env | _build_connection_variables(server.get_address()),
            )
            yield Testbed(server, home)


def wait_until[T](condition: Callable[[], T], description: str, timeout: float = 120) -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout:.0f} seconds waiting for {description}.")
        time.sleep(1)
    return result


def _build_connection_variables(address: str) -> dict[str, str]:
    url = f"https://{address}"
    connections = {
        "SAI": {"conn_type": "sai", "host": url, "password": API_KEY},
        "HTTP": {"conn_type": "http", "host": url},
        "DBT_CLOUD": {"conn_type": "dbt_cloud", "host": address, "login": "1", "password": API_KEY},
    }
    return {f"AIRFLOW_CONN_{name}_DEFAULT": json.dumps(fields) for name, fields in connections.items()}
