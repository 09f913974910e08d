"""Run blocks of code on a machine through Sai's direct control, under a lease that is opened on demand."""

import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.models import Block

# An account can open 30 leases an hour, so repeated loss of one is raised as a transient error.
MAX_OPEN_COUNT = 3


class BlockResponse(NamedTuple):
    block: Block
    #: The epoch seconds of the HTTP attempt that returned ``block``.
    requested_at: float
    received_at: float


@dataclass
class ControlLease:
    context: ClientContext
    machine_id: str
    _open_count: int = 0
    _is_open: bool = False

    async def run_block(self, code: str) -> BlockResponse:
        """:param code: Must be idempotent: it is sent again after a transient error or a lost lease."""
        while True:
            if not self._is_open:
                self._open_count += 1
                await self.context.call(self.context.client.open_control, self.machine_id)
                self._is_open = True
            try:
                return await self.context.call(self._post_block, code)
            except errors.SaiApiError as error:
                if error.code not in ("control_closed", "control_not_open"):
                    raise
                self._is_open = False
                if self._open_count >= MAX_OPEN_COUNT:
                    raise errors.SaiUnavailableError(str(error), status=error.status) from None

    async def _post_block(self, code: str) -> BlockResponse:
        requested_at = time.time()
        block = await self.context.client.run_block(self.machine_id, code)
        return BlockResponse(block, requested_at, time.time())


async def close_lease(context: ClientContext, machine_id: str) -> None:
    """Errors are ignored: Sai closes a lease itself two minutes after a turn starts to wait for it."""
    with contextlib.suppress(errors.SaiError):
        await context.call(context.client.close_control, machine_id)


def is_retryable_lease_error(error: Exception) -> bool:
    is_busy = isinstance(error, errors.SaiConflictError) and error.code == "machine_busy"
    return is_busy or isinstance(error, errors.TRANSIENT_ERRORS)
