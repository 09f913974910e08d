"""Python types as ``output_schema``, and the typed objects that downstream tasks receive."""

import dataclasses
import datetime
import enum
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pytest
from airflow.sdk import DAG, task
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, TypeAdapter, field_validator

from airflow_provider_sai import (
    SaiFile,
    SaiHook,
    SaiInvalidRequestError,
    SaiStructuredTaskOperator,
    SaiTurnSensor,
)
from airflow_provider_sai.schema import build_output_schema

pytestmark = pytest.mark.sai(turn_duration=0)


class Row(BaseModel):
    model_config = ConfigDict(strict=True)
    number: str = Field(alias="Invoice #")
    due: datetime.date
    total: Decimal
    code: SecretStr
    currency: str = "EUR"

    @field_validator("number")
    @classmethod
    def add_prefix(cls, number):
        return f"INV-{number}"


@dataclasses.dataclass
class Line:
    total: Decimal
    parts: list[Line] = dataclasses.field(default_factory=list)


class Totals(TypedDict):
    open: int


class Colour(enum.Enum):
    RED = "red"


class Page[Item](BaseModel):
    items: list[Item]


type Lines = list[Line]
type Tree = dict[str, Tree] | int

ROW = {"Invoice #": "7", "due": "2026-09-30", "total": 19.99, "code": "ab12"}
TYPED_ROW = ("INV-7", datetime.date(2026, 9, 30), Decimal("19.99"), "ab12", "EUR")
CASES = [
    (bool, {"value": False}, False, False),
    (Literal["paid", "open"], {"value": "open"}, "open", "open"),
    (Colour, {"value": "red"}, "red", Colour.RED),
    (int | None, {"value": None}, None, None),
    (
        tuple[int, datetime.date],
        {"value": [1, "2026-09-30"]},
        [1, "2026-09-30"],
        (1, datetime.date(2026, 9, 30)),
    ),
    (Annotated[list[int], Field(min_length=1), {"unhashable": []}], {"value": [1]}, [1], [1]),
    (RootModel[list[int]], {"value": [1]}, [1], RootModel[list[int]]([1])),
    (TypeAdapter(set[int]), {"value": [1]}, [1], {1}),
    (dict[str, int], {"value": 3}, {"value": 3}, {"value": 3}),
    (Totals, {"open": 2}, {"open": 2}, {"open": 2}),
    (Line, {"total": "1.10"}, {"total": "1.10", "parts": []}, Line(Decimal("1.10"))),
    (Lines, {"value": [{"total": "2"}]}, [{"total": "2", "parts": []}], [Line(Decimal(2))]),
    (Tree, {"value": {"a": {"b": 1}}}, {"a": {"b": 1}}, {"a": {"b": 1}}),
    (Page[int], {"items": [1]}, {"items": [1]}, Page[int](items=[1])),
]


def get_field_values(row):
    return row.number, row.due, row.total, row.code.get_secret_value(), row.currency


@pytest.mark.long
def test_sent_schema_is_object_and_task_returns_plain_or_typed_value(sai, run_dag):
    received = {}
    with DAG("types") as dag:

        @task
        def receive(name, value):
            received[name] = value

        for index, (output_type, output, _, _) in enumerate(CASES):
            sai.script(f"Case {index}.", output=output, times=2)
            for name in (f"plain_{index}", f"typed_{index}"):
                operator = SaiStructuredTaskOperator(
                    task_id=name,
                    message=f"Case {index}.",
                    output_schema=output_type,
                    return_model="typed" in name,
                )
                receive(name, operator.output)

    assert run_dag(dag).errors == {}
    for index, (output_type, output, plain, typed) in enumerate(CASES):
        assert [repr(received[f"{mode}_{index}"]) for mode in ("plain", "typed")] == [
            repr(plain),
            repr(typed),
        ]
        assert build_output_schema(build_output_schema(output_type).json).find_errors(output) == []
        assert build_output_schema(build_output_schema(output_type).json).find_errors([]) != []


