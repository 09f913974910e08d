"""One batch of the chaos run's tasks."""

from airflow.sdk import DAG, chain, task_group

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator
from tests.chaos.workload import (
    CANARIES,
    DAG_IDS,
    REPLAY_DAG_ID,
    REPLAY_KINDS,
    SESSION_STEPS,
    TASK_KINDS,
    build_work_id,
    list_machine_ids,
)

STRING_SCHEMA = {"type": "string"}
RECEIPT_SCHEMA = {
    "type": "object",
    "properties": {"job": STRING_SCHEMA, "turn": STRING_SCHEMA, "note": STRING_SCHEMA},
    "required": ["job"],
}
FILE_RECEIPT_SCHEMA = RECEIPT_SCHEMA | {
    "properties": {
        "job": STRING_SCHEMA,
        "turn": STRING_SCHEMA,
        "file": STRING_SCHEMA | {"format": "sai-file"},
    }
}
FILE_OPTIONS = {"output_schema": FILE_RECEIPT_SCHEMA, "download_to": "{{ params.output_directory }}"}
PARAMS = {"account": "", "output_directory": ""}
SIGN_IN_INPUTS = {"user": CANARIES["input"], "phrase": "{{ var.value.portal_password }}"}

MACHINE_IDS = list_machine_ids("{{ params.account }}")
COMMON_ARGUMENTS = {
    "message": "Do <{{job}}> as {{user}} with {{phrase}}, in " + CANARIES["message"],
    "output_schema": RECEIPT_SCHEMA,
    "success_criteria": "There is a receipt.",
}
# Each kill can consume one try of a task.
DEFAULT_ARGS = {"sai_conn_id": "{{ params.account }}", "poll_interval": 2, "retries": 20, "retry_delay": 2}


def build_inputs(task_id, map_index):
    return {"job": build_work_id("{{ run_id }}", task_id, map_index), **SIGN_IN_INPUTS}


@task_group
def visit(row):
    with SaiSession("session", machine_id=MACHINE_IDS):
        steps = [
            SaiStructuredTaskOperator(
                task_id=task_id.rpartition(".")[2],
                inputs=build_inputs(task_id, "{{ ti.map_index }}"),
                **COMMON_ARGUMENTS | kind.options,
            )
            for task_id, kind in SESSION_STEPS.items()
        ]
        chain(*steps)


def add_tasks(task_id):
    kind = TASK_KINDS[task_id]
    options = COMMON_ARGUMENTS | kind.options | (FILE_OPTIONS if kind.has_file else {})
    SaiStructuredTaskOperator.partial(task_id=task_id, machine_id=MACHINE_IDS, **options).expand(
        inputs=[build_inputs(task_id, map_index) for map_index in range(kind.count)]
    )


STOPPED_TASK_IDS = [task_id for task_id, kind in TASK_KINDS.items() if kind.is_stopped]

for dag_id in DAG_IDS:
    with DAG(dag_id, params=PARAMS, default_args=DEFAULT_ARGS):
        for task_id in sorted(TASK_KINDS.keys() - {*SESSION_STEPS, *STOPPED_TASK_IDS, *REPLAY_KINDS}):
            add_tasks(task_id)
        visit.expand(row=[0, 1])

for task_id in STOPPED_TASK_IDS:
    with DAG(task_id, params=PARAMS, default_args=DEFAULT_ARGS):
        add_tasks(task_id)

with DAG(REPLAY_DAG_ID, params=PARAMS, default_args=DEFAULT_ARGS):
    for task_id in REPLAY_KINDS:
        add_tasks(task_id)
