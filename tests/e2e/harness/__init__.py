from tests.e2e.harness.poll import wait_until
from tests.e2e.harness.runs import Run, Task
from tests.e2e.harness.stack import Stack

__all__ = ["Run", "Stack", "Task", "wait_until"]
