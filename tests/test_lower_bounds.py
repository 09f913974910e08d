import pytest

from tests.lower_bounds import find_version_mismatches


@pytest.mark.parametrize(
    ("dependency", "expected"),
    [
        ("httpx>=0.28", []),
        ("httpx>=0.28.0,<1", []),
        ("httpx>=0.27", ["httpx is installed at 0.28.0, but its lower bound is 0.27."]),
        ("httpx<1", ["httpx has no lower bound."]),
        ("httpx", ["httpx has no lower bound."]),
    ],
)
def test_installed_version_must_equal_lower_bound(dependency, expected):
    assert list(find_version_mismatches([dependency], {"httpx": "0.28.0"}.get)) == expected
