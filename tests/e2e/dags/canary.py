"""A task whose message and inputs must not appear in trigger rows, events, the state store or XComs."""

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("canary", params={"machine_id": ""}):
    SaiStructuredTaskOperator(
        task_id="work",
        message="Open canary-in-message and sign in as {{user}} with {{phrase}}.",
        inputs={"user": "canary-in-input", "phrase": "{{ var.value.portal_password }}"},
        success_criteria="Sai is signed in.",
        machine_id="{{ params.machine_id }}",
        poll_interval=1,
    )
