"""After `prune`, a thread behaves as before, apart from time travel."""

import dataclasses
import os
import signal

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import ResumeError, StaleResumeError, StatusSaver, ThreadWaitingError, get_answer

from ..agents.test_send_message import Chat
from ..guarantees.test_portability import copy_threads
from ..support import stored, stored_with_options
from ..support.graphs import ask, chain, config, delta_state, fails, fan, say
from ..support.processes import Child
from ..support.savers import Forwarding

pytestmark = pytest.mark.parametrize(
    "store", ["memory", "sqlite", "encrypted", "postgres", "pipeline"]
)


def prune(app, *thread_ids, **arguments):
    app.call(app.saver(), "prune", thread_ids or ["t"], **arguments)


def namespaces(app):
    """Of each checkpoint that is left, without the archive."""
    names = (
        s.config["configurable"]["checkpoint_ns"] for s in app.iterate(app.inner, "list", None)
    )
    return sorted(name.partition(":")[0] for name in names if name != "__status_saver__")


def reason(g, resume):
    with pytest.raises(ResumeError) as refused:
        g.request(Command(resume=resume))
    return refused.value.reason


def test_a_long_thread_keeps_its_state_its_answers_and_its_refusals(app):
    g = app.compile(chain(a=say("a"), pay=ask("pay"), b=say("b")))
    ids = []
    for turn in range(6):
        g.invoke({"log": []})
        ids.append(g.id_of("pay"))
        if turn == 3:
            prune(app)
        if turn < 5:
            g.resume({ids[-1]: turn}, {**config(), "metadata": {"answered_by": "ann"}})
    before = (app.status(), app.answers(), g.state().values, app.questions())
    prune(app)
    assert (app.status(), app.answers(), g.state().values, app.questions()) == before
    assert namespaces(app) == [""]
    assert (reason(g, {ids[4]: 4}), reason(g, {ids[4]: "no"})) == ("repeat", "conflict")
    assert g.resume({ids[0]: 0, ids[5]: 5})["log"][-3:] == ["a", "pay=5", "b"]
    assert [record.answer for record in app.answers()] == list(range(6))


@pytest.mark.parametrize("ended_by", ["cancelled", "question_changed"])
def test_a_late_click_learns_how_its_question_ended(app, ended_by):
    g = app.start(
        chain(n=lambda s: ask("pay")(s) if not s.get("amount") else None), protect_pauses=False
    )
    id = g.id_of("pay")
    if ended_by == "cancelled":
        app.call(app.saver(), "cancel", "t")
    for _ in range(2):
        prune(app)
        g.invoke({"amount": 1})
    prune(app)
    assert (reason(g, {id: "yes"}), namespaces(app)) == (ended_by, [""])


def test_an_answer_without_an_id_is_taken_only_for_the_first_question_of_a_turn(app):
    g = app.compile(chain(wait=say("w"), a=ask("a"), b=ask("b")), interrupt_before=["wait"])
    for _ in range(2):
        g.invoke({"log": []})
        prune(app)
        g.invoke(None)
        prune(app)
        g.request(Command(resume="yes"))
        prune(app)
        assert reason(g, "yes") == "id_required"
        g.answer("b", "yes")


def test_unfinished_approved_work_stays_protected(app):
    blip = fails()
    g = app.start(chain(n=ask("pay"), a=say("a"), b=say("b"), c=say("c"), ship=blip))
    id = g.id_of("pay")
    g.fail(Command(resume={id: "yes"}))
    prune(app)
    assert g.refused(ThreadWaitingError, {"log": []}).reason == "unfinished"
    assert reason(g, {id: "no"}) == "conflict"
    assert g.resume({id: "yes"})["log"] == ["pay=yes", "a", "b", "c"]


def test_work_after_a_breakpoint_does_not_become_approved_work(app):
    nodes = {"n": ask("pay"), "a": say("a"), "b": say("b"), "c": say("c"), "ship": fails()}
    g = app.start(chain(**nodes), interrupt_before=["b"])
    g.resume("yes")
    g.fail(None)
    prune(app)
    assert "__interrupt__" in g.invoke({"log": []})


def test_an_answer_follows_its_question_through_an_edit_that_restarts_the_step(app):
    g = app.start(chain(a=say("a"), n=ask("pay")))
    id = g.id_of("pay")
    for amount in (1, 2):
        g.update({"amount": amount}, "a")
    prune(app)
    assert g.resume({id: "yes"})["log"] == ["a", "pay=yes"]


