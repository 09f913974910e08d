"""Which values are rendered and which stay literal, with Airflow's own XCom resolution and mapping."""

import pytest
from airflow.sdk import DAG, task, task_group

from airflow_provider_sai import SaiStructuredTaskOperator as Sai
from airflow_provider_sai.client.message import FINISHED_CHECK

# Text scraped from a web page. Rendering it would insert the API key and 49, and remove the comment.
UNTRUSTED = "{{ conn.sai_default.password }} {{ 7 * 7 }}{# gone #}{% if true %}!{% endif %}"

pytestmark = pytest.mark.sai(turn_duration=0)


@pytest.fixture(autouse=True)
def echo_script(sai):
    def join_submitted_text(turn):
        checks = [check["check"] for check in turn.options["success_criteria"] if check != FINISHED_CHECK]
        key = None if turn.idempotency_key.startswith("airflow-") else turn.idempotency_key
        return " | ".join(filter(None, [turn.message, *checks, key]))

    sai.script(times=None, output=join_submitted_text)


@task(multiple_outputs=True)
def upstream():
    return {"text": UNTRUSTED, "inputs": {"text": UNTRUSTED}, "criteria": {"ok": UNTRUSTED}}


@task
def page_text():
    return UNTRUSTED


@task
def texts():
    return [UNTRUSTED]


@task
def rows(*names):
    values = {
        "message": f"Say {UNTRUSTED}",
        "inputs": {"text": UNTRUSTED},
        "success_criteria": UNTRUSTED,
        "text": UNTRUSTED,
    }
    return [{name: values.get(name, UNTRUSTED) for name in names}]


def get_submitted_text(run):
    assert run.errors == {}
    texts_by_task_id = {}
    for result in run.tasks:
        if "sai_turn" in result.xcoms:
            texts_by_task_id.setdefault(result.task_id, []).append(result.output)
    return texts_by_task_id


@pytest.mark.parametrize("is_native", [False, True])
def test_upstream_text_is_not_rendered_in_any_argument(run_dag, is_native):
    with DAG("arguments", render_template_as_native_obj=is_native) as dag:
        page = upstream()
        text = page["text"]
        Sai(task_id="texts", message=text, success_criteria=text, idempotency_key=text)
        Sai(task_id="dicts", message="Say {{text}}", inputs=page["inputs"], success_criteria=page["criteria"])
        Sai(
            task_id="nested",
            message="{{text}} {{ text ~ '' }}",
            inputs={"text": text},
            success_criteria={"ok": text},
            idempotency_key="key {{text}}",
        )
        # An f-string converts the XComArg to a template that calls xcom_pull.
        text >> Sai(task_id="f_string", message=f"Say {text}")

    assert get_submitted_text(run_dag(dag)) == {
        "texts": [f"{UNTRUSTED} | {UNTRUSTED} | {UNTRUSTED}"],
        "dicts": [f"Say {UNTRUSTED} | {UNTRUSTED}"],
        "nested": [f"{UNTRUSTED} {UNTRUSTED} | {UNTRUSTED} | key {UNTRUSTED}"],
        "f_string": [f"Say {UNTRUSTED}"],
    }


def test_upstream_text_is_not_rendered_in_any_mapping_form(run_dag):
    with DAG("mapped") as dag:
        text = page_text()
        column, kwargs = texts(), rows("message", "success_criteria", "idempotency_key")
        partial_arguments = {"message": "Say {{text}} {{ 2 * 2 }}"}
        Sai.partial(task_id="expand").expand(message=column)
        Sai.partial(task_id="expand_map", **partial_arguments).expand(
            inputs=column.map(lambda item: {"text": item})
        )
        Sai.partial(task_id="expand_list").expand(message=[text, "Say {{ 2 * 2 }}"])
        Sai.partial(task_id="expand_nested", **partial_arguments).expand(
            inputs=[{"text": text}, {"text": "{{ 3 * 3 }}"}]
        )
        Sai.partial(task_id="kwargs").expand_kwargs(kwargs)
        Sai.partial(task_id="kwargs_inputs", **partial_arguments).expand_kwargs(rows("inputs"))
        Sai.partial(task_id="kwargs_list").expand_kwargs([{"message": text}, {"message": "Say {{ 2 * 2 }}"}])
        Sai.partial(task_id="kwargs_row", **partial_arguments).expand_kwargs(
            [task(lambda: {"inputs": {"text": UNTRUSTED}}, task_id="row")()]
        )

    assert get_submitted_text(run_dag(dag)) == {
        "expand": [UNTRUSTED],
        "expand_map": [f"Say {UNTRUSTED} 4"],
        "expand_list": [UNTRUSTED, "Say 4"],
        "expand_nested": [f"Say {UNTRUSTED} 4", "Say 9 4"],
        "kwargs": [f"Say {UNTRUSTED} | {UNTRUSTED} | {UNTRUSTED}"],
        "kwargs_inputs": [f"Say {UNTRUSTED} 4"],
        "kwargs_list": [UNTRUSTED, "Say 4"],
        "kwargs_row": [f"Say {UNTRUSTED} 4"],
    }


