"""What an update of a paused step meets, what an edit carries, and what the options refuse."""

import pytest
from langgraph.types import Command, Send

from status_saver._edit.cancel import cancelled
from status_saver._edit.carry import carry
from status_saver._edit.checkpoints import with_values
from status_saver._edit.conflicts import Change, changed_values, find_conflicts, part_digests
from status_saver._format.digest import UnserializedValue
from status_saver._format.marks import CANCELLED
from status_saver._format.pending_writes import PendingWrites
from status_saver._format.step import NodeFacts, Step
from status_saver._names import task_id
from status_saver._options import Options
from status_saver._resume import messages
from status_saver._resume.facts import ResumeContext
from status_saver._resume.history import ClosedQuestion
from status_saver._resume.request import Request
from status_saver._resume.rules import decide
from status_saver._resume.skipping import tasks_to_skip

from .admitting import case, outcome
from .rows import (
    A2,
    GIVEN,
    HANDLED,
    HEAD,
    NULL,
    SENDS,
    UNKNOWN,
    A,
    B,
    T,
    U,
    answered,
    asks,
    at_breakpoint,
    done,
    linked,
    raised,
    saved,
)
from .test_matching import note
from .test_rules import FINISHED, GO_ON, ONE, ONE_LEFT, RAISED, START, TWO, a, b

PROTECT, NEW = ["protect_pauses"], "1f000000-0000-6000-8000-000000000100"
NODES = {"t": NodeFacts(["branch:to:t"]), "u": NodeFacts(["branch:to:u"], ["shared"])}
SENT = task_id(HEAD, 1, "w", "__pregel_push", "0")


def paused(*rows, **fields):
    head = saved(*rows, **fields)
    return Step(head._replace(pending_writes=rows)).in_graph(NODES)


def edit(step, old=None, subgraphs=None, removed=(), **fields):
    change = Change(old or {"amount": 5}, removed)
    return find_conflicts(step, change, subgraphs or {}, ["amount"], **fields)


def test_require_ids():
    on = {"options": {"require_ids": True}}
    assert (outcome(ONE, "yes", **on), outcome(ONE, {a: 1}, **on)) == ("id_required", {a: 1})
    assert outcome(FINISHED, {UNKNOWN: 1}, changes=True, **on) == "unknown_id"


def test_an_answer_that_its_task_did_not_take_lets_nothing_go_on():
    thread = [saved(raised(U), nodes="u"), saved(asks(T, A), answered(A, state="unused")), START]
    assert outcome(thread, "no") == "no_question"
    assert outcome(thread, {a: "yes"}) == "question_changed"
    stop = ("record", GIVEN, {**at_breakpoint()[2], "lost_answer": True})
    assert outcome([saved(stop), START], "no") == "question_changed"
    for row in (answered(A, state="held"), note("reworded", **{a: T})):
        assert outcome([saved(asks(T, B), row), START], {a: "yes"}) == "question_changed"


def test_protect_pauses_refuses_what_would_drop_a_question():
    for thread in (ONE, RAISED):
        assert outcome(thread, None, input={}) == "new_input"
        assert outcome(thread, None, input={}, moved=True) == GO_ON
        assert outcome(thread, None, input=None) == GO_ON
        assert outcome(thread, None, input=None, nodes="u") == "question_changed"
    assert outcome(FINISHED, None, input={}) == GO_ON
    assert outcome(TWO, {b: 1}, nodes="u") == "question_changed"
    assert outcome(TWO, {b: 1}, nodes="u", goto="u") == {b: 1}
    assert decide(case(TWO, {a: 1}, nodes="u")) is messages.NODE_REMOVED
    beside = [saved(*RAISED[0].pending_writes, asks(U, B), nodes="tu"), START]
    assert outcome(beside, 1) == "several_open"
    assert outcome(ONE_LEFT, 1) == {b: 1}


@pytest.mark.parametrize(
    ("rows", "answers", "asleep"),
    [
        ([asks(T, A), asks(U, B)], [a], {U: (B,)}),
        ([asks(T, A, B), asks("@task", B)], [a], {"@task": (B,)}),
        ([asks(T, A), asks("@task 1", A), asks("@task 2", B)], [b], {}),  # T may be its caller
        ([asks(U, B), answered(A, by=T, asker="@task")], [a], {}),
        ([asks(U, B), raised(U)], [a], {}),
        ([asks(U, B, A), answered(A, by=U, asker="inner")], [], {}),  # it died with an answer
        ([asks(U, B), answered(A, by=U, asker="inner", state="settled")], [], {U: (B,)}),
        ([asks(T, A), answered(A), raised(T)], [b], {T: (A,)}),
        ([asks(T, A), answered(A), raised(T)], [a], {}),
        ([answered(A, question=["a"]), raised(T)], [a], {}),
    ],
)
def test_which_tasks_stay_asleep(rows, answers, asleep):
    assert tasks_to_skip(PendingWrites(rows), answers, {T, U}, skips_waiting=True) == asleep


