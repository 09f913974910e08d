"""Validation of source paths, and the names of downloaded files."""

import pytest

from airflow_provider_sai.downloads.blocks import validate_remote_path
from airflow_provider_sai.downloads.paths import (
    RESERVED_NAMES,
    DownloadError,
    DownloadPolicy,
    assign_file_names,
    normalize_remote_path,
)


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [
        ('"C:\\Users\\a b\\May.pdf"', "May.pdf"),
        ("~/a/..", "file"),
        ("~/a/", "file"),
        ("~/Index.html", "Index (2).html"),
        ("~/a?b#c\n::d.pdf", "a_b_c__:d.pdf"),
        ("~/" + "é" * 200 + ".pdf", "é" * 118 + ".pdf"),
    ],
)
def test_file_name_has_no_path_traversal_and_is_url_safe(path, expected_name):
    assert assign_file_names([path], reserved_names=RESERVED_NAMES) == {path: expected_name}


def test_windows_unc_path_is_accepted_only_inside_allowed_share():
    policy = DownloadPolicy(directories=["\\\\Files\\exports"])
    assert normalize_remote_path("\\\\files\\exports\\a", policy, is_windows=True) == "//files/exports/a"
    for path in (
        "\\\\files\\exports2\\a",
        "\\\\?\\UNC\\external\\a",
        "/\\external\\a",
        "\\??\\UNC\\external\\a",
    ):
        with pytest.raises(DownloadError) as exc_info:
            normalize_remote_path(path, policy, is_windows=True)
        assert exc_info.value.reason == "outside"


def test_windows_command_fits_path_of_950_bytes():
    validate_remote_path("C:/".ljust(950, "x"), DownloadPolicy(), is_windows=True)
    with pytest.raises(DownloadError) as exc_info:
        validate_remote_path("C:/".ljust(1000, "x"), DownloadPolicy(), is_windows=True)
    assert exc_info.value.reason == "path_too_long"
