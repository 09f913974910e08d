"""Dag serialization is deterministic. Otherwise each parse, every 30 seconds, creates a new Dag version."""

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.models.serialized_dag import SerializedDagModel
from airflow.serialization.serialized_objects import DagSerialization

DAG_FILE_TEMPLATE = """
from decimal import Decimal

from airflow.sdk import DAG, BaseNotifier, ObjectStoragePath, task
from pydantic import BaseModel, create_model

from airflow_provider_sai import SaiStructuredTaskOperator as Sai, SaiTurnSensor

class Total(BaseModel):
    total: float

type Totals = list[Total]

class Page[Item](BaseModel):
    items: list[Item]

class Pager(BaseNotifier):
    def notify(self, context):
        pass

options = {
    "output_schema": Total,
    "on_approval": lambda approval: None,
    "notifiers": [Pager(), lambda context: None],
    "retry_on": {"agent_error", "output_invalid"},
    "attachments": [ObjectStoragePath("file:///orders.csv")],
}

def build_message(text):
    return text

with DAG("hashed"):
    %s
"""


@pytest.mark.parametrize(
    "task_source",
    [
        "Sai(task_id='a', message='Hello', **options)",
        "Sai.partial(task_id='a', **options).expand(message=['Hello'])",
        "Sai.partial(task_id='a', **options).expand_kwargs([{'message': 'Hello'}])",
        "task.sai(build_message, **options)('Hello')",
        "task.sai(build_message, **options).expand(text=['Hello'])",
        "SaiTurnSensor.partial(task_id='a', output_schema=Total).expand(turn_id=['turn_1'])",
        *(
            f"Sai.partial(task_id='a', output_schema={schema}, return_model=True).expand(message=['Hello'])"
            for schema in (
                "bool",
                "Decimal",
                "list[Total]",
                "Total | None",
                "Totals",
                "Page[Total]",
                "create_model('Dynamic', total=float)",
            )
        ),
        "task.sai(build_message, output_schema=Decimal).expand(text=['Hello'])",
        "Sai(task_id='a', message=lambda context: 'Hello', output_schema=Decimal)",
    ],
)
@pytest.mark.usefixtures("run_dag")
def test_dag_hash_is_stable_across_parses(tmp_path, task_source):
    (path := tmp_path / "hashed.py").write_text(DAG_FILE_TEMPLATE % task_source)
    # Keep both alive, so that their objects have different memory addresses.
    dag_bags = [DagBag(path), DagBag(path)]
    assert dag_bags[0].import_errors == {}

    first, second = (DagSerialization.to_dict(dag_bag.dags["hashed"]) for dag_bag in dag_bags)

    assert first == second
    assert SerializedDagModel.hash(first) == SerializedDagModel.hash(second)
