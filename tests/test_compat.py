"""Every Airflow symbol that ``_airflow`` uses, so that an incompatible Airflow release fails here first."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
from airflow.sdk import DAG, BaseOperator

from airflow_provider_sai import version_compat
from airflow_provider_sai._airflow import runtime

#: Maps ``module:name`` to the parameters that are passed by keyword.
USED_SYMBOLS = {
    "airflow.api_fastapi.app:get_auth_manager": "",
    "airflow.api_fastapi.auth.managers.models.resource_details:ConnectionDetails": "conn_id",
    "airflow.api_fastapi.auth.managers.models.resource_details:DagAccessEntity.HITL_DETAIL": "",
    "airflow.api_fastapi.core_api.security:GetUserDep": "",
    "airflow.api_fastapi.core_api.security:requires_access_dag": "method access_entity param_dag_id",
    "airflow.configuration:conf.get": "",
    "airflow.jobs.job:most_recent_job": "session",
    "airflow.models.crypto:get_fernet": "",
    "airflow.models.log:Log.extra": "",
    "airflow.models.serialized_dag:SerializedDagModel.dag_version_id": "",
    "airflow.models.task_state_store:TaskStateStoreModel.value": "",
    "airflow.models:DagModel.is_paused": "",
    "airflow.models:DagRun.created_at": "",
    "airflow.models.connection:Connection.get_connection_from_secrets": "",
    "airflow.models.variable:Variable._val": "",
    "airflow.models:TaskInstance.max_tries": "",
    "airflow.models:xcom.XComModel.get_many": "run_id dag_ids task_ids map_indexes",
    "airflow.sdk._shared:secrets_masker._secrets_masker": "",
    "airflow.sdk._shared:secrets_masker.redact": "",
    "airflow.sdk._shared:secrets_masker.should_hide_value_for_key": "",
    "airflow.sdk.bases.decorator:_TaskDecorator._expand": "",
    "airflow.sdk.bases.decorator:task_decorator_factory": "multiple_outputs decorated_operator_class",
    "airflow.sdk.bases.operator:partial": "",
    "airflow.sdk.definitions.context:KNOWN_CONTEXT_KEYS": "",
    "airflow.sdk.definitions.context:render_template_to_string": "",
    "airflow.sdk.definitions.mappedoperator:MappedOperator._expand_mapped_kwargs": "context",
    "airflow.sdk.definitions.mappedoperator:MappedOperator._get_specified_expand_input": "",
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand": "",
    "airflow.sdk.exceptions:AirflowNotFoundException": "",
    "airflow.sdk.exceptions:AirflowRuntimeError": "",
    "airflow.sdk.exceptions:ErrorType.VARIABLE_NOT_FOUND": "",
    "airflow.sdk.execution_time.callback_runner:create_executable_runner": "logger",
    "airflow.sdk.execution_time.hitl:get_hitl_detail_content_detail": "",
    "airflow.sdk.execution_time.hitl:update_hitl_detail_response": "chosen_options params_input",
    "airflow.sdk.execution_time.hitl:upsert_hitl_detail": "ti_id subject body options params assigned_users",
    "airflow.sdk.execution_time.xcom:XCom.delete": "key dag_id task_id run_id map_index",
    "airflow.sdk.execution_time.xcom:XCom.get_one": "key dag_id task_id run_id map_index",
    "airflow.sdk.execution_time:comms.DeleteVariable": "key",
    "airflow.sdk.execution_time:comms.ErrorResponse": "error",
    "airflow.sdk.execution_time:comms.GetTaskStates": "dag_id task_ids run_ids map_index",
    "airflow.sdk.execution_time:comms.GetTICount": "dag_id task_ids run_ids states",
    "airflow.sdk.execution_time:comms.GetVariableKeys": "prefix limit offset",
    "airflow.sdk.execution_time:comms.GetVariable": "key",
    "airflow.sdk.execution_time:comms.PutVariable": "key value description",
    "airflow.sdk.execution_time:task_runner._xcom_push": "mapped_length",
    "airflow.sdk.log:mask_secret": "",
    "airflow.sdk.observability:stats.incr": "count tags",
    "airflow.sdk.observability:stats.normalize_name_for_stats": "",
    "airflow.sdk.observability:stats.timing": "tags",
    "airflow.sdk:BaseOperator._do_render_template_fields": "parent template_fields context jinja_env",
    "airflow.sdk:BaseOperator.iter_mapped_dependants": "",
    "airflow.sdk.serde:allow_class": "",
    "airflow.sdk:Context": "",
    "airflow.sdk:conf.getint": "",
    "airflow.sdk:get_current_context": "",
    "airflow.utils.session:create_session": "scoped",
    "airflow.utils.sqlalchemy:build_upsert_stmt": "",
    "airflow.utils.sqlalchemy:get_dialect_name": "",
    "airflow:__version__": "",
}
SYMBOL_ADDED_IN_3_4 = "airflow.models.task_coordinates:public_map_index_expression"
if version_compat.HAS_REGIONS:
    USED_SYMBOLS["airflow.models:xcom.select_producers"] = "run_id dag_ids task_ids map_indexes region_id"
    USED_SYMBOLS[SYMBOL_ADDED_IN_3_4] = ""


@pytest.mark.parametrize(("name", "parameters"), USED_SYMBOLS.items())
def test_symbol_exists_and_accepts_parameters(name, parameters):
    symbol = pkgutil.resolve_name(name.replace(":", "."))
    assert set(parameters.split()) <= set(inspect.signature(symbol).parameters if parameters else ())


def test_private_attributes_exist():
    with DAG("dag"):
        task = BaseOperator(task_id="task", pre_execute=print)
    runtime.mask_value("a.masked+value")

    assert (task._BaseOperator__from_mapped, task._pre_execute_hook) == (False, print)
    assert "a.masked+value" in runtime.get_masked_values()
    assert (
        "SUPERVISOR_COMMS" in pkgutil.resolve_name("airflow.sdk.execution_time.task_runner").__annotations__
    )


def test_symbol_list_matches_imports():
    imports = [
        node
        for path in Path(runtime.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    imported = {
        f"{node.module}:{alias.name}"
        for node in imports
        for alias in node.names
        if node.module.split(".")[0] == "airflow"
    }
    assert imported == {
        f"{module}:{name.split('.')[0]}"
        for module, name in (symbol.split(":") for symbol in (*USED_SYMBOLS, SYMBOL_ADDED_IN_3_4))
    }
