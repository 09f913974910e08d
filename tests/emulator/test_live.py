"""Live links to a machine's screen."""

import httpx
import pytest

from airflow_provider_sai import SaiConflictError, SaiHook, SaiNotFoundError, SaiRateLimitError
from airflow_provider_sai._airflow.runtime import redact_text
from airflow_provider_sai.testing import Machine


def post_link_token(link, **fields):
    page_url, _, token = link.partition("#")
    return httpx.post(page_url, json={"token": token, **fields}, trust_env=False).status_code


def test_each_call_creates_new_link_and_revoke_invalidates_all(sai):
    links = [SaiHook().live_screen("m1").live_url for _ in range(2)]
    assert (sai.get_live_links("m1"), [post_link_token(link) for link in links], len(set(links))) == (
        links,
        [200, 200],
        2,
    )

    SaiHook().revoke_live_screen("m1")

    assert [post_link_token(link) for link in links] == [403, 403]


def test_hook_masks_live_url_and_omits_websocket_token(sai):
    screen = SaiHook().live_screen("m1")

    assert "live_" not in repr(screen)
    assert redact_text(screen.live_url).endswith("#***")
    assert "ws_" not in screen.model_dump_json()


@pytest.mark.sai(machines=["m1", Machine("asleep", online=False)], rate_limits={"live": (2, 3600)})
def test_unknown_offline_or_rate_limited_machine_raises_matching_error(sai):
    for machine_id, expected_error in [
        ("m9", SaiNotFoundError),
        ("asleep", SaiConflictError),
        ("m1", SaiRateLimitError),
    ]:
        with pytest.raises(expected_error):
            SaiHook().live_screen(machine_id)


@pytest.mark.sai(turn_duration=0)
def test_session_is_blocked_until_live_screen_is_used(sai):
    def run_turn():
        return hook.get_turn(
            hook.send_message("Go.", output_schema={"type": "string"}, success_criteria="Done.").turn_id
        ).output

    hook = SaiHook()
    sai.script(blocked="Please sign in.", until_screen_is_used=True, output="Signed in.")
    assert [run_turn(), run_turn()] == [None, None]

    post_link_token(hook.live_screen("m1").live_url, finish=True)

    assert run_turn() == "Signed in."
