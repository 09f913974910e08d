"""The archive that is written under ``trajectory_path``."""

import asyncio
import json
import math

import pytest
from airflow.sdk import ObjectStoragePath

from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.plugins.archive import MAX_CONCURRENT_SCREENSHOTS, write_archive
from airflow_provider_sai.testing import Step
from tests.plugins.parsed_html import ParsedHtml
from tests.plugins.turns import FAILING_STEPS, build_summary, start_turn


def archive_turn(turn_id, root, masks=(), hook=None, turn_overrides=None, **summary):
    turn = SaiHook().get_turn(turn_id).model_copy(update=turn_overrides)
    coroutine = write_archive(
        hook or SaiHook(retry_for=0),
        turn,
        TurnSummary.model_validate(build_summary(turn_id, **summary)),
        TurnRedactor(turn, masks, "sapi_key"),
        ObjectStoragePath(root),
    )
    return ObjectStoragePath(asyncio.run(coroutine))


def read_json(directory, name):
    return json.loads((directory / name).read_text())


def list_screenshots(directory):
    return sorted(path.name for path in (directory / "screenshots").iterdir())


def read_text_files(directory):
    return "".join((directory / name).read_text() for name in ("turn.json", "steps.json", "index.html"))


def test_archive_of_failed_turn_contains_turn_steps_screenshots_and_page(sai, tmp_path):
    turn_id = start_turn(sai, steps=FAILING_STEPS, fail="agent_error", raw_answer="The filter is missing.")

    directory = archive_turn(turn_id, tmp_path / "missing" / "output directory")

    assert directory.path == str(tmp_path / "missing" / "output directory" / turn_id)
    turn_file, steps_file = read_json(directory, "turn.json"), read_json(directory, "steps.json")
    assert (turn_file["version"], steps_file["version"]) == (1, 1)
    assert turn_file["turn"]["raw_answer"] == "The filter is missing."
    assert turn_file["summary"]["archive"] == str(directory)
    assert [step["title"] for step in steps_file["steps"]][:5] == [step.title for step in FAILING_STEPS]
    for step in steps_file["steps"]:
        if step["index"] != 4:
            assert (directory / step["screenshot"]).read_bytes() == SaiHook().get_screenshot(
                turn_id, step["index"]
            )
    assert steps_file["steps"][4]["screenshot"] is None
    assert "agent_error" in ParsedHtml((directory / "index.html").read_text()).text


def test_object_store_is_supported_and_archive_url_omits_conn_id(sai):
    from airflow.sdk.io import attach
    from fsspec.implementations.memory import MemoryFileSystem

    attach("memory", conn_id="user:hunter2", fs=MemoryFileSystem())
    turn_id = start_turn(sai, steps=2)

    directory = archive_turn(turn_id, "memory://user:hunter2@bucket/turns")

    assert directory.conn_id is None
    assert str(directory).endswith(f"bucket/turns/{turn_id}")
    assert "hunter2" not in read_text_files(directory)
    assert len(list_screenshots(directory)) == 3
    assert turn_id in read_text_files(directory)


def test_turn_id_cannot_escape_root_or_collide(sai, tmp_path):
    turn_id = start_turn(sai, send_options={"record_trajectory": False})
    unsafe_ids = [
        "..",
        "../up",
        "/etc/x",
        "a/b",
        "a_b",
        "a\\b",
        "s3://x",
        "é" * 300,
        "x" * 300,
        "x" * 301,
        "a\0",
    ]

    for unsafe_id in unsafe_ids:
        archive_turn(turn_id, tmp_path / "root", turn_overrides={"turn_id": unsafe_id})

    assert [path.name for path in tmp_path.iterdir()] == ["root"]
    assert len(list(tmp_path.glob("root/*/index.html"))) == len(unsafe_ids)


def test_secrets_are_redacted_from_all_files(sai, tmp_path):
    secret = 'hun"ter<2>'
    turn_id = start_turn(
        sai,
        "Sign in with {{word}}.",
        send_options={"inputs": {"word": secret}},
        steps=[Step(secret, rationale=secret, code=f"type({json.dumps(secret)})", error=secret)],
        output={secret: [secret]},
    )

    text = read_text_files(archive_turn(turn_id, tmp_path, masks=["word"]))

    assert "hun" not in text
    assert 'type(\\"***\\")' in text


