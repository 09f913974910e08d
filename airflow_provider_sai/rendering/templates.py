"""
Jinja rendering that preserves the types of values and traces secrets.

Only text from the Dag's author is rendered. Another task's output may come from a web page, and Jinja can
read connections.
"""

import contextlib
import decimal
import functools
import inspect
import numbers
import os
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import jinja2
from airflow.sdk import BaseOperator, Context
from jinja2 import nodes
from jinja2.nativetypes import native_concat
from jinja2.visitor import NodeTransformer

from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.values import INPUT_TYPES, DecimalString, is_missing
from airflow_provider_sai.utils.secrets import Secrets, find_used_secrets

_ID_FIELDS = ("sai_conn_id", "machine_id", "session_id", "turn_id")
# A shorter result, as of ``password | first``, reveals little, and would be redacted from almost every text.
MIN_DERIVED_SECRET_LENGTH = 4


class InvalidInputError(jinja2.UndefinedError):
    """A template used an ``InvalidInput``."""


class InvalidInput(jinja2.StrictUndefined):
    """Replaces a value that Sai does not accept. It raises ``message`` only if a template uses it."""

    def __init__(self, message: str) -> None:
        super().__init__(hint=message, exc=InvalidInputError)

    def __repr__(self) -> str:
        return str(self)  # This raises, so a list that contains the input can't be rendered either.


class MissingInput(InvalidInput):
    """Can be tested, as in ``{% if note %}``, but not rendered."""

    def __init__(self, name: str, value: Any) -> None:
        description = "empty" if isinstance(value, str) else repr(value)
        super().__init__(
            f"The input {name!r} is {description}, but must be a string, number, boolean or date. "
            f"If it is optional, use it only inside {{% if {name} %}}."
        )

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or other == ""

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other


