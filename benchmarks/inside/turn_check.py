"""HttpEventTrigger's response check. It has its own module, which the trigger reloads on every poll."""


async def has_ended(response: object) -> bool:
    return response.json()["status"] in ("succeeded", "failed")
