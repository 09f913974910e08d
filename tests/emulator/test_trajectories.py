import io
import subprocess
import sys

from PIL import Image

from airflow_provider_sai.testing import Step

from .raw_client import get_error

RECORDING_OPTIONS = {"recordTrajectory": True}


def get_steps(api, turn_id):
    return api.get(f"turns/{turn_id}/trajectory").json()["steps"]


def test_steps_are_added_over_time_and_end_with_final_screenshot(api, clock):
    api.sai.script(steps=[Step("Open", "Why", "open()"), Step("Click", error="Gone", screenshot=False)])
    turn_id, _ = api.start_turn(options=RECORDING_OPTIONS)
    assert [step["title"] for step in get_steps(api, turn_id)] == ["Open"]
    clock.advance(60)
    first_step, second_step, final_step = get_steps(api, turn_id)
    url = api.get_turn(turn_id)["trajectory"]["url"]
    assert first_step == {
        "index": 0,
        "timestamp": "2026-09-21T14:13:20.000Z",
        "title": "Open",
        "rationale": "Why",
        "code": "open()",
        "screenshot": f"{url}/screenshots/0",
    }
    assert (second_step["error"], second_step["screenshot"]) == ("Gone", None)
    assert (final_step["index"], final_step["final"], "title" in final_step) == (2, True, False)
    statuses = [api.get(f"turns/{turn_id}/trajectory/screenshots/{index}").status_code for index in range(4)]
    assert statuses == [200, 404, 200, 404]


def test_each_screenshot_is_distinct_jpeg(api):
    titles = ["Sign in", "Sign in", "Fill the form", "請求書 🧾\n<b>" + "long " * 500, ""]
    api.sai.script(steps=[Step(title, error=title) for title in titles], duration=0)
    turn_id, _ = api.start_turn(options=RECORDING_OPTIONS)
    responses = [api.get(api.sai.url + step["screenshot"]) for step in get_steps(api, turn_id)]
    assert {response.headers["content-type"] for response in responses} == {"image/jpeg"}
    assert {Image.open(io.BytesIO(response.content)).format for response in responses} == {"JPEG"}
    assert len({response.content for response in responses}) == len(titles) + 1


def test_screenshot_image_depends_on_step(api):
    steps = [Step("Sign in"), Step("Fill the form"), Step("Open"), Step("Read"), Step("Read", error="Gone")]
    api.sai.script(steps=steps, duration=0)
    responses = [
        api.get(api.sai.url + step["screenshot"])
        for step in get_steps(api, api.start_turn(options=RECORDING_OPTIONS)[0])
    ]
    images = [Image.open(io.BytesIO(response.content)) for response in responses]
    assert {image.size for image in images} == {(1280, 800)}
    assert len({image.tobytes() for image in images}) == len(steps) + 1


def test_screenshots_do_not_require_pillow():
    code = (
        "import sys; sys.modules['PIL'] = None\n"
        "from airflow_provider_sai.testing.emulator.output.screenshots import Step, get_screenshot_jpeg\n"
        "sys.stdout.buffer.write(get_screenshot_jpeg(Step('Open'), 0, final=False))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"\xff\xd8\xff")


def test_trajectory_is_limited_to_500_steps(api):
    api.sai.script(steps=600, duration=0)
    assert [step["index"] for step in get_steps(api, api.start_turn(options=RECORDING_OPTIONS)[0])] == list(
        range(500)
    )


def test_turn_without_record_trajectory_has_no_steps(api):
    api.sai.script(duration=0)
    turn_id, _ = api.start_turn()
    assert (get_steps(api, turn_id), api.get_turn(turn_id)["trajectory"]["recorded"]) == ([], False)
    assert get_error(api.get(f"turns/{turn_id}/trajectory/screenshots/0")) == (404, "turn_not_found")
