"""``run_dag`` deserializes the XComs that tasks pushed."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from airflow.sdk import DAG, task
from pydantic import BaseModel

DUE_AT = datetime(2026, 9, 30, 12, tzinfo=UTC)


class Bill(BaseModel):
    total: Decimal
    due: datetime


@dataclass
class Vendor:
    name: str
    since: date


class Undeserializable:
    def serialize(self):
        return {"id": 7}

    @staticmethod
    def deserialize(data, version):
        raise RuntimeError("The handle has expired.")


BILL, VENDOR = Bill(total=Decimal("12.50"), due=DUE_AT), Vendor("Acme", date(2020, 1, 2))


def roundtrip_outputs(run_dag, **values):
    """Return each value from a separate task, and collect the tasks' outputs by name."""
    with DAG("outputs") as dag:
        for name in values:
            task(lambda ti: values[ti.task_id], task_id=name)()
    run = run_dag(dag)
    assert run.succeeded
    return {name: run[name].output for name in values}


def test_returned_objects_round_trip(run_dag):
    values = {
        "model": BILL,
        "dataclass": VENDOR,
        "datetime": DUE_AT,
        "timedelta": timedelta(hours=2),
        "set": {1, 2},
        "nested": {"bills": [BILL], "pair": (VENDOR, DUE_AT)},
        "json_text": '{"a": 1}',
    }
    assert roundtrip_outputs(run_dag, **values) == values


def test_undeserializable_object_is_returned_as_plain_data(run_dag):
    class LocalModel(BaseModel):
        total: int

    @dataclass
    class LocalClass:
        due: datetime

    outputs = roundtrip_outputs(
        run_dag,
        model=LocalModel(total=5),
        dataclass=LocalClass(DUE_AT),
        undeserializable=Undeserializable(),
        nested={"all": [BILL, (Undeserializable(), VENDOR)]},
    )

    assert outputs == {
        "model": {"total": 5},
        "dataclass": {"due": DUE_AT},
        "undeserializable": {"id": 7},
        "nested": {"all": [BILL, ({"id": 7}, VENDOR)]},
    }


def test_unserializable_output_is_reported_as_task_error(run_dag):
    with DAG("unserializable") as dag:
        task(lambda: object(), task_id="produce")()

    result = run_dag(dag)["produce"]

    assert (result.state, result.output, type(result.error)) == ("failed", None, TypeError)


def test_each_mapped_instance_has_own_xcoms_and_error(run_dag):
    @task
    def bill(total, ti):
        ti.xcom_push("vendor", Vendor(f"Vendor {total}", VENDOR.since))
        return Bill(total=total, due=DUE_AT)

    with DAG("mapped") as dag:
        bill.expand(total=["1", "invalid", "3"])

    run = run_dag(dag)

    bills = run.mapped("bill")
    assert [result.output for result in bills] == [Bill(total=1, due=DUE_AT), None, Bill(total=3, due=DUE_AT)]
    assert [result.xcoms["vendor"].name for result in bills] == ["Vendor 1", "Vendor invalid", "Vendor 3"]
    assert list(run.errors) == ["bill[1]"]


def test_task_mapped_over_empty_list_has_no_instances(run_dag):
    with DAG("empty") as dag:
        task(lambda total: total, task_id="bill").expand(total=[])

    run = run_dag(dag)

    assert (run.mapped("bill"), run.states) == ([], {"bill": "skipped"})


def test_class_defined_in_dag_file_is_deserialized(run_dag, tmp_path):
    (tmp_path / "local_class.py").write_text(
        "from airflow.sdk import DAG, task\n"
        "from pydantic import BaseModel\n"
        "class Total(BaseModel):\n"
        "    amount: int\n"
        "with DAG('local_class'):\n"
        "    task(lambda: Total(amount=5), task_id='produce')()\n"
    )
    assert run_dag(tmp_path / "local_class.py")["produce"].output.amount == 5


def test_downstream_task_is_subject_to_deserialization_allow_list(run_dag):
    with DAG("allow_list") as dag:
        task(lambda vendor: vendor.name, task_id="consume")(task(lambda: VENDOR, task_id="produce")())

    # The second run verifies that reading the first run's results did not modify the allow list.
    for run in (run_dag(dag), run_dag(dag)):
        assert (run["produce"].output, run["consume"].state) == (VENDOR, "failed")
        assert "allow list" in str(run["consume"].error)
