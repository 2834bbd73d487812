"""The approval desk over HTTP, with two workers on one Postgres database."""

import ast
import contextlib
import typing
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from status_saver import Reason

from .desk import SERVICE, Bank, Worker, until


@pytest.fixture(scope="module")
def pair(postgres_schema, tmp_path_factory):
    bank = Bank(tmp_path_factory.mktemp("desk"))
    with Worker(bank, postgres_schema) as a, Worker(bank, postgres_schema) as b:
        yield bank, a, b


@pytest.fixture
def desk(pair, postgres):
    yield pair
    pair[0].reset()


def outcome(reply):
    status, events = reply
    return status, events[-1].get("reason")


def at_once(*calls):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda call: outcome(call()), calls))


@contextlib.contextmanager
def paying(bank, worker, id):
    """An approval whose stream is open, and whose tool is inside the bank."""
    bank.switch("hang")
    body = {"id": id, "decisions": ["approve"], "by": "first"}
    with worker.http.stream("POST", "/threads/t/answers", json=body) as response:
        until(lambda: bank.calls)
        yield response


def test_every_reason_has_a_status():
    nodes = ast.parse((SERVICE / "app.py").read_text()).body
    table = next(n.value for n in nodes if isinstance(n, ast.AnnAssign) and n.target.id == "STATUS")
    assert ast.literal_eval(table).keys() == set(typing.get_args(Reason))


def test_one_worker_asks_and_the_other_pays(desk):
    bank, a, b = desk
    status, events = b.answer(a.ask("pay 300 to ACME"), by=" Zoë ")
    assert status == 200
    texts = [text for event in events for text in event.get("texts", ())]
    assert texts == ["Paid 300 to ACME.", "That is all."]
    assert (bank.paid, a.get("/t")["state"]) == ([300], "done")
    assert a.trail() == [("approve", "Zoë", "used")]


def test_a_double_click_pays_once_and_leaves_the_next_bill_waiting(desk):
    bank, a, b = desk
    id = a.ask("pay 10 to ACME and 9000 to Initech")
    assert set(at_once(lambda: a.answer(id), lambda: b.answer(id))) == {
        (200, None),
        (200, "repeat"),
    }
    assert outcome(b.answer(id)) == (200, "repeat")
    assert (bank.paid, a.waiting()) == ([10], ["Pay 9000 to Initech?"])


@pytest.mark.parametrize("round", range(5))
def test_of_two_reviewers_who_disagree_one_is_told(desk, round):
    bank, a, b = desk
    id = a.ask("pay 300 to ACME")
    yes, no = at_once(lambda: a.answer(id), lambda: b.answer(id, "reject", "second"))
    assert (yes, no, bank.paid, a.trail()) in [
        ((200, None), (409, "conflict"), [300], [("approve", "first", "used")]),
        ((409, "conflict"), (200, None), [], [("reject", "second", "used")]),
    ]


def test_a_message_during_a_pause_withdraws_the_request(desk):
    bank, a, b = desk
    old = a.ask("pay 300 to ACME and 20 to Initech")
    new = b.ask("pay 250 to ACME")
    assert outcome(a.answer(old)) == (409, "conflict")
    assert (outcome(a.answer(new)), bank.paid) == ((200, None), [250])
    assert a.trail() == [("reject", "Rob", "used"), ("approve", "first", "used")]
    assert a.http.get("/actions").json()[0]["bills"] == [{"amount": "20", "to": "Initech"}]


def test_nobody_approves_their_own_request(desk):
    bank, a, b = desk
    id = a.ask("pay 300 to ACME and 20 to Initech")
    for name in ("Rob", " rob ", "R\u200dOB"):
        assert outcome(b.answer(id, by=name)) == (403, "not_allowed")
    next_id = a.answer(id)[1][-1]["questions"][0]["id"]
    assert outcome(b.answer(next_id, by="Rob")) == (403, "not_allowed")
    assert (outcome(b.answer(next_id, "reject", "Rob")), bank.paid) == ((200, None), [300])


def test_a_deploy_that_changes_the_question_has_it_asked_again(desk, postgres):
    bank, a, _ = desk
    old = a.ask("pay 300 to ACME")
    with Worker(bank, postgres, deploy=("{to}?", "{to}, and a fee of 50?")) as deployed:
        status, events = deployed.answer(old)
        assert (status, bank.paid, a.waiting()) == (200, [], ["Pay 300 to ACME, and a fee of 50?"])
        assert outcome(deployed.answer(old)) == (409, "question_changed")
        assert outcome(deployed.answer(events[-1]["questions"][0]["id"])) == (200, None)
    assert bank.paid == [300]
    assert a.trail() == [("approve", "first", "unused"), ("approve", "first", "used")]


