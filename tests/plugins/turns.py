"""Emulator turns, and the XComs that a task pushes for them."""

from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.testing import Step

XSS_PAYLOAD = "<img src=x onerror=\"document.title='owned'\"></template></li><script>alert(1)</script>{{7*7}}"
FAILING_STEPS = [
    Step("Open the portal", rationale="It starts there.", code="await open('portal')"),
    Step("Close the banner", error="No banner"),
    Step("Sign in"),
    Step("Filter to September", rationale="The list has every month.", error="No such filter"),
    Step("Read the rows", screenshot=False),
]


def start_turn(sai, message="List the invoices.", *, send_options=None, **script):
    """Start a recorded turn and return its id. It ends immediately unless ``duration`` is set."""
    sai.script(**{"duration": 0, **script})
    return SaiHook().send_message(message, **{"record_trajectory": True, **(send_options or {})}).turn_id


def build_summary(turn_id, **overrides):
    turn = SaiHook().get_turn(turn_id)
    return {
        "version": 1,
        "turn_id": turn_id,
        "status": turn.status,
        "reason": turn.reason_code,
        "error_code": turn.error_code,
        **overrides,
    }


def build_xcoms(turn_id, masks=(), **summary):
    xcoms = {"sai_turn_id": turn_id, "sai_source": {"conn_id": "sai_default", "masks": list(masks)}}
    return xcoms | ({"sai_turn": build_summary(turn_id, **summary)} if summary else {})
