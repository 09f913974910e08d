"""A small client for the local Airflow's REST API."""

import threading
from contextlib import nullcontext
from typing import Any

import httpx

from airflow_provider_sai.demo.home import AirflowHome

# On SQLite, concurrent writes can deadlock the API server; see LocalAirflow.
_write_lock = threading.RLock()


class RestApi:
    """Airflow's REST API as one authenticated user. Paths are relative to ``/api/v2``."""

    def __init__(self, home: AirflowHome, user: str = "admin") -> None:
        # No keep-alive: the server closes idle connections, and it may be restarted.
        self.http = httpx.Client(
            base_url=home.url, timeout=90, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )
        login = self.http.post("/auth/token", json={"username": user, "password": home.passwords[user]})
        self.token: str = login.raise_for_status().json()["access_token"]
        self.http.headers.update({"Authorization": f"Bearer {self.token}", "Accept": "application/json"})

    def get(self, path: str, **params: Any) -> Any:
        return self._send_request("GET", path, params=params)

    def post(self, path: str, **body: Any) -> Any:
        return self._send_request("POST", path, json=body)

    def patch(self, path: str, **body: Any) -> Any:
        return self._send_request("PATCH", path, json=body)

    def delete(self, path: str) -> Any:
        return self._send_request("DELETE", path)

    def close(self) -> None:
        self.http.close()

    def _send_request(self, method: str, path: str, **request: Any) -> Any:
        with nullcontext() if method == "GET" else _write_lock:
            response = self.http.request(method, f"/api/v2{path}", **request)
        if not response.is_success:
            raise RuntimeError(f"{method} {path} returned HTTP {response.status_code}: {response.text}")
        return response.json() if response.content else None
