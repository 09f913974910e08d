"""The operator that sends a structured message to Sai and returns its typed output."""

# Airflow evaluates the annotations of __init__, and their types are too slow to import at every parse.
from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Self

import jinja2
from airflow.sdk import Context, ObjectStoragePath, XComArg

from airflow_provider_sai._airflow import mapping
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.message import CriteriaSource, add_finished_check
from airflow_provider_sai.downloads.paths import (
    DEFAULT_DIRECTORIES,
    DEFAULT_MAX_BYTES,
    DownloadPolicy,
    DownloadSettings,
)
from airflow_provider_sai.operators import session_graph
from airflow_provider_sai.operators.arguments import validate_at_parse_time, validate_download_destination
from airflow_provider_sai.operators.base import BaseSaiTask
from airflow_provider_sai.rendering.fields import FieldRenderer, RenderedFields
from airflow_provider_sai.rendering.templates import TemplateRenderer
from airflow_provider_sai.utils.secrets import Secrets

if TYPE_CHECKING:
    from airflow_provider_sai.client.models import Answer, Approval, Response
    from airflow_provider_sai.execution.settings import MessageRequest, TaskSettings
    from airflow_provider_sai.schema import SchemaSource

type ApprovalPolicy = Callable[[Approval], Answer | Response | bool | None]
type FilePath = str | os.PathLike[str] | ObjectStoragePath | XComArg

#: These fields are rendered together, because the others can use the inputs.
MESSAGE_FIELDS = ("message", "inputs", "secret_inputs", "success_criteria", "idempotency_key")


