"""
The errors of calls to Sai.

SaiError
├── SaiConfigError              the connection is missing or malformed
├── SaiInvalidRequestError      client-side validation failed; nothing was sent
├── SaiDownloadError            a file could not be copied
└── SaiApiError                 a request failed
    ├── SaiUnavailableError     5xx, a reset, a timeout or a gateway's response; it may have taken effect
    │   └── SaiUnreadableError  the response is malformed or exceeds the limits
    ├── SaiRateLimitError       429
    ├── SaiAuthError            401
    ├── SaiForbiddenError       403
    ├── SaiNotFoundError        404
    └── SaiConflictError        409
"""

from typing import Any


class SaiError(Exception):
    """The base class of every error that this provider raises."""


class SaiConfigError(SaiError):
    """The Airflow connection is missing or malformed."""


class SaiInvalidRequestError(SaiError, ValueError):
    """The request violates one of Sai's rules or limits. Nothing was sent."""


class SaiDownloadError(SaiError):
    """A file could not be copied from a machine."""


class SaiApiError(SaiError):
    """
    A request to Sai failed.

    :param status: The HTTP status, or None without a response.
    :param code: Sai's error code, such as ``session_busy``, if the response has one.
    :param retry_after: The delay in seconds that Sai requested before a retry.
    :param body: The response's JSON body, which can contain details such as ``allowedModels``.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        body: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after
        self.body = body or {}

    @property
    def without_body(self) -> str:
        """The message for a caller that can't redact the secrets that ``body`` may quote."""
        return str(self) if not self.body else f"Sai returned HTTP {self.status} ({self.code or 'no code'})."


class SaiUnavailableError(SaiApiError):
    """No usable response was received. The request may or may not have taken effect."""


class SaiUnreadableError(SaiUnavailableError):
    """The response is neither valid for Sai's API nor a gateway's HTML page."""


class SaiResponseTooLargeError(SaiUnreadableError):
    """
    The response exceeds the size or depth limit, so the request is not retried.

    If the response is a turn, ``code`` is the ``status`` field at its start.
    """


class SaiRateLimitError(SaiApiError):
    """The account has exceeded a rate limit, which ends in ``retry_after`` seconds."""


class SaiAuthError(SaiApiError):
    """The API key is missing, unknown or revoked."""


class SaiForbiddenError(SaiApiError):
    """The plan does not allow the request, or the resource belongs to another account."""


class SaiNotFoundError(SaiApiError):
    """The turn, session, machine or approval does not exist."""


class SaiConflictError(SaiApiError):
    """The session or machine is busy, or the approval is no longer pending."""


TRANSIENT_ERRORS = (SaiUnavailableError, SaiRateLimitError)


def is_turn_not_found(error: SaiError) -> bool:
    return isinstance(error, SaiNotFoundError) and error.code == "turn_not_found"


def is_key_unused(error: SaiApiError) -> bool:
    """Sai replays a known key before it checks the session, so after these errors no turn has the key."""
    return isinstance(error, SaiConflictError) or error.code == "session_not_found"
