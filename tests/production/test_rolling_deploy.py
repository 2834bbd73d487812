"""Workers on an earlier release and on this one share one store."""

import itertools

import pytest
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, ThreadBusyError

from ..support import stored
from ..support.app import open_app
from ..support.graphs import NUMBERED_IDS, Boom, ask, chain, config
from ..support.listings import assert_index_agrees
from ..support.payments import paused, paying, until

pytestmark = [pytest.mark.processes, pytest.mark.parametrize("store", ["sqlite", "postgres"])]


@pytest.fixture
def postgres(own_schema):
    return own_schema


def form(state):
    name, amount = interrupt("name"), interrupt("sum")
    if amount == "ten":
        raise Boom
    return {"log": [name, amount]}


def send(app, thread, input):
    """The open questions by their words and the log, or the error."""
    g = app.compile(chain(form=form, team=chain(n=ask("legal", "pay")).compile()))
    try:
        log = g.invoke(input, config(thread))["log"]
    except (Boom, StaleResumeError) as error:
        return type(error)
    return {question.value: question.id for question in app.status(thread).interrupts}, log


@pytest.mark.parametrize("turns", ["on", "no", "onn", "noo", "oonn", "nnoo"])
@pytest.mark.slow
def test_old_and_new_workers_take_turns_at_one_thread(app, old_worker, turns):
    workers = itertools.cycle(turns)
    has_index = len(turns) != 3
    if has_index:
        app.call(app.saver(), "create_index")

    def step(input):
        is_old = next(workers) == "o"
        result = old_worker(app, send, "t", input) if is_old else send(app, "t", input)
        if has_index:
            assert_index_agrees(app)
        return result

    ids, _ = step({"log": []})
    name = Command(resume={ids["name"]: "Ada"})
    ids, _ = step(name)
    assert step(Command(resume={ids["sum"]: "ten"})) is Boom
    assert step(None) is Boom
    corrected = Command(resume={ids["sum"]: 10})
    ids, _ = step(corrected)
    assert step(corrected) is StaleResumeError
    assert not NUMBERED_IDS or step(name) is StaleResumeError
    ids, _ = step(Command(resume={ids["legal"]: "ok"}))
    assert step(Command(resume={ids["pay"]: "yes"})) == (
        {},
        ["Ada", 10, "Ada", 10, "legal=ok", "pay=yes"],
    )


def test_an_old_worker_finishes_threads_that_a_new_one_paused_in_every_way(app, old_worker):
    stored.pause_all(app)
    assert old_worker(app, stored.check_and_finish_all) is None


def stand(app, folder):
    paying(app, lambda: [(folder / "reached").touch(), until((folder / "leave").exists)]).resume(
        "yes"
    )


@pytest.mark.parametrize("durability", ["sync"])
@pytest.mark.parametrize("pooled", [False, True])
def test_old_and_new_workers_keep_each_other_out(app, old_worker, pooled, tmp_path):
    kind = "pool" if pooled and app.kind == "postgres" else app.kind
    with open_app(kind, app.address, app.is_async, app.durability) as app:
        seen = []
        paused(app, lambda: seen.append(old_worker(app, is_busy))).resume("yes")
        paused(app)
        old_worker.begin(app, stand, tmp_path)
        until((tmp_path / "reached").exists)
        seen.append(is_busy(app))
        (tmp_path / "leave").touch()
        assert (old_worker.result(), seen, is_busy(app)) == (None, [True, True], False)


def is_busy(app):
    try:
        paying(app, lock_timeout=0.1).invoke(None)
    except ThreadBusyError:
        return True
    return False


def form_of_two(app, **options):
    return app.compile(chain(n=lambda s: ask(f"pay {s.get('amount')}", "memo")(s)), **options)


def answer_all(app):
    g = form_of_two(app)
    for _ in range(4):
        for question in app.status().interrupts:
            g.resume({question.id: question.value})
    return app.status().state, g.log


def begin(app):
    form_of_two(app).invoke({"log": [], "amount": 1})


@pytest.mark.parametrize("change", ["edit", "cancel"])
def test_what_the_options_store_opens_in_an_old_worker(app, old_worker, change):
    old_worker(app, begin)
    g = form_of_two(app, require_ids=True, match_questions=True, protect_pauses=True)
    g.answer("pay 1", "yes")
    g.update({"amount": 2})
    g.invoke(None)
    if change == "cancel":
        app.call(app.saver(), "cancel", "t")
    log = ["pay 2=pay 2", "memo=memo"] * (change == "edit")
    assert old_worker(app, answer_all) == ("done", log)


def approve_as_ann(app):
    g = app.start(chain(n=ask("pay")))
    g.resume({g.id_of("pay"): "yes"}, {**config(), "metadata": {"answered_by": "ann"}})


def test_the_feed_has_what_an_old_worker_did(app, old_worker):
    app.call(app.saver(), "create_index")
    assert old_worker(app, approve_as_ann) is None
    assert [(event.kind, event.question, event.answer, event.by) for event in app.events()] == [
        ("asked", "pay", None, None),
        ("answered", "pay", "yes", "ann"),
    ]


def read_feed(app, after=None):
    return [
        (event.kind, event.thread_id, event.answer, event.cursor)
        for event in app.events(after=after)
    ]


def request(app, thread):
    app.compile(chain(n=ask("pay"))).invoke({"log": []}, config(thread))


def approve(app, thread):
    (question,) = app.status(thread).interrupts
    app.compile(chain(n=ask("pay"))).resume({question.id: "yes"}, config(thread))


def begin_a_feed(app):
    app.call(app.saver(), "create_index")
    for thread in ("done", "answered unread", "waits"):
        request(app, thread)
    approve(app, "done")
    read = read_feed(app)
    approve(app, "answered unread")
    request(app, "unread")
    return read


def test_an_index_and_a_cursor_of_an_old_worker_carry_over_while_it_works(app, old_worker):
    read = old_worker(app, begin_a_feed)
    old_worker.begin(app, approve, "waits")
    app.events()
    assert old_worker.result() is None
    assert old_worker(app, approve, "unread") is None

    assert app.sql("SELECT version FROM status_saver_index") == [(2,)]
    assert [event[:3] for event in read_feed(app)[: len(read)]] == [event[:3] for event in read]
    assert sorted(event[:3] for event in read_feed(app, after=read[-1][3])) == [
        ("answered", "answered unread", "yes"),
        ("answered", "unread", "yes"),
        ("answered", "waits", "yes"),
        ("asked", "unread", None),
    ]
    assert assert_index_agrees(app)["questions"] == []
