"""A long-running Airflow process and its descendants."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from airflow_provider_sai.demo.home import AirflowHome, build_config_variables


class Component:
    """An ``airflow`` command that can be stopped, killed and restarted. Its output goes to ``log_path``."""

    def __init__(
        self, home: AirflowHome, name: str, args: Sequence[str], config: Mapping[str, object] | None = None
    ) -> None:
        self.name = name
        self.log_path = home.root / f"{name}.log"
        self._home = home
        self._args = args
        self._env = home.env | build_config_variables(config or {})
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def has_crashed(self) -> bool:
        """Whether the process exited without a call to ``stop`` or ``kill``."""
        return self._process is not None and not self.is_running

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def start(self) -> None:
        if self.is_running:
            return
        self.kill()
        with self.log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                self._home.build_command(*self._args),
                env=self._env,
                cwd=self._home.root,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def stop(self, grace_period: float = 30) -> None:
        """Send SIGTERM, as a deployment does, and SIGKILL after ``grace_period`` seconds."""
        if self._process is not None:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_period)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the process and all its descendants, which simulates a host failure."""
        if self._process is None:
            return
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def list_processes(self) -> list[psutil.Process]:
        """Return the members of the process session, including orphans, and their descendants."""
        if self._process is None:
            return []
        processes_by_pid: dict[int, psutil.Process] = {}
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if pid not in processes_by_pid and os.getsid(pid) == self._process.pid:
                    member = psutil.Process(pid)
                    process_tree = [member, *member.children(recursive=True)]
                    processes_by_pid |= {process.pid: process for process in process_tree}
        return list(processes_by_pid.values())
