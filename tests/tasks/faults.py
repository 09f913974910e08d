"""Fault injection helpers. A fault test is valid only if the fault was injected into a request."""

from contextlib import contextmanager
from unittest import mock

from airflow_provider_sai.client.message import NO_SESSION


def assert_fault_injected(sai, endpoint="*", kind=503, **_):
    """Assert that a request received the fault. Accepts the arguments of ``sai.fault``."""
    faulted_endpoints = {request.endpoint for request in sai.requests if request.fault == kind}
    assert endpoint in faulted_endpoints or (endpoint == "*" and faulted_endpoints), (
        f"Fault kind={kind!r} was never injected at endpoint={endpoint!r}."
    )


@contextmanager
def require_fault_injection(sai):
    with mock.patch.object(sai, "fault", wraps=sai.fault) as fault:
        yield
    for call in fault.call_args_list:
        assert_fault_injected(sai, *call.args, **call.kwargs)


def count_worker_crashes(task):
    """Return the number of tries of ``task`` that ended because the worker was killed."""
    return sum(str(error) == "The worker was killed." for error in task.errors)


def is_key_lookup(request):
    return request.endpoint == "message" and request.body.get("sessionId") == NO_SESSION


def is_submission(request):
    return request.endpoint == "message" and not is_key_lookup(request)


def fail_submissions(sai, kind, times=1):
    """Like ``sai.fault("message", ...)``, but idempotency key lookups are not affected."""
    failed_requests = []

    def inject_fault(request, phase):
        if phase == "before" and is_submission(request) and len(failed_requests) < times:
            failed_requests.append(request)
            sai.fault("message", kind)

    sai.add_request_callback(inject_fault)
