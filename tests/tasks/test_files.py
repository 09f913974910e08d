"""Files in a turn's output are copied to download_to, or the error reports that the turn succeeded."""

import hashlib
import math
import random
import re
import time
from pathlib import Path

import pytest
from airflow.sdk import DAG, task
from pydantic import BaseModel, Field

from airflow_provider_sai import (
    SaiFile,
    SaiInvalidRequestError,
    SaiSession,
    SaiStructuredTaskOperator,
    SaiTurnSensor,
)
from airflow_provider_sai.downloads.storage import StorageDirectory
from airflow_provider_sai.testing import Machine
from tests.tasks.assertions import assert_error_contains
from tests.tasks.faults import is_submission

FILE_SCHEMA = {"type": "string", "format": "sai-file"}
SINGLE_FILE_SCHEMA = {"type": "object", "properties": {"pdf": FILE_SCHEMA}, "required": ["pdf"]}
REMOTE_PATH = "C:\\Users\\sai\\Downloads\\statement.pdf"
LARGE_CONTENT = random.Random(0).randbytes(1_500_000)


class LineItem(BaseModel):
    receipt: SaiFile | None = Field(description="The receipt.", alias="Receipt")


class Statement(BaseModel):
    note: str
    pdf: SaiFile
    lines: list[LineItem] = []
    by_month: dict[str, tuple[int, SaiFile]] = {}
    earlier: Statement | None = None


def read_file_url(url):
    return Path(url.removeprefix("file://")).read_bytes()


@pytest.fixture
def start_download(tmp_path):
    def start_task(simulated_airflow, content=b"%PDF", path=REMOTE_PATH, **arguments):
        simulated_airflow.sai.add_file(REMOTE_PATH, content)
        simulated_airflow.sai.script(when="Fetch", output={"pdf": path})
        return simulated_airflow.start_task(
            "Fetch it.", **{"output_schema": SINGLE_FILE_SCHEMA, "download_to": tmp_path} | arguments
        )

    return start_task


def call_before_block_request(simulated_airflow, request_number, action):
    def run_action(request, phase):
        is_before_block = (request.endpoint, phase) == ("block", "before")
        if is_before_block and simulated_airflow.sai.count("block") == request_number:
            action()

    simulated_airflow.sai.add_request_callback(run_action)


def assert_copied_once(simulated_airflow, task, content=LARGE_CONTENT):
    assert (task.state, read_file_url(task.output["pdf"]) == content) == ("success", True), task.errors
    directory = Path(task.output["pdf"].removeprefix("file://")).parent
    assert [file.name for file in directory.iterdir()] == ["statement.pdf"]
    assert sum("Fetch" in turn.message for turn in simulated_airflow.sai.turns) == 1
    assert simulated_airflow.database.list_keys("claims") == []


def test_nested_file_fields_become_urls_and_string_fields_are_unchanged(simulated_airflow, tmp_path):
    first_path, second_path, third_path = "~/Downloads/a.pdf", "~/Documents/A.pdf", "~/Desktop/c.csv"
    for path in (first_path, second_path, third_path):
        simulated_airflow.sai.add_file(path, path)
    lines = [{"Receipt": None}, {"Receipt": second_path}]
    simulated_airflow.sai.script(
        output={
            "note": first_path,
            "pdf": first_path,
            "lines": lines,
            "by_month": {"May": [5, third_path]},
            "earlier": {"note": "", "pdf": first_path},
        }
    )

    task = simulated_airflow.run_task(output_schema=Statement, download_to=str(tmp_path))

    [turn], output = simulated_airflow.sai.turns, task.output
    urls = [f"file://{tmp_path}/{turn.id}/{name}" for name in ("a.pdf", "A (2).pdf", "c.csv")]
    assert [output["pdf"], output["lines"][1]["Receipt"], output["by_month"]["May"][1]] == urls
    assert (output["note"], output["lines"][0], output["earlier"]["pdf"]) == (first_path, lines[0], urls[0])
    assert task.xcom["sai_turn"]["files"] == [
        {"url": url, "size": len(path), "sha256": hashlib.sha256(path.encode()).hexdigest()}
        for url, path in zip(urls, (first_path, second_path, third_path), strict=True)
    ]
    assert [read_file_url(url).decode() for url in urls] == [first_path, second_path, third_path]
    for endpoint in ("open-control", "block", "close-control"):
        assert simulated_airflow.sai.count(endpoint) == 1
    sent_schema = turn.options["output_schema"]["$defs"]["LineItem"]["properties"]["Receipt"]
    assert "sai-file" not in str(turn.options)
    assert sent_schema["description"] == "The receipt."
    assert "full path" in sent_schema["anyOf"][0]["description"]