class SaiStructuredTaskOperator(BaseSaiTask):
    """
    Runs a task with Sai on a computer, and returns the output.

    The task waits for an available computer, sends the message once, polls the turn, and aborts the turn if
    the task is cancelled. Retries and crashes never repeat the agent's work, unless you allow that.

    :param message: The instruction for the agent. ``{{name}}`` is replaced with an input, and Jinja is
        supported. It can also be a function of ``context``, whose result is not rendered.
    :param inputs: Strings, numbers, booleans or dates, by name. Each must be used, unless they are a row
        from an upstream task.
    :param secret_inputs: Like ``inputs``, for passwords. They are redacted everywhere, including the output.
    :param output_schema: A type, such as a Pydantic model, ``list[Row]`` or ``bool``, or a JSON Schema dict
        (at most 32 KB). By default, the output is Sai's response as a string.
    :param return_model: Downstream tasks receive an instance of ``output_schema`` instead of plain JSON.
    :param success_criteria: A sentence (at most 4,000 characters), or 1 to 20 checks as ``{id: check}`` or
        in the API's list form. The task fails unless all pass. One check is always added: that the agent
        finished, and did not stop to wait for a user. False sends no checks.
    :param sai_conn_id: A connection of type ``sai``.
    :param machine_id: A computer's id, or a list from which the first available one is used. The default is
        the connection's ``machine_id``, or else the account's only computer.
    :param new_session: False continues the API key's current session on the computer.
    :param session_id: A session to continue, on its computer.
    :param idempotency_key: A business key (at most 255 characters): the work is done at most once across
        Dag runs and clears. It can use the inputs.
    :param safe_to_repeat: Allow a retry to start a new turn after one in which the agent may have acted.
        A task with a business key inherits neither this nor ``retry_on`` from ``default_args``.
    :param retry_on: Additional reason codes for which a retry starts a new turn. It never applies to a
        denial or to exhausted credit.
    :param on_approval: ``"ask"`` a user, ``"deny"``, ``"fail"``, or a function that takes the
        :class:`~airflow_provider_sai.Approval` and returns an answer, or None to ask a user.
    :param on_denied: After a denial, abort the turn and ``"fail"`` or ``"skip"`` the task, or let Sai
        ``"continue"`` without that step. ``on_approval="deny"`` always continues.
    :param on_blocked: If a sign-in or a captcha blocks the agent, ``"fail"``, or ``"ask"`` a user for a
        manual takeover and then resume.
    :param approvers: The ids of the Airflow users who can answer. By default, any user with the permission.
    :param notifiers: Called for each request, with ``sai_approval`` and ``sai_approval_text`` in the context.
    :param record_trajectory: Record each step with a screenshot, for the Sai tab.
    :param trajectory_path: Record the turn, and archive it in a directory under this path.
    :param attachments: Files of at most 25 MB each, as local paths or ``ObjectStoragePath``.
    :param download_to: Where each ``SaiFile`` of the output is copied: a path, URL or ``ObjectStoragePath``.
    :param download_from: The directories on the computer from which files can be downloaded. The default is
        Downloads, Documents and Desktop.
    :param max_download_size: The limit for each file, in bytes or as a string such as ``"250 MB"``.
    :param model: A model id from ``SaiHook.list_models``, or ``auto``.
    :param thinking_level: ``off``, ``low``, ``medium``, ``high`` or ``xhigh``.
    :param autonomous: True lets the agent skip all approvals except link-only ones.
    :param deferrable: False blocks the worker instead of deferring.
    :param poll_interval: The time between polls of the turn. All durations are seconds or a timedelta.
    :param turn_timeout: Measured from submission, excluding time spent waiting for a user.
    :param approval_timeout: The timeout of each approval request. The computer stays locked meanwhile.
    :param queue_timeout: The maximum time to wait for a computer.
    """

    template_fields: Sequence[str] = (
        "sai_conn_id",
        *MESSAGE_FIELDS,
        "machine_id",
        "session_id",
        "model",
        "thinking_level",
        "attachments",
        "trajectory_path",
        "download_to",
    )
    template_fields_renderers = {"inputs": "json"}
    shallow_copy_attrs: Sequence[str] = ("on_approval", "notifiers")

    success_criteria: Any
    idempotency_key: Any
    inputs: Any
    secret_inputs: Any
    _rendered_fields: RenderedFields | None = None
    _explicit_names: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Airflow merges default_args into the arguments before __init__. Without this override, a task with
        # a business key would inherit safe_to_repeat, and could repeat its work.
        task = super().__new__(cls)
        vars(task)["_explicit_names"] = frozenset(kwargs.keys() & {"safe_to_repeat", "retry_on"})
        return task

    def __init__(
        self,
        *,
        message: str | XComArg | Callable[..., str],
        inputs: Mapping[str, Any] | XComArg | None = None,
        secret_inputs: Mapping[str, Any] | XComArg | None = None,
        output_schema: SchemaSource | None = None,
        return_model: bool = False,
        success_criteria: CriteriaSource | XComArg | Literal[False] | None = None,
        sai_conn_id: str = "sai_default",
        machine_id: str | Sequence[str] | XComArg | None = None,
        new_session: bool = True,
        session_id: str | XComArg | None = None,
        idempotency_key: str | XComArg | None = None,
        safe_to_repeat: bool = False,
        retry_on: str | Collection[str] | None = None,
        on_approval: Literal["ask", "deny", "fail"] | ApprovalPolicy = "ask",
        on_denied: Literal["fail", "skip", "continue"] = "fail",
        on_blocked: Literal["fail", "ask"] = "fail",
        approvers: str | Sequence[str | Mapping[str, str]] | None = None,
        notifiers: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        record_trajectory: bool = False,
        trajectory_path: FilePath | None = None,
        attachments: FilePath | Sequence[FilePath] | None = None,
        download_to: FilePath | None = None,
        download_from: str | Sequence[str] | None = None,
        max_download_size: int | str = DEFAULT_MAX_BYTES,
        model: str | None = None,
        thinking_level: str | None = None,
        autonomous: bool | None = None,
        deferrable: bool = True,
        poll_interval: float | timedelta = 3,
        turn_timeout: float | timedelta = timedelta(hours=1),
        approval_timeout: float | timedelta = timedelta(hours=1),
        queue_timeout: float | timedelta = timedelta(hours=24),
        **kwargs: Any,
    ) -> None:
        inherited_names = (kwargs.get("default_args") or {}).keys() - self._explicit_names
        super().__init__(**kwargs)
        if idempotency_key is not None:
            # A default that is meant for the Dag's read-only tasks must not repeat a payment.
            safe_to_repeat = False if "safe_to_repeat" in inherited_names else safe_to_repeat
            retry_on = None if "retry_on" in inherited_names else retry_on
        self.message = message
        self.inputs = inputs
        self.secret_inputs = secret_inputs
        self.output_schema = output_schema
        self.return_model = return_model
        self.success_criteria = success_criteria
        self.sai_conn_id = sai_conn_id
        self.machine_id = machine_id
        self.new_session = new_session
        self.session_id = session_id
        self.idempotency_key = idempotency_key
        self.safe_to_repeat = safe_to_repeat
        self.retry_on = retry_on
        self.on_approval = on_approval
        self.on_denied = on_denied
        self.on_blocked = on_blocked
        self.approvers = approvers
        self.notifiers = notifiers
        self.record_trajectory = record_trajectory
        self.trajectory_path = trajectory_path
        self.attachments = attachments
        self.download_to = download_to
        self.download_from = download_from
        self.max_download_size = max_download_size
        self.model = model
        self.thinking_level = thinking_level
        self.autonomous = autonomous
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.turn_timeout = turn_timeout
        self.approval_timeout = approval_timeout
        self.queue_timeout = queue_timeout
        self._finish_init(vars(self), _DEFAULT_ARGUMENTS)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        partial = mapping.build_partial(cls, **kwargs)
        arguments = partial.kwargs
        validate_at_parse_time(arguments["task_id"], arguments, cls.template_fields, arguments["dag"])
        return partial

    @classmethod
    def validate_mapped_task(cls, mapped: Any, mapped_names: Collection[str] | None) -> None:
        super().validate_mapped_task(mapped, mapped_names)
        if mapped_names is not None and "download_to" not in mapped_names:
            arguments = {name: mapped.partial_kwargs.get(name) for name in ("output_schema", "download_to")}
            validate_at_parse_time(mapped.task_id, arguments, cls.template_fields, None)

    def build_settings(self, context: Context, arguments: Mapping[str, Any]) -> TaskSettings:
        from airflow_provider_sai.execution.settings import TaskSettings
        from airflow_provider_sai.operators.session import build_session_loader

        schema, session_id = arguments["output_schema"], arguments.get("session_id")
        if session_graph.find_hold(self) and session_id:
            raise SaiInvalidRequestError(
                "A task in a SaiSession can't set session_id, because it uses the group's session. Remove it."
            )
        download = None
        if schema and schema.has_files and arguments.get("download_to"):
            directories = arguments["download_from"] or DEFAULT_DIRECTORIES
            policy = DownloadPolicy(directories, arguments["max_download_size"])
            download = DownloadSettings(arguments["download_to"], policy)
        unchanged_names = ("safe_to_repeat", "on_approval", "on_blocked", "approvers", "poll_interval")
        timeout_names = ("turn_timeout", "approval_timeout", "queue_timeout")
        return TaskSettings(
            **{name: arguments[name] for name in (*unchanged_names, *timeout_names)},
            render_message=functools.cache(lambda: self._build_request(context, arguments)),
            secrets=self._rendered_fields.secrets if self._rendered_fields else Secrets(),
            schema=schema,
            machine_ids=arguments.get("machine_id") or [],
            session_id=session_id,
            load_sessions=build_session_loader(self, context),
            needs_new_session=arguments["new_session"] and session_id is None,
            retry_on=arguments["retry_on"] or frozenset(),
            on_denied="continue" if arguments["on_approval"] == "deny" else arguments["on_denied"],
            # If the mapped arguments could not be resolved, the task's approvers may be unknown.
            shows_forms=self.deferrable and mapping.MAPPING_ERROR_KEY not in context,
            notifiers=arguments["notifiers"] or (),
            archive_root=arguments.get("trajectory_path"),
            download=download,
        )

    def render_fields(self, fields: dict[str, Any], context: Context, jinja_env: jinja2.Environment) -> None:
        if fields.get("secret_inputs") is not None:
            self.secret_inputs = "***"  # Rendered Templates shows this attribute, even if rendering fails.
        super().render_fields(fields, context, jinja_env)

    def _apply_renderer(self, fields: dict[str, Any], renderer: TemplateRenderer) -> None:
        super()._apply_renderer(
            {name: fields[name] for name in fields if name not in MESSAGE_FIELDS}, renderer
        )
        with self._capture_render_error(*MESSAGE_FIELDS):
            self._render_message_fields(fields, renderer)

    def _render_message_fields(self, fields: Mapping[str, Any], renderer: TemplateRenderer) -> None:
        field_renderer = FieldRenderer(renderer)
        field_renderer.add_inputs(fields["inputs"])
        field_renderer.add_inputs(fields["secret_inputs"], is_secret=True)
        self._rendered_fields = field_renderer.render_fields(
            fields["message"], fields["success_criteria"], fields["idempotency_key"]
        )
        for name, value in self._rendered_fields.get_display_values().items():
            setattr(self, name, value)

    def _render_on_demand(self, context: Context) -> RenderedFields:
        """Render ``MESSAGE_FIELDS`` for a task on which Airflow has not rendered them."""
        self._render_message_fields(vars(self), TemplateRenderer(self, context, self.get_template_env()))
        assert self._rendered_fields is not None
        return self._rendered_fields

    def _build_request(self, context: Context, arguments: Mapping[str, Any]) -> MessageRequest:
        from airflow_provider_sai.execution.settings import MessageRequest

        if self.render_error:
            raise self.render_error
        schema = arguments["output_schema"]
        validate_download_destination(schema, arguments["download_to"])
        rendered = self._rendered_fields or self._render_on_demand(context)
        # The default check is excluded, because it must not change the template sent with a business key.
        has_options = schema is not None or bool(rendered.criteria)
        message = rendered.message.to_message(has_options=has_options)
        offers_screen = arguments["on_blocked"] == "ask"
        criteria = None
        if rendered.criteria is not False or offers_screen:
            criteria = add_finished_check(rendered.criteria or None, is_required=offers_screen)
        legacy_message = rendered.legacy_message
        is_archived = arguments["trajectory_path"] is not None
        return MessageRequest(
            template=message.template,
            inputs=message.inputs,
            schema=schema.json if schema else None,
            criteria=criteria,
            idempotency_key=rendered.idempotency_key,
            model=arguments["model"],
            thinking_level=arguments["thinking_level"],
            autonomous=arguments["autonomous"],
            record_trajectory=bool(arguments["record_trajectory"]) or is_archived,
            files=arguments["attachments"] or (),
            secrets=rendered.secrets,
            unused_inputs=rendered.unused_inputs,
            legacy_rendering=legacy_message.to_message(has_options=has_options) if legacy_message else None,
        )


_DEFAULT_ARGUMENTS: Mapping[str, Any] = inspect.unwrap(SaiStructuredTaskOperator.__init__).__kwdefaults__