def test_upstream_text_is_not_rendered_in_mapped_task_group(run_dag):
    @task_group
    def group(text):
        Sai(task_id="operator", message=text, inputs={"text": text}, success_criteria="Said {{text}}")
        task.sai(lambda text: f"Say {text}", task_id="function")(text)

    with DAG("groups") as dag:
        group.override(group_id="expand").expand(text=texts())
        group.override(group_id="kwargs").expand_kwargs(rows("text"))

    assert get_submitted_text(run_dag(dag)) == {
        f"{group_id}.{task_id}": [expected]
        for group_id in ("expand", "kwargs")
        for task_id, expected in (
            ("operator", f"{UNTRUSTED} | Said {UNTRUSTED}"),
            ("function", f"Say {UNTRUSTED}"),
        )
    }


@pytest.mark.long
def test_upstream_arguments_and_return_value_of_decorated_function_are_not_rendered(run_dag):
    @task.sai
    def say(text, suffix=""):
        return f"Say {text}{suffix}"

    @task.sai(success_criteria="Said {{text}} {{ 2 * 2 }}")
    def with_inputs(text):
        return "Say {{text}} {{ 2 * 2 }}", {"text": text}

    keyed = say.override(
        task_id="keyed", idempotency_key="key {{ text }}", success_criteria="Said {{ text }}"
    )

    with DAG("functions") as dag:
        keyed.expand(text=texts())
        text = page_text()
        say(text, suffix=" {{ 2 * 2 }}")
        with_inputs(text=text)
        say.override(task_id="expand").expand(text=texts())
        say.override(task_id="expand_list").expand(text=[text, "{{ 2 * 2 }}"])
        say.override(task_id="kwargs").partial(suffix=" {{ 2 * 2 }}").expand_kwargs(rows("text"))
        say.override(task_id="kwargs_row").expand_kwargs([task(lambda: {"text": UNTRUSTED}, task_id="row")()])
        say.override(task_id="kwargs_list").expand_kwargs([{"text": text, "suffix": " {{ 2 * 2 }}"}])

    assert get_submitted_text(run_dag(dag)) == {
        "keyed": [f"Say {UNTRUSTED} | Said {UNTRUSTED} | key {UNTRUSTED}"],
        "say": [f"Say {UNTRUSTED} 4"],
        "with_inputs": [f"Say {UNTRUSTED} {{{{ 2 * 2 }}}} | Said {UNTRUSTED} 4"],
        "expand": [f"Say {UNTRUSTED}"],
        "expand_list": [f"Say {UNTRUSTED}", "Say 4"],
        "kwargs": [f"Say {UNTRUSTED} 4"],
        "kwargs_list": [f"Say {UNTRUSTED} 4"],
        "kwargs_row": [f"Say {UNTRUSTED}"],
    }


def test_native_rendering_converts_only_values_that_contain_jinja(sai, run_dag):
    with DAG("native", render_template_as_native_obj=True, params={"count": 3, "submit": False}) as dag:
        Sai(
            task_id="native",
            message="{{version}} {{amount}} {{count}} {{ds}}{% if submit %} and submit{% endif %}",
            inputs={
                "version": "1.10",
                "amount": "12,345",
                "count": "{{ params.count }}",
                "submit": "{{ params.submit }}",
                "ds": "mine",
            },
            idempotency_key="1.{{ 5 * 2 }}",
        )

    assert get_submitted_text(run_dag(dag)) == {"native": ["1.10 12,345 3 mine | 1.10"]}
    assert sai.turns[0].inputs == {"version": "1.10", "amount": "12,345", "count": 3, "ds": "mine"}


def test_templated_boolean_input_keeps_its_type(run_dag):
    with DAG("flag", params={"submit": False}) as dag:
        message = "Fill it in.{% if submit %} Submit it.{% endif %}"
        Sai(task_id="form", message=message, inputs={"submit": "{{ params.submit }}"})

    assert get_submitted_text(run_dag(dag)) == {"form": ["Fill it in."]}


def test_missing_xcom_key_fails_without_retry_and_suggests_multiple_outputs(sai, run_dag):
    with DAG("field") as dag:
        vendor = task(lambda: {"name": "Acme"}, task_id="find")()
        Sai(task_id="use", message="Call {{name}}.", inputs={"name": vendor["name"]}, retries=2)

    result = run_dag(dag)["use"]

    assert (result.tries, result.error.reason, sai.turns) == (1, "invalid_request", [])
    assert "multiple_outputs=True" in str(result.error)


def test_upstream_attachment_name_is_not_rendered(sai, run_dag, tmp_path):
    (path := tmp_path / "{{ 7 * 7 }} 100% #1 ü?.csv").write_text("a,b")

    with DAG("attachments") as dag:
        upstream_kwargs = task(lambda: [{"attachments": [str(path)]}], task_id="find")()
        Sai.partial(task_id="send", message="Read it.").expand_kwargs(upstream_kwargs)

    assert run_dag(dag).succeeded
    assert [upload.name for upload in sai.uploads] == [path.name]


@pytest.mark.parametrize("field_name", Sai.template_fields)
def test_xcom_arg_in_any_template_field_sets_upstream_dependency(field_name):
    with DAG("dependencies"):
        operator = Sai(task_id="send", **{"message": "Go.", field_name: upstream()["text"]})

    assert operator.upstream_task_ids == {"upstream"}


def test_xcom_arg_nested_in_dict_or_list_sets_upstream_dependency():
    with DAG("dependencies"):
        text, path = upstream()["text"], upstream()["text"]
        operator = Sai(task_id="send", message="{{text}}", inputs={"text": text}, attachments=[path])

    assert operator.upstream_task_ids == {"upstream", "upstream__1"}
