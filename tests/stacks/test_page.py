"""The approval desk's page, in Chromium, on SQLite."""

import pytest
from playwright.sync_api import expect, sync_playwright

from ..support import servers
from .desk import Bank, Worker, until

HTML = """<img src=x onerror="document.title='run'"><b>ACME</b> &amp; Co"""
LAPTOP = {"width": 1200, "height": 800}
PHONE = {"width": 360, "height": 740}
ON_BOTH = pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(
            executable_path=servers.find("chromium", "Debian's chromium"),
            args=["--disable-quic", "--no-proxy-server"],
        )


@pytest.fixture
def screen():
    return LAPTOP


@pytest.fixture
def desk(browser, screen, tmp_path):
    with Worker(bank := Bank(tmp_path)) as worker, browser.new_page(viewport=screen) as page:
        errors = []
        page.on("pageerror", errors.append)
        page.goto(worker.url)
        page.get_by_label("Your name").fill("Ann")
        yield bank, worker, page
        bank.switch(None)
        assert errors == []


def button(place, name):
    return place.get_by_role("button", name=name)


def card(page, text):
    return page.locator("article").filter(has=page.locator("h3", has_text=text))


def note(page, text):
    return card(page, text).get_by_role("status")


def show(worker, page, *requests):
    """Make requests on the threads t0, t1 and so on, and list them. Returns the questions' ids."""
    ids = [worker.ask(text, f"t{n}") for n, text in enumerate(requests)]
    button(page, "Refresh").click()
    expect(page.locator("article")).to_have_count(min(len(requests), 20))
    return ids


def fill(page, *bills):
    for n, (payee, amount) in enumerate(bills):
        if n:
            button(page, "Add a bill").click()
        page.get_by_label("Payee").nth(n).fill(payee)
        page.get_by_label("Amount").nth(n).fill(amount)


def centre(element):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_person_approves_one_bill_and_rejects_the_next(desk):
    bank, _, page = desk
    fill(page, (HTML, "$1,200.50"), ("Johnson and Johnson", "9000"))
    button(page, "Send").click()
    expect(page.locator("article h3")).to_have_text(f"Pay 1,200.50 to {HTML}?")
    expect(page.locator("article time")).to_have_text("just now")
    button(page, "Approve").click()
    expect(note(page, "ACME")).to_contain_text("This is your own request")
    page.get_by_label("Your name").fill("")
    button(page, "Approve").click()
    expect(page.get_by_label("Your name")).to_be_focused()
    page.get_by_label("Your name").fill("<i>Ann</i>")
    button(page, "Approve").click()
    paid = f"<i>Ann</i> approved 1,200.50 to {HTML}: paid."
    expect(note(page, "ACME")).to_contain_text(paid)
    button(card(page, "Johnson"), "Reject").click()
    rejected = "<i>Ann</i> rejected 9,000.00 to Johnson and Johnson"
    expect(page.locator("#events li").first).to_contain_text(rejected)
    expect(page.locator("#events li")).to_have_count(4)
    button(page, "Finished").click()
    expect(note(page, "ACME")).to_have_text(f"{paid} {rejected}.")
    assert (page.locator("img, b, i").count(), page.title()) == (0, "Approval desk")
    assert bank.charges == [("1200.50", HTML)]


@ON_BOTH
@pytest.mark.parametrize("name", ["Approve", "Reject", "Cancel"])
@pytest.mark.parametrize("is_stale", [True, False], ids=["stale", "fresh"])
def test_further_clicks_decide_no_other_payment(desk, name, is_stale):
    bank, worker, page = desk
    small, _ = show(worker, page, "pay 10 to Small and 500 to Next", "pay 99999 to Unreviewed")
    if is_stale:
        worker.post("t0/cancel", ids=[small], by="Bo")
    place = centre(button(card(page, "Small"), name))
    others = button(card(page, "Unreviewed"), "Approve")
    before = others.bounding_box()
    for pause in (0, 250, 1400):
        page.wait_for_timeout(pause)
        page.mouse.click(*place)
    expect(note(page, "Small")).not_to_contain_text("Working")
    page.wait_for_load_state("networkidle")
    page.mouse.click(*place)
    assert others.bounding_box() == before
    assert worker.waiting("t1") == ["Pay 99999 to Unreviewed?"]
    assert bank.charges == [("10", "Small")] * (name == "Approve" and not is_stale)
    if is_stale:
        expect(note(page, "Small")).to_contain_text(
            "Too late, so nothing was changed. Bo cancelled"
        )
        expect(card(page, "Small")).to_have_attribute("data-tone", "bad")
    elif name != "Cancel":
        assert worker.waiting("t0") == ["Pay 500 to Next?"]