def test_a_rejection_holds_through_a_deploy_that_stops_asking(desk, postgres):
    bank, a, _ = desk
    id = a.ask("pay 300 to ACME")
    with Worker(bank, postgres, ('{"pay": review}', '{"pay": False}'), 0.05) as deployed:
        assert outcome(deployed.answer(id, "reject")) == (200, None)
    assert (bank.paid, a.get("/t")["state"]) == ([], "done")


def test_a_stale_retry_or_cancel_does_not_reach_the_next_failed_bill(desk):
    bank, a, b = desk
    small = a.ask("pay 10 to ACME and 9000 to Initech")
    bank.switch("refusal")
    a.answer(small)
    key = a.get("/t")["decided"][0]["key"]
    bank.switch(None)
    large = b.post("t/retry", id=small, by="second")[1][-1]["questions"][0]["id"]
    bank.switch("refusal")
    b.answer(large)
    bank.switch(None)
    assert outcome(a.post("t/retry", id=small)) == (200, "repeat")
    assert outcome(a.post("t/cancel", ids=[key])) == (404, "unknown_id")
    assert (bank.charges, a.get("/t")["state"]) == ([("10", "ACME")], "failed")
    assert a.trail() == [("approve", "first", "used")] * 2


def test_the_sweep_finishes_a_retry_whose_worker_was_killed(desk, postgres):
    bank, a, _ = desk
    id = a.ask("pay 300 to ACME")
    bank.switch("refusal")
    a.answer(id)
    bank.switch("hang")
    body = {"id": id, "by": "second"}
    with (
        Worker(bank, postgres) as doomed,
        doomed.http.stream("POST", "/threads/t/retry", json=body),
    ):
        until(lambda: bank.charges)
        doomed.process.kill()
    bank.switch(None)
    with Worker(bank, postgres, sweep_seconds=0.05):
        until(lambda: a.get("/t")["state"] == "done")
    assert (bank.charges, len(set(bank.calls))) == ([("300", "ACME")], 1)


def test_a_client_that_disconnects_does_not_cut_the_payment(desk):
    bank, a, b = desk
    id = a.ask("pay 300 to ACME")
    with paying(bank, a, id):
        pass
    assert outcome(b.answer(id)) == (200, "repeat")
    assert b.get("/t")["reason"] == "running"
    bank.switch(None)
    until(lambda: b.get("/t")["state"] == "done")
    assert bank.paid == [300]


def test_the_sweep_finishes_for_a_killed_worker_with_the_same_key(desk, postgres):
    bank, a, _ = desk
    id = a.ask("pay 300 to ACME")
    with Worker(bank, postgres) as doomed, paying(bank, doomed, id) as response:
        doomed.process.kill()
        with pytest.raises(httpx.TransportError):
            response.read()
    until(lambda: a.get("/t")["reason"] == "stopped")
    assert a.get("/t")["decided"][0]["paid"]  # although the thread does not know yet
    assert outcome(a.answer(id, "reject", "second")) == (409, "conflict")
    with Worker(bank, postgres, sweep_seconds=0.05), Worker(bank, postgres, sweep_seconds=0.05):
        bank.switch(None)
        until(lambda: a.get("/t")["state"] == "done")
    first, again = bank.calls
    assert first == again
    assert bank.charges == [("300", "ACME")]
    assert a.trail() == [("approve", "first", "used")]


@pytest.mark.parametrize(
    "fault, problem, paid",
    [
        ("refusal", "refused", False),
        ("outage", "unreachable", None),
        ("lost-reply", "no reply", True),
    ],
)
def test_a_payment_that_failed_is_listed_and_is_retried_once(desk, fault, problem, paid):
    bank, a, b = desk
    id = a.ask("pay 300 to ACME")
    bank.switch(fault)
    assert a.answer(id)[1][-1]["status"] == 500
    (thread,) = b.get("", state="failed")["threads"]
    assert (thread["problem"], thread["decided"][0]["paid"]) == (problem, paid)
    assert a.post("t/messages", text="any news?")[0] == 500
    bank.switch(None)
    assert [outcome(b.post("t/retry", id=id)) for _ in "12"] == [(200, None), (200, "repeat")]
    assert (bank.charges, len(set(bank.calls))) == ([("300", "ACME")], 1)


def test_a_bank_that_hangs_is_given_up_on_and_pays_once(desk, postgres):
    bank, a, _ = desk
    id = a.ask("pay 300 to ACME")
    bank.switch("hang")
    with Worker(bank, postgres, BANK_SECONDS="1") as impatient:
        assert impatient.answer(id)[1][-1]["status"] == 500
    assert a.get("/t")["problem"] == "no reply"
    bank.switch(None)
    assert a.post("t/messages", text="any news?")[0] == 200
    assert (a.get("/t")["state"], bank.charges) == ("done", [("300", "ACME")])


