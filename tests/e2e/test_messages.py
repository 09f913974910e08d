"""Detect an outdated constant in ``messages.py`` without running the slow tests that use it."""

import ast
import re
from pathlib import Path

import airflow_provider_sai
from tests.e2e import messages

PACKAGE_DIRECTORY = Path(airflow_provider_sai.__file__).parent
ASSET_SUFFIXES = {".html", ".js"}


def read_product_text():
    """Return the package's assets and string literals, without docstrings."""
    texts = [path.read_text() for path in PACKAGE_DIRECTORY.rglob("*") if path.suffix in ASSET_SUFFIXES]
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [
            str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings
        ]
    return "\n".join(texts)


def split_literals(name, value):
    """Return the parts of a constant that are not placeholders or selector syntax."""
    text = "{}".join(value) if isinstance(value, tuple) else value
    return re.split(r"\{\w*\}|[.#\[\]=]" if name.startswith("SELECTOR_") else r"\{\w*\}", text)


def test_each_constant_occurs_in_package_source():
    product_text = read_product_text()
    constants = {name: value for name, value in vars(messages).items() if name.isupper()}

    outdated = {
        name: value
        for name, value in constants.items()
        if not all(literal.strip() in product_text for literal in split_literals(name, value))
    }

    assert outdated == {}
