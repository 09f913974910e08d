"""The tab checks XComs against the turn history. ``tests/e2e/test_edited_xcoms.py`` edits real ones."""

import pytest
from fastapi.testclient import TestClient

from airflow_provider_sai._airflow import audit_log
from airflow_provider_sai.coordination.history import TurnHistoryEntry, compute_masks_digest
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.plugins import task_tab
from airflow_provider_sai.plugins.plugin import get_app
from tests.plugins.parsed_html import ParsedHtml
from tests.plugins.task_tab_stubs import TAB_PATH, stub_task_tries
from tests.plugins.turns import build_xcoms, start_turn

SECRET_LOCATIONS = ["code"]
REDACTED, WITHHELD, REJECTED = "Answer for ***", "are withheld", "does not confirm"


@pytest.mark.parametrize(
    ("history", "edited_field", "is_edit_logged", "expected"),
    [
        ("with digest", None, False, REDACTED),
        ("with digest", None, True, REDACTED),
        ("with digest", "conn_id", True, REDACTED),
        ("with digest", "masks", False, WITHHELD),
        ("with digest", "turn_id", False, REJECTED),
        ("without digest", None, False, REDACTED),
        ("without digest", "masks", True, WITHHELD),
        ("without digest", "turn_id", True, REJECTED),
        (None, None, False, REDACTED),
        (None, "conn_id", True, REJECTED),
        (None, "masks", True, REJECTED),
        (None, "turn_id", True, REJECTED),
    ],
)
def test_tab_reads_only_verified_turn(sai, history, edited_field, is_edit_logged, expected):
    own_turn_id, other_turn_id = (
        start_turn(sai, "Use {{code}}.", send_options={"inputs": {"code": code}}, output=f"Answer for {code}")
        for code in ("own-canary", "other-canary")
    )
    task = TaskRef(dag_id="invoices", run_id="run-1", task_id="list")
    entry = TurnHistoryEntry(
        turn_id=own_turn_id, task=task, conn_id="sai_default", try_number=1, started_at=0
    )
    entry.masks_digest = compute_masks_digest(SECRET_LOCATIONS) if history == "with digest" else None
    xcoms = build_xcoms(
        other_turn_id if edited_field == "turn_id" else own_turn_id,
        [] if edited_field == "masks" else SECRET_LOCATIONS,
    )
    if edited_field == "conn_id":
        xcoms["sai_source"]["conn_id"] = "other_account"

    with stub_task_tries() as tries, TestClient(get_app()) as client:
        tries[1] = ("success", xcoms)
        task_tab._list_task_turns.return_value = [entry] if history else []
        audit_log.are_xcoms_unedited.return_value = not is_edit_logged
        text = ParsedHtml(client.get(TAB_PATH).text).text

    assert (expected in text, "canary" in text, "other_account" in text) == (True, False, False)
    assert (sai.count("turn") == 0) == (expected == REJECTED)
