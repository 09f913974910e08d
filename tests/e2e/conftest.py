"""
Tests with a real API server, scheduler, Dag processor and triggerer, and one emulator.

The pytest session shares one Airflow deployment. It parses ``tests/e2e/dags/`` and ``example_dags/`` once,
and schedules no runs. It has the users ``admin`` and ``viewer``, and eight worker slots. The emulator has
the demo's machines and scripts, and no rate limits.

    @pytest.mark.concurrent
    def test_output_is_pushed_to_xcom(stack):
        machine_id = stack.add_machine()
        run = stack.trigger_dag("my_dag", machine_id=machine_id)  # The Dag reads {{ params.machine_id }}.
        task = run.get_task("work").wait_for_state("success")
        assert "deferred" in task.state_history
        assert task.get_xcom() == ...

Fixtures
    ``stack``       ``.emulator``, ``.api`` (REST, as admin), ``.database``, ``.airflow`` (components to
                    stop, kill or add), ``.home``, ``.url``. See ``harness/stack.py``, and
                    ``harness/runs.py`` for the methods of runs and tasks.
    ``page``        A Playwright page, logged in as admin.
    ``open_page``   ``open_page("viewer", color_scheme="dark")``; ``open_page(None)`` is anonymous.
    ``browser``     Chromium, without Airflow.

Markers
    ``concurrent``  The test runs in a thread, concurrently with the other tests that have this marker,
                    because most of its time is idle. It takes only ``stack`` and its parameters, uses
                    its own machines and scripts, and does not stop or start components.
    ``slow``        Excluded from ``make test``; ``make test TESTS=`` and CI run it.
    ``long``        The same, and CI also runs it on the lowest supported Airflow version.
    ``full_size``   With ``slow``: excluded from CI, which runs a variant with fewer tasks.

A test without ``concurrent`` has exclusive use of the stack, and must leave every component running.
Clear or mark a task only in a state that can't change; ``stack.pause_dag`` keeps a task ``scheduled``.
Assert on states, reason codes and ids. Product text that a test has to match belongs in ``messages.py``.
Airflow's logs remain in pytest's temporary directory, under ``airflow0``.
"""

import inspect
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_provider_sai.demo.scripts import MACHINE_IDS, script_examples
from airflow_provider_sai.testing import SaiEmulator
from tests.e2e.harness import Stack
from tests.e2e.harness.browser import OFFLINE_FLAGS, find_chromium, log_in_user
from tests.e2e.harness.restricted_server import run_restricted_server

collect_ignore = ["dags", "load_dags", "postgres_dags", "upgrade_dags"]

MAX_CONCURRENT_TESTS = 10
BROWSER_TIMEOUT_MS = 60_000
FUTURE_KEY = pytest.StashKey()


def pytest_configure(config):
    # Airflow's processes would be orphaned if SIGTERM ended pytest without fixture teardown.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config.addinivalue_line("markers", "concurrent: runs in parallel with other tests with this marker")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign the end-to-end tests to one pytest-xdist worker, with the ``concurrent`` tests first."""
    e2e_items = [item for item in items if Path(__file__).parent in item.path.parents]
    for item in e2e_items:
        item.add_marker(pytest.mark.e2e)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("e2e"))
    other_items = [item for item in items if item not in e2e_items]
    items[:] = other_items + sorted(e2e_items, key=lambda item: not item.get_closest_marker("concurrent"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Submit all ``concurrent`` tests when the first one runs. Each test then reports its own result."""
    if not pyfuncitem.get_closest_marker("concurrent"):
        return None
    if FUTURE_KEY not in pyfuncitem.stash:
        executor = ThreadPoolExecutor(MAX_CONCURRENT_TESTS)
        pyfuncitem.config.add_cleanup(lambda: executor.shutdown(wait=False, cancel_futures=True))
        for item in pyfuncitem.session.items:
            if item.get_closest_marker("concurrent") and not _is_skipped(item):
                item.stash[FUTURE_KEY] = executor.submit(_call_test, item, pyfuncitem.funcargs["stack"])
    pyfuncitem.stash[FUTURE_KEY].result()
    return True


def _is_skipped(item):
    return item.get_closest_marker("skip") or any(mark.args[0] for mark in item.iter_markers("skipif"))


def _call_test(item, stack):
    arguments = {"stack": stack, **(item.callspec.params if hasattr(item, "callspec") else {})}
    item.obj(**{name: arguments[name] for name in inspect.signature(item.obj).parameters})


@pytest.fixture(scope="session")
def stack(tmp_path_factory, pytestconfig):
    root = tmp_path_factory.mktemp("airflow")
    database_cache = pytestconfig.cache.mkdir("airflow-database")
    with (
        # One pytest session exceeds an account's hourly limit on aborts.
        SaiEmulator(MACHINE_IDS, rate_limits=False) as emulator,
        Stack.start(root, emulator, database_cache) as stack,
    ):
        script_examples(emulator)
        yield stack


@pytest.fixture(scope="module")
def restricted_server(stack):
    with run_restricted_server(stack) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    # Not session-scoped: Playwright's running event loop breaks asyncio.run() in other tests.
    chromium = find_chromium()
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture(scope="session")
def cookies_by_user():
    """A login loads Airflow's UI twice, so each user's cookies are cached."""
    return {}


@pytest.fixture
def open_page(browser, stack, cookies_by_user):
    with ExitStack() as contexts:

        def open_page(user="admin", **context_options):
            context_options.setdefault("viewport", {"width": 1400, "height": 900})
            context = contexts.enter_context(browser.new_context(locale="en-US", **context_options))
            context.set_default_timeout(BROWSER_TIMEOUT_MS)
            page = context.new_page()
            if user in cookies_by_user:
                context.add_cookies(cookies_by_user[user])
            elif user:
                log_in_user(page, stack.home, user)
                cookies_by_user[user] = context.cookies()
            return page

        yield open_page


@pytest.fixture
def page(open_page):
    return open_page()
