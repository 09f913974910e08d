"""``SaiHook.download`` inside and outside a task, and an S3 bucket as the destination."""

import hashlib
import json
import random
import threading
from unittest import mock

import pytest
from airflow.sdk import DAG, ObjectStoragePath, task
from airflow.sdk.io import attach

from airflow_provider_sai import SaiDownloadError, SaiHook, SaiSession, SaiStructuredTaskOperator
from airflow_provider_sai.coordination.lock_manager import LockManager
from airflow_provider_sai.downloads.copier import FileCopier
from tests.dag_runs.helpers import list_lock_keys
from tests.e2e.harness import servers, wait_until

pytestmark = pytest.mark.sai(turn_duration=0)

SOURCE_PATH = "D:\\exports\\ledger [2026].csv"


@pytest.mark.parametrize(
    ("destination_suffix", "expected_path"),
    [("", "ledger [2026].csv"), ("/new/", "new/ledger [2026].csv"), ("/a/b.csv", "a/b.csv")],
)
def test_task_downloads_file_while_holding_machine_lock(
    sai, run_dag, tmp_path, destination_suffix, expected_path
):
    sai.add_file(SOURCE_PATH, "a,b\n")
    lock_counts = []
    sai.add_request_callback(
        lambda request, phase: request.endpoint == "block" and lock_counts.append(len(list_lock_keys()))
    )
    with DAG("download") as dag:
        task(
            lambda: SaiHook().download("m1", SOURCE_PATH, f"{tmp_path}{destination_suffix}").model_dump(),
            task_id="download",
        )()

    copied_file = run_dag(dag)["download"].output

    assert copied_file == {
        "url": f"file://{tmp_path}/{expected_path}",
        "size": 4,
        "sha256": hashlib.sha256(b"a,b\n").hexdigest(),
    }
    assert ((tmp_path / expected_path).read_text(), lock_counts, list_lock_keys()) == ("a,b\n", [1, 1], [])
    assert sai.count("close-control") == 1


def test_python_task_in_session_downloads_under_session_lock(sai, run_dag, tmp_path):
    sai.add_file(SOURCE_PATH, "a,b\n")
    with DAG("session_download") as dag, SaiSession("s"):
        export, sign_out = (
            SaiStructuredTaskOperator(task_id=name, message=name) for name in ("export", "sign_out")
        )
        (
            export
            >> task(
                lambda: SaiHook().download("m1", SOURCE_PATH, tmp_path, timeout=20).size, task_id="download"
            )()
            >> sign_out
        )

    run = run_dag(dag)

    assert (run.state, run["s.download"].output, list_lock_keys()) == ("success", 4, [])


def test_retry_of_crashed_download_reacquires_orphaned_lock(sai, run_dag, tmp_path):
    sai.add_file(SOURCE_PATH, "a,b\n")

    def download_file(ti):
        if ti.try_number > 1:
            return SaiHook().download("m1", SOURCE_PATH, tmp_path, timeout=20).size
        # Simulate a killed process, which does not release its lock.
        with (
            mock.patch.object(LockManager, "release"),
            mock.patch.object(FileCopier, "copy_next_block", side_effect=OSError),
        ):
            return SaiHook().download("m1", SOURCE_PATH, tmp_path)

    with DAG("crashed_download") as dag:
        task(download_file, retries=1)()

    result = run_dag(dag)["download_file"]
    assert (result.tries, result.output, list_lock_keys()) == (2, 4, [])


def test_concurrent_downloads_outside_task_are_serialized_with_separate_leases(sai, run_dag, tmp_path):
    sai.add_file(SOURCE_PATH, content := random.Random(0).randbytes(600_000))
    threads = [
        threading.Thread(target=SaiHook().download, args=["m1", SOURCE_PATH, tmp_path / name])
        for name in "ab"
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: not any(thread.is_alive() for thread in threads), "both downloads")

    endpoints = [request.endpoint for request in sai.requests if "control" in request.path]
    assert endpoints == ["open-control", *["block"] * 4, "close-control"] * 2
    assert [(tmp_path / name).read_bytes() == content for name in "ab"] == [True, True]


@pytest.mark.parametrize(
    ("path", "expected_message"), [("C:/none.txt", "does not exist"), (SOURCE_PATH, "4 bytes")]
)
def test_failed_download_reports_cause_and_releases_lock(sai, run_dag, tmp_path, path, expected_message):
    sai.add_file(SOURCE_PATH, "a,b\n")
    with pytest.raises(SaiDownloadError, match=expected_message):
        SaiHook().download("m1", path, tmp_path / "out", max_size=3)
    assert (list_lock_keys(), sai.count("close-control"), (tmp_path / "out").exists()) == ([], 1, False)


@pytest.mark.slow
def test_files_and_archive_are_written_to_s3(sai, run_dag):
    from s3fs import S3FileSystem

    files = {
        "large.pdf": random.Random(0).randbytes(11_000_000),
        "März [1] 100% #2?.csv": b"a,b",
        "empty": b"",
    }
    for name, content in files.items():
        sai.add_file(f"~/Downloads/{name}", content)
    sai.script(output=[f"~/Downloads/{name}" for name in files], steps=3)
    with servers.run_s3() as options:
        attach("s3", "loopback", fs=(bucket := S3FileSystem(**options)))
        with DAG("bucket") as dag:
            fetch = SaiStructuredTaskOperator(
                task_id="fetch",
                message="Download the statements.",
                output_schema={"type": "array", "items": {"type": "string", "format": "sai-file"}},
                download_to="s3://loopback@finance/statements/",
                trajectory_path="s3://loopback@finance/archive",
            )

            @task
            def hash_files(urls):
                return [hashlib.sha256(ObjectStoragePath(url).read_bytes()).hexdigest() for url in urls]

            hash_files(fetch.output)

        run, turn_id = run_dag(dag), sai.turns[0].id

        assert run["hash_files"].output == [
            hashlib.sha256(content).hexdigest() for content in files.values()
        ], run.errors
        assert run["fetch"].output[0] == f"s3://loopback@finance/statements/{turn_id}/large.pdf"
        bucket.invalidate_cache()
        assert len(bucket.find("finance/statements")) == 3
        assert len(bucket.find(f"finance/archive/{turn_id}/screenshots")) >= 3
        summary = json.loads(bucket.cat(f"finance/archive/{turn_id}/turn.json"))["summary"]
        assert [file["size"] for file in summary["files"]] == list(map(len, files.values()))
