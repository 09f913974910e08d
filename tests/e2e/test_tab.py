"""The Sai tab and its link on a real API server. All tests share one run of ``dags/tab.py``."""

import math
import re

import pytest
from airflow import __version__ as airflow_version
from playwright.sync_api import expect

from airflow_provider_sai.testing import Step
from tests.e2e import messages
from tests.e2e.harness import wait_until
from tests.e2e.harness.browser import expect_screenshot, get_plugin_frame, log_in_user
from tests.plugins.turns import XSS_PAYLOAD

requires_airflow_34 = pytest.mark.skipif(airflow_version.startswith("3.3."), reason="New in Airflow 3.4")

TAB_LINK_SELECTOR = "a[title=Sai][href*='/tasks/']:visible"
MACHINE_NAMES = ("invoices", "live", "retried", "unused", "item-0", "item-1", "looped")
INVOICE_STEPS = [
    Step("Open the Northwind portal", "The invoices are behind its sign-in.", "await browser.newtab(portal)"),
    Step("Sign in", "The form asks for a password.", "await page.type('Password', 'correct-horse')"),
    Step("Open the invoice list", "Invoices are under Records.", "await page.click('Records')"),
    Step("Sort by date", "That puts a month's rows together.", "await page.click('Date')"),
    Step(
        "Filter the list to September",
        "The list has the whole year, so I narrow it first.",
        "await page.select('Month', 'September 2026')",
        "Timed out after 10 s: no control named 'Month'",
    ),
    Step("Read the rows on the first page", "Without a filter, I pick the rows by their dates."),
    Step("Open the last invoice", "Its total is cut off in the list."),
]
INVOICE_CHECKS = [
    {"id": "signed_in", "passed": True, "score": 0.97},
    {"id": "all_listed", "passed": False, "score": 0.21, "evidence": "The second page was never opened."},
]


def start_run(stack, archive_directory):
    sai = stack.emulator
    for machine_name in MACHINE_NAMES:
        sai.add_machine(f"tab-{machine_name}")
    sai.script("Northwind portal with", steps=INVOICE_STEPS, fail="criteria_not_met", evidence=INVOICE_CHECKS)
    sai.script(
        "Tab: go on.", duration=math.inf, steps=[Step(XSS_PAYLOAD, XSS_PAYLOAD, XSS_PAYLOAD, XSS_PAYLOAD)]
    )
    sai.script("Tab: try again.", fail="machine_unavailable")
    for index in (0, 1):
        sai.script(f"Tab: item {index}.", output=f"Output for item {index}")
        sai.script("Tab: once more.", output=f"Output of iteration {index + 1}")
    return stack.trigger_dag(
        "vendor_invoices", run_id="manual__2026-10-01T03:00:00+00:00", archive=str(archive_directory)
    )


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("archive")


@pytest.fixture(scope="module")
def run(stack, archive_directory):
    return start_run(stack, archive_directory)


@pytest.fixture(scope="module")
def admin_context(browser, stack):
    # In a narrower window, Airflow moves the last tabs into a menu.
    with browser.new_context(locale="en-US", viewport={"width": 1800, "height": 900}) as context:
        context.set_default_timeout(60_000)
        with context.new_page() as page:
            log_in_user(page, stack.home, "admin")
        yield context


@pytest.fixture
def page(admin_context):
    with admin_context.new_page() as page:
        yield page


def open_turn_link(page, task_url):
    page.goto(f"{task_url}/details")
    page.get_by_role("link", name=messages.TAB_LINK_NAME).click()
    return get_plugin_frame(page)


