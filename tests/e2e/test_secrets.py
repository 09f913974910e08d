import math

import pytest

from tests.e2e.scenarios import wait_until_polled

PASSWORD = "canary-in-password"


@pytest.mark.concurrent
def test_canaries_are_absent_from_triggers_events_state_store_xcoms_and_logs(stack):
    stack.api.post("/variables", key="portal_password", value=PASSWORD)
    machine_id = stack.add_machine()
    stack.emulator.script(
        when="canary-in-message",
        duration=math.inf,
        progress=[f"Typed {PASSWORD} into the form"],
        evidence=[{"passed": True, "evidence": f"The form took {PASSWORD}."}],
        output="canary-in-output",
    )
    task = stack.trigger_dag("canary", machine_id=machine_id).get_task("work")
    turn_id = task.wait_for_xcom("sai_turn_id")
    wait_until_polled(stack, turn_id, task)
    task.wait_for_log("into the form")
    [trigger_log] = [
        path.read_text() for path in task.list_log_files() if "into the form" in path.read_text()
    ]
    stack.emulator.finish_turn(turn_id)
    task.wait_for_state("success")

    assert PASSWORD in stack.emulator.get_turn(turn_id).message
    xcoms = task.get_xcoms()
    assert xcoms.pop("return_value") == "canary-in-output"
    content_by_location = {
        "trigger rows": [
            # Airflow 3.3 stores them as plain JSON.
            row["kwargs"] if row["kwargs"].startswith("{") else stack.fernet.decrypt(row["kwargs"])
            for row in stack.database.select_rows("trigger_history")
        ],
        "events and resume kwargs": stack.database.select_rows(
            "resume_history", "next_kwargs", **task.run.key
        ),
        "state store": stack.database.select_rows("state_store_history", "value", **task.run.key),
        "XComs": xcoms,
    }
    for location, content in content_by_location.items():
        assert turn_id in str(content), f"The dump of the {location} is not readable"
        assert "canary-in" not in str(content), location
        assert stack.emulator.api_key not in str(content), location

    assert "Typed *** into the form" in trigger_log
    logs = [trigger_log, *(path.read_text() for path in task.list_log_files())]
    logs += [component.read_log() for component in stack.airflow.components.values()]
    assert not [line for log in logs for line in log.splitlines() if PASSWORD in line]
    assert not [line for log in logs for line in log.splitlines() if stack.emulator.api_key in line]
