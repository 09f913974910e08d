"""Dags with one Sai task, ``work``, whose turn is scripted to request approvals."""

import os
import signal
from datetime import timedelta

from airflow.sdk import DAG, BaseNotifier

from airflow_provider_sai import SaiStructuredTaskOperator


class LogNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text

    def notify(self, context):
        print(f"Notified of {context['sai_approval'].title}: {self.text}")


def raise_connection_error(context):
    raise ConnectionError("The chat server is down.")


def kill_worker_on_first_try(context):
    """Notifiers run after the Required Action is created, and before the task defers."""
    if context["ti"].try_number == 1:
        os.kill(os.getpid(), signal.SIGKILL)


VARIANTS = {
    "approval": {},
    "approval_blocking": {"deferrable": False, "notifiers": LogNotifier("{{ sai_approval_text }}")},
    "approval_continue": {"on_denied": "continue"},
    "approval_blocking_continue": {"deferrable": False, "on_denied": "continue"},
    "approval_pool": {"pool": "single_slot"},
    "approval_admin": {"approvers": ["admin"]},
    "approval_treasurer": {"approvers": ["treasurer"]},
    "approval_notifiers": {"notifiers": [raise_connection_error, LogNotifier("{{ sai_approval_text }}")]},
    "approval_crash": {"notifiers": kill_worker_on_first_try},
    "approval_keyed": {"idempotency_key": "job for {{ params.machine_id }}"},
    "approval_short_timeout": {"approval_timeout": 15},
}

for dag_id, arguments in VARIANTS.items():
    with DAG(dag_id, params={"machine_id": ""}):
        SaiStructuredTaskOperator(
            task_id="work",
            message="Do the job on {{machine}}.",
            inputs={"machine": "{{ params.machine_id }}"},
            machine_id="{{ params.machine_id }}",
            poll_interval=1,
            retries=1,
            retry_delay=timedelta(seconds=5),
            **arguments,
        )
