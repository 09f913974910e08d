"""Render the inputs, and the fields that use them: ``message``, ``success_criteria``, ``idempotency_key``."""

import contextlib
import decimal
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.message import (
    INPUT_NAME_PATTERN,
    Criteria,
    Message,
    build_structured_template,
    normalize_checks,
    split_at_inputs,
    validate_criteria,
    validate_idempotency_key,
    validate_inputs_used,
    validate_placeholders,
)
from airflow_provider_sai.client.values import (
    DecimalString,
    InputValue,
    is_missing,
    validate_input,
    validate_input_names,
    validate_text,
)
from airflow_provider_sai.rendering.templates import (
    InvalidInput,
    MissingInput,
    TemplateRenderer,
    convert_template_errors,
    is_reference,
    require_value,
)
from airflow_provider_sai.utils.secrets import Secrets, TextRedactor

#: Each value is an ``InputValue`` or an ``InvalidInput``.
type Inputs = dict[str, Any]
type RenderFunction = Callable[[str, Any, Mapping[str, Any]], Any]


@dataclass(frozen=True, eq=False, repr=False)
class MessageTemplate:
    """A message after Jinja rendering, with Sai's ``{{name}}`` placeholders still unfilled."""

    #: Literal text and input names, alternating.
    parts: list[str]
    inputs: Inputs

    @classmethod
    def from_parts(cls, parts: list[str], inputs: Inputs) -> Self:
        """Drop the invalid inputs, and raise if a placeholder refers to one."""
        with convert_template_errors("message"):
            for name in parts[1::2]:
                str(inputs[name])  # An InvalidInput raises its own message.
        valid_inputs = {name: value for name, value in inputs.items() if not isinstance(value, InvalidInput)}
        return cls(parts, valid_inputs)

    @property
    def text(self) -> str:
        return "".join(f"{{{{{part}}}}}" if index % 2 else part for index, part in enumerate(self.parts))

    def fill_placeholders(self) -> str:
        return "".join(str(self.inputs[part]) if index % 2 else part for index, part in enumerate(self.parts))

    def to_message(self, *, has_options: bool) -> Message:
        template, inputs = build_structured_template(self.parts, self.inputs, has_options=has_options)
        return Message(template=template, inputs=inputs)


@dataclass(frozen=True, eq=False, repr=False)
class RenderedFields:
    message: MessageTemplate
    #: With values formatted as Airflow does. An earlier release may have sent this under the same key.
    legacy_message: MessageTemplate | None
    #: False disables the default check.
    criteria: Criteria | Literal[False] | None
    idempotency_key: str | None
    secrets: Secrets
    secret_names: frozenset[str]
    input_names: list[str]
    #: The columns of a row that no field uses.
    unused_inputs: list[str]

    def get_display_values(self) -> dict[str, Any]:
        """Return the fields for Rendered Templates, where Airflow redacts only its own masked values."""
        redact = TextRedactor(self.secrets.all, whole_words=True)

        def redact_value(value: Any) -> Any:
            return value if (text := redact(str(value))) == str(value) else text

        # map_index_template may also refer to an unused or missing input.
        values = dict.fromkeys(self.input_names) | self.message.inputs
        inputs = {name: redact_value(values[name]) for name in values if name not in self.secret_names}
        if isinstance(self.criteria, list):
            criteria = [check | {"check": redact_value(check["check"])} for check in self.criteria]
        else:
            criteria = redact_value(self.criteria)
        return {
            "message": redact_value(self.message.text),
            "inputs": {name: str(item) if isinstance(item, str) else item for name, item in inputs.items()},
            "success_criteria": criteria,
            "idempotency_key": redact_value(self.idempotency_key),
        }


