"""Count the blocks of a download, compared with plain base64. Both execute in Node against ``sh``."""

import asyncio
import base64
import json
import logging
import random
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow.sdk import ObjectStoragePath

from airflow_provider_sai.client.client import ClientContext, SaiClient
from airflow_provider_sai.client.settings import ConnectionSettings
from airflow_provider_sai.downloads.copier import FileCopier
from airflow_provider_sai.downloads.lease import ControlLease
from airflow_provider_sai.downloads.paths import DownloadPolicy, assign_file_names
from airflow_provider_sai.downloads.storage import StorageDirectory
from airflow_provider_sai.testing import SaiEmulator
from benchmarks.report import Row
from benchmarks.testbed import create_testbed
from tests.downloads.local_machine import start_local_machine

CSV, PDF, SMALL_FILES = "A 20 MB CSV export", "A 20 MB PDF", "Fifty PDFs of 20 KB"
# The largest chunk whose base64 encoding fits in a block result of 256,000 bytes.
PLAIN_CHUNK_BYTES = 191_997


def count_blocks() -> Iterator[Row]:
    # A PDF's streams are compressed already, so random bytes are its worst case.
    random_bytes = random.Random(0).randbytes
    cases = {
        CSV: [_generate_csv(20_000_000)],
        "A 2 MB CSV export": [_generate_csv(2_000_000)],
        PDF: [random_bytes(20_000_000)],
        "A 2 MB PDF": [random_bytes(2_000_000)],
        SMALL_FILES: [random_bytes(20_000) for _ in range(50)],
    }
    with start_local_machine() as machine:
        for label, contents in cases.items():
            with TemporaryDirectory() as directory, SaiEmulator(rate_limits=False) as sai:
                machine.reset_state(Path(directory, "home"))
                sai.set_block_runner(machine.run_block)
                paths = [machine.home_directory / f"Downloads/{index}" for index in range(len(contents))]
                for path, content in zip(paths, contents, strict=True):
                    path.write_bytes(content)
                yield {"what": label} | asyncio.run(_compare_downloads(sai, paths, Path(directory, "copies")))


def measure_memory() -> Iterator[Row]:
    with create_testbed(latency=0) as testbed:
        for megabytes in (10, 100):
            testbed.server.add_random_file("~/Downloads/large", megabytes * 2**20)
            seconds, growth_bytes = testbed.call_in_subprocess("workloads.time_download", "~/Downloads/large")
            yield {"what": f"Download {megabytes} MB", "seconds": seconds, "mib_grown": growth_bytes / 2**20}


async def _compare_downloads(sai: SaiEmulator, paths: list[Path], output_directory: Path) -> Row:
    settings = ConnectionSettings.parse(host=sai.url, api_key=sai.api_key)
    lease = ControlLease(
        ClientContext("", SaiClient(lambda: asyncio.sleep(0, settings)), logging.getLogger()), "m1"
    )
    started_at, names = time.perf_counter(), assign_file_names(list(map(str, paths)))
    with FileCopier(
        lease,
        names,
        DownloadPolicy(),
        StorageDirectory(ObjectStoragePath(output_directory)),
        is_windows=False,
    ) as copier:
        while not copier.is_done:
            await copier.copy_next_block()
    block_count, lease_count = sai.count("block"), sai.count("open-control")
    plain_started_at = time.perf_counter()
    for path in paths:
        plain_content = await _download_as_base64(lease, path)
        if not plain_content == (output_directory / path.name).read_bytes() == path.read_bytes():
            raise RuntimeError(f"The downloads of {path.name} differ from each other or from the source.")
    return {
        "blocks": block_count,
        "plain_blocks": sai.count("block") - block_count,
        "leases": lease_count,
        "seconds": plain_started_at - started_at,
        "plain_seconds": time.perf_counter() - plain_started_at,
    }


async def _download_as_base64(lease: ControlLease, path: Path) -> bytes:
    content = b""
    while True:
        command = f"tail -c +{len(content) + 1} {path} | head -c {PLAIN_CHUNK_BYTES} | base64 -w0"
        response = await lease.run_block(f"(await machine.exec({json.dumps({'command': command})})).stdout")
        chunk = base64.b64decode(response.block.result)
        content += chunk
        if len(chunk) < PLAIN_CHUNK_BYTES:
            return content


def _generate_csv(size: int) -> bytes:
    """Generate a ledger export of ``size`` bytes: sequential ids, dates, 400 vendors and random amounts."""
    rng, rows, length = random.Random(0), [], 0
    vendors = ["".join(rng.choices("aeioulnrstdkmb", k=9)).title() + " Ltd" for _ in range(400)]
    states = ["paid", "paid", "paid", "open", "overdue", "disputed"]
    while length < size:
        net_cents, day = rng.randrange(500, 900_000), len(rows) // 800
        row = (
            f"INV-{len(rows):07},2026-{day // 28 % 12 + 1:02}-{day % 28 + 1:02},{rng.choice(vendors)},"
            f"PO-{rng.randrange(10**5):05},{net_cents / 100:.2f},EUR,{rng.choice(states)},Payables\r\n"
        )
        rows.append(row)
        length += len(row)
    return "".join(rows).encode()