@ON_BOTH
def test_further_clicks_on_send_make_no_second_request(desk):
    _, worker, page = desk
    fill(page, ("ACME", "300"))
    place = centre(button(page, "Send"))
    for pause in (0, 0, 250, 1400):
        page.wait_for_timeout(pause)
        page.mouse.click(*place)
    expect(page.locator("article")).to_have_count(1)
    (thread,) = worker.get("")["threads"]
    assert thread["decided"] == []


def test_a_request_whose_reply_was_lost_can_be_sent_again(desk):
    _, worker, page = desk
    fill(page, ("ACME", "300"))
    page.route("**/bills", lambda route: [route.fetch(), route.abort()], times=1)
    button(page, "Send").click()
    expect(page.locator("#sent")).to_contain_text("The desk did not reply")
    button(page, "Send").click()
    expect(page.locator("#sent")).to_have_text("Sent for approval.")
    assert len(worker.get("")["threads"]) == 1


def test_a_bad_amount_is_explained_and_nothing_is_sent(desk):
    _, worker, page = desk
    fill(page, ("ACME", "300"), ("Initech", "1 200"))
    button(page, "Send").click()
    expect(page.locator("#sent")).to_have_text(
        "Nothing was sent. Bill 2: Write the amount as in 1200 or 1,200.50."
    )
    expect(page.get_by_label("Amount").nth(1)).to_be_focused()
    assert worker.get("")["threads"] == []


@pytest.mark.parametrize("name", ["Reject", "Cancel"])
def test_the_second_reviewer_is_told_who_decided_what(desk, name):
    _, worker, page = desk
    (id,) = show(worker, page, "pay 300 to ACME")
    worker.answer(id, by="Bo", thread="t0")
    button(page, name).click()
    expect(note(page, "ACME")).to_have_text(
        "Too late, so nothing was changed. Bo approved 300.00 to ACME: paid."
    )


def test_a_partly_paid_request_shows_what_was_paid_and_who_cancelled(desk):
    _, worker, page = desk
    worker.answer(worker.ask("pay 10 to ACME and 20 to Initech"), by="Bo")
    button(page, "Refresh").click()
    button(page, "Cancel").click()
    expect(page.locator("#events li").first).to_contain_text("Ann cancelled 20.00 to Initech")
    button(page, "Finished").click()
    expect(note(page, "ACME")).to_have_text(
        "Bo approved 10.00 to ACME: paid. Ann cancelled 20.00 to Initech: not paid."
    )


def history(page):
    return page.locator("#events")


def assert_nothing_is_cut_off(page):
    too_small = "boxes => boxes.filter(box => box.scrollHeight > box.clientHeight + 1).length"
    assert page.locator(".note, #page, button").evaluate_all(too_small) == 0


APPROVED = "Ann approved 300.00 to ACME"
FAULTS = {
    "refusal": f"{APPROVED}: not paid. The bank refused it. A retry cannot pay twice.",
    "outage": f"{APPROVED}. The bank cannot be reached to say if it paid. "
    "The bank was down. A retry cannot pay twice.",
    "lost-reply": f"{APPROVED}: paid. Only the bank's reply was lost. "
    "A retry finishes the request, and cannot pay twice.",
}


