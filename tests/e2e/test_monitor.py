"""Each long-running Airflow process starts the orphan monitor, without a listener call for a marked task."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import wait_until
from tests.e2e.scenarios import start_endless_turn

# The scheduler is first, because it is already running.
COMPONENTS = ["scheduler", "triggerer", "api-server"]


@pytest.mark.long
class TestOrphanMonitor:
    @pytest.fixture(scope="class")
    @staticmethod
    def live_turns(stack):
        """Yield a deferred task and its turn for each component. Restart all components afterwards."""
        with ThreadPoolExecutor() as executor:
            started = executor.map(lambda _: start_endless_turn(stack, "plain_deferred"), COMPONENTS)
        yield dict(zip(COMPONENTS, started, strict=True))
        for name in COMPONENTS:
            stack.airflow.components[name].start()
        stack.airflow.wait_until_healthy()

    @pytest.mark.parametrize("name", COMPONENTS)
    def test_component_alone_aborts_turn_of_deleted_run(self, stack, live_turns, name):
        task, turn = live_turns[name]
        for other_name in set(COMPONENTS) - {name}:
            stack.airflow.components[other_name].kill()
        assert not stack.emulator.get_turn(turn.id).aborted
        assert stack.list_lock_keys(turn.machine_id)

        # The triggerer is down at this point, so it never runs this task's trigger or calls its on_kill.
        stack.database.delete_run(task.run)
        stack.airflow.components[name].start()

        wait_until(
            lambda: stack.emulator.get_turn(turn.id).aborted, f"the {name} to abort {turn.id}", timeout=90
        )
        wait_until(lambda: not stack.list_lock_keys(turn.machine_id), "the lock to be deleted")
        assert len(stack.list_requests("abort", turn.machine_id)) == 1
