"""
200 triggers start simultaneously in a new triggerer, over TLS.

To avoid 400 worker executions, the test starts the turns and writes the deferrals to the database.
"""

import json
import shutil
from collections import Counter

import pytest
import trustme

from airflow_provider_sai import SaiTurnTrigger
from airflow_provider_sai.testing import SaiEmulator
from tests.e2e import loop_probe
from tests.e2e.harness import wait_until

TRIGGER_COUNT = 200  # dags/many_tasks.py has one more task, for the probe.


@pytest.fixture
def tls_emulator(stack, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    machine_ids = [f"tls-{index}" for index in range(TRIGGER_COUNT)]
    with SaiEmulator(machine_ids, tls=(tmp_path / "server.pem",) * 2, latency=0.05) as emulator:
        stack.add_connection("sai_tls", emulator, ca_bundle=str(tmp_path / "ca.pem"))
        for machine_id in machine_ids:
            emulator.start_foreign_turn(machine_id)
        yield emulator


def write_deferrals(stack, tasks, triggers):
    with stack.database.connect() as connection:
        for task, trigger in zip(tasks, triggers, strict=True):
            classpath, kwargs = trigger.serialize()
            trigger_id = connection.execute(
                "INSERT INTO trigger (classpath, kwargs, created_date) VALUES (?, ?, datetime())",
                [classpath, stack.fernet.encrypt(json.dumps(kwargs).encode()).decode()],
            ).lastrowid
            connection.execute(
                "UPDATE task_instance SET state = 'deferred', trigger_id = ? WHERE id = ?",
                [trigger_id, task["id"]],
            )


@pytest.fixture
def scheduled_run(stack):
    """Yield a run whose tasks remain ``scheduled``, with a new triggerer that replaces the default one."""
    # Airflow adds this directory to sys.path.
    (stack.home.root / "config").mkdir(exist_ok=True)
    shutil.copy(loop_probe.__file__, stack.home.root / "config")
    stack.airflow.triggerer.kill()
    triggerer = stack.airflow.add_triggerer(
        "probed-triggerer", {"triggerer.max_trigger_to_select_per_loop": TRIGGER_COUNT}
    )
    triggerer.start()
    stack.api.post("/pools", name="no_slots", slots=0)
    run = stack.trigger_dag("many_triggers")
    yield run
    triggerer.kill()
    run.set_state("failed")
    stack.airflow.triggerer.start()


@pytest.mark.slow
def test_200_tls_triggers_start_without_blocking_event_loop(stack, scheduled_run, tls_emulator, tmp_path):
    scheduled_run.get_task("work", TRIGGER_COUNT).wait_for_state("scheduled")
    probe_task, *tasks = scheduled_run.list_tasks()
    report_path = tmp_path / "blocking_stacks.txt"
    write_deferrals(stack, [probe_task], [loop_probe.LoopProbe(str(report_path))])
    wait_until(report_path.exists, probe_task.format_status)

    triggers = [SaiTurnTrigger(turn.id, "sai_tls", machine_id=turn.machine_id) for turn in tls_emulator.turns]
    write_deferrals(stack, tasks, triggers)

    def is_each_turn_polled_twice():
        poll_counts = Counter(request.path for request in tls_emulator.requests if request.endpoint == "turn")
        return len(poll_counts) == TRIGGER_COUNT and min(poll_counts.values()) >= 2

    wait_until(is_each_turn_polled_twice, lambda: f"two polls of each turn. First {tasks[0].format_status()}")
    assert report_path.read_text() == ""