def test_numeric_secret_does_not_redact_step_index(sai, tmp_path):
    turn_id = start_turn(sai, "Enter {{pin}}.", send_options={"inputs": {"pin": 1}}, steps=2)

    directory = archive_turn(turn_id, tmp_path, masks=["pin"])

    assert read_json(directory, "turn.json")["turn"]["inputs"] == {"pin": "***"}
    assert list_screenshots(directory) == ["0000.jpg", "0001.jpg", "0002.jpg"]


def test_text_is_withheld_if_secret_cannot_be_located(sai, tmp_path):
    turn_id = start_turn(sai, "Type hunter2.", steps=[Step("hunter2", error="hunter2")], output="hunter2")

    directory = archive_turn(turn_id, tmp_path, masks=["not_echoed"])

    assert "hunter2" not in read_text_files(directory)
    assert "withheld" in read_json(directory, "turn.json")["notices"][0]
    assert read_json(directory, "steps.json")["steps"][0]["error"]


def test_failed_screenshot_request_omits_only_that_screenshot(sai, tmp_path):
    turn_id = start_turn(sai, steps=30)
    sai.fault("screenshot", 500)

    directory = archive_turn(turn_id, tmp_path)

    screenshot_paths = [step["screenshot"] for step in read_json(directory, "steps.json")["steps"]]
    assert sorted(name.removeprefix("screenshots/") for name in screenshot_paths if name) == list_screenshots(
        directory
    )
    assert len(list_screenshots(directory)) == 30
    assert "1 of 31 screenshots" in (directory / "index.html").read_text()


def test_outage_stops_remaining_screenshot_requests(sai, tmp_path):
    turn_id = start_turn(sai, steps=200)
    sai.fault("screenshot", 503, times=None)

    directory = archive_turn(turn_id, tmp_path)

    assert sai.count("screenshot") < 2 * MAX_CONCURRENT_SCREENSHOTS
    assert len(read_json(directory, "steps.json")["steps"]) == 201


def test_turn_is_archived_if_trajectory_request_fails(sai, tmp_path):
    turn_id = start_turn(sai, steps=2, output="42")
    sai.fault("trajectory", 500)

    directory = archive_turn(turn_id, tmp_path)

    assert read_json(directory, "turn.json")["turn"]["output"] == "42"
    assert read_json(directory, "steps.json")["steps"] is None
    text = ParsedHtml((directory / "index.html").read_text()).text
    [notice] = read_json(directory, "turn.json")["notices"]
    assert "steps" in notice
    assert notice in text
    assert "Nothing was recorded" not in text


def test_screenshots_are_fetched_concurrently_with_bounded_buffer(sai, tmp_path):
    turn_id, buffered_counts = start_turn(sai, steps=3 * MAX_CONCURRENT_SCREENSHOTS), []

    class CountingHook(SaiHook):
        async def aget_screenshot(self, turn_id, index):
            buffered_counts.append(len(buffered_counts) + 1 - len(list(tmp_path.rglob("*.jpg"))))
            return await super().aget_screenshot(turn_id, index)

    archive_turn(turn_id, tmp_path, hook=CountingHook())

    assert max(buffered_counts) == MAX_CONCURRENT_SCREENSHOTS


def test_storage_error_is_propagated(sai, tmp_path):
    turn_id = start_turn(sai, steps=2)
    (tmp_path / turn_id / "screenshots" / "0001.jpg").mkdir(parents=True)

    with pytest.raises(IsADirectoryError):
        archive_turn(turn_id, tmp_path)


def test_replay_keeps_archive_of_original_run(sai, tmp_path):
    turn_id = start_turn(sai, steps=1)
    original_directory = archive_turn(
        turn_id, tmp_path, approvals=[{"title": "Pay", "outcome": "approved", "by": "admin"}]
    )

    assert archive_turn(turn_id, tmp_path, replayed=True) == original_directory
    assert read_json(original_directory, "turn.json")["summary"]["approvals"][0]["by"] == "admin"


def test_replay_completes_archive_written_before_turn_ended(sai, tmp_path):
    turn_id = start_turn(sai, duration=math.inf)
    archive_turn(turn_id, tmp_path, reason="contact_lost")
    sai.finish_turn(turn_id)

    directory = archive_turn(turn_id, tmp_path, replayed=True)

    assert read_json(directory, "turn.json")["turn"]["status"] == "succeeded"
