"""The sensor that waits for a turn that another task or client started."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_sai import migrations
from airflow_provider_sai._airflow import mapping
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.exceptions import SaiTaskError
from airflow_provider_sai.execution.settings import SensorSettings, TaskSettings
from airflow_provider_sai.operators.arguments import validate_arguments
from airflow_provider_sai.operators.base import BaseSaiTask
from airflow_provider_sai.schema import SchemaSource

#: The state store key of the turn that the current try waits for.
TARGET_TURN_KEY = "sai_watched_turn"


class SaiTurnSensor(BaseSaiTask, BaseSensorOperator):
    """
    Waits for a turn and returns its output, with the operator's XComs and errors.

    It never sends a message, answers an approval or aborts a turn. ``timeout``, ``soft_fail`` and
    ``never_fail`` work as on other sensors.

    :param turn_id: The turn to wait for.
    :param output_schema: If set, the output is validated against it.
    :param return_model: Downstream tasks receive an instance of ``output_schema`` instead of plain JSON.
    :param sai_conn_id: A connection of type ``sai``, for the account that started the turn.
    :param poke_interval: The time between polls of the turn, in seconds or as a timedelta.
    :param poll_interval: An alias of ``poke_interval``, for consistency with the operator.
    :param deferrable: False blocks the worker instead of deferring.
    """

    template_fields: Sequence[str] = ("sai_conn_id", "turn_id")

    def __init__(
        self,
        *,
        turn_id: str | XComArg,
        output_schema: SchemaSource | None = None,
        return_model: bool = False,
        sai_conn_id: str = "sai_default",
        poke_interval: float | timedelta = 3,
        poll_interval: float | timedelta | None = None,
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)
        self.turn_id = turn_id
        self.output_schema = output_schema
        self.return_model = return_model
        self.sai_conn_id = sai_conn_id
        self.poll_interval = poke_interval if poll_interval is None else poll_interval
        self.deferrable = deferrable
        if self.mode == "reschedule" and not deferrable:
            raise SaiInvalidRequestError(
                "mode='reschedule' is not supported. Use deferrable=True, which also frees the worker."
            )
        self._finish_init(vars(self))
        schema = validate_arguments({"output_schema": output_schema})["output_schema"]
        if schema and schema.has_files:
            raise SaiInvalidRequestError(
                "A sensor's output_schema can't have a SaiFile, because a sensor does not lock the computer. "
                "Use str and SaiHook.download."
            )

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        return mapping.build_partial(cls, **kwargs)

    def resolve_settings(self, context: Context, event: Mapping[str, Any]) -> TaskSettings:
        store, try_number = context["task_state_store"], context["ti"].try_number
        # On a resume, the template can render another turn_id or fail. The first one is kept in the state
        # store, because more users can edit an XCom.
        target: Any = None if event.get("kind") == "start" else store.get(TARGET_TURN_KEY)
        event_turn_id = migrations.get_sensor_turn_id(event)
        if target and target["try_number"] == try_number:
            self.turn_id, self.sai_conn_id = target["turn_id"], target["conn_id"]
            self.render_error, self.unrendered_fields = None, frozenset()
        elif event_turn_id and "sai_conn_id" not in self.unrendered_fields:
            self.turn_id, self.render_error, self.unrendered_fields = event_turn_id, None, frozenset()
        settings = super().resolve_settings(context, event)
        if isinstance(settings, SensorSettings) and not target:
            target = {"try_number": try_number, "turn_id": settings.turn_id, "conn_id": settings.conn_id}
            store.set(TARGET_TURN_KEY, target)
        return settings

    def build_settings(self, context: Context, arguments: Mapping[str, Any]) -> TaskSettings:
        if self.render_error:
            raise self.render_error
        return SensorSettings(
            turn_id=arguments["turn_id"],
            schema=arguments["output_schema"],
            poll_interval=arguments["poll_interval"],
            turn_timeout=self.timeout,
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        try:
            return super().execute_complete(context, event)
        except SaiTaskError as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from error
            raise
