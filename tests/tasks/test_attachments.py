"""Attachments are validated, templated and uploaded once per unit of work."""

import pytest
from airflow.sdk import ObjectStoragePath, literal

from airflow_provider_sai.testing import Readings


@pytest.mark.parametrize("name", ["März #1 (100%)?.pdf", "{{ x }}\n'\".txt", "請求書.csv"])
def test_file_name_is_uploaded_unchanged(deferred_airflow, tmp_path, name):
    (tmp_path / name).write_bytes(b"content")
    assert deferred_airflow.run_task(attachments=literal([str(tmp_path / name)])).state == "success"
    (upload,) = deferred_airflow.sai.uploads
    assert (upload.name, upload.content) == (name, b"content")
    assert [attachment["fileId"] for attachment in deferred_airflow.sai.turns[0].attachments] == [
        upload.file_id
    ]


def test_local_and_object_storage_paths_are_templated(deferred_airflow, tmp_path):
    (tmp_path / "2027-01-01.pdf").write_text("local")
    (tmp_path / "2027-01-01.csv").write_text("remote")
    deferred_airflow.run_task(
        attachments=[f"{tmp_path}/{{{{ ds }}}}.pdf", ObjectStoragePath(f"file://{tmp_path}/{{{{ ds }}}}.csv")]
    )
    assert [upload.content for upload in deferred_airflow.sai.uploads] == [b"local", b"remote"]


def test_file_is_uploaded_once_across_retries_and_again_after_clear(simulate_each_mode, tmp_path):
    simulated_airflow = simulate_each_mode(readings=Readings(busy_machine="conflict"))
    (tmp_path / "invoice.pdf").write_text("invoice")
    simulated_airflow.sai.fault("message", 409, times=2, body={"error": "The agent could not take it."})
    simulated_airflow.sai.script(fail="machine_unavailable")
    task = simulated_airflow.run_task(attachments=tmp_path / "invoice.pdf", retries=1)
    assert task.state == "success"
    assert len(simulated_airflow.sai.uploads) == 1
    assert [len(turn.attachments) for turn in simulated_airflow.sai.turns] == [1, 1]
    task.clear()
    simulated_airflow.wait_for_tasks()
    assert len(simulated_airflow.sai.uploads) == 2


@pytest.mark.parametrize(
    ("size", "expected_message"), [(None, "not a file"), (0, "empty"), (25 * 2**20 + 1, "25 MB")]
)
def test_invalid_file_is_rejected_before_any_request(simulated_airflow, tmp_path, size, expected_message):
    (tmp_path / "valid.pdf").write_text("valid")
    if size is not None:
        with (tmp_path / "rejected.pdf").open("wb") as file:
            file.truncate(size)
    task = simulated_airflow.run_task(
        attachments=[tmp_path / "valid.pdf", tmp_path / "rejected.pdf"], retries=2
    )
    assert (task.state, task.try_number, simulated_airflow.sai.count()) == ("failed", 1, 0)
    assert task.error.reason == "invalid_request"
    assert "rejected.pdf" in str(task.error)
    assert expected_message in str(task.error)


@pytest.mark.parametrize(
    ("status", "code", "expected_state"),
    [
        (402, "storage_balance_insufficient", "failed"),
        (409, "storage_quota_exceeded", "failed"),
        (503, "storage_balance_unavailable", "success"),
    ],
)
def test_only_transient_storage_errors_are_retried(simulated_airflow, tmp_path, status, code, expected_state):
    (tmp_path / "a.pdf").write_text("a")
    simulated_airflow.sai.fault("upload", status, seconds=600, body={"error": code})
    task = simulated_airflow.run_task(attachments=tmp_path / "a.pdf", retries=2)
    assert (task.state, task.try_number) == (expected_state, 1)