@pytest.mark.parametrize(
    ("schema", "output", "expected_file_count"),
    [
        (FILE_SCHEMA, REMOTE_PATH, 1),
        ({"format": "SaiFile"}, REMOTE_PATH, 1),
        ({"type": "array", "items": FILE_SCHEMA}, [], 0),
        (
            {"$defs": {"f": FILE_SCHEMA}, "patternProperties": {"^f": {"$ref": "#/$defs/f"}}},
            {"f": REMOTE_PATH, "g": "text"},
            1,
        ),
        (
            {"oneOf": [SINGLE_FILE_SCHEMA | {"required": ["paid"]}, {"maxProperties": 1}]},
            {"pdf": "none was issued"},
            0,
        ),
        ({"if": {"required": ["paid"]}, "then": SINGLE_FILE_SCHEMA}, {"paid": True, "pdf": REMOTE_PATH}, 1),
    ],
)
def test_dict_schema_downloads_files_only_in_matching_branch(
    deferred_airflow, tmp_path, schema, output, expected_file_count
):
    deferred_airflow.sai.add_file(REMOTE_PATH, b"x")
    deferred_airflow.sai.script(output=output)
    task = deferred_airflow.run_task(output_schema=schema, download_to=tmp_path)
    assert task.state == "success"
    assert str(task.output).count("file://") == expected_file_count
    assert "Users" not in str(task.output)
    assert deferred_airflow.sai.count("open-control") == expected_file_count


def test_generated_sample_output_references_existing_file(deferred_airflow, tmp_path):
    assert b"sample" in read_file_url(
        deferred_airflow.run_task(output_schema=SINGLE_FILE_SCHEMA, download_to=tmp_path).output["pdf"]
    )


def test_invalid_download_arguments_are_rejected_at_parse_time():
    with DAG("parsing"):
        partial = SaiStructuredTaskOperator.partial
        for build_operator in (
            lambda: SaiStructuredTaskOperator(task_id="a", message="Go.", output_schema=Statement),
            lambda: partial(task_id="b", output_schema=SINGLE_FILE_SCHEMA).expand(message=["Go."]),
            lambda: task.sai(lambda: "Go.", task_id="c", output_schema=SINGLE_FILE_SCHEMA)(),
            lambda: task.sai(lambda row: "Go.", task_id="d", output_schema=SINGLE_FILE_SCHEMA).expand(
                row=[1]
            ),
        ):
            with pytest.raises(SaiInvalidRequestError, match=r"SaiFile.*download_to|download_to.*SaiFile"):
                build_operator()
        partial(task_id="e", message="Go.", output_schema=SINGLE_FILE_SCHEMA).expand(download_to=["a", "b"])
        with pytest.raises(SaiInvalidRequestError, match=r"SaiHook\.download"):
            SaiTurnSensor(task_id="f", turn_id="t", output_schema=SINGLE_FILE_SCHEMA)
        for invalid_arguments in (
            {"max_download_size": "big"},
            {"download_from": []},
            {"output_schema": {"not": FILE_SCHEMA}},
        ):
            with pytest.raises(SaiInvalidRequestError, match=next(iter(invalid_arguments))):
                SaiStructuredTaskOperator(
                    task_id=next(iter(invalid_arguments)), message="Go.", **invalid_arguments
                )


@pytest.mark.parametrize(
    ("emulator_options", "download_to", "expected_message"),
    [
        ({"plan": "free"}, "out", "free plan"),
        ({"machines": [Machine("m1", os="android")]}, "out", "android"),
        ({}, "a file/out", "download_to"),
    ],
)
def test_unsupported_download_is_rejected_before_submission(
    simulate, start_download, tmp_path, emulator_options, download_to, expected_message
):
    (tmp_path / "a file").touch()
    simulated_airflow = simulate(**emulator_options)
    task = start_download(simulated_airflow, download_to=tmp_path / download_to)
    simulated_airflow.wait_for_tasks()
    assert_error_contains(task, expected_message)
    assert task.xcom["sai_turn"]["status"] == "not_sent"
    assert simulated_airflow.sai.turns == []
    assert simulated_airflow.sai.count("close-control") == 0
    assert simulated_airflow.database.list_keys("claims") == []


