"""A user who edits XComs through the REST API can't make the Sai tab show another turn, or a secret."""

import html
import re

import pytest

from tests.e2e import messages

pytestmark = [pytest.mark.concurrent, pytest.mark.long]


def read_tab(stack, task):
    """Return the tab's HTML, and the HTTP status of its first screenshot."""
    page = stack.api.http.get(task.tab_path).raise_for_status().text
    query = html.unescape(re.search(' data-query="(.*?)"', page)[1])
    return page, stack.api.http.get(f"{task.tab_path}screenshots/0000.jpg{query}").status_code


def test_tab_shows_only_its_own_turn_and_no_secret_after_xcoms_are_edited(stack):
    runs = []
    for output in ("First output", "Second output"):
        machine_id = stack.add_machine()
        stack.emulator.script(f"Sign in on {machine_id}", steps=2, output=f"{output} for tab-canary")
        runs.append(stack.trigger_dag("edited_xcoms", machine_id=machine_id))
    run, other_run = (run.wait_for_state("success") for run in runs)
    other_xcoms = other_run.get_task("send").get_xcoms()

    for task in map(run.get_task, ("send", "replay", "sensor")):
        page, status = read_tab(stack, task)
        assert ("First output for ***" in page, "tab-canary" in page, status) == (True, False, 200)

        stack.api.patch(f"{task.path}/xcomEntries/sai_source", value={"conn_id": "sai_default", "masks": []})
        assert "tab-canary" not in read_tab(stack, task)[0]

        for key in ("sai_turn_id", "sai_turn"):
            stack.api.patch(f"{task.path}/xcomEntries/{key}", value=other_xcoms[key])
        page, status = read_tab(stack, task)
        assert ("Second output" in page, messages.TAB_TURN_UNVERIFIED in page, status) == (False, True, 404)
