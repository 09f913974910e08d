"""Imports run in one direction without cycles, and only ``_airflow`` uses Airflow's private modules."""

import ast
import graphlib
from pathlib import Path

import pytest

import airflow_provider_sai

PACKAGE = Path(airflow_provider_sai.__file__).parent
LAYERS_WITHOUT_AIRFLOW = ["utils", "migrations", "client", "schema", "coordination", "downloads", "execution"]
# Lowest first.
LAYERS = [
    *LAYERS_WITHOUT_AIRFLOW,
    *("version_compat", "_airflow", "exceptions", "typed_output", "rendering", "hooks", "cli"),
    *("plugins", "triggers", "operators", "sensors", "decorators"),
]
UNLAYERED = {"testing", "demo", "smoke", "provider_info", "__init__"}
PUBLIC_AIRFLOW_MODULES = {
    "airflow",
    "airflow.cli.cli_config",
    "airflow.listeners",
    "airflow.sdk.plugins_manager",
    "airflow.sdk",
    "airflow.sdk.bases.decorator",
    "airflow.sdk.exceptions",
    "airflow.triggers.base",
}


def list_files(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files
    return files


def get_module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {get_module_name(file): file for layer in LAYERS for file in list_files(layer)}


def list_file_imports(file):
    """Include the imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module or "" for name in names)


def list_layer_imports(layer):
    return {name for file in list_files(layer) for name in list_file_imports(file)}


def test_every_package_has_a_layer():
    paths = [path for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()]
    assert {path.stem for path in paths} == {*LAYERS, *UNLAYERED}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_itself_and_lower_layers(layer):
    imported = {
        name.split(".")[1] for name in list_layer_imports(layer) if name.startswith(f"{PACKAGE.name}.")
    }
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_modules_have_no_import_cycle():
    graph = {name: set(list_file_imports(file)) & MODULES.keys() for name, file in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "_airflow"])
def test_layer_imports_no_private_airflow_module(layer):
    imported = {name for name in list_layer_imports(layer) if name.split(".")[0] == "airflow"}
    assert imported <= (set() if layer in LAYERS_WITHOUT_AIRFLOW else PUBLIC_AIRFLOW_MODULES)


@pytest.mark.parametrize("module", ["coordination/locks", "coordination/events", "execution/state"])
def test_stored_models_do_no_io_and_read_no_clock(module):
    assert not list_layer_imports(module) & {"asyncio", "time", "httpx", f"{PACKAGE.name}.client.client"}


def test_emulator_shares_no_code_with_client():
    assert not [name for name in list_layer_imports("testing/emulator") if name.startswith(PACKAGE.name)]


def test_every_public_name_resolves():
    names = {name: getattr(airflow_provider_sai, name).__name__ for name in airflow_provider_sai.__all__}
    assert [name for name in names if names[name] != name] == ["SaiFile"]  # An annotated str.
