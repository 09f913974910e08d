"""Run PostgreSQL, Redis or an S3 server on a free loopback port, with its data in a temporary directory."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from airflow_provider_sai.demo.home import find_free_port
from tests.e2e.harness.poll import wait_until

PACKAGE_BY_PROGRAM = {
    "initdb": "postgresql",
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "rclone": "rclone",
    "pwsh": "powershell",
    "node": "nodejs",
}
COMMAND_TIMEOUT_SECONDS = 600


@contextmanager
def run_postgres():
    """Yield the URL of an empty database."""
    with (
        provide_programs("initdb", "postgres") as (programs, directory),
        _start_postgres(programs, directory / "postgres") as url,
    ):
        yield url


@contextmanager
def run_redis():
    """Yield the URL of an empty Redis database."""
    with provide_programs("redis-server") as (programs, directory), _start_redis(programs, directory) as url:
        yield url


@contextmanager
def run_s3():
    """Yield the ``s3fs`` options for a server that has the bucket ``finance``."""
    with provide_programs("rclone") as (programs, directory):
        (directory / "data/finance").mkdir(parents=True)
        port, secret = find_free_port(), secrets.token_hex(16)
        flags = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"test,{secret}", "--config", "/dev/null"]

        def is_ready():
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        command = [programs["rclone"], "serve", "s3", directory / "data", *flags]
        with _run_server(command, directory / "log", is_ready, signal.SIGKILL):
            yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": secret}


@contextmanager
def provide_programs(*names):
    """Yield the program paths by name, and a temporary directory in which missing programs are installed."""
    with TemporaryDirectory(prefix="sai-server-") as directory_name:
        directory = Path(directory_name)
        directory.chmod(0o755)
        prefix = directory / "env"
        yield _find_programs(prefix, names) or _install_programs(prefix, names), directory


def _find_programs(prefix, names):
    # Debian installs PostgreSQL's server programs outside PATH.
    debian_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    search_path = os.pathsep.join(map(str, [prefix / "bin", *debian_directories, *os.get_exec_path()]))
    programs = {name: shutil.which(name, path=search_path) for name in names}
    return programs if all(programs.values()) else None


def _install_programs(prefix, names):
    package = PACKAGE_BY_PROGRAM[names[0]]
    # A conda-forge package requires no root privileges and registers no system service.
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        print(f"Installing {package} with {conda} in a temporary directory.")
        _run_command(
            conda, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", package
        )
    if programs := _find_programs(prefix, names):
        return programs
    raise RuntimeError(f"Add {names[0]} or micromamba to PATH, or run: sudo apt-get install {package}")


@contextmanager
def _start_postgres(programs, directory):
    directory.mkdir(mode=0o700)
    options = {"cwd": directory}
    if os.geteuid() == 0:
        # PostgreSQL does not run as root.
        nobody = pwd.getpwnam("nobody")
        os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    port, password = find_free_port(), secrets.token_hex(16)
    (directory / "password").write_text(password)
    flags = ["--username=airflow", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]
    _run_command(programs["initdb"], "--pgdata=data", "--no-locale", "--no-sync", *flags, **options)
    url = f"postgresql://airflow:{password}@127.0.0.1:{port}/postgres"
    command = [programs["postgres"], "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]

    def is_ready():
        with suppress(psycopg.OperationalError), psycopg.connect(url, connect_timeout=5):
            return True

    # SIGQUIT also terminates the child processes and frees the shared memory.
    with _run_server(command, directory / "log", is_ready, signal.SIGQUIT, **options):
        yield url


@contextmanager
def _start_redis(programs, directory):
    from redis import Redis, RedisError  # Installed only with the "chaos" dependency group.

    port, password = find_free_port(), secrets.token_hex(16)
    url = f"redis://:{password}@127.0.0.1:{port}/0"
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", password]

    def is_ready():
        with suppress(RedisError), Redis.from_url(url, socket_timeout=5) as client:
            return client.ping()

    command = [programs["redis-server"], *flags]
    with _run_server(command, directory / "log", is_ready, signal.SIGKILL, cwd=directory):
        yield url


@contextmanager
def _run_server(command, log_path, is_ready, stop_signal, **options):
    with log_path.open("wb") as log_file:
        server = subprocess.Popen(
            command, stdout=log_file, stderr=subprocess.STDOUT, start_new_session=True, **options
        )
    try:
        wait_until(is_ready, lambda: f"{command[0]} to start:\n{log_path.read_text()}", timeout=60)
        yield
    finally:
        server.send_signal(stop_signal)
        server.wait(30)


def _run_command(*command, **options):
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
        **options,
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
