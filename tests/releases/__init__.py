"""Extract earlier releases from the Git history, to run them alongside the current code."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
COMMIT_BY_VERSION = {"0.1.0": "a687d05", "0.2.0": "61c383f"}


def extract_release(directory, version):
    """Extract the package of ``version``. Return the environment variables that give it import precedence."""
    command = ["git", "archive", COMMIT_BY_VERSION[version], "airflow_provider_sai"]
    archive = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
        tar_file.extractall(directory, filter="data")
    # After ``directory`` is deleted, Python imports this checkout, even if another one is installed.
    return {"PYTHONPATH": f"{directory}{os.pathsep}{REPOSITORY_ROOT}"}