@pytest.mark.parametrize("screen", [PHONE])
@pytest.mark.parametrize("from_the_list", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_payment_that_failed_says_why_and_can_be_retried(desk, fault, from_the_list):
    bank, worker, page = desk
    show(worker, page, "pay 300 to ACME")
    bank.switch(fault)
    button(page, "Approve").click()
    expect(button(page, "Failed")).to_have_text("Failed 1")
    if from_the_list:
        button(page, "Failed").click()
    expect(note(page, "ACME")).to_have_text(FAULTS[fault])
    assert_nothing_is_cut_off(page)
    bank.switch(None)
    page.get_by_label("Your name").fill("Bo")
    button(page, "Retry payment").click()
    expect(note(page, "ACME")).to_have_text(f"{APPROVED}: paid.")
    expect(history(page)).to_contain_text("Bo retried the payment of 300.00 to ACME")
    assert bank.charges == [("300", "ACME")]


def test_finished_requests_are_listed_while_the_bank_is_down(desk):
    bank, worker, page = desk
    worker.answer(worker.ask("pay 300 to ACME"), by="Ann")
    bank.switch("outage")
    button(page, "Finished").click()
    expect(note(page, "ACME")).to_contain_text("The bank cannot be reached")


@pytest.mark.parametrize("screen", [PHONE])
def test_a_late_reject_on_a_refused_payment_can_still_cancel(desk):
    bank, worker, page = desk
    (id,) = show(worker, page, "pay 300 to ACME and 20 to Initech")
    bank.switch("refusal")
    worker.answer(id, by="Bo", thread="t0")
    bank.switch(None)
    place = centre(button(page, "Reject"))
    page.mouse.click(*place)
    expect(note(page, "ACME")).to_contain_text("twice. Cancel also withdraws 20.00 to Initech.")
    expect(button(page, "Retry payment")).to_be_enabled()
    assert_nothing_is_cut_off(page)
    page.mouse.click(*place)
    button(page, "Cancel").click()
    expect(history(page)).to_contain_text("Ann gave up the payment of 300.00 to ACME")
    expect(history(page)).to_contain_text("Ann cancelled 20.00 to Initech")
    assert bank.charges == []


def test_cancel_says_beforehand_what_goes_and_the_history_has_all_of_it(desk):
    _, worker, page = desk
    show(worker, page, "pay 1 to One and 2 to Two and 3 to Three")
    expect(note(page, "One")).to_contain_text("Cancel also withdraws 2.00 to Two; 3.00 to Three.")
    button(page, "Cancel all 3").click()
    expect(history(page)).to_contain_text("Ann cancelled 1.00 to One")
    expect(history(page)).to_contain_text("Ann cancelled 2.00 to Two; 3.00 to Three")


@pytest.mark.parametrize("tab", ["Waiting", "Running"])
def test_a_card_that_says_working_follows_a_bank_that_hangs(desk, tab):
    bank, worker, page = desk
    (id,) = show(worker, page, "pay 300 to ACME")
    bank.switch("hang")
    body = {"id": id, "decisions": ["approve"], "by": "Ann"}
    with worker.http.stream("POST", "/threads/t0/answers", json=body):
        until(lambda: bank.calls)
    button(page, "Approve" if tab == "Waiting" else tab).click()
    expect(note(page, "ACME")).to_contain_text("The desk is working")
    bank.switch(None)
    expect(note(page, "ACME")).not_to_contain_text("working")
    expect(note(page, "ACME")).to_contain_text(f"{APPROVED}: paid.")


def test_a_double_click_removes_one_row_and_spare_rows_are_ignored(desk):
    _, worker, page = desk
    fill(page, ("One", "1"), ("Two", "2"), ("Three", "3"))
    button(page, "Remove this bill").first.dblclick()
    button(page, "Send").click()
    expect(page.locator("#sent")).to_have_text("Sent 2 bills for approval.")
    fill(page, ("Four", "4"))
    button(page, "Send").click()
    expect(page.locator("#sent")).to_have_text("Sent for approval.")
    requests = [[bill["to"] for bill in t["undecided"]] for t in worker.get("")["threads"]]
    assert requests == [["Two", "Three"], ["Four"]]


def test_deciding_on_a_later_page_stays_there_and_keeps_the_focus(desk):
    _, worker, page = desk
    show(worker, page, *(f"pay {n} to ACME" for n in range(1, 23)))
    expect(button(page, "Waiting")).to_have_text("Waiting 22")
    button(page, "Next").click()
    reject = button(card(page, "Pay 21.00"), "Reject")
    reject.press("Enter")
    expect(button(page, "Waiting")).to_have_text("Waiting 21")
    expect(page.locator("article h3")).to_have_text(["Pay 21.00 to ACME?", "Pay 22.00 to ACME?"])
    expect(page.locator("#page")).to_have_text("Page 2")
    expect(reject).to_be_focused()
    page.reload()
    expect(page.locator("article h3")).to_have_text(["Pay 22.00 to ACME?"])
    button(page, "Previous").click()
    expect(page.locator("article")).to_have_count(20)


def test_a_slow_reply_for_another_tab_is_ignored(desk):
    _, worker, page = desk
    worker.answer(worker.ask("pay 1 to Finished"), "reject")
    show(worker, page, "pay 2 to Waiting")
    held = []
    page.route("**/threads?*", lambda route: held.append(route))
    button(page, "Finished").click()
    until(lambda: page.wait_for_timeout(10) or held)
    button(page, "Waiting").click()
    expect(page.locator("article")).to_have_count(1)
    with page.expect_request_finished(lambda request: "threads?" in request.url):
        held[0].continue_()
    page.wait_for_timeout(200)
    expect(page.locator("article h3")).to_have_text(["Pay 2.00 to Waiting?"])


@pytest.mark.parametrize("screen", [PHONE])
def test_it_fits_a_phone_and_remembers_the_name(desk):
    _, worker, page = desk
    page.reload()
    expect(page.get_by_label("Your name")).to_have_value("Ann")
    show(worker, page, f"pay 300 to {'A' * 100}")
    heights = [each.bounding_box()["height"] for each in page.get_by_role("button").all()]
    assert min(heights) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@ON_BOTH
@pytest.mark.parametrize("name", ["Retry payment", "Cancel"])
def test_a_stale_failed_card_does_not_act_on_the_next_bill(desk, name):
    bank, worker, page = desk
    (small,) = show(worker, page, "pay 10 to Small and 9000 to Large")
    bank.switch("refusal")
    button(page, "Approve").click()
    expect(button(page, "Retry payment")).to_be_visible()
    bank.switch(None)
    large = worker.post("t0/retry", id=small)[1][-1]["questions"][0]["id"]
    bank.switch("refusal")
    worker.answer(large, thread="t0")
    bank.switch(None)
    button(page, name).click()
    expect(note(page, "Small")).to_contain_text("no longer the one that failed")
    assert (bank.charges, worker.get("/t0")["state"]) == ([("10", "Small")], "failed")


@pytest.mark.parametrize(
    "then, text", [(None, "which the bank had paid"), ("outage", "the bank paid it is unknown")]
)
def test_the_history_of_a_cancel_says_what_the_bank_did(desk, then, text):
    bank, worker, page = desk
    show(worker, page, "pay 300 to ACME")
    bank.switch("lost-reply")
    button(page, "Approve").click()
    expect(button(page, "Retry payment")).to_be_visible()
    bank.switch(then)
    button(page, "Cancel").click()
    expect(history(page)).to_contain_text(text)


def test_a_bank_that_hangs_shows_on_the_card_and_on_the_page(desk):
    bank, worker, page = desk
    show(worker, page, "pay 300 to ACME")
    expect(page.get_by_role("alert")).to_be_hidden()
    bank.switch("hang")
    button(page, "Approve").click()
    expect(note(page, "ACME")).to_contain_text("the bank may be slow")
    expect(page.get_by_role("alert")).to_be_visible()
    bank.switch(None)
    expect(note(page, "ACME")).to_have_text(f"{APPROVED}: paid.")
    expect(card(page, "ACME")).to_contain_text("Requested by Rob.")


def test_a_double_click_on_next_turns_one_page_and_a_reload_keeps_the_place(desk):
    _, worker, page = desk
    show(worker, page, *(f"pay {n} to ACME" for n in range(1, 43)))
    page.mouse.move(*centre(button(page, "Next")))
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("article h3").first).to_have_text("Pay 21.00 to ACME?")
    page.evaluate("scrollTo(0, 900)")
    page.reload()
    page.wait_for_function("scrollY === 900")
    expect(page.locator("#page")).to_have_text("Page 2, with 20")


def test_what_is_typed_during_a_slow_send_stays(desk):
    _, _, page = desk
    held = []
    page.route("**/bills", lambda route: held.append(route))
    fill(page, ("ACME", "300"))
    button(page, "Send").click()
    until(lambda: page.wait_for_timeout(10) or held)
    fill(page, ("Initech", "20"))
    held[0].continue_()
    expect(page.locator("#sent")).to_have_text("Sent for approval.")
    expect(page.get_by_label("Payee")).to_have_value("Initech")


@pytest.mark.parametrize("screen", [PHONE])
def test_the_tabs_fit_with_large_text(desk):
    _, _, page = desk
    expect(button(page, "Waiting")).to_have_text("Waiting 0")
    page.add_style_tag(content=":root { font-size: 130% }")
    page.locator("#tabs span").evaluate_all("all => all.forEach(s => s.textContent = '1200')")
    is_clipped = "tabs => tabs.some(tab => tab.scrollWidth > tab.clientWidth)"
    assert not page.locator("#tabs button").evaluate_all(is_clipped)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
