"""Takes the manual's picture of the approval desk.

.venvs/stacks/bin/python -m tests.stacks.screenshot docs/desk.png
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from ..support import servers
from .desk import Bank, Worker
from .test_page import button, card, note, show

REQUESTS = ("pay 1,200.50 to Acme Inc.", "pay 300 to Initech", "pay 9,000 to Globex")


def main(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(Bank(Path(folder))) as worker,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=servers.find("chromium", "chromium"))
        page = browser.new_page(viewport={"width": 1120, "height": 760})
        page.goto(worker.url)
        page.get_by_label("Your name").fill("Ann")
        ids = show(worker, page, *REQUESTS)
        button(card(page, "Acme"), "Approve").click()
        expect(note(page, "Acme")).to_contain_text("paid")
        worker.answer(ids[1], "reject", by="Bo", thread="t1")
        button(card(page, "Initech"), "Approve").click()
        expect(page.locator("#events li")).to_have_count(5)
        page.wait_for_timeout(300)
        page.screenshot(path=path)


if __name__ == "__main__":
    main(sys.argv[1])
