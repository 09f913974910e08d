"""Tasks whose message, inputs or ``idempotency_key`` a later release could serialize differently."""

import datetime
import os
from decimal import Decimal

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiStructuredTaskOperator

VALUES = {
    "zero": 0,
    "amount": 12.0,
    "tiny": 1e-7,
    "total": Decimal("1200").normalize(),
    "flag": False,
    "when": datetime.datetime(2026, 9, 30, 8, tzinfo=datetime.UTC),
    "text": "1.10",
    "password": os.environ.get("PORTAL_PASSWORD"),
}
CASES = {
    "plain": {"message": "Pay."},
    "braces": {"message": "Type {{ '{{' }}."},
    "schema": {"message": "Pay.", "output_schema": {"type": "object"}},
    "criteria": {"message": "Pay.", "success_criteria": "Paid."},
    "rendered": {"message": "Pay {{ total }} or {{ tiny }}."},
    "embedded": {"message": "Pay {{x}}.", "inputs": {"x": "EUR {{ total }}"}, "idempotency_key": "{{x}}"},
    "literal": {"message": "Pay {{x}}.", "inputs": {"x": VALUES["total"]}, "idempotency_key": "{{x}}"},
    "rotated": {"message": "Use {{password}}.", "inputs": {"password": "{{ password }}"}},
    **{
        name: {
            "message": "Pay {{x}}{% if x %} now{% endif %}.",
            "inputs": {"x": f"{{{{ {name} }}}}"},
            "idempotency_key": "{{x}}",
        }
        for name in VALUES.keys() - {"password"}
    },
}

for dag_id in ("keys", "native_keys"):
    with DAG(dag_id, user_defined_macros=VALUES, render_template_as_native_obj=dag_id == "native_keys"):
        common_arguments = {"deferrable": False, "poll_interval": 0.05, "new_session": False}
        for name, case in CASES.items():
            key = f"{dag_id}/{name}/{case.get('idempotency_key', '')}"
            SaiStructuredTaskOperator(task_id=name, **common_arguments | case | {"idempotency_key": key})
        task.sai(task_id="function", idempotency_key=f"{dag_id}/{{{{x}}}}", **common_arguments)(
            lambda: ("Pay {{x}}.", {"x": VALUES["total"]})
        )()
