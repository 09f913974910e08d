"""Assertions shared by the task tests."""


def assert_error_contains(task, *expected_parts):
    """Assert that the last error of ``task`` contains every string in ``expected_parts``."""
    message = str(task.error)
    missing_parts = [part for part in expected_parts if part not in message]
    assert not missing_parts, f"{missing_parts!r} not found in {message!r}"
