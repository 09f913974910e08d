"""Run all Airflow components on loopback."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

import httpx

from airflow_provider_sai.demo.component import Component
from airflow_provider_sai.demo.home import AirflowHome

HEALTH_CHECKS = ("metadatabase", "scheduler", "triggerer", "dag_processor")


class LocalAirflow:
    """
    Two API servers, a scheduler, a Dag processor and a triggerer, as a context manager.

    Call ``home.migrate_database`` first. ``__enter__`` starts every component and waits until Airflow is
    healthy. ``__exit__`` kills the components and their workers.
    """

    def __init__(self, home: AirflowHome) -> None:
        self.home = home
        self.components: dict[str, Component] = {}
        # The public API writes its audit log on the event loop. On SQLite, that deadlocks with a worker's
        # request that holds the write lock and needs the same loop to commit, so the APIs are separated.
        self.api_server = self.add_component("api-server", "api-server", "--apps", "core")
        self.execution_api = self.add_component(
            "execution-api",
            *("api-server", "--apps", "execution"),
            config={"api.port": home.execution_port, "api.base_url": "/"},
        )
        # Log servers would listen on every interface.
        self.scheduler = self.add_component("scheduler", "scheduler", "--skip-serve-logs")
        self.dag_processor = self.add_component("dag-processor", "dag-processor")
        self.triggerer = self.add_triggerer("triggerer")

    def add_component(self, name: str, *args: str, config: Mapping[str, object] | None = None) -> Component:
        """Register ``airflow <args>`` without starting it. ``config`` overrides the options of ``home``."""
        if name in self.components:
            raise ValueError(f"A component with name={name!r} already exists.")
        self.components[name] = Component(self.home, name, args, config)
        return self.components[name]

    def add_triggerer(self, name: str, config: Mapping[str, object] | None = None) -> Component:
        return self.add_component(name, "triggerer", "--skip-serve-logs", config=config)

    def __enter__(self) -> Self:
        try:
            for component in self.components.values():
                component.start()
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for component in self.components.values():
            component.kill()

    def raise_if_crashed(self) -> None:
        for component in self.components.values():
            if component.has_crashed:
                raise RuntimeError(
                    f"Airflow component {component.name} exited:\n{component.read_log()[-4000:]}"
                )

    def wait_until_healthy(self, timeout: float = 240) -> None:
        deadline = time.monotonic() + timeout
        unhealthy = ["api_server"]
        with httpx.Client(base_url=self.home.url, trust_env=False) as client:
            while time.monotonic() < deadline:
                self.raise_if_crashed()
                with suppress(httpx.HTTPError):
                    client.get(f"{self.home.execution_url}health").raise_for_status()
                    health = client.get("/api/v2/monitor/health").raise_for_status().json()
                    unhealthy = [name for name in HEALTH_CHECKS if health[name]["status"] != "healthy"]
                if not unhealthy:
                    return
                time.sleep(0.3)
        raise TimeoutError(
            f"Components not healthy within timeout={timeout:.0f} seconds: {', '.join(unhealthy)}."
        )
