"""A plain httpx client, so that the emulator's tests are independent of the provider's client."""

import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

START_TIME = 1_790_000_000.0
# Loading the system's CA certificates takes 20 ms for each client.
_EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class FakeClock:
    def __init__(self):
        self.now = START_TIME

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


class RawClient(httpx.Client):
    def __init__(self, sai, verify=_EMPTY_SSL_CONTEXT):
        headers = {"Authorization": f"Bearer {sai.api_key}"}
        super().__init__(
            base_url=f"{sai.url}/v1/agents", headers=headers, verify=verify, trust_env=False, timeout=30
        )
        self.sai = sai

    def post_message(self, text="Do it", options=None, **fields):
        body = {"message": text, "wait": False, **fields}
        return self.post("message", json=body if options is None else {**body, "options": options})

    def start_turn(self, text="Do it", options=None, **fields):
        """Send a message, assert that it starts a turn, and return ``(turn_id, session_id)``."""
        response = self.post_message(text, options, **fields)
        assert (response.status_code, response.json().get("queued")) == (202, False), response.text
        return response.json()["turnId"], response.json()["sessionId"]

    def get_turn(self, turn_id):
        return self.get(f"turns/{turn_id}").raise_for_status().json()

    def get_state(self, turn_id):
        record = self.get_turn(turn_id)
        return record["reason_code"] or record["status"]

    def post_new_session(self, machine_id="m1"):
        return self.post("new-session", json={"machineId": machine_id, "channel": "api"})

    def create_session(self, machine_id="m1"):
        return self.post_new_session(machine_id).raise_for_status().json()["sessionId"]

    def get_events(self, session_id, **params):
        return self.get("events", params={"sessionId": session_id, **params}).raise_for_status().json()

    @contextmanager
    def start_long_poll(self, session_id):
        """Start a long poll at the latest cursor, and yield its future once the emulator receives it."""
        cursor = self.get_events(session_id)["cursor"]
        request_received = threading.Event()
        self.sai.add_request_callback(lambda request, phase: request_received.set())
        with ThreadPoolExecutor() as pool:
            long_poll = pool.submit(self.get_events, session_id, since=cursor, wait=60)
            assert request_received.wait(30)
            yield long_poll

    def post_abort(self, session_id):
        return self.post("abort", json={"sessionId": session_id})

    def post_upload(self, content, name="a.txt"):
        headers = {"x-filename": name, "content-type": "application/octet-stream"}
        return self.post("upload", content=content, headers=headers)


def get_error(response):
    return response.status_code, response.json()["error"]
