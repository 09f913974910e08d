"""Check that the files, headings, messages and arguments that the docs refer to exist."""

import ast
import inspect
import re

import pytest

from airflow_provider_sai import SaiHook, SaiStructuredTaskOperator
from tests.docs.pages import PAGES, ROOT


def read_prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in extract_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def collect_source_strings():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "airflow_provider_sai").rglob("*.py")]
    constants = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return "\n".join(value for value in constants if isinstance(value, str))


def test_quoted_messages_exist_in_source():
    tables = re.findall(
        r"^\| Message \|.*?\n\n", read_prose(ROOT / "docs/monitoring.md") + "\n", re.DOTALL | re.MULTILINE
    )
    messages = re.findall(r"^\| `([^`]+)`", "".join(tables), re.MULTILINE)
    source = collect_source_strings()

    assert messages
    assert [text for text in messages if not all(part.strip() in source for part in text.split("…"))] == []


def test_operator_page_lists_every_argument_and_marks_template_fields():
    table = read_prose(ROOT / "docs/operator.md").split("## Arguments")[1].split("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` (★?)", table, re.MULTILINE))
    parameters = inspect.signature(SaiStructuredTaskOperator.__init__).parameters

    assert documented.keys() == parameters.keys() - {"self", "kwargs"}
    assert {name for name, star in documented.items() if star} == set(
        SaiStructuredTaskOperator.template_fields
    )


def test_hook_page_lists_every_method():
    methods = {name[1:] for name in vars(SaiHook) if name.startswith("a") and name[1:] in vars(SaiHook)}

    assert methods
    assert [name for name in methods if f"`{name}" not in read_prose(ROOT / "docs/hook.md")] == []
