import time

# Long, because concurrent tests share two cores, and only a failing test reaches the timeout.
DEFAULT_TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.2


def wait_until(condition, description, timeout=DEFAULT_TIMEOUT_SECONDS):
    """Return the first truthy result of ``condition()``. ``description`` is a string or returns one."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            text = description() if callable(description) else description
            raise AssertionError(f"Timed out after {timeout} s waiting for {text}")
        time.sleep(POLL_INTERVAL_SECONDS)
    return result