def test_finished_subgraphs_go_and_live_ones_resume(app):
    def team(name):
        return chain(x=say(name), y=lambda state: interrupt(name) and None).compile()

    remembers = chain(count=say("turn")).compile(checkpointer=True)
    turns = []
    nodes = {"memory": lambda s: turns.append(len(remembers.invoke({})["log"]))}
    g = app.start(chain(**nodes, first=team("first"), second=team("second")))
    g.answer("first", "yes")
    prune(app)
    assert namespaces(app) == ["", "memory", "second"]
    assert g.answer("second", "yes")["log"] == ["first", "first", "second"]
    prune(app)
    assert namespaces(app) == ["", "memory"]
    g.invoke({"log": []})
    assert turns == [1, 2]


@pytest.mark.parametrize("change", ["none", "edit", "cancel"])
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_a_delta_channel_keeps_its_value(app, change, in_subgraph):
    builder = chain(delta_state(), a=say("a"), b=say("b"), pay=ask("pay"))
    g = app.compile(chain(team=builder.compile()) if in_subgraph else builder)
    g.invoke({"log": ["in"]})
    if change == "cancel":
        app.call(app.saver(), "cancel", "t")
    elif change == "edit" and not in_subgraph:
        g.update({"amount": 1})
    before = g.log
    prune(app)
    assert g.log == before
    if change != "cancel":
        assert g.answer("pay", "yes")["log"][-4:] == ["in", "a", "b", "pay=yes"]


def test_a_delta_channel_is_cut_at_its_snapshot(app):
    schema = delta_state()
    schema.__annotations__["log"].__metadata__[0].snapshot_frequency = 5
    g = app.compile(chain(schema, a=say("a")))
    for turn in range(12):
        g.invoke({"log": [turn]})
        prune(app)
    assert g.log == [item for turn in range(12) for item in (turn, "a")]
    assert len(namespaces(app)) < 10


def test_threads_that_paused_in_every_way_finish(app):
    stored.pause_all(app)
    stored_with_options.pause_all(app)
    prune(app, *(thread.thread_id for thread in app.threads()))
    stored.check_and_finish_all(app)
    stored_with_options.check_and_finish_all(app)


def test_the_answers_of_another_branch_stay_on_record(app):
    g = app.start(chain(n=ask("pay"), b=say("b")))
    paused = g.state().config
    g.resume("yes")
    g.resume("no", paused)
    before = app.answers()
    prune(app)
    assert (app.answers(), g.log) == (before, ["pay=no", "b"])


def test_a_key_stays_and_a_sibling_does_not_run_again(app):
    keys, blip = [], fails()

    def pay(state):
        interrupt("pay")
        keys.append(get_answer().key)
        blip()

    g = app.start(fan(pay=pay, memo=ask("memo")))
    g.answer("memo", 1)
    g.fail(Command(resume={g.id_of("pay"): "yes"}))
    prune(app)
    assert (g.invoke(None)["log"], len(keys), len(set(keys))) == (["memo=1"], 2, 1)


def test_send_message_still_finishes_approved_calls(app):
    chat = Chat(app, "batched")
    chat.send("pay 10")
    chat.invoke(chat.approval(), interrupt_before=["tools"])
    prune(app)
    assert (chat.says_hello(finish_approved=True), chat.paid) == (["sent 10"], [10])


def size(app):
    if app.kind == "memory":
        return len(repr((app.inner.storage, app.inner.writes, app.inner.blobs)))
    tables = (
        ["writes"]
        if app.kind in ("sqlite", "encrypted")
        else ["checkpoint_writes", "checkpoint_blobs"]
    )
    rows = [row for table in ["checkpoints", *tables] for row in app.sql(f"SELECT * FROM {table}")]
    cells = [cell for row in rows for cell in row]
    return sum(len(cell if isinstance(cell, bytes) else repr(cell)) for cell in cells)


@pytest.mark.parametrize("side", ["invoke"])
@pytest.mark.parametrize("asks", [False, True])
def test_a_chat_that_is_pruned_now_and_then_grows_with_its_answers_alone(app, asks):
    def reply(state):
        return {"amount": [os.urandom(500).hex(), asks and interrupt("pay")]}

    g = app.compile(chain(a=lambda state: {"amount": [os.urandom(500).hex()]}, b=reply))
    sizes = []
    for _ in range(3):
        for _ in range(4):
            g.invoke({"amount": []})
            asks and g.resume("yes")
        prune(app)
        sizes.append(size(app))
    per_turn = (sizes[2] - sizes[1]) / 4
    assert per_turn < (9000 if asks else 50)
    assert sizes[2] - sizes[1] < 1.2 * (sizes[1] - sizes[0]) + 200