class TemplateRenderer:
    """Renders one task's values. In each method, ``name`` identifies the value in error messages."""

    def __init__(self, task: BaseOperator, context: Context, jinja_env: jinja2.Environment) -> None:
        self._task, self._context, self._env = task, context, jinja_env
        dag = task.get_dag()
        self._is_native = dag is not None and dag.render_template_as_native_obj
        # Native rendering would convert the key "1.10" to 1.1, so text uses a separate environment.
        self._text_env = dag.get_template_env(force_sandboxed=True) if dag and self._is_native else jinja_env
        self._delimiters = (
            jinja_env.variable_start_string,
            jinja_env.block_start_string,
            jinja_env.comment_start_string,
        )
        self.tracer = SecretTracer()
        self._results_by_callable_id: dict[int, Any] = {}

    def render_field(self, name: str, value: Any) -> Any:
        """Render a template field that has no access to the inputs."""
        if name in _ID_FIELDS and value is not None:
            return require_value(name, self.render_text(name, value))
        return self._render_value(name, value)

    def render_text(self, name: str, value: Any, variables: Mapping[str, Any] | None = None) -> Any:
        """Render to a string. ``variables`` shadow Airflow's context."""
        if isinstance(value, list | tuple):
            return [self.render_text(name, item, variables) for item in value]
        return self._render_template(name, value, variables, lambda output: output)

    def render_prompt(self, name: str, value: Any, variables: Mapping[str, Any] | None = None) -> Any:
        """Render text for the agent: numbers have no exponent, and a NaN is an error."""

        def format_output(output: Any) -> Any:
            if output is not None and is_missing(output):
                raise SaiInvalidRequestError(
                    f"An expression in {name} evaluates to {output!r}, which is a missing value."
                )
            is_fraction = isinstance(output, decimal.Decimal | float)
            return DecimalString.from_number(name, output) if is_fraction else output

        return self._render_template(name, value, variables, format_output)

    def evaluate_input(
        self, name: str, source: Any, variables: Mapping[str, Any] | None = None, *, verbatim: bool = False
    ) -> tuple[Any, Any]:
        """
        Return an input's value, and the value that Airflow's own rendering produces.

        A template that consists of one expression keeps that expression's type. As text, ``0`` and ``False``
        would be true in ``{% if %}``, and a missing XCom would reach the agent as "None".

        :param verbatim: Do not parse the text as a Python literal, even with native rendering.
        """
        if not self._is_template(source):
            value = self._render_value(name, source)
            return value, value
        outputs: list[Any] = []

        def record_output(output: Any) -> Any:
            outputs.append(output)
            return output

        text = self._render_template(name, source, variables, record_output)
        if len(outputs) == 1 and text.strip() == str(value := outputs[0]).strip() and _has_input_type(value):
            return value, value if self._is_native or text in ("True", "False") else text
        if self._is_native and not verbatim:
            value = native_concat([text])
            return value, value
        has_numbers = any(isinstance(item, decimal.Decimal | float) or is_missing(item) for item in outputs)
        return self.render_prompt(name, source, variables) if has_numbers else text, text

    def resolve_reference(self, value: Any) -> Any:
        """Return any other value unchanged. A callable is called at most once."""
        if not callable(value):
            return value.resolve(self._context) if is_reference(value) else value
        if id(value) not in self._results_by_callable_id:
            self._results_by_callable_id[id(value)] = self._call_function(value)
        return self._results_by_callable_id[id(value)]

    def find_variable_names(self, name: str, source: str) -> frozenset[str]:
        return find_variable_names(name, source, self._text_env)

    def _render_value(self, name: str, value: Any) -> Any:
        """Render as Airflow does, except that a string without Jinja syntax is returned unchanged."""
        if isinstance(value, list | tuple):
            return [self._render_value(name, item) for item in value]
        if isinstance(value, str) and not self._is_template(value):
            return value
        if callable(value):
            return self.resolve_reference(value)
        with convert_template_errors(name):
            return self._task.render_template(value, self._context, self._env)

    def _call_function(self, function: Callable[..., Any]) -> Any:
        """Pass ``context`` and ``jinja_env`` as Airflow does, or only the context to a single parameter."""
        # An annotation may refer to a name that is imported only under TYPE_CHECKING.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        match list(signature.parameters.values()):
            case [parameter] if parameter.kind is parameter.KEYWORD_ONLY:
                return function(**{parameter.name: self._context})
            case [parameter] if parameter.kind is not parameter.VAR_KEYWORD:
                return function(self._context)
        return function(context=self._context, jinja_env=self._env)

    def _render_template(
        self, name: str, source: Any, variables: Mapping[str, Any] | None, on_output: Callable[[Any], Any]
    ) -> Any:
        if not self._is_template(source):
            return self.resolve_reference(source)
        dag_finalize = self._text_env.finalize
        # pass_context prevents Jinja from finalizing constants at compile time.
        finalize = jinja2.pass_context(
            lambda context, value: on_output(context.call(dag_finalize, value) if dag_finalize else value)
        )
        with convert_template_errors(name):
            template = self.tracer.compile_template(self._text_env, source, finalize=finalize)
            context = cast("Context", {**self._context, **(variables or {})})
            return runtime.render_template_to_string(template, context)

    def _is_template(self, value: Any) -> bool:
        return isinstance(value, str) and any(delimiter in value for delimiter in self._delimiters)


def is_reference(value: Any) -> bool:
    """Return whether ``value`` is resolved at run time and then not rendered: an XComArg or a callable."""
    return callable(value) or (hasattr(value, "resolve") and not isinstance(value, os.PathLike))


def _has_input_type(value: Any) -> bool:
    """Return whether ``value`` itself is validated as the input. Another object, like a path, is text."""
    if isinstance(value, str | jinja2.Undefined):
        return False
    is_scalar = isinstance(value, INPUT_TYPES) or str(value) in ("True", "False")
    return is_scalar or isinstance(value, Iterable) or is_missing(value)


