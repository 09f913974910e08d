import pytest


@pytest.mark.concurrent
def test_output_above_max_map_length_is_undeliverable_with_succeeded_status(stack):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=0, output=list(range(1025)))

    summary = (
        stack.trigger_dag("mapped_over", machine_id=machine_id)
        .wait_for_state("failed")
        .get_task("work")
        .get_xcom("sai_turn")
    )

    assert (summary["reason"], summary["status"]) == ("output_undeliverable", "succeeded")
    assert "max_map_length" in summary["error"]
