"""
An emulator of the Sai API, for tests and demos. It runs no agent: every outcome is scripted or sample data.

``with SaiEmulator() as sai`` serves it on ``sai.url``. Without a socket, for simulated time, pass
``sai.create_transport()`` to an ``httpx.AsyncClient``; its errors and timeouts are those of TCP.

Where Sai's documentation is unspecific and ``Readings`` has no field, the emulator behaves as follows:

- A known idempotency key is replayed before the machine or the session is validated, and never expires.
- Placeholders are substituted in one pass, and may have spaces inside the braces.
- A session with an undelivered message is busy. An aborted session is ``idle``.
- HTTP 400 counts against a rate limit; 401 and 429 do not. 25 MB is 26,214,400 bytes.
- A known judge idempotency key is replayed for any body. ``failed`` takes precedence over ``unverifiable``.

It accepts one API key and has no event stream, so a message without ``"wait": false`` gets HTTP 400. Token
counts and costs are synthetic. It serves scripted files, and never executes code from a request.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .emulator.records import Answer, JudgementRecord, RequestRecord, SessionRecord, TurnRecord, Upload
    from .emulator.sai_emulator import SaiEmulator
    from .emulator.scripts import Ask, Step
    from .emulator.settings import Machine, Readings

__all__ = [
    "Answer",
    "Ask",
    "JudgementRecord",
    "Machine",
    "Readings",
    "RequestRecord",
    "SaiEmulator",
    "SessionRecord",
    "Step",
    "TurnRecord",
    "Upload",
]

_EXPORTS_BY_MODULE = {
    "sai_emulator": ("SaiEmulator",),
    "records": ("Answer", "JudgementRecord", "RequestRecord", "SessionRecord", "TurnRecord", "Upload"),
    "scripts": ("Ask", "Step"),
    "settings": ("Machine", "Readings"),
}


def __getattr__(name: str) -> Any:
    # Lazy, because pytest imports this package in every project that has the provider installed.
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".emulator.{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
