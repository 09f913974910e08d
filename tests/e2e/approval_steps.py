"""Shared steps of the approval tests, for the Dags in ``dags/approvals.py``."""

import re
import shlex
import time

import pytest

from airflow_provider_sai.testing import Ask
from airflow_provider_sai.version_compat import CAN_REPLACE_REQUIRED_ACTION, MIN_DEFERRAL_SECONDS
from tests.e2e import messages
from tests.e2e.harness import wait_until

requires_replaceable_hitl_request = pytest.mark.skipif(
    not CAN_REPLACE_REQUIRED_ACTION, reason="Airflow 3.3 shows only a task's first HITL request"
)

COMMAND_APPROVAL = Ask(
    "Delete the old exports", description="They fill the disk.", command="rm *.csv", cwd="/exports"
)
ACTION_APPROVAL = Ask("Send the report", type="action")
CHOICE_APPROVAL = Ask(
    "Set up the export",
    questions=[
        {"message": "Which format?", "options": [{"value": "csv", "label": "Comma-separated"}, "pdf"]},
        {"message": "Which regions?", "options": ["north", "south", "west"], "multiple": True},
        {"message": "Which directory?", "options": ["inbox"], "allowOther": True},
        {"message": "What is the file called?"},
    ],
)


def start_approval_task(stack, *approvals, dag_id="approval", times=1):
    """Start a run on a new machine, with a turn that requests ``approvals`` in order."""
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, approvals=approvals, times=times, output="Done.")
    return stack.trigger_dag(dag_id, machine_id=machine_id).get_task("work"), machine_id


def format_logged_title(approval):
    return f"{messages.LOG_APPROVAL_TITLE_LABEL}: {approval.title}"


def wait_for_hitl_request(task, approval):
    """Return the Required Action for ``approval``, once it is pending and the task is deferred."""

    def find_pending_request():
        database = task.run.stack.database
        if task.state != "deferred" or not database.select_rows("hitl_detail", ti_id=task["id"]):
            return None
        request = task.get_hitl_request()
        is_pending = not request["response_received"] and request["task_instance"]["state"] == "deferred"
        return request if is_pending and request["subject"].endswith(approval.title) else None

    hitl_request = wait_until(
        find_pending_request, lambda: f"the HITL request {approval.title!r} of {task.format_status()}"
    )
    if MIN_DEFERRAL_SECONDS and task["pid"]:
        # Airflow 3.3 fails a try that resumes before the scheduler has processed the previous worker's exit,
        # and does not expose when that happens. A real approver does not respond that quickly.
        task.wait_for_worker_exit()
        time.sleep(MIN_DEFERRAL_SECONDS)
    return hitl_request


def submit_response(task, hitl_request, option, **fields):
    """Respond through the REST API with every param of ``hitl_request``, as the UI does."""
    defaults = {name: param["value"] for name, param in hitl_request["params"].items()}
    task.send_hitl_response(option, **defaults | fields)


def wait_for_answer_command(task, approval):
    """Return the arguments of the ``airflow sai answer`` command that the task logs for ``approval``."""
    pattern = rf"{re.escape(format_logged_title(approval))}.*\n.* airflow (sai answer .*)"
    match = wait_until(
        lambda: re.search(pattern, task.read_log()), lambda: f"an answer command of {task.format_status()}"
    )
    return shlex.split(match[1])


def approve_subsequent_request(task, approval):
    """Approve a task's second or later approval. Airflow 3.3 has no HITL request for it, so use the CLI."""
    if CAN_REPLACE_REQUIRED_ACTION:
        submit_response(task, wait_for_hitl_request(task, approval), "Approve")
    else:
        task.run.stack.home.run_command(*wait_for_answer_command(task, approval))


def list_answers(stack, machine_id):
    """Return the ``(title, response)`` pairs that the emulator received, in one list per turn."""
    turns = stack.list_turns(machine_id)
    return [[(answer.title, answer.response) for answer in turn.answers] for turn in turns]


def list_approval_outcomes(task):
    approvals = task.get_xcom("sai_turn")["approvals"]
    return [(approval["title"], approval["outcome"], approval["by"]) for approval in approvals]