@pytest.mark.parametrize(
    ("arg", "old", "holds"),
    [
        ({"amount": 1}, 5, True),
        ({"state": {"amount": 1}}, 5, True),
        ({"total": [5]}, 5, True),
        ("desk", ["desk", "lamp"], True),
        (Command(update=1), None, False),
        ({"total": 6, "flag": True, "none": None}, True, False),
        ("amount", 5, False),
    ],
)
def test_a_send_holds_a_value_by_its_key_or_as_it_is(arg, old, holds):
    sends = {"nodes": "", "values": {SENDS: [Send("w", arg)]}}
    assert edit(paused(**sends), {"amount": old}).in_send is holds
    assert edit(paused((T, SENDS, Send("w", arg))), {"amount": old}).in_send is holds
    assert not edit(paused(done(SENT), **sends), {"amount": old}).in_send
    assert not edit(paused(**sends), {"amount": old}, replaces_sends=True).in_send


def test_a_subgraph_has_its_own_copy_by_its_schema_its_keys_or_its_values():
    step = paused(nodes="tu")
    found = [
        edit(step, old, {task: saved(nodes="", values=values)}).in_subgraph
        for old, task, values in (
            ({"shared": None}, U, {}),
            ({"shared": None}, T, {}),
            ({"amount": None}, T, {"amount": 1}),
            ({"amount": 5}, T, {"total": 5}),
        )
    ]
    assert found == [True, False, True, True]


def test_subgraphs_are_looked_for_only_under_tasks_that_may_have_one():
    def tasks(*rows):
        return [task for task, _ in paused(*rows, nodes="tu").subgraph_namespaces()]

    assert tasks(asks(T, A), done(U)) == [] and tasks(asks(T, A)) == [U, U]
    assert tasks(raised(T), done(U)) == [T, T]
    assert list(paused(asks(T, B)).subgraph_namespaces()) == [(T, f"t:{T}"), (T, "t")]
    assert paused().is_parent_of(saved(parents={"": HEAD})) and not paused().is_parent_of(saved())


def test_a_write_of_the_step_hides_an_update_of_a_key_without_a_reducer():
    assert edit(paused((T, "amount", 1))).is_overwritten
    assert not edit(paused((NULL, "amount", 1))).is_overwritten
    assert not edit(paused((NULL, "amount", 1)), is_update_state=True).is_overwritten
    assert not edit(paused((T, "log", 1)), {"log": []}).is_overwritten
    assert not edit(paused((T, "amount", 1)), {"log": []}).is_overwritten


@pytest.mark.parametrize(
    ("rows", "can"),
    [
        ([asks(T, A), asks(U, A2), done(U)], True),
        ([asks(T, B)], False),
        ([asks(T, B), note("carried", **{b: T})], True),
        ([asks(T, A), done("@task")], False),
        ([(T, HANDLED, "t")], False),
        ([asks(T, A2), (T, GIVEN, ["yes"])], False),
        ([asks(T, A2), (T, GIVEN, ["yes"]), answered(A)], False),
        ([asks(T, A2), (T, GIVEN, ["yes"]), answered(A, question=["a"])], True),
        ([asks(T, A), answered(A), raised(T)], True),
    ],
)
def test_what_an_edit_can_carry(rows, can):
    step = paused(*rows, nodes="tu")
    assert edit(step, is_update_state=True).cannot_carry is not can
    assert edit(step, subgraphs={U: saved(nodes="")}, is_update_state=True).cannot_carry


@pytest.mark.parametrize(
    ("step", "subgraphs", "refusal"),
    [
        (paused(), {T: saved(values={"amount": 1})}, messages.EDIT_MISSES_SUBGRAPH),
        (paused(values={SENDS: [Send("w", 5)]}), {}, messages.EDIT_MISSES_SEND),
        (paused((T, "amount", 1)), {}, messages.EDIT_IS_OVERWRITTEN),
        (paused(done("@task")), {}, messages.CANNOT_CARRY),
    ],
)
def test_an_update_that_would_be_missed_is_refused(step, subgraphs, refusal):
    found = edit(step, subgraphs=subgraphs, is_update_state=True)
    thread = case(ONE, None).thread
    assert decide(ResumeContext(Request("edit", {}), thread, Options(), conflicts=found)) is refusal
    expected = {a: 1} if refusal is messages.CANNOT_CARRY else "edit"
    assert outcome(ONE, {a: 1}, changes=True, edit=found) == expected


