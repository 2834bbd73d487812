"""The approval desk's page, in Chromium, on SQLite."""

import pytest
from playwright.sync_api import expect, sync_playwright

from ..support import servers
from .desk import Bank, Worker

HTML = """<img src=x onerror="document.title='run'"><b>ACME</b> &amp; Co"""


@pytest.fixture
def desk(tmp_path):
    with Worker(bank := Bank(tmp_path)) as worker, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=servers.find("chromium", "Debian's chromium"),
            args=["--disable-quic", "--no-proxy-server"],
        )
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        page.goto(worker.url)
        expect.set_options(timeout=30_000)
        yield bank, worker, page
        assert errors == []


def click(page, name):
    page.get_by_role("button", name=name).click()


def request(page, text):
    page.get_by_label("Request").fill(text)
    click(page, "Send")


def test_a_person_approves_one_bill_and_rejects_the_next(desk):
    bank, _, page = desk
    request(page, f"pay 300 to {HTML} and 9000 to Initech")
    expect(page.locator("article p")).to_have_text(f"Pay 300 to {HTML}?")
    click(page, "Approve")  # without a name
    expect(page.get_by_label("Your name")).to_be_focused()
    page.get_by_label("Your name").fill("<i>first</i>")
    click(page, "Approve")
    expect(page.locator("article p")).to_have_text("Pay 9000 to Initech?")
    click(page, "Reject")
    expect(page.locator("#inbox")).to_have_text("Nothing here.")
    page.get_by_label("State").select_option("done")
    click(page, "Trail")
    log = page.get_by_role("log")
    expect(log).to_contain_text(f"Paid 300 to {HTML}.")
    expect(log).to_contain_text(f"Pay 300 to {HTML}? approve by <i>first</i> (used)")
    expect(log).to_contain_text("Pay 9000 to Initech? reject by <i>first</i> (used)")
    assert (page.locator("img, b, i").count(), page.title()) == (0, "Approval desk")
    assert bank.paid == [300]


def test_a_stale_page_says_what_happened(desk):
    bank, worker, page = desk
    id = worker.ask("pay 300 to ACME")
    click(page, "Refresh")
    expect(page.locator("article")).to_have_count(1)
    worker.answer(id, "reject")
    page.get_by_label("Your name").fill("second")
    click(page, "Approve")
    expect(page.get_by_role("log")).to_have_text("Someone has already answered that differently.")
    assert bank.paid == []


def test_the_next_page_and_cancel(desk):
    _, worker, page = desk
    for n in range(21):
        worker.ask(f"pay {n} to ACME", f"t{n}")
    click(page, "Refresh")
    click(page, "Next page")
    expect(page.locator("article p")).to_have_text(["Pay 20 to ACME?"])
    click(page, "Cancel")
    expect(page.locator("article")).to_have_count(20)
    assert worker.get("/t20")["reason"] == "cancelled"