@pytest.mark.long
def test_tab_and_screenshots_require_xcom_read_permission(run, restricted_server, browser):
    run.get_task("list_invoices").wait_for_state("failed")
    with browser.new_context() as context:
        page = context.new_page()
        log_in_user(page, restricted_server, "admin")
        # The link and the tab work under a path prefix that is unknown to the worker.
        tab = open_turn_link(
            page, run.get_task("list_invoices").page_url.replace(run.stack.url, restricted_server.url)
        )
        expect_screenshot(tab, 4)
        urls = tab.locator("figure img").evaluate("image => [location.href, image.src]")
    assert all(url.startswith(f"{restricted_server.url}/sai/") for url in urls)

    with browser.new_context() as context:
        page = context.new_page()
        anonymous = [context.request.get(url) for url in urls]
        log_in_user(page, restricted_server, "viewer")
        forbidden = [context.request.get(url) for url in urls]
        other_dag = context.request.get(urls[0].replace("vendor_invoices", "another_dag"))
        assert [response.status for response in [*anonymous, *forbidden]] == [401, 401, 403, 403]
        assert {tuple(response.json()) for response in [*anonymous, *forbidden]} == {("detail",)}
        assert other_dag.status == 404


def test_failed_turn_opens_with_reason_and_failed_step(run, page):
    task, responses = run.get_task("list_invoices").wait_for_state("failed"), []
    page.on("response", lambda response: response.frame.parent_frame and responses.append(response))
    page.goto(task.page_url)
    page.locator(TAB_LINK_SELECTOR).click()
    tab = get_plugin_frame(page)

    expect(tab.locator(messages.SELECTOR_BANNER)).to_contain_text(
        re.compile(r"No invoice is missing\..*0\.21.*The second page was never opened\.")
    )
    expect(tab.locator("#step")).to_contain_text("no control named 'Month'")
    expect_screenshot(tab, 4)
    tab.locator("[data-command=previous]").click()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(tab.locator("#step")).to_contain_text("page.type('Password', '***')")
    expect_screenshot(tab, 1)

    assert all(response.url.startswith(f"{run.stack.url}/sai/") for response in responses)
    source = responses[0].text()
    assert "Northwind" in source
    assert "correct-horse" not in source
    assert run.stack.emulator.api_key not in source
    assert "correct-horse" in run.stack.emulator.get_turn(task.get_xcom("sai_turn_id")).message


@pytest.mark.long
def test_tab_uses_airflow_theme_instead_of_system_theme(run, page):
    page.emulate_media(color_scheme="light")
    page.goto(f"{run.get_task('list_invoices').wait_for_state('failed').page_url}/plugin/sai")
    root = get_plugin_frame(page).locator("html")
    expect(root).to_have_css("color-scheme", "light")

    page.get_by_role("button", name="User").click()
    page.get_by_role("menuitem", name="Appearance").click()
    page.get_by_role("menuitemradio", name="Dark").click()

    expect(root).to_have_css("color-scheme", "dark")


def test_failed_task_writes_archive_and_reports_its_path(run, archive_directory):
    summary = run.get_task("list_invoices").wait_for_state("failed").get_xcom("sai_turn")

    turn_directory = archive_directory / summary["turn_id"]
    assert summary["archive"].endswith(str(turn_directory))
    assert len(list(turn_directory.glob("screenshots/*.jpg"))) == len(INVOICE_STEPS) + 1
    assert "page.type('Password', '***')" in (turn_directory / "steps.json").read_text()
    assert "correct-horse" not in "".join(path.read_text() for path in turn_directory.glob("*.*"))


@pytest.mark.long
def test_tab_of_deferred_task_refreshes_and_escapes_step_titles(run, page):
    task = run.get_task("live")
    turn_id = task.wait_for_xcom("sai_turn_id")
    tab = open_turn_link(page, task.wait_for_state("deferred").page_url)
    expect(tab.locator("h1")).to_have_text(messages.TAB_TURN_RUNNING)

    run.stack.emulator.finish_turn(turn_id)

    expect(tab.locator("h1")).to_have_text(messages.TAB_TURN_SUCCEEDED)
    expect(tab.locator("#steps .name").first).to_have_text(XSS_PAYLOAD)
    expect(tab.locator("#details")).to_contain_text(messages.TAB_WORKING_TIME_LABEL)
    expect(tab.locator("body script, #steps img")).to_have_count(0)


