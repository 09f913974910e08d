"""``@task.sai``: a Sai task whose message is the return value of a function."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from airflow.sdk import Context, literal
from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, determine_kwargs

from airflow_provider_sai._airflow import mapping
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.operators.sai import SaiStructuredTaskOperator
from airflow_provider_sai.rendering.fields import FieldRenderer, RenderedFields
from airflow_provider_sai.rendering.templates import TemplateRenderer, is_reference


class SaiDecoratedOperator(DecoratedOperator, SaiStructuredTaskOperator):
    custom_operator_name = "@task.sai"
    template_fields: Sequence[str] = (
        *DecoratedOperator.template_fields,
        *SaiStructuredTaskOperator.template_fields,
    )
    template_fields_renderers = DecoratedOperator.template_fields_renderers | {"inputs": "json"}
    shallow_copy_attrs: Sequence[str] = ("python_callable", *SaiStructuredTaskOperator.shallow_copy_attrs)

    def __init__(self, *, python_callable: Callable[..., Any], **kwargs: Any) -> None:
        if "message" in kwargs:
            raise SaiInvalidRequestError(
                "@task.sai has no message parameter. Return the message from the function."
            )
        super().__init__(
            python_callable=python_callable,
            kwargs_to_upstream={"message": "(returned by the function)"},
            **kwargs,
        )

    def _finish_init(self, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        # The function returns the message and can add inputs, so neither is known at parse time.
        known_names = arguments.keys() - {"message", "inputs"}
        super()._finish_init({name: arguments[name] for name in known_names}, defaults)

    def _escape_upstream_values(self, fields: dict[str, Any], map_index: int) -> None:
        op_kwargs = fields["op_kwargs"]
        upstream_names = mapping.find_upstream_names(self, map_index, op_kwargs, parent_argument="op_kwargs")
        fields["op_kwargs"] = {
            name: literal(value) if name in upstream_names and not is_reference(value) else value
            for name, value in op_kwargs.items()
        }

    def _render_message_fields(self, fields: Mapping[str, Any], renderer: TemplateRenderer) -> None:
        """Leave these fields to ``_render_on_demand``, because they can use the function's inputs."""
        self._secret_templates = fields["secret_inputs"]

    def _render_on_demand(self, context: Context) -> RenderedFields:
        function = self.python_callable
        keywords = determine_kwargs(function, self.op_args, {**context, **self.op_kwargs})
        message, inputs = _parse_return_value(function(*self.op_args, **keywords))
        # idempotency_key and success_criteria can also use the function's arguments.
        bound = inspect.signature(function).bind(*self.op_args, **keywords)
        bound.apply_defaults()
        renderer = TemplateRenderer(
            self, cast("Context", {**context, **bound.arguments}), self.get_template_env()
        )
        field_renderer = FieldRenderer(renderer)
        field_renderer.add_inputs(self.inputs)
        rows = [value for value in (*self.op_args, *self.op_kwargs.values()) if isinstance(value, Mapping)]
        column_names = {name for row in rows for name in row} if inputs else ()
        field_renderer.add_inputs(inputs, is_rendered=True, column_names=column_names)
        field_renderer.add_inputs(getattr(self, "_secret_templates", self.secret_inputs), is_secret=True)
        return field_renderer.render_fields(literal(message), self.success_criteria, self.idempotency_key)


def sai_task(
    python_callable: Callable[..., Any] | None = None, *, multiple_outputs: bool = False, **kwargs: Any
) -> TaskDecorator:
    """
    Convert a function to a Sai task. Takes the arguments of ``SaiStructuredTaskOperator`` but ``message``.

    The function returns the message, ``(message, inputs)`` or ``{"message": ..., "inputs": ...}``, which is
    never rendered as Jinja. The message is not stored, so the function is called when the task starts and
    again after each wait in the queue. It should have no side effects.
    """
    # multiple_outputs is never inferred: the function's return type describes the message, not the output.
    decorate: Any = functools.partial(
        mapping.build_task_decorator,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=SaiDecoratedOperator,
        **kwargs,
    )
    return cast("TaskDecorator", decorate if python_callable is None else decorate(python_callable))


def _parse_return_value(value: Any) -> tuple[str, Any]:
    match value:
        case str():
            return value, None
        case [str() as message, Mapping() as inputs]:
            return message, inputs
        case {"message": str() as message, **other_items} if other_items.keys() <= {"inputs"}:
            return message, other_items.get("inputs")
    raise SaiInvalidRequestError(
        f"A @task.sai function must return the message or (message, inputs), not {type(value).__name__}."
    )
