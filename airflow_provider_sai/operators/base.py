"""The base class of the operator, the sensor and a session's ``hold`` task."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import jinja2
from airflow.sdk import Context, literal
from airflow.sdk.exceptions import XComNotFound

from airflow_provider_sai._airflow import mapping, runtime, xcom
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.operators.arguments import validate_arguments, validate_at_parse_time
from airflow_provider_sai.plugins.plugin import SaiTurnLink
from airflow_provider_sai.rendering.templates import TemplateRenderer, is_reference
from airflow_provider_sai.typed_output import TypedOutput, add_producer, find_output_type

if TYPE_CHECKING:
    from airflow_provider_sai.execution.settings import TaskSettings


class BaseSaiTask(mapping.OperatorAdapter):
    """A task that runs the state machine, deferred or blocking."""

    operator_extra_links = (SaiTurnLink(),)
    ui_color = "#e4dcfa"

    sai_conn_id: str
    deferrable: bool
    return_model = False
    #: Raised only before a message is submitted, because a running turn needs no template.
    render_error: Exception | None = None
    unrendered_fields: frozenset[str] = frozenset()
    _is_killed = False

    @classmethod
    def validate_mapped_task(cls, mapped: Any, mapped_names: Collection[str] | None) -> None:
        """:param mapped_names: The arguments that task mapping supplies, if known at parse time."""
        arguments = mapped.partial_kwargs
        if callable(schema := arguments.get("output_schema")) and mapping.is_unserializable_class(schema):
            arguments.update(validate_arguments({"output_schema": schema}))
        if arguments.get("return_model"):
            _register_typed_output(mapped)

    def build_settings(self, context: Context, arguments: Mapping[str, Any]) -> TaskSettings:
        """:param arguments: The validated arguments, without ``unrendered_fields``."""
        raise NotImplementedError

    def resolve_settings(self, context: Context, event: Mapping[str, Any]) -> TaskSettings:
        """Return the settings for this worker run. An invalid argument becomes their ``validation_error``."""
        # Parsing a Dag needs no settings, and their classes are slow to import.
        from airflow_provider_sai.execution.settings import TaskSettings

        conn_id = None if "sai_conn_id" in self.unrendered_fields else str(self.sai_conn_id).strip()
        try:
            settings = self.build_settings(context, validate_arguments(vars(self), self.unrendered_fields))
            schema = vars(self).get("output_schema")
            if self.return_model and find_output_type(self.dag_id, self.task_id) != schema:
                raise SaiInvalidRequestError(
                    "return_model and its output_schema must go in partial(), not in expand()."
                )
        except SaiInvalidRequestError as error:
            return TaskSettings(conn_id=conn_id, validation_error=error)
        return dataclasses.replace(
            settings,
            conn_id=conn_id,
            deferrable=self.deferrable,
            return_model=self.return_model,
            execution_timeout=self.execution_timeout.total_seconds() if self.execution_timeout else math.inf,
            priority_weight=self.priority_weight,
        )

    def execute(self, context: Context) -> Any:
        return self.execute_complete(context, {"kind": "start"})

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        # Imported here, so that parsing a Dag loads neither the client nor the state machine.
        from airflow_provider_sai.operators.runner import TaskRunner

        runner = TaskRunner(self, self.resolve_settings(context, event), context, event)
        return runner.run(lambda: self._is_killed)

    def handle_trigger_failure(self, context: Context, error: str, traceback: str) -> Any:
        self.log.warning("The trigger did not finish: %s %s", error, traceback)
        return self.execute_complete(context, {"kind": "trigger_lost", "detail": error})

    def on_kill(self) -> None:
        # This runs in a signal handler, so the interrupted code aborts the turn.
        self._is_killed = True

    def render_fields(self, fields: dict[str, Any], context: Context, jinja_env: jinja2.Environment) -> None:
        runtime.guard_pre_execute(self, self._run_pre_execute)
        with self._capture_render_error(*fields):
            if mapping_error := context.get(mapping.MAPPING_ERROR_KEY):
                raise cast("Exception", mapping_error)
            if mapping.is_unmapped(self):
                self._escape_upstream_values(fields, context["ti"].map_index or 0)
            self._apply_renderer(fields, TemplateRenderer(self, context, jinja_env))
        if self.render_error:
            # This template can read unrendered fields, and its error would fail a completed task.
            context["map_index_template"] = None

    def _finish_init(self, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """Validate ``arguments`` and register the output type, if the Dag is being parsed."""
        if not mapping.is_unmapped(self):
            validate_at_parse_time(self.task_id, arguments, self.template_fields, self.get_dag(), defaults)
            if self.return_model:
                _register_typed_output(self)

    def _run_pre_execute(self, pre_execute: Callable[[], Any], context: Context) -> None:
        """Airflow calls ``pre_execute`` at every resume. After submission, its errors are ignored."""
        try:
            pre_execute()
        except Exception as error:
            from airflow_provider_sai.operators.task_instance import has_submitted_message

            if not has_submitted_message(context):
                raise
            self.log.warning(
                "Ignoring an error in pre_execute, because the message is already sent: %r", error
            )

    @contextlib.contextmanager
    def _capture_render_error(self, *field_names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, XComNotFound):
                hint = "To use one field of a task's output, set multiple_outputs=True on that task."
                error = SaiInvalidRequestError(f"{error} {hint}")
            self.render_error = self.render_error or error
            self.unrendered_fields = self.unrendered_fields.union(field_names)

    def _escape_upstream_values(self, fields: dict[str, Any], map_index: int) -> None:
        """Wrap the values that came from an upstream task in ``literal``, so that they are not rendered."""
        for name in mapping.find_upstream_names(self, map_index, fields) & fields.keys():
            if fields[name] is not None and not is_reference(fields[name]):
                fields[name] = literal(fields[name])

    def _apply_renderer(self, fields: dict[str, Any], renderer: TemplateRenderer) -> None:
        for name, value in fields.items():
            with self._capture_render_error(name):
                setattr(self, name, renderer.render_field(name, value))
                validate_arguments({name: getattr(self, name)})


def _register_typed_output(task: Any) -> None:
    add_producer(task)
    xcom.allow_xcom_class(TypedOutput)