@pytest.mark.long
def test_each_mapped_task_links_to_its_own_turn(run, page):
    tab = open_turn_link(page, run.get_task("mapped", 1).wait_for_state("success").page_url)
    expect(tab.locator("#details")).to_contain_text("Output for item 1")

    page.goto(run.get_task("mapped", 0).wait_for_state("success").page_url)
    page.locator(TAB_LINK_SELECTOR).click()
    expect(tab.locator("#details")).to_contain_text("Output for item 0")


@pytest.mark.long
def test_tab_reports_that_task_sent_no_message(run, page):
    tab = open_turn_link(page, run.get_task("never_sent").wait_for_state("failed").page_url)

    expect(tab.locator(messages.SELECTOR_BANNER)).to_contain_text(
        f"{messages.TAB_NOT_SUBMITTED} invalid_request"
    )


@pytest.mark.long
def test_retried_task_shows_latest_try_and_retained_earlier_tries(run, page):
    page.goto(f"{run.get_task('retried').wait_for_state('success', try_number=2).page_url}/plugin/sai")
    tab = get_plugin_frame(page)
    expect(tab.locator("h1")).to_have_text(messages.TAB_TURN_SUCCEEDED)

    if airflow_version.startswith("3.3."):
        expect(tab.locator("nav button")).to_have_text(["2"])
    else:
        tab.locator("nav").get_by_role("button", name="1").click()
        expect(tab.locator(messages.SELECTOR_BANNER).locator(".code")).to_contain_text("machine_unavailable")


@pytest.mark.long
def test_tab_lists_cost_per_try_and_link_opens_selected_try(run, page):
    task = run.get_task("retried").wait_for_state("success", try_number=2)
    tab = open_turn_link(page, task.page_url)
    expect(tab.locator("h1")).to_have_text(messages.TAB_TURN_SUCCEEDED)
    expect(tab.locator("#details tbody tr")).to_have_text(
        [re.compile("1machine_unavailable"), re.compile(r"2succeeded\$0.05")]
    )
    expect(tab.locator("#details tfoot")).to_contain_text("$0.0500")

    if not airflow_version.startswith("3.3."):
        page.goto(f"{task.page_url}/details?try_number=1")
        link = page.get_by_role("link", name=messages.TAB_LINK_NAME)
        # Without try_number, a stale link from an earlier try opens the latest try.
        expect(link).not_to_have_attribute("href", re.compile("try_number"))
        link.click()
        expect(tab.locator(messages.SELECTOR_BANNER).locator(".code")).to_contain_text("machine_unavailable")


@pytest.mark.long
@requires_airflow_34
def test_tab_is_shown_for_operator_subclass_and_not_for_other_operators(run, page):
    page.goto(run.get_task("never_sent").wait_for_state("failed").page_url)
    expect(page.locator(TAB_LINK_SELECTOR)).to_be_visible()

    page.locator("a[href*='/runs/'][href*='/tasks/not_sai']").click()

    expect(page.get_by_text("EmptyOperator").first).to_be_visible()
    expect(page.locator(TAB_LINK_SELECTOR)).to_have_count(0)


@pytest.mark.long
@requires_airflow_34
def test_each_loop_iteration_links_to_its_own_turn(run, page):
    def find_links():
        rows = run.stack.database.select_rows(
            "current_xcom", "value", key="_link_SaiTurnLink", task_id="looped.work"
        )
        return [row["value"].strip('"') for row in rows] if len(rows) == 2 else None

    for iteration, link in enumerate(wait_until(find_links, "both iterations"), start=1):
        page.goto(f"{run.stack.url}/{link}")
        expect(get_plugin_frame(page).locator("#details")).to_contain_text(f"Output of iteration {iteration}")
