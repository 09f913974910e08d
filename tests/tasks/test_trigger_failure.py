"""Airflow resumes a task with ``__fail__`` after its trigger has crashed or timed out."""

from airflow_provider_sai import SaiStructuredTaskOperator


def test_trigger_failure_resumes_state_machine_instead_of_failing_task(mocker):
    operator, context = SaiStructuredTaskOperator(task_id="ask", message="Go."), {}
    execute_complete = mocker.patch.object(
        SaiStructuredTaskOperator, "execute_complete", return_value="output"
    )

    output = operator.resume_execution("__fail__", {"error": "Trigger timeout"}, context)

    assert output == "output"
    execute_complete.assert_called_once_with(context, {"kind": "trigger_lost", "detail": "Trigger timeout"})