@pytest.mark.parametrize(
    ("path", "arguments", "expected_pattern"),
    [
        ("~/Downloads/none.pdf", {}, "does not exist"),
        ("", {}, "does not exist"),
        ("~/Downloads", {}, "is a directory"),
        (REMOTE_PATH, {"download_from": "D:/exports"}, "outside.*download_from"),
        ("\\\\other-host\\share\\a.pdf", {}, "outside.*download_from"),
        (REMOTE_PATH, {"max_download_size": "1 kB"}, "1001 bytes.*max_download_size"),
        ("~/Downloads/" + "x" * 2000, {}, "too long"),
        (REMOTE_PATH, {"machine_id": "laptop"}, "has not enabled code execution"),
    ],
)
def test_unavailable_file_fails_task_and_keeps_output(
    simulate, start_download, path, arguments, expected_pattern
):
    simulated_airflow = simulate(
        machines=["m1", Machine("laptop", kind="own", allows_code=False)], extras={"machine_id": "m1"}
    )
    task = start_download(simulated_airflow, bytes(1001), path, retries=2, safe_to_repeat=True, **arguments)
    simulated_airflow.wait_for_tasks()
    summary = task.xcom["sai_turn"]
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("failed", 1, 1)
    assert re.search(expected_pattern, str(task.error))
    assert_error_contains(task, "succeeded", "not run it again")
    assert (summary["reason"], summary["output"]) == ("download_failed", {"pdf": path})
    assert simulated_airflow.sai.count("close-control") >= simulated_airflow.sai.count("open-control", 201)
    assert simulated_airflow.database.list_keys("claims") == []


def test_machine_stays_locked_until_retry_of_killed_worker_downloads_files(simulated_airflow, start_download):
    task = start_download(simulated_airflow, LARGE_CONTENT, retries=1, retry_delay=900)
    next_task = simulated_airflow.start_task()
    call_before_block_request(simulated_airflow, 3, task.kill_worker)
    simulated_airflow.wait_for_tasks()
    assert_copied_once(simulated_airflow, task)
    last_block_at = max(
        request.at for request in simulated_airflow.sai.requests if request.endpoint == "block"
    )
    assert next_task.state == "success"
    assert 0 < simulated_airflow.sai.turns[1].sent_at - last_block_at < 45


@pytest.mark.parametrize("is_machine_reused", [False, True])
def test_retry_after_lock_expiry_downloads_only_if_machine_was_not_reused(
    deferred_airflow, start_download, is_machine_reused
):
    task = start_download(deferred_airflow, LARGE_CONTENT, retries=2, retry_delay=10_000)
    next_task = is_machine_reused and deferred_airflow.start_task()
    call_before_block_request(deferred_airflow, 3, task.kill_worker)
    deferred_airflow.wait_for_tasks()
    if not is_machine_reused:
        return assert_copied_once(deferred_airflow, task)
    assert (next_task.state, task.try_number, deferred_airflow.sai.count("block")) == ("success", 2, 3)
    assert task.error.reason == "download_failed"
    return None


def test_task_cancelled_during_download_releases_lease_and_lock(simulated_airflow, start_download):
    task = start_download(simulated_airflow, LARGE_CONTENT)
    next_task = simulated_airflow.start_task()
    call_before_block_request(simulated_airflow, 3, lambda: task.mark_state("failed"))
    simulated_airflow.wait_until(lambda: next_task.is_finished, timeout=160)
    assert (next_task.state, simulated_airflow.sai.turns[1].sent_to_busy_machine) == ("success", False)


@pytest.mark.parametrize("rate_limits", [{"block": (3, 3600)}, {"lease": (1, 3600)}], ids=repr)
def test_rate_limited_download_defers_and_resumes_at_same_offset(simulate, start_download, rate_limits):
    simulated_airflow = simulate(rate_limits=rate_limits)
    task = start_download(simulated_airflow, LARGE_CONTENT)
    call_before_block_request(
        simulated_airflow, 3, lambda: "lease" in rate_limits and simulated_airflow.sai.lose_lease("m1")
    )
    started_at = time.time()
    simulated_airflow.wait_for_tasks()
    assert_copied_once(simulated_airflow, task)
    assert (time.time() - started_at > 3600, task.worker_seconds < 10, task.try_number) == (True, True, 1)
    assert simulated_airflow.sai.count("block", 200) == math.ceil(len(LARGE_CONTENT) * 4 / 3 / 245_000)
    assert task.xcom["sai_turn"]["working_seconds"] < 70


@pytest.mark.parametrize("kind", [503, "lost_answer", "truncated", "html", "reset"])
def test_download_recovers_from_transient_errors(simulated_airflow, start_download, kind):
    simulated_airflow.sai.fault("*", kind, rate=0.3)
    task = start_download(simulated_airflow, LARGE_CONTENT)
    simulated_airflow.wait_for_tasks()
    assert_copied_once(simulated_airflow, task)
    assert task.try_number == 1


def test_storage_error_leaves_no_partial_file_and_retry_copies_missing_files(
    deferred_airflow, tmp_path, mocker
):
    paths, write_file = [f"~/Downloads/{name}" for name in "ab"], StorageDirectory.write_file
    for path in paths:
        deferred_airflow.sai.add_file(path, path)
    deferred_airflow.sai.script(output=paths)
    task = deferred_airflow.start_task(
        output_schema={"type": "array", "items": FILE_SCHEMA}, download_to=tmp_path, retries=1
    )

    def write_file_or_fail(directory, name, content):
        if name == "b" and task.try_number == 1:
            deferred_airflow.sai.add_file(paths[0], None)
            content = mocker.Mock(read=mocker.Mock(side_effect=[b"half", OSError("No space left")]))
        write_file(directory, name, content)

    mocker.patch.object(StorageDirectory, "write_file", write_file_or_fail)
    deferred_airflow.wait_until(lambda: task.errors)
    assert ([file.name for file in tmp_path.glob("*/*")], "No space left" in str(task.error)) == (["a"], True)
    deferred_airflow.wait_for_tasks()
    assert [read_file_url(url).decode() for url in task.output] == paths


