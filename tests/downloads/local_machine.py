"""A machine for the emulator that executes blocks locally: in Node, with sh or PowerShell."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.e2e.harness.servers import provide_programs


class LocalMachine:
    """The machine's files are under ``home_directory``. Its ``powershell`` command is PowerShell 7."""

    def __init__(self, node_process, search_path):
        self._node_process, self._search_path = node_process, search_path
        self.reset_state(None)

    def reset_state(self, home_directory):
        self.home_directory = home_directory
        self.commands, self.shell, self.max_output_length = [], "sh", None
        for name in ("Downloads", "Documents") if home_directory else ():
            (home_directory / name).mkdir(parents=True)

    def run_block(self, machine_id, code):
        environment = {
            "HOME": str(self.home_directory),
            "PATH": self._search_path,
            # PowerShell starts much faster with a persistent startup cache.
            "XDG_CACHE_HOME": f"{self._search_path.partition(os.pathsep)[0]}/cache",
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }
        request = {
            "code": code,
            "env": environment,
            "shell": self.shell,
            "maxOutputLength": self.max_output_length,
        }
        print(json.dumps(request), file=self._node_process.stdin, flush=True)
        response = json.loads(self._node_process.stdout.readline())
        self.commands += response["commands"]
        return response["block"]


@contextmanager
def start_local_machine():
    with ExitStack() as stack:
        node_programs, _ = stack.enter_context(provide_programs("node"))
        shell_programs, launcher_directory = stack.enter_context(provide_programs("pwsh"))
        launcher = launcher_directory / "powershell"
        launcher.write_text(f'#!/bin/sh\nexec "{shell_programs["pwsh"]}" "$@"\n')
        launcher.chmod(0o755)
        command = [node_programs["node"], Path(__file__).with_name("block_runner.js")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            directories = [launcher_directory, Path(shell_programs["pwsh"]).parent, *os.get_exec_path()]
            yield LocalMachine(process, os.pathsep.join(map(str, directories)))