def require_value(name: str, value: Any) -> Any:
    """Reject the result of a missing XCom, which would otherwise silently disable the option."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "None")):
        raise SaiInvalidRequestError(
            f"{name} is set, but rendered to the empty value {value!r}. Check its template or XCom."
        )
    return value


@functools.lru_cache(maxsize=256)
def find_variable_names(name: str, source: str, env: jinja2.Environment) -> frozenset[str]:
    """Return the variables that the template ``source`` reads and does not assign."""
    with convert_template_errors(name):
        name_nodes = list(env.parse(source).find_all(nodes.Name))
    assigned_names = {node.name for node in name_nodes if node.ctx != "load"}
    return frozenset({node.name for node in name_nodes} - assigned_names)


@contextlib.contextmanager
def convert_template_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise SaiInvalidRequestError(str(error)) from None
    except jinja2.UndefinedError as error:
        raise SaiInvalidRequestError(
            f"{name} can't be rendered: {error}. Use an input or a variable of Airflow's template context."
        ) from None
    except TypeError as error:
        raise SaiInvalidRequestError(f"{name} can't be rendered: {error}.") from None
    except jinja2.TemplateError as error:
        raise SaiInvalidRequestError(f"{name} is not a valid Jinja template: {error}.") from None


class SecretTracer:
    """Taint tracking: a filter, call or slice of a secret, as in ``{{ password | upper }}``, is a secret."""

    def __init__(self) -> None:
        self.explicit: set[str] = set()
        self.inferred: set[str] = set()
        #: Lists, bytes and other objects derived from a secret, each with the set of that secret, by ``id``.
        self._tainted_objects: dict[int, tuple[Any, set[str]]] = {}

    def get_secrets(self, texts: Iterable[str]) -> Secrets:
        """Return the traced secrets, and Airflow's masked values that occur in ``texts``."""
        explicit = self.explicit | find_used_secrets(texts, runtime.get_masked_values())
        return Secrets(frozenset(explicit), frozenset(self.inferred - explicit))

    def compile_template(self, env: jinja2.Environment, source: str, **options: Any) -> jinja2.Template:
        overlay: Any = env.overlay(**options)
        filters = env.filters | {_SliceTransformer.FILTER_NAME: lambda value, *bounds: value[slice(*bounds)]}
        overlay.filters = {name: self._trace_function(function) for name, function in filters.items()}
        overlay.tests = env.tests | {"none": lambda value: value is None or isinstance(value, MissingInput)}
        overlay.getitem = self._trace_function(overlay.getitem)
        if overlay.sandboxed:
            overlay.call = self._trace_function(overlay.call)
        return cast("jinja2.Template", overlay.from_string(_SliceTransformer().visit(overlay.parse(source))))

    def _trace_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_and_trace(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            # In ``password.upper()``, the secret is the bound method's ``__self__``.
            arguments = (*args, *kwargs.values())
            operands = [getattr(item, "__self__", item) if callable(item) else item for item in arguments]
            self._propagate_taint(result, operands)
            return result

        return call_and_trace

    def _propagate_taint(self, result: Any, operands: list[Any]) -> None:
        if result is None or isinstance(result, numbers.Number | Mapping | jinja2.Undefined):
            return
        if any(result is operand for operand in operands):
            return  # An operand was returned unchanged, as by the filter ``default``.
        texts = [operand for operand in operands if isinstance(operand, str)]
        for secret_set, candidates in (
            (self.explicit, self.explicit | runtime.get_masked_values()),
            (self.inferred, self.inferred),
        ):
            used_secrets = find_used_secrets(texts, candidates)
            is_tainted = bool(used_secrets) or any(
                self._tainted_objects.get(id(operand), (None, None))[1] is secret_set for operand in operands
            )
            if is_tainted and isinstance(result, str):
                secret_set.update(_find_derived_secrets(result, used_secrets))
            elif is_tainted:
                self._tainted_objects.setdefault(id(result), (result, secret_set))


def _find_derived_secrets(result: str, secrets: Iterable[str]) -> set[str]:
    """Return the case-insensitive matches of ``secrets`` in ``result``, or else all of ``result``."""
    matches = {text for secret in secrets for text in re.findall(re.escape(secret), result, re.IGNORECASE)}
    return matches or ({str(result)} if len(result.strip()) >= MIN_DERIVED_SECRET_LENGTH else set())


class _SliceTransformer(NodeTransformer):
    """Replaces each slice with a filter. Jinja compiles a slice to plain Python, which can't be traced."""

    FILTER_NAME = "sai_slice"

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if not isinstance(index := node.arg, nodes.Slice):
            return node
        bounds = [bound or nodes.Const(None) for bound in (index.start, index.stop, index.step)]
        filter_node = nodes.Filter(node.node, self.FILTER_NAME, bounds, [], None, None, lineno=node.lineno)
        return filter_node.set_environment(node.environment)  # type: ignore[arg-type]
