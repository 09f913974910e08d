"""Run tasks on Sai, Simular's computer-use agent, from Apache Airflow."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_sai.client.errors import *  # noqa: F403
    from airflow_provider_sai.client.models import *  # noqa: F403
    from airflow_provider_sai.downloads.storage import CopiedFile as CopiedFile
    from airflow_provider_sai.exceptions import *  # noqa: F403
    from airflow_provider_sai.hooks.sai import SaiHook as SaiHook
    from airflow_provider_sai.operators.sai import SaiStructuredTaskOperator as SaiStructuredTaskOperator
    from airflow_provider_sai.operators.session import SaiSession as SaiSession
    from airflow_provider_sai.schema import SaiFile as SaiFile
    from airflow_provider_sai.sensors.sai import SaiTurnSensor as SaiTurnSensor
    from airflow_provider_sai.triggers.sai import SaiTurnTrigger as SaiTurnTrigger

__version__ = "0.2.0"

# Loaded on first use: every Airflow process imports this package, and most need none of it.
_EXPORTS = {
    "hooks.sai": "SaiHook",
    "operators.sai": "SaiStructuredTaskOperator",
    "schema": "SaiFile",
    "downloads.storage": "CopiedFile",
    "operators.session": "SaiSession",
    "sensors.sai": "SaiTurnSensor",
    "triggers.sai": "SaiTurnTrigger",
    "exceptions": "SaiTaskError SaiTaskFailedError SaiTaskRetryableError",
    "client.errors": (
        "SaiError SaiApiError SaiAuthError SaiConfigError SaiConflictError SaiForbiddenError "
        "SaiInvalidRequestError SaiNotFoundError SaiRateLimitError SaiUnavailableError "
        "SaiUnreadableError SaiDownloadError"
    ),
    "client.models": (
        "Account Answer Approval Event Events Evidence Judgement LiveScreen Machine Model Question Sent "
        "Session Step Trajectory Turn Upload Usage"
    ),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
