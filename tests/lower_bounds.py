"""
Fail unless each direct dependency is installed at its lower bound. ``make test LOWEST=1`` runs this first.

If a lower bound can't be installed, uv silently selects a later version, and the bound is not tested.
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

PYPROJECT_PATH = Path(__file__).parents[1] / "pyproject.toml"


def read_dependencies():
    return tomllib.loads(PYPROJECT_PATH.read_text())["project"]["dependencies"]


def find_version_mismatches(dependencies, get_installed_version=metadata.version):
    for requirement in map(Requirement, dependencies):
        name = requirement.name
        bounds = [Version(clause.version) for clause in requirement.specifier if clause.operator == ">="]
        if not bounds:
            yield f"{name} has no lower bound."
        elif (installed := Version(get_installed_version(name))) != max(bounds):
            yield f"{name} is installed at {installed}, but its lower bound is {max(bounds)}."


if __name__ == "__main__":
    if mismatches := list(find_version_mismatches(read_dependencies())):
        sys.exit("\n".join(mismatches))
    print("Installed at their lower bounds:", ", ".join(read_dependencies()))