class FieldRenderer:
    """Call ``add_inputs`` for the plain inputs, then for the secret inputs, and then ``render_fields``."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer, self._tracer = renderer, renderer.tracer
        self._inputs: Inputs = {}
        #: Formatted as Airflow does. Idempotency keys use these, because another format is another key.
        self._legacy_inputs: Inputs = {}
        self._secret_names: set[str] = set()
        self._column_names: set[str] = set()
        self._used_names: set[str] = set()

    def add_inputs(
        self,
        inputs: Any,
        *,
        is_secret: bool = False,
        is_rendered: bool = False,
        column_names: Collection[Any] = (),
    ) -> None:
        """:param column_names: The keys of ``inputs`` that come from a table row, and may be unused."""
        parameter_name = "secret_inputs" if is_secret else "inputs"
        if not is_rendered and (is_reference(inputs) or isinstance(inputs, str)):
            inputs, is_rendered = self._renderer.evaluate_input(parameter_name, inputs)[0], True
            column_names = inputs if isinstance(inputs, Mapping) else ()
        if column_names:
            row = _normalize_headers({name: value for name, value in inputs.items() if name in column_names})
            self._column_names.update(row)
            for name, cell in row.items():
                value = _convert_cell(name, cell)
                self._add_input(name, value, value, is_secret=is_secret)
            inputs = {name: value for name, value in inputs.items() if name not in column_names}
        # A secret's template can use a plain input, for example as a connection id.
        variables = dict(self._inputs) if is_secret else None
        for name, source in validate_input_names({} if inputs is None else inputs, parameter_name).items():
            value = legacy_value = source
            if not is_rendered:
                value, legacy_value = self._renderer.evaluate_input(
                    f"{parameter_name}[{name!r}]", source, variables, verbatim=is_secret
                )
                if is_secret and isinstance(source, str):
                    self._used_names |= self._renderer.find_variable_names(parameter_name, source)
            value = MissingInput(name, value) if is_missing(value) else value
            self._add_input(name, value, legacy_value, is_secret=is_secret)

    def _add_input(self, name: str, value: Any, legacy_value: Any, *, is_secret: bool) -> None:
        if name in (self._inputs if is_secret else self._secret_names):
            raise SaiInvalidRequestError(f"{name!r} is in both inputs and secret_inputs. Remove it from one.")
        if is_secret:
            self._secret_names.add(name)
        if isinstance(value, InvalidInput):
            self._inputs[name] = self._legacy_inputs[name] = value
            return
        self._inputs[name] = value = validate_input(name, value)
        self._legacy_inputs[name] = _validate_legacy_input(name, legacy_value)
        if is_secret:
            runtime.mask_value(str(value))  # Before any rendering, because a Jinja error can quote the value.
        if not isinstance(value, bool) and (is_secret or runtime.is_sensitive_name(name)):
            (self._tracer.explicit if is_secret else self._tracer.inferred).add(str(value))

    def render_fields(self, message: Any, criteria: Any, idempotency_key: Any) -> RenderedFields:
        template = self._render_message(message, self._inputs, self._renderer.render_prompt)
        criteria = self._render_criteria(criteria)
        legacy_template = None
        if idempotency_key is not None:
            idempotency_key = self._render_idempotency_key(idempotency_key)
            with contextlib.suppress(SaiInvalidRequestError):
                legacy_template = self._render_message(
                    message, self._legacy_inputs, self._renderer.render_text
                )
        validate_inputs_used(self._inputs, self._used_names | self._column_names)
        check_texts = [check["check"] for check in criteria] if isinstance(criteria, list) else [criteria]
        texts = [template.text, *template.inputs.values(), *check_texts]
        used_secrets = self._tracer.get_secrets(map(str, texts))
        for secret in used_secrets.explicit:
            runtime.mask_value(secret)
        return RenderedFields(
            message=template,
            legacy_message=legacy_template,
            criteria=criteria,
            idempotency_key=idempotency_key,
            secrets=used_secrets,
            secret_names=frozenset(self._secret_names),
            input_names=list(self._inputs),
            unused_inputs=sorted(self._column_names - self._used_names),
        )

    def _render_message(self, source: Any, inputs: Inputs, render: RenderFunction) -> MessageTemplate:
        if is_reference(source):
            text = validate_text("message", self._renderer.resolve_reference(source))
            parts = split_at_inputs(text, inputs)
            validate_placeholders(parts, inputs)
            self._used_names.update(parts[1::2])
            return MessageTemplate.from_parts(parts, inputs)
        self._used_names |= self._renderer.find_variable_names("message", validate_text("message", source))
        source_parts = split_at_inputs(source, inputs)
        self._used_names.update(names := source_parts[1::2])
        # The marker is random, so that text inserted by Jinja can't be mistaken for a placeholder.
        marker = f"\ue000{secrets.randbits(64)}:"
        source_parts[1::2] = [f"{marker}{index}\ue001" for index in range(len(names))]
        parts = re.split(f"{marker}(\\d+)\ue001", render("message", "".join(source_parts), inputs))
        parts[1::2] = [names[int(index)] for index in parts[1::2]]
        return MessageTemplate.from_parts(parts, inputs)

    def _render_criteria(self, source: Any) -> Criteria | Literal[False] | None:
        criteria = self._renderer.resolve_reference(source)
        if criteria is None or criteria is False:
            return criteria
        render = None if is_reference(source) else self._renderer.render_prompt

        def render_check(text: Any) -> Any:
            return self._substitute_inputs("success_criteria", text, self._inputs, render)[0]

        if isinstance(criteria, str):
            return validate_criteria(render_check(criteria))
        checks = normalize_checks(criteria)
        return validate_criteria([check | {"check": render_check(check.get("check"))} for check in checks])

    def _render_idempotency_key(self, source: Any) -> str:
        key, used_names = self._substitute_inputs(
            "idempotency_key", source, self._legacy_inputs, self._renderer.render_text
        )
        if secret_names := used_names & self._secret_names:
            raise SaiInvalidRequestError(
                f"idempotency_key uses the secret input {min(secret_names)!r}, so changing the secret would "
                "repeat the work. Build the key from plain inputs."
            )
        return validate_idempotency_key(require_value("idempotency_key", key))

    def _substitute_inputs(
        self, parameter_name: str, source: Any, inputs: Inputs, render: RenderFunction | None
    ) -> tuple[Any, set[str]]:
        """Return the text and the names that it uses. Only placeholders are filled in upstream text."""
        used_names: set[str] = set()
        if render and isinstance(source, str):
            text = render(parameter_name, source, inputs)
            used_names |= self._renderer.find_variable_names(parameter_name, source)
        elif isinstance(text := self._renderer.resolve_reference(source), str):
            parts = split_at_inputs(text, inputs)
            text = MessageTemplate.from_parts(parts, inputs).fill_placeholders()
            used_names.update(parts[1::2])
        self._used_names |= used_names
        return text, used_names


def _normalize_headers(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Convert ``Invoice No`` to ``Invoice_No``. This also removes the byte order mark that Excel writes."""
    cells = {header: value for header, value in row.items() if re.fullmatch(INPUT_NAME_PATTERN, str(header))}
    for header in row.keys() - cells.keys():
        name = "_".join(re.findall(r"[A-Za-z0-9_]+", str(header))) or "unnamed"
        if name not in row:
            duplicate = InvalidInput(f"Two columns have the input name {name!r}. Rename one of them.")
            cells[name] = duplicate if name in cells else row[header]
    return {str(name): value for name, value in cells.items()}


def _convert_cell(name: str, value: Any) -> Any:
    """Defer the error for an empty or invalid cell until a template uses it."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return MissingInput(name, value)
    if not isinstance(value, InvalidInput):
        try:
            validate_input(name, value)
        except SaiInvalidRequestError as error:
            return InvalidInput(str(error))
    return value


def _validate_legacy_input(name: str, value: Any) -> InputValue:
    """Like ``validate_input``, but a number keeps Python's default format."""
    validated = validate_input(name, value)
    if isinstance(value, decimal.Decimal):
        return str(value)
    is_float = isinstance(validated, DecimalString | float)
    return float(getattr(value, "value", value)) if is_float else validated