def test_replay_reuses_stored_files_without_downloading(simulated_airflow, start_download, tmp_path):
    first_task = start_download(simulated_airflow, b"September", idempotency_key="statement")
    simulated_airflow.wait_for_tasks()
    replay = start_download(simulated_airflow, b"October", idempotency_key="statement")
    simulated_airflow.wait_for_tasks()
    other_directory_replay = start_download(
        simulated_airflow, b"October", idempotency_key="statement", download_to=tmp_path / "other"
    )
    simulated_airflow.wait_for_tasks()
    assert (replay.output, read_file_url(replay.output["pdf"])) == (first_task.output, b"September")
    assert replay.xcom["sai_turn"]["files"] == first_task.xcom["sai_turn"]["files"]
    assert other_directory_replay.error.reason == "download_failed"
    assert simulated_airflow.sai.count("block") == 1
    assert "replay" in str(other_directory_replay.error).replace(str(tmp_path), "")


def test_replay_waits_for_download_of_original_run(simulate, start_download):
    simulated_airflow = simulate(machines=["m1", "m2"], rate_limits={"block": (4, 300)})
    tasks = [
        start_download(simulated_airflow, LARGE_CONTENT, idempotency_key="statement", machine_id=name)
        for name in ("m1", "m2")
    ]
    simulated_airflow.wait_for_tasks()
    assert_copied_once(simulated_airflow, tasks[1])
    assert tasks[0].output == tasks[1].output
    assert tasks[1].log.find_lines("still copying")


def test_secret_in_file_name_is_redacted_from_storage_and_log(deferred_airflow, tmp_path):
    deferred_airflow.sai.add_file(path := "~/Downloads/fig-Tree-77.pdf", b"x")
    deferred_airflow.sai.script(output={"pdf": path})
    arguments = {
        "secret_inputs": {"phrase": "fig-Tree-77"},
        "output_schema": SINGLE_FILE_SCHEMA,
        "download_to": tmp_path,
    }
    task = deferred_airflow.run_task("Use {{phrase}}.", **arguments)
    assert read_file_url(task.output["pdf"]) == b"x"
    assert "fig-Tree" not in str(
        [task.output, task.xcom, task.log, task.persisted_values, list(tmp_path.rglob("*"))]
    )


def test_long_download_logs_progress(simulate, start_download):
    simulated_airflow = simulate(latency=3)
    task = start_download(simulated_airflow, LARGE_CONTENT)
    simulated_airflow.wait_for_tasks()
    progress_line = task.log.find_lines("statement.pdf", " 0.", "1.5 MB")[0]
    [summary_line] = task.log.find_lines("1,500,000 bytes", "file://")
    file_count = re.compile(r"[ =]1\b(?![.,]\d)")
    assert file_count.search(progress_line)
    assert file_count.search(summary_line)


def test_stale_machine_status_does_not_prevent_download(deferred_airflow, start_download):
    deferred_airflow.run_task()
    stale_statuses = {
        key: deferred_airflow.variables[key] for key in deferred_airflow.database.list_keys("computers")
    }
    task = start_download(deferred_airflow, LARGE_CONTENT)
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.variables.update(stale_statuses)
    deferred_airflow.wait_for_tasks()
    assert_copied_once(deferred_airflow, task)


@pytest.mark.parametrize("is_in_session", [False, True])
def test_keyed_task_killed_during_submission_downloads_files_on_retry(
    deferred_airflow, start_download, is_in_session
):
    arguments = {"idempotency_key": "statement", "retries": 1, "retry_delay": 600}
    if is_in_session:
        session = SaiSession("portal", idle_timeout=3600, dag=deferred_airflow.dag)
        deferred_airflow.start_prebuilt_task(session.children["portal.hold"])
        deferred_airflow.wait_for_tasks()
        arguments["task_group"] = session
    task = start_download(deferred_airflow, LARGE_CONTENT, **arguments)
    next_task = deferred_airflow.start_task()
    deferred_airflow.sai.add_request_callback(
        lambda request, phase: is_submission(request) and task.try_number == 1 and task.kill_worker()
    )
    deferred_airflow.wait_for_tasks()
    assert task.try_number == 2
    assert read_file_url(task.output["pdf"]) == LARGE_CONTENT
    assert next_task.state == "success"
