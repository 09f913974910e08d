import pytest


@pytest.mark.concurrent
def test_invoices_example_defers_and_passes_output_downstream(stack):
    run = stack.trigger_dag("invoices").wait_for_state("success")

    task = run.get_task("list_invoices")
    turn = stack.emulator.get_turn(task.get_xcom("sai_turn_id"))
    assert "deferred" in task.state_history
    assert turn.message == "Sign in to the Acme portal and download the invoices dated in September 2026."
    assert turn.options.keys() == {
        "idempotency_key",
        "inputs",
        "output_schema",
        "recordTrajectory",
        "success_criteria",
    }
    output_directory = stack.home.root / "invoices" / turn.id
    assert run.get_task("open_pdfs").get_xcom() == [
        f"{output_directory}/Acme {row['number']}.pdf" for row in turn.output["invoices"]
    ]
    assert [check["id"] for check in task.get_xcom("sai_turn")["evidence"]] == [
        "sai_finished",
        "signed_in",
        "all_listed",
    ]
    assert run.get_task("add_up").get_xcom() == "3 invoices, 3,026.25 in all"
