"""The values that XCom can store depend on the database and on the task's channel to its supervisor."""

import json

import pytest
from hypothesis import Phase, given, settings

from airflow_provider_sai.testing import SaiEmulator
from tests.e2e.harness import Stack
from tests.plugins.parsed_html import ParsedHtml
from tests.tasks.json_strategies import EDGE_CASE_JSON, replace_lone_surrogates

pytestmark = pytest.mark.slow

DELIVERABLE_OUTPUTS = [
    {"a": "Done \ud83d", "__version__": [2**63 - 1, 1e18, 5e-324]},
    json.loads("[" * 100 + "]" * 100),
]
UNSAFE_OUTPUTS = [
    {"a": ["x\0"]},
    {"\0": 1},
    [10**25],
    [2**63],
    [1e25],
    {"__classname__": "x"},
    {"__type": "dict", "__var": 1},
]


def generate_outputs(count):
    values = []
    options = settings(derandomize=True, max_examples=count * 5, phases=[Phase.generate], database=None)
    options(given(EDGE_CASE_JSON)(lambda value: values.append(value)))()
    return sorted(values, key=lambda value: len(repr(value)))[-count:]


def test_output_reaches_downstream_task_or_is_undeliverable(tmp_path):
    outputs = [*DELIVERABLE_OUTPUTS, *UNSAFE_OUTPUTS, *generate_outputs(8)]
    with (
        SaiEmulator([f"pc{index}" for index in range(len(outputs))], turn_duration=0) as sai,
        Stack.start_on_postgres(tmp_path, sai) as stack,
    ):
        for index, output in enumerate(outputs):
            sai.script(when=f"Case {index}.", output=output, evidence=[{"id": "\0", "evidence": output}])
        run = stack.trigger_dag("edge_case_output", count=len(outputs))
        pulled_outputs = json.loads(
            run.get_task("pull_outputs").wait_for_state("success", timeout=400).get_xcom()
        )
        summaries = [run.get_task("work", index).get_xcom("sai_turn") for index in range(len(outputs))]
        pages = [
            ParsedHtml(stack.api.http.get(f"{stack.url}/sai/{path}").text).text
            for path in ("", f"dags/edge_case_output/runs/{run.run_id}/")
        ]

    cost = f"${sum(summary['usage']['cost_usd'] for summary in summaries):.4f}"
    assert [cost in text for text in pages] == [True, True]
    for output, value, summary in zip(outputs, pulled_outputs, summaries, strict=True):
        if summary["reason"] is None or output in DELIVERABLE_OUTPUTS:
            assert value == replace_lone_surrogates(output)
        else:
            assert (summary["reason"], summary["status"]) == ("output_undeliverable", "succeeded")
    null_character_error = summaries[len(DELIVERABLE_OUTPUTS)]["error"]
    assert "/a/0" in null_character_error
    assert "U+0000" in null_character_error
