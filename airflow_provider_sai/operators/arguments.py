"""Validate and normalize a task's arguments, at parse time and on the worker."""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from pathlib import PurePath
from typing import Any

import jinja2
from airflow.sdk import DAG

from airflow_provider_sai._airflow import runtime, xcom
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.message import (
    PLACEHOLDER,
    add_finished_check,
    normalize_checks,
    validate_check_texts,
    validate_criteria,
    validate_idempotency_key,
    validate_inputs_used,
    validate_thinking_level,
)
from airflow_provider_sai.client.values import (
    is_missing,
    split_ids,
    unwrap_numpy_scalar,
    validate_flag,
    validate_input,
    validate_input_names,
    validate_size,
    validate_text,
)
from airflow_provider_sai.hooks import validate_path
from airflow_provider_sai.rendering.templates import find_variable_names, is_reference

#: Takes the parameter's name and its value, and returns the normalized value.
type Validator = Callable[[str, Any], Any]

_JINJA_DELIMITER = re.compile(r"\{[{%#]")
_NO_DEFAULT = object()
_TEXT_PARAMETERS = ("message", "success_criteria", "idempotency_key")


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    is_scalar = isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Collection)
    return [value] if is_scalar else list(value)


def _validate_duration(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else unwrap_numpy_scalar(value)
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 < seconds < math.inf:
        raise SaiInvalidRequestError(
            f"{name} must be a positive number of seconds or a timedelta, not {value!r}."
        )
    return float(seconds)


def _validate_identifier(name: str, value: Any) -> str:
    return validate_text(name, value).strip()


def _validate_directories(name: str, value: Any) -> tuple[str, ...]:
    paths = [str(item) if isinstance(item, PurePath) else item for item in _to_list(value)]
    if not paths:
        raise SaiInvalidRequestError(f"{name} is empty. List at least one directory, or omit it.")
    return tuple(_validate_identifier(name, path) for path in paths)


def _validate_machine_ids(name: str, value: Any) -> list[str]:
    if not (machine_ids := split_ids([validate_text(name, item) for item in _to_list(value)])):
        raise SaiInvalidRequestError(f"{name} is empty. List at least one id, or omit it.")
    return machine_ids


def _validate_schema(name: str, value: Any) -> Any:
    from airflow_provider_sai.schema import build_output_schema

    return build_output_schema(value)


def _validate_reason_codes(name: str, value: Any) -> frozenset[str]:
    import difflib

    from airflow_provider_sai.execution.result import KNOWN_REASONS

    texts = [validate_text(name, item).lower() for item in _to_list(value)]
    codes = split_ids(texts)
    # Sai adds codes over time, so an unknown code is rejected only if it resembles a known one.
    for code in (*codes, *(text for text in texts if set(split_ids(text)).isdisjoint(KNOWN_REASONS))):
        suggestions = difflib.get_close_matches(code, KNOWN_REASONS, n=1, cutoff=0.8)
        if suggestions and code not in KNOWN_REASONS:
            raise SaiInvalidRequestError(
                f"{name} has the unknown reason code {code!r}. Did you mean {suggestions[0]!r}?"
            )
    return frozenset(codes)


def _build_choice_validator(*choices: str) -> Validator:
    def validate_choice(name: str, value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            raise SaiInvalidRequestError(f"{name} must be {expected}, not {value!r}.")
        return choice

    return validate_choice


def _validate_approval_policy(name: str, value: Any) -> Any:
    policy = value.strip().lower() if isinstance(value, str) else value
    if not callable(policy) and policy not in ("ask", "deny", "fail"):
        raise SaiInvalidRequestError(f"{name} must be 'ask', 'deny', 'fail' or a callable, not {value!r}.")
    return policy


def _validate_approvers(name: str, value: Any) -> list[dict[str, str]]:
    users = [user if isinstance(user, Mapping) else {"id": user} for user in _to_list(value)]
    if not users:
        raise SaiInvalidRequestError(f"{name} is empty. Omit it to let any authorized user answer.")
    if not all(isinstance(user.get("id"), str | int) and str(user["id"]).strip() for user in users):
        raise SaiInvalidRequestError(f"{name} must be user ids, or dicts with an 'id' and a 'name'.")
    return [{"id": str(user["id"]).strip(), "name": str(user.get("name") or user["id"])} for user in users]


def _validate_notifiers(name: str, value: Any) -> list[Callable[..., Any]]:
    if not all(map(callable, notifiers := _to_list(value))):
        raise SaiInvalidRequestError(f"{name} must be Airflow notifiers, or functions of the task's context.")
    return notifiers


#: These parameters also accept None.
_OPTIONAL_VALIDATORS: dict[str, Validator] = {
    "output_schema": _validate_schema,
    "thinking_level": lambda _, value: validate_thinking_level(value),
    "machine_id": _validate_machine_ids,
    "retry_on": _validate_reason_codes,
    "approvers": _validate_approvers,
    "notifiers": _validate_notifiers,
    "download_from": _validate_directories,
    "attachments": lambda _, value: [validate_path("An attachment", item) for item in _to_list(value)],
    **dict.fromkeys(("trajectory_path", "download_to"), validate_path),
    **dict.fromkeys(("session_id", "model"), _validate_identifier),
    **dict.fromkeys(("record_trajectory", "autonomous"), validate_flag),
}
_VALIDATORS: dict[str, Validator] = {
    **_OPTIONAL_VALIDATORS,
    "on_approval": _validate_approval_policy,
    "on_denied": _build_choice_validator("fail", "skip", "continue"),
    "on_blocked": _build_choice_validator("fail", "ask"),
    "max_download_size": validate_size,
    **dict.fromkeys(("sai_conn_id", "turn_id"), _validate_identifier),
    **dict.fromkeys(("new_session", "safe_to_repeat", "deferrable", "return_model"), validate_flag),
    **dict.fromkeys(
        ("poll_interval", "turn_timeout", "approval_timeout", "queue_timeout", "idle_timeout"),
        _validate_duration,
    ),
}


def validate_arguments(arguments: Mapping[str, Any], excluded_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the normalized value of each argument that has a validator."""
    validated = {}
    for name, validate in _VALIDATORS.items():
        if name in arguments and name not in excluded_names:
            value = arguments[name]
            validated[name] = (
                None if value is None and name in _OPTIONAL_VALIDATORS else validate(name, value)
            )
    if "output_schema" in validated:
        has_multiple_outputs = bool(arguments.get("multiple_outputs"))
        if validated.get("return_model"):
            _validate_return_model(validated["output_schema"], has_multiple_outputs=has_multiple_outputs)
        if has_multiple_outputs:
            _validate_multiple_outputs(validated["output_schema"])
    return validated


def _validate_return_model(schema: Any, *, has_multiple_outputs: bool) -> None:
    if not (schema and schema.is_python_type):
        raise SaiInvalidRequestError(
            "return_model=True needs a type as output_schema, such as a Pydantic model."
        )
    if has_multiple_outputs:
        raise SaiInvalidRequestError(
            "return_model=True pushes one object, so it excludes multiple_outputs=True. Remove one."
        )


def _validate_multiple_outputs(schema: Any) -> None:
    """Airflow would raise these errors only after the agent has done the work."""
    if schema is None or schema.is_wrapped or schema.json.get("type", "object") != "object":
        raise SaiInvalidRequestError("multiple_outputs=True needs an output_schema that describes an object.")
    for field_name in sorted(xcom.find_top_level_fields(schema.json)):
        if reason := xcom.get_key_error(field_name):
            raise SaiInvalidRequestError(
                f"With multiple_outputs=True, the field {field_name!r} is not a valid XCom key, because "
                f"{reason}. Rename the field, or read it from the whole output."
            )


def validate_download_destination(schema: Any, download_to: Any) -> None:
    if schema and schema.has_files and download_to is None:
        raise SaiInvalidRequestError("output_schema has a SaiFile, so set download_to to its destination.")


def validate_at_parse_time(
    task_id: str,
    arguments: Mapping[str, Any],
    template_fields: Collection[str],
    dag: DAG | None,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """
    Validate all but templates and XComs. The worker validates every argument again after rendering.

    :param arguments: An argument that is absent can still be supplied by task mapping.
    :param defaults: The operator's default values. They are valid, and skipping them saves parse time.
    """
    try:
        inputs = _validate_all_inputs(arguments)
        validated = validate_arguments(_select_literals(arguments, template_fields, defaults or {}))
        if "download_to" in arguments:
            validate_download_destination(validated.get("output_schema"), arguments["download_to"])
        templates = _validate_texts(arguments)
        # With custom delimiters or extensions, only the Dag's own Jinja environment can parse the templates.
        if dag is not None and not dag.jinja_environment_kwargs:
            has_all_texts = arguments.keys() >= set(_TEXT_PARAMETERS)
            _validate_placeholders(templates, inputs, dag, has_all_texts=has_all_texts)
    except SaiInvalidRequestError as error:
        raise SaiInvalidRequestError(f"Task {task_id!r}: {error}") from None


def _select_literals(
    arguments: Mapping[str, Any], template_fields: Collection[str], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments that need validation and contain no template or XCom."""
    literals = {"multiple_outputs": arguments.get("multiple_outputs")}
    for name in _VALIDATORS:
        if name not in arguments:
            continue
        value = arguments[name]
        # The default output_schema is invalid with return_model or multiple_outputs.
        if value is defaults.get(name, _NO_DEFAULT) and name != "output_schema":
            continue
        if name not in template_fields or all(map(_is_literal, _to_list(value))):
            literals[name] = value
    return literals


def _is_literal(value: Any) -> bool:
    return not (_JINJA_DELIMITER.search(value) if isinstance(value, str) else is_reference(value))


def _validate_all_inputs(arguments: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return ``inputs`` and ``secret_inputs`` merged, or None if their names are not known until run time."""
    plain, secret = _validate_inputs(arguments, "inputs"), _validate_inputs(arguments, "secret_inputs")
    if plain is None or secret is None:
        return None
    if duplicate_names := plain.keys() & secret.keys():
        raise SaiInvalidRequestError(f"{min(duplicate_names)!r} is in both inputs and secret_inputs.")
    return {**plain, **secret}


def _validate_inputs(arguments: Mapping[str, Any], parameter_name: str) -> Mapping[str, Any] | None:
    if (source := arguments.get(parameter_name)) is None:
        return {} if parameter_name in arguments else None
    if is_reference(source) or isinstance(source, str):
        return None
    inputs = validate_input_names(source, parameter_name)
    for name, value in inputs.items():
        # A missing value is an error only if it is certain to reach the agent.
        if _is_literal(value) and (not is_missing(value) or _is_always_used(name, arguments.get("message"))):
            validate_input(name, value)
    return inputs


def _is_always_used(input_name: str, message: Any) -> bool:
    return isinstance(message, str) and "{%" not in message and input_name in PLACEHOLDER.findall(message)


def _validate_texts(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the parameter name and the value of each template that can use the inputs."""
    message, criteria, key = map(arguments.get, _TEXT_PARAMETERS)
    if "message" in arguments and not is_reference(message):
        validate_text("message", message)
    if key is not None and _is_literal(key):
        validate_idempotency_key(key)
    templates = [("message", message), ("idempotency_key", key)]
    offers_screen = str(arguments.get("on_blocked")).strip().lower() == "ask"
    for text in _validate_criteria_texts(criteria, offers_screen=offers_screen):
        templates.append(("success_criteria", text))
    if isinstance(secret_inputs := arguments.get("secret_inputs"), Mapping):
        templates += [("secret_inputs", text) for text in secret_inputs.values() if isinstance(text, str)]
    return templates


def _validate_criteria_texts(criteria: Any, *, offers_screen: bool) -> list[Any]:
    """Return the text of each check."""
    if criteria is None or criteria is False or is_reference(criteria):
        return [criteria]
    if isinstance(criteria, str):
        if _is_literal(criteria):
            validate_criteria(criteria)
            if offers_screen:
                add_finished_check(criteria, is_required=True)
        return [criteria]
    checks = normalize_checks(criteria)
    if offers_screen:
        add_finished_check(checks, is_required=True)
    validate_check_texts([check for check in checks if _is_literal(check.get("check"))])
    return [check.get("check") for check in checks]


def _validate_placeholders(
    templates: list[tuple[str, Any]], inputs: Mapping[str, Any] | None, dag: DAG, *, has_all_texts: bool
) -> None:
    used_names: set[str] = set()
    for parameter_name, template in templates:
        if isinstance(template, str):
            referenced_names, required_names = _find_template_names(parameter_name, template)
            used_names |= referenced_names
            if inputs is None:
                continue
            if missing_names := required_names.difference(inputs, dag.user_defined_macros or ()):
                raise SaiInvalidRequestError(
                    f"{parameter_name} has the placeholder {{{{{min(missing_names)}}}}}, "
                    "but there is no input with that name."
                )
    if inputs and has_all_texts and not any(is_reference(template) for _, template in templates):
        validate_inputs_used(inputs, used_names)


@functools.lru_cache(maxsize=256)
def _find_template_names(parameter_name: str, template: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names that ``template`` can use, and those that only an input or a macro can supply."""
    variables = find_variable_names(parameter_name, template, _get_jinja_environment())
    placeholders = set(PLACEHOLDER.findall(template))
    return variables | placeholders, (variables & placeholders) - runtime.KNOWN_CONTEXT_KEYS


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    return jinja2.Environment(extensions=["jinja2.ext.do"])