def test_an_edit_carries_each_row_to_its_tasks_new_id():
    rows = [asks(T, A2), (T, GIVEN, ["yes"]), answered(A), (SENT, "log", 1), at_breakpoint(1)]
    rows += [(NULL, "branch:to:u", 1), (NULL, "log", 2), note("reworded", **{b: T})]
    before = paused(*rows, values={SENDS: [Send("w", 1)]})
    batches = carry(before, before.tasks_at(NEW, 2))
    after = PendingWrites([(task, *write) for writes, task, _ in batches for write in writes])
    t = task_id(NEW, 2, "t", "__pregel_pull", "branch:to:t")
    w = task_id(NEW, 2, "w", "__pregel_push", "0")
    assert (after.unanswered, after.resume_values, after.output[w]) == (
        {t: (A2,)},
        {t: ["yes"]},
        [("log", 1)],
    )
    assert (after.carried, after.reworded, after.breakpoint) == (
        {a: t, A2.id: t},
        {b: T},
        (1, False),
    )
    assert (after.command_writes, after.top_level_task_is_past(after.answers[a])) == (
        [("branch:to:u", 1)],
        True,
    )
    paths = {task: path for _, task, path in batches if path}
    assert paths == {t: "~__pregel_pull, t", w: "~__pregel_push, 0000000000, 0000000000"}


def test_an_edit_changes_only_its_keys():
    old = saved(values={"amount": 5, "log": [1]}).checkpoint
    new = {"id": NEW, "channel_values": {"amount": 6}, "channel_versions": {"amount": 2, "log": 2}}
    assert with_values(old, new, ["amount"]) == {
        "id": NEW,
        "channel_values": {"branch:to:t": None, "amount": 6, "log": [1]},
        "channel_versions": {**old["channel_versions"], "amount": 2},
        "versions_seen": {},
        "updated_channels": None,
    }


@pytest.mark.parametrize(
    ("rows", "updates", "beside"),
    [
        ([asks(T, A), (NULL, GIVEN, 1), (NULL, "branch:to:u", 1)], [], False),
        ([(U, "log", 1)], [], True),  # a task that is not of this step
        ([(T, "log", 1), (T, "branch:to:u", 1)], [("log", 1)], True),
        ([(NULL, "log", 1)], [("log", 1)], True),
    ],
)
def test_a_cancel_keeps_the_state_and_nothing_to_run(rows, updates, beside):
    scheduling = {"__start__": 1, SENDS: [], "join:a+b:c": {"a"}}
    head = saved(*rows, values={"amount": 5, **scheduling})
    made = cancelled(head, head, NEW, lambda last: last + 1)
    assert made[1:] == (updates, beside)
    assert (made.checkpoint["id"], made.checkpoint["channel_values"]) == (NEW, {"amount": 5})
    assert made.checkpoint["channel_versions"] == {
        "amount": 1,
        **dict.fromkeys([*scheduling, "branch:to:t"], 2),
    }


def test_an_answer_to_a_cancelled_question_is_refused_whatever_comes_with_it():
    def cancel(step):
        return [
            saved(
                nodes="", source="update", **{CANCELLED: linked(START, step[0])[1].checkpoint["id"]}
            ),
            *step,
        ]

    for thread in (cancel(ONE), cancel(RAISED)):
        for resume in ({a: "yes"}, "yes"):
            assert outcome(thread, resume, changes=True) == "cancelled"
    assert outcome(cancel(ONE_LEFT), {a: "yes"}) == "repeat"
    assert outcome(ONE, {a: 1}, latest=saved(id=NEW, **{CANCELLED: HEAD})) == "cancelled"
    assert outcome(ONE, {a: 1}, latest=saved(id=NEW, **{CANCELLED: "another"})) == {a: 1}


@pytest.mark.parametrize(
    ("fates", "reason"),
    [
        ({None, "answered"}, "conflict"),
        ({"unused"}, "conflict"),
        ({"dropped"}, "question_changed"),
        ({"cancelled"}, "cancelled"),
        ({None}, "unknown_id"),
    ],
)
def test_why_a_cancel_is_refused(fates, reason):
    thread = case(ONE, None).thread
    closed = {str(fate): ClosedQuestion(str(fate), fate) for fate in fates if fate}
    thread.history.find = closed.get
    request = Request("cancel", {str(fate): UnserializedValue(None) for fate in fates})
    assert decide(ResumeContext(request, thread, Options())).reason == reason


def test_a_send_misses_an_edit_that_replaces_a_part_of_its_input():
    call = {"name": "pay", "args": {"amount": 5}}
    old = [{"calls": [call]}]
    step = paused(values={SENDS: [Send("w", [call])]})
    changed = [{"calls": [{**call, "args": {"amount": 900}}]}]
    for new, misses in ((changed, True), ([*old, {"text": "thanks"}], False)):
        removed = part_digests(old) - part_digests(new)
        assert edit(step, {"messages": old}, removed=removed).in_send is misses


def test_setting_a_key_to_its_present_value_is_no_change():
    update = {"same": 1, "other": 2, "new": 3, "log": [], "db": 4, "rewritten": 5}
    current = {"same": 1, "other": 1, "log": [], "rewritten": 5}
    found = changed_values(
        update,
        current,
        without_reducer=update.keys() - {"log"},
        untracked=["db"],
        written_in_step=["rewritten"],
    )
    assert found == {"other": 1, "new": None, "log": [], "rewritten": 5}