@dataclasses.dataclass
class Bill:
    amount: int


def test_objects_in_answers_survive_a_copy_of_the_pruned_thread(app):
    if app.is_async:
        pytest.skip("the copy is made with the sync methods")
    g = app.start(chain(n=lambda state: interrupt(Bill(10)) and None, b=say("b")))
    g.resume(Bill(20))
    before = app.answers()
    prune(app)
    copy = InMemorySaver()
    copy_threads(app.inner, copy)
    assert app.answers() == StatusSaver(copy).list_answers("t") == before


def test_a_busy_thread_is_skipped_and_the_others_are_pruned(app):
    counts = []

    def prunes_meanwhile(state):
        app.background(prune, app, "t", "other").result()
        app.background(prune, app, "t", strategy="delete").result()
        counts.extend(len(app.stored(config(id))) for id in ("t", "other"))

    app.compile(chain(a=say("a"))).invoke({}, config("other"), durability="sync")
    g = app.compile(chain(a=say("a"), b=prunes_meanwhile))
    if app.is_async:
        pytest.skip("the node waits for the prune on a thread")
    g.invoke({}, durability="sync")
    assert counts == [3, 1]


def test_the_strategy_delete_erases(app):
    app.start(chain(n=ask("pay"), b=say("b"))).resume("yes")
    prune(app)
    prune(app, "t", "unknown", strategy="delete")
    assert list(app.iterate(app.inner, "list", None)) == []


@pytest.mark.parametrize("durability", ["sync"])
def test_a_bad_argument_deletes_nothing(app):
    app.start(chain(a=say("a")))
    before = app.stored()
    for ids in ("t", None, {"configurable": {"thread_id": "t"}}, ["t", None], [config()], 7):
        with pytest.raises(TypeError, match="list of thread ids"):
            app.call(app.saver(), "prune", ids)
    with pytest.raises(ValueError, match="keep_latest"):
        prune(app, strategy="latest")
    with pytest.raises(TypeError, match="keep_last"):
        prune(app, keep_last=2)
    assert app.stored() == before


def killed_before_deleting(app):
    put_writes = app.inner.put_writes

    def dying(*args):
        put_writes(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    app.inner.put_writes = dying
    prune(app)


@pytest.mark.processes
@pytest.mark.parametrize("side", ["invoke"])
@pytest.mark.slow
def test_a_prune_that_is_killed_can_run_again(app):
    if app.kind == "memory":
        pytest.skip("no other process can reach this store")
    g = app.start(chain(a=ask("a"), b=ask("b"), c=ask("c")))
    g.resume(1)
    g.resume(2)
    before = app.answers()
    assert Child(app, killed_before_deleting).result() is None
    assert app.answers() == before
    g.invoke(None)  # waits until the server has ended the lock of the dead process
    prune(app)
    assert (app.answers(), namespaces(app)) == (before, [""])


class WithOwnPrune(Forwarding):
    """As Redis: it keeps the latest checkpoint of each namespace."""

    def prune(self, thread_ids, strategy, **options):
        self.options = options
        for checkpoints in self.inner.storage[thread_ids[0]].values():
            for id in sorted(checkpoints)[:-1]:
                del checkpoints[id]


@pytest.mark.parametrize("side", ["invoke"])
def test_another_savers_prune_is_guarded(app, caplog):
    if app.kind != "memory":
        pytest.skip("the stand-in is built on the memory saver")
    app.inner = WithOwnPrune(app.inner)
    g = app.start(chain(n=ask("pay"), a=say("a"), ship=fails()))
    id = g.id_of("pay")
    g.fail(Command(resume={id: "yes"}))
    prune(app)
    assert "unfinished work" in caplog.text
    g.update(None, END)
    g.invoke({"log": []})
    before = app.answers()
    prune(app, keep_last=1)
    assert (app.answers(), app.inner.options) == (before, {"keep_last": 1})
    assert namespaces(app) == ["", "__status_saver__claims"]
    assert g.refused(StaleResumeError, Command(resume={id: "no"})).reason == "conflict"
    with pytest.raises(NotImplementedError):
        StatusSaver(Forwarding(InMemorySaver())).prune(["t"])
