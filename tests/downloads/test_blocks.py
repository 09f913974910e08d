"""Download blocks and their scripts, executed locally. The emulator is only the transport."""

import asyncio
import base64
import hashlib
import logging
import math
import os
import random
import re
import shutil
import time

import pytest
from airflow.sdk import ObjectStoragePath
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from airflow_provider_sai import SaiHook
from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.downloads.copier import FileCopier
from airflow_provider_sai.downloads.lease import ControlLease
from airflow_provider_sai.downloads.paths import DownloadError, DownloadPolicy, assign_file_names
from airflow_provider_sai.downloads.storage import StorageDirectory
from tests.downloads.local_machine import start_local_machine

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("files")]

SHELL_INJECTION_NAMES = [
    "$(touch ran)`touch ran`;touch ran",
    "';touch ran;'",
    '";New-Item ran;"',
    "\u2019;New-Item ran;\u2019 & touch ran %PATH% $HOME",
    "-rf [a-z]* {1,2} ~ !! ^ @PATH@ $& 請求書 März  .pdf",
    "line\nend\n.txt",
]


@pytest.fixture(scope="module")
def local_machine():
    with start_local_machine() as machine:
        yield machine


class DownloadHarness:
    """Writes files on a ``LocalMachine`` and downloads them."""

    def __init__(self, sai, machine, system, output_directory):
        self.sai, self.machine, self.is_windows = sai, machine, system == "windows"
        self.output_directory = output_directory
        self.home_directory, self.change_times = machine.home_directory, []

    def write_file(self, path, content):
        (file := self.home_directory / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file

    def copy_files(self, *paths, after_block=lambda: None, **policy_arguments):
        """Download ``paths`` and return each file's content, read by URL as in a downstream task."""

        async def record_change_time(change_time):
            self.change_times.append(change_time)

        async def run_copier():
            lease = ControlLease(ClientContext("", SaiHook().client, logging.getLogger()), "m1")
            names = assign_file_names(list(map(str, paths)))
            output_directory = StorageDirectory(ObjectStoragePath(self.output_directory))
            with FileCopier(
                lease,
                names,
                DownloadPolicy(**policy_arguments),
                output_directory,
                is_windows=self.is_windows,
                validate_change_time=record_change_time,
            ) as copier:
                while not copier.is_done:
                    await copier.copy_next_block()
                    after_block()
                return [copier.copied_files[str(path)] for path in paths]

        files = asyncio.run(run_copier())
        contents = [ObjectStoragePath(file.url).read_bytes() for file in files]
        assert [(file.size, file.sha256) for file in files] == [
            (len(content), hashlib.sha256(content).hexdigest()) for content in contents
        ]
        return contents

    def get_download_error(self, path, **arguments):
        with pytest.raises(DownloadError) as exc_info:
            self.copy_files(path, **arguments)
        assert not list(self.output_directory.glob("*"))
        return exc_info.value


@pytest.fixture(params=["linux", "windows"])
def harness(request, sai, local_machine, tmp_path):
    local_machine.reset_state(tmp_path / "home")
    sai.set_block_runner(local_machine.run_block)
    return DownloadHarness(sai, local_machine, request.param, tmp_path / "copies")


def generate_random_bytes(size):
    return random.Random(size).randbytes(size)


def test_generated_files_are_copied_exactly_and_names_cannot_inject_commands(harness):
    characters = st.characters(codec="utf-8", exclude_characters="/\\\0") | st.sampled_from("'\"`$%&;|()[] ")
    names = st.text(characters, min_size=1, max_size=40).map(lambda name: f"{name}.x") | st.sampled_from(
        SHELL_INJECTION_NAMES
    )

    @seed(14)
    @settings(
        max_examples=5 if harness.is_windows else 40,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @example({name: name.encode() for name in SHELL_INJECTION_NAMES})
    @given(st.dictionaries(names, st.binary(max_size=2000), min_size=1, max_size=3))
    def check_files(files):
        paths = [harness.write_file(f"Downloads/{name}", content) for name, content in files.items()]
        assert harness.copy_files(*paths) == list(files.values())

    check_files()
    assert not list(harness.home_directory.parent.rglob("ran"))
    if harness.is_windows:
        assert max(map(len, harness.machine.commands)) <= 8191
        scripts = [
            base64.b64decode(command.split()[-1]).decode("utf-16-le") for command in harness.machine.commands
        ]
    else:
        scripts = harness.machine.commands
    # For any file name, the commands differ only in one base64 token and in numbers.
    without_paths = [re.sub(r"""(decode_path "|=f\d ')[\w+/=]+""", "", script) for script in scripts]
    assert len({re.sub(r"\d+", "0", script) for script in without_paths}) == 1


def test_path_variants_are_resolved_and_duplicate_names_are_numbered(harness):
    harness.write_file("Downloads/a.pdf", b"first")
    harness.write_file("Documents/deep/A.pdf", b"")
    (harness.home_directory / "Downloads/link.pdf").symlink_to("../Documents/deep/A.pdf")
    paths = [
        "~/Downloads/a.pdf",
        "~\\Documents\\deep\\A.pdf",
        f'"{harness.home_directory}/Documents/../Downloads/a.pdf"\n',
    ]

    assert harness.copy_files(*paths, "Downloads/link.pdf") == [b"first", b"", b"first", b""]
    assert sorted(file.name for file in harness.output_directory.iterdir()) == [
        "A (2).pdf",
        "a (3).pdf",
        "a.pdf",
        "link.pdf",
    ]


def test_disallowed_paths_are_rejected(harness):
    secret_file = harness.write_file(".ssh/id", b"secret")
    harness.write_file("Downloads2/sibling", b"secret")
    harness.write_file("Downloads/large", b"12345")
    symlinks = {"link": secret_file, "chain": "link", "directory_link": "../.ssh", "loop": "loop"}
    for name, target in symlinks.items():
        (harness.home_directory / "Downloads" / name).symlink_to(target)

    for path in ("../.ssh/id", "link", "chain", "directory_link/id", "../Downloads2/sibling"):
        assert harness.get_download_error(f"~/Downloads/{path}").reason == "outside", path
    assert harness.get_download_error("~/Downloads/large", directories=["~/Documents"]).reason == "outside"
    for name in ("none", "loop"):
        assert harness.get_download_error(f"~/Downloads/{name}").reason == "missing", name
    assert harness.get_download_error("~/Downloads/").reason == "not_file"
    size_error = harness.get_download_error("~/Downloads/large", max_size=4)
    assert (size_error.reason, "5 bytes" in str(size_error)) == ("too_large", True)
    assert (
        harness.copy_files("~/Downloads/directory_link/id", directories=["~/Downloads/directory_link/"])
        == harness.copy_files(secret_file, directories=[])
        == [b"secret"]
    )


@pytest.mark.parametrize("harness", ["linux"], indirect=True)
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_named_pipe_is_rejected_without_blocking(harness, shell):
    harness.machine.shell = shell
    os.mkfifo(harness.home_directory / "Downloads/pipe")
    assert harness.get_download_error("~/Downloads/pipe").reason == "not_file"


def test_file_with_varying_compression_ratio_uses_few_blocks(harness):
    content = (
        generate_random_bytes(400_000)
        + bytes(9_000_000)
        + generate_random_bytes(300_000)
        + b"a,b,c\n" * 50_000
    )

    assert harness.copy_files(harness.write_file("Downloads/mixed", content)) == [content]
    assert harness.sai.count("block") <= 5


@pytest.mark.parametrize("modification", ["append", "overwrite", "symlink"])
def test_file_modified_during_copy_is_discarded(harness, modification):
    content = generate_random_bytes(300_000)
    file = harness.write_file("Downloads/a", content)

    def modify_file():
        file.unlink()
        if modification == "symlink":
            file.symlink_to(harness.write_file("secret", content))
        else:
            file.write_bytes(content + b"more" if modification == "append" else b"new" + content[3:])

    expected_reason = "outside" if modification == "symlink" else "changed"
    assert harness.get_download_error(file, after_block=modify_file).reason == expected_reason


def test_change_time_bounds_last_write_despite_airflow_clock_skew(harness, monkeypatch):
    names = ("unchanged", "rewritten", "replaced_by_link", "replaced_by_copy")
    files = [harness.write_file(f"Downloads/{name}", b"Acme") for name in names]
    source, get_machine_time = harness.write_file("Downloads/source", b"Globex"), time.time
    monkeypatch.setattr("time.time", lambda: get_machine_time() + 86_400)
    created_by = time.time()
    time.sleep(2.5)  # Above the resolution of read.sh.
    replaced_from = time.time() - 0.05  # File systems use a coarse clock.
    files[1].write_bytes(b"Globex")
    for file in files[2:]:
        file.unlink()
    files[2].symlink_to(source)
    shutil.copy2(source, files[3])
    replaced_by = time.time()

    # PowerShell on Linux has no creation time, which is the only evidence of the copy.
    harness.copy_files(*(files[:3] if harness.is_windows else files))

    unchanged, *replaced = harness.change_times
    assert unchanged.earliest <= created_by
    assert {
        change_time.earliest <= replaced_by and replaced_from <= change_time.latest
        for change_time in replaced
    } == {True}


@pytest.mark.parametrize("harness", ["windows"], indirect=True)
def test_future_timestamp_gives_no_lower_bound(harness):
    file = harness.write_file("Downloads/a", b"Acme")
    os.utime(file, (0, time.time() + 3600))
    harness.copy_files(file)
    assert [change_time.earliest for change_time in harness.change_times] == [-math.inf]


def test_copy_recovers_from_truncated_output_and_lost_lease(harness):
    content = generate_random_bytes(200_000)
    file, run_block = harness.write_file("Downloads/a", content), harness.machine.run_block
    harness.machine.max_output_length = 65_536

    def run_and_truncate_block(machine_id, code):
        block = run_block(machine_id, code)
        return block if len(text := str(block)) < 150_000 else {"result": text[:150_000]}

    def lose_lease_after_second_block():
        if harness.sai.count("block") == 2:
            harness.sai.lose_lease("m1")

    harness.sai.set_block_runner(run_and_truncate_block)
    assert harness.copy_files(file, after_block=lose_lease_after_second_block) == [content]
    assert (harness.sai.count("block", 410), harness.sai.count("open-control", 201)) == (1, 2)
