"""
The errors of a Sai task. For those of a single request, see ``airflow_provider_sai.client.errors``.

SaiError
└── SaiTaskError                has the turn and the reason code, for callbacks
    ├── SaiTaskRetryableError   Airflow retries, if the task has retries left
    └── SaiTaskFailedError      Airflow does not retry
"""

from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.models import Turn


class SaiTaskError(SaiError, AirflowException):
    """
    A try of a Sai task failed.

    :param reason: Sai's reason code, or one of the provider's, such as ``timeout``.
    :param turn: The last observed state of the turn, with masked values redacted. None without a turn.
    """

    def __init__(self, message: str, reason: str = "unknown", turn: Turn | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.turn = turn


class SaiTaskRetryableError(SaiTaskError):
    """A retry can't repeat the agent's actions, or the task allows them to be repeated."""


class SaiTaskFailedError(SaiTaskError, AirflowFailException):
    """A retry could repeat the agent's actions, or the error is permanent."""
