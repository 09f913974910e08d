"""Overrides of Airflow's operator internals: template rendering, trigger failures and task mapping."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jinja2
from airflow import __version__ as airflow_version
from airflow.sdk import BaseOperator, Context
from airflow.sdk.bases.operator import partial as airflow_partial
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

from airflow_provider_sai.client.errors import SaiConfigError

_FROM_MAPPED_ATTRIBUTE = "_BaseOperator__from_mapped"
#: The context key of the error that was raised while the task's mapped arguments were resolved.
MAPPING_ERROR_KEY = "sai_mapping_error"


class OperatorAdapter(BaseOperator):
    """Forwards two of Airflow's internal calls to methods that a subclass implements."""

    def render_fields(self, fields: dict[str, Any], context: Context, jinja_env: jinja2.Environment) -> None:
        """Replace the task's template fields, whose current values are ``fields``, with rendered values."""
        raise NotImplementedError

    def handle_trigger_failure(self, context: Context, error: str, traceback: str) -> Any:
        """Resume a task whose trigger crashed or timed out."""
        raise NotImplementedError

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        # A mapped task bypasses the public render_template_fields. Without this override, Airflow would
        # render its upstream data as Jinja, and fail on the input placeholders in its message.
        if parent is self:
            self.render_fields({name: getattr(self, name) for name in template_fields}, context, jinja_env)
        else:
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        # Without this override, Airflow would fail the task and leave its turn running.
        failure = next_kwargs or {}
        traceback = "".join(failure.get("traceback") or ())
        return self.handle_trigger_failure(context, str(failure.get("error")), traceback)


def is_unserializable_class(value: Any) -> bool:
    """Airflow serializes a class in ``partial()`` as its source, and fails on one like ``Decimal``."""
    try:
        inspect.getsource(value)
    except (OSError, TypeError) as error:
        return isinstance(error, OSError)
    return False


def is_unmapped(task: BaseOperator) -> bool:
    """Whether a worker built ``task`` for one map index. Any other task is built when its Dag is parsed."""
    if not (hasattr(task, _FROM_MAPPED_ATTRIBUTE) and hasattr(BaseOperator, "_do_render_template_fields")):
        raise _build_unsupported_version_error()
    return bool(getattr(task, _FROM_MAPPED_ATTRIBUTE))


def find_upstream_names(
    task: BaseOperator, map_index: int, values: Mapping[str, Any], parent_argument: str | None = None
) -> set[str]:
    """
    Return the names in ``values`` that task mapping filled with an upstream task's data.

    Airflow renders what ``expand_kwargs`` reads from an XCom as if the Dag's author had written it.

    :param parent_argument: The argument that contains ``values``, if they are not the task's own arguments.
    """
    dag = task.get_dag()
    mapped = dag and dag.task_dict.get(task.task_id)
    if not isinstance(mapped, MappedOperator):
        raise _build_unsupported_version_error()
    expand_input = mapped._get_specified_expand_input().value
    if isinstance(expand_input, Mapping):
        return {name for name, column in expand_input.items() if hasattr(column, "resolve")}
    if isinstance(expand_input, Sequence) and isinstance(expand_input[map_index], Mapping):
        return set()
    authored = mapped.partial_kwargs[parent_argument] if parent_argument else mapped.partial_kwargs
    return {name for name, value in values.items() if value is not None and value is not authored.get(name)}


def build_partial(operator_class: type[BaseOperator], **kwargs: Any) -> Any:
    """Like ``BaseOperator.partial``, but expanding the result calls ``_prepare_mapped_task``."""
    partial: Any = airflow_partial(operator_class, **kwargs)
    partial.__class__ = _SaiOperatorPartial
    return partial


class _SaiOperatorPartial(OperatorPartial):
    __slots__ = ()

    def _expand(self, *args: Any, **kwargs: Any) -> Any:
        mapped = super()._expand(*args, **kwargs)
        _prepare_mapped_task(mapped)
        return mapped


def build_task_decorator(function: Callable[..., Any], /, **options: Any) -> Any:
    """Like ``task_decorator_factory``, but expanding the result calls ``_prepare_mapped_task``."""
    from airflow.sdk.bases.decorator import task_decorator_factory

    decorator: Any = task_decorator_factory(function, **options)
    decorator.__class__ = _get_decorator_class()
    return decorator


@functools.cache
def _get_decorator_class() -> type:
    from airflow.sdk.bases.decorator import _TaskDecorator

    class SaiTaskDecorator(_TaskDecorator):  # type: ignore[type-arg]
        def _expand(self, *args: Any, **kwargs: Any) -> Any:
            output: Any = super()._expand(*args, **kwargs)
            _prepare_mapped_task(output.operator)
            return output

    return SaiTaskDecorator


def _prepare_mapped_task(mapped: Any) -> None:
    # Airflow resolves the mapped arguments at every resume, and fails the task if their XCom was deleted.
    # Without this override, a running turn would be orphaned, or a completed result lost.
    mapped.__dict__["_expand_mapped_kwargs"] = functools.partial(_resolve_mapped_arguments, mapped)
    # Airflow builds the operator only on a worker, so an invalid argument would not fail the Dag's import.
    expand_input = mapped.expand_input.value
    mapped_names = expand_input.keys() if isinstance(expand_input, Mapping) else None
    mapped.operator_class.validate_mapped_task(mapped, mapped_names)


def _resolve_mapped_arguments(mapped: Any, context: Any) -> Any:
    """On an error, store it in ``context`` and use None for each required argument, so that the task runs."""
    try:
        return type(mapped)._expand_mapped_kwargs(mapped, context)
    except Exception as error:
        context[MAPPING_ERROR_KEY] = error
    function = getattr(mapped, "python_callable", None)
    partial_arguments = mapped.partial_kwargs["op_kwargs"] if function else mapped.partial_kwargs
    parameters = inspect.signature(function or mapped.operator_class.__init__).parameters
    placeholders = {
        name: None
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and name not in ("self", *partial_arguments)
    }
    return {"op_kwargs": placeholders} if function else placeholders, set()


def _build_unsupported_version_error() -> SaiConfigError:
    return SaiConfigError(
        f"On Airflow {airflow_version}, this provider can't distinguish a Dag's templates from upstream "
        "data, so it renders nothing. Upgrade airflow-provider-sai."
    )