def test_typed_rows_are_passed_to_and_from_mapped_tasks(sai, run_dag):
    class Local(BaseModel):
        pages: int

    sai.script("List", output={"value": [ROW, ROW]})
    sai.script("Read", output=ROW, times=2)
    sai.script("Count", output={"pages": 3})
    received = []
    with DAG("mapped_types") as dag:
        rows = SaiStructuredTaskOperator(
            task_id="rows", message="List.", output_schema=list[Row], return_model=True
        )

        @task.sai(output_schema=Row, return_model=True)
        def read(row):
            return f"Read {row.number}."

        @task
        def collect(rows, page_count):
            received.extend([*map(get_field_values, rows), page_count])

        count = SaiStructuredTaskOperator(
            task_id="count", message="Count.", output_schema=Local, return_model=True
        )
        collect(read.expand(row=rows.output), count.output)

    run = run_dag(dag)

    assert (run.errors, received) == ({}, [TYPED_ROW, TYPED_ROW, Local(pages=3)])
    assert list(map(get_field_values, run["rows"].output)) == [TYPED_ROW] * 2


def test_running_dag_keeps_its_type_after_file_is_parsed_again(sai, run_dag):
    def build_dag():
        class Local(BaseModel):
            pages: int

        with DAG("parsed_twice") as dag:
            count = SaiStructuredTaskOperator(
                task_id="count", message="Count.", output_schema=Local, return_model=True
            )
            task(task_id="check")(lambda page_count: isinstance(page_count, Local))(count.output)
        return dag

    sai.script(output={"pages": 3})
    running_dag, _ = build_dag(), build_dag()

    run = run_dag(running_dag)

    assert (run.errors, run["check"].output) == ({}, True)


def test_sensor_returns_typed_value(sai, run_dag):
    sai.script(output={"value": [ROW]})
    turn_id = SaiHook().send_message("List.", output_schema=list[Row]).turn_id
    with DAG("sensor") as dag:
        SaiTurnSensor.partial(task_id="wait", output_schema=list[Row], return_model=True).expand(
            turn_id=[turn_id]
        )

    assert get_field_values(run_dag(dag).mapped("wait")[0].output[0]) == TYPED_ROW


def test_list_of_files_is_downloaded(sai, run_dag, tmp_path):
    sai.add_file("~/Downloads/a.pdf", b"%PDF")
    sai.script(output={"value": ["~/Downloads/a.pdf"]})
    with DAG("files") as dag:
        SaiStructuredTaskOperator(
            task_id="get", message="Get.", output_schema=list[SaiFile], download_to=tmp_path
        )

    (url,) = run_dag(dag)["get"].output
    assert url.endswith(f"{tmp_path}/{sai.turns[0].id}/a.pdf")


@pytest.mark.parametrize(
    ("output_type", "output"),
    [
        (bool, "false"),
        (bool, {"value": 0}),
        (Literal["a"], {"value": "b"}),
        (list[Row], {}),
        (list[Totals], {"value": [{}]}),
    ],
)
def test_invalid_value_is_rejected(output_type, output):
    assert build_output_schema(output_type).find_errors(output) != []


def test_value_invalidated_by_redaction_fails_task_and_reports_completed_work(sai, run_dag):
    sai.script(output={"value": "fig-Tree-77"})
    with DAG("redacted") as dag:
        output_type = Annotated[str, Field(min_length=5)]
        SaiStructuredTaskOperator(
            task_id="ask",
            message="{{pin}}",
            secret_inputs={"pin": "fig-Tree-77"},
            output_schema=output_type,
            return_model=True,
        )

    error = run_dag(dag)["ask"].error
    assert (error.reason, "The work was done" in str(error)) == ("output_undeliverable", True)


def test_expanded_output_schema_is_rejected_before_submission(sai, run_dag):
    with DAG("expanded") as dag:
        SaiStructuredTaskOperator.partial(task_id="ask", message="Go.", return_model=True).expand(
            output_schema=[bool]
        )

    assert ("go in partial()" in str(run_dag(dag).mapped("ask")[0].error), sai.turns) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"return_model": True}, "needs a type"),
        ({"return_model": True, "output_schema": {"type": "object"}}, "needs a type"),
        ({"return_model": True, "output_schema": Row, "multiple_outputs": True}, "excludes multiple_outputs"),
        ({"output_schema": list[Row], "multiple_outputs": True}, "describes an object"),
        ({"output_schema": [Row]}, r"such as a Pydantic model class or list\[Row\], not list"),
        ({"output_schema": Line(Decimal(1))}, "not Line"),
        ({"output_schema": list[DAG]}, r"list\[DAG\] has no JSON Schema"),
    ],
)
def test_invalid_arguments_are_rejected_at_parse_time(arguments, expected_message):
    with DAG("dag"), pytest.raises(SaiInvalidRequestError, match=expected_message):
        SaiStructuredTaskOperator(task_id="task", message="Go.", **arguments)