def test_a_cancel_and_an_answer_exclude_each_other(desk):
    bank, a, b = desk
    one, two = a.ask("pay 1 to ACME", "one"), a.ask("pay 2 to ACME and 3 to ACME", "two")
    assert outcome(b.post("one/cancel", ids=[one])) == (200, "cancelled")
    assert outcome(a.answer(one, thread="one")) == (410, "cancelled")
    a.answer(two, thread="two")
    assert outcome(b.post("two/cancel", ids=[two])) == (409, "conflict")
    assert (bank.paid, b.waiting("two")) == ([2], ["Pay 3 to ACME?"])


def test_the_inbox_is_paged_oldest_first(desk):
    _, a, b = desk
    ids = {name: a.ask("pay 1 to ACME", name) for name in "edcba"}
    b.answer(ids["c"], "reject", thread="c")
    first = a.get("", limit=3)
    second = b.get("", limit=3, after=first["after"])
    assert [[t["thread_id"] for t in page["threads"]] for page in (first, second)] == [
        ["e", "d", "b"],
        ["a"],
    ]
    assert second["after"] is None


def test_bad_requests_lose_nothing(desk):
    bank, a, _ = desk
    id = a.ask("pay 300 to ACME")
    assert outcome(a.answer("0" * 32)) == (404, "unknown_id")
    assert a.answer("not an id")[0] == 422
    assert a.answer(id, "maybe")[0] == a.answer(id, by=" ")[0] == 422
    assert a.answer(id, thread="other")[0] == a.post("other/cancel", ids=[id])[0] == 404
    assert a.http.get("/threads/other/answers").status_code == 404
    assert a.http.get("/threads?after=junk").status_code == 422
    assert a.http.get("/threads/a%00b").status_code == 422
    assert a.post("t/answers", id=id, decisions=["approve"] * 2, by="first")[1][-1]["status"] == 500
    assert (bank.paid, a.waiting()) == ([], ["Pay 300 to ACME?"])
    assert (outcome(a.answer(id)), bank.paid) == ((200, None), [300])


def test_it_sets_up_a_new_database(postgres_server, tmp_path):
    with psycopg.connect(postgres_server, autocommit=True) as admin:
        admin.execute("CREATE DATABASE new_desk")
        database = psycopg.conninfo.make_conninfo(postgres_server, dbname="new_desk")
        try:
            with Worker(bank := Bank(tmp_path), database) as worker:
                worker.answer(worker.ask("pay 300 to ACME"))
        finally:
            admin.execute("DROP DATABASE new_desk WITH (FORCE)")
    assert bank.paid == [300]


@pytest.mark.parametrize(
    "text, bills",
    [
        ("Pay $1,200.50 to Acme Inc. and 20 to Initech", ["1200.50 Acme Inc.", "20 Initech"]),
        ("pay 300 to Johnson and Johnson", ["300 Johnson and Johnson"]),
        ("  please PAY\u00a05 to 3M,\nand pay 0.10 to Zoë ", ["5 3M", "0.10 Zoë"]),
        ("pay 5 to Nik\u200cnam", ["5 Nik\u200cnam"]),
    ],
)
def test_a_request_in_words_is_understood_whole(desk, text, bills):
    _, a, _ = desk
    a.ask(text)
    assert [f"{bill['amount']} {bill['to']}" for bill in a.get("/t")["undecided"]] == bills


@pytest.mark.parametrize(
    "text, why",
    [
        ("pay 1 200 to Acme", "Write the amount"),
        ("pay 1,20 to Acme", "Write the amount"),
        ("pay 1.200 to Acme", "Write the amount"),
        ("pay -5 to Acme", "Write the amount"),
        ("do not pay 5 to Acme", "Write the amount"),
        (f"pay {'9' * 23} to Acme", "must be from 0.01"),
        ("pay 5 to Acme and 0 to Initech", "must be from 0.01"),
        ("pay 5 to Acme and twenty to Initech", "Write as in"),
        ("pay 5 to Acme, 20 to Initech", "Write as in"),
        ("pay 5 to Acme and 20", "Write as in"),
        ("pay 5 to \u202eAcme", "visible characters"),
    ],
)
def test_an_unclear_request_is_refused_whole(desk, text, why):
    _, a, _ = desk
    status, (reply,) = a.post("t/messages", text=text)
    assert status == 422
    assert why in reply["detail"]
    assert a.http.get("/threads/t").status_code == 404


def test_bills_that_are_sent_again_are_paid_once(desk):
    bank, a, b = desk
    bills = [{"to": "Back to Work and Co", "amount": "0.10"}]
    replies = at_once(
        lambda: a.post("t/bills", bills=bills), lambda: b.post("t/bills", bills=bills)
    )
    assert sorted(status for status, _ in replies) == [200, 409]
    a.answer(a.get("/t")["questions"][0]["id"])
    assert outcome(b.post("t/bills", bills=bills)) == (409, "repeat")
    assert (bank.charges, a.waiting()) == ([("0.10", "Back to Work and Co")], [])
