"""A minimal operator without the provider: send, defer and poll. It has no slow imports."""

import asyncio
import json
import urllib.request
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk import BaseHook, BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent

POLL_INTERVAL_SECONDS = 3


class PlainOperator(BaseOperator):
    def __init__(self, *, message: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.message = message

    def execute(self, context: Any) -> None:
        response = _send_request("message", {"message": self.message, "machineId": "m1", "wait": False})
        self.defer(trigger=PlainTrigger(response["turnId"]), method_name="execute_complete")

    def execute_complete(self, context: Any, event: dict[str, Any]) -> Any:
        return event["output"]


class PlainTrigger(BaseTrigger):
    def __init__(self, turn_id: str) -> None:
        super().__init__()
        self.turn_id = turn_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.PlainTrigger", {"turn_id": self.turn_id}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            next_poll = asyncio.create_task(asyncio.sleep(POLL_INTERVAL_SECONDS))
            turn = await asyncio.to_thread(_send_request, f"turns/{self.turn_id}")
            if turn["status"] in ("succeeded", "failed"):
                yield TriggerEvent(turn)
                return
            await next_poll


def _send_request(path: str, body: dict[str, Any] | None = None) -> Any:
    connection = BaseHook.get_connection("sai_default")
    request = urllib.request.Request(
        f"{connection.host}/v1/agents/{path}",
        body and json.dumps(body).encode(),
        {"authorization": f"Bearer {connection.password}", "content-type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)
