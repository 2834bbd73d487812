"""Which call of `interrupt()` gets which answer, and what becomes of the answer's record."""

import threading

import pytest
from langgraph.types import Interrupt

from status_saver._format.pending_writes import PendingWrites
from status_saver._format.records import Answer, load_record
from status_saver._names import question_id
from status_saver._resume.delivery import Accepted, Delivery
from status_saver._resume.matching import QuestionMatcher
from status_saver._resume.task_answers import Task

from .rows import A2, GIVEN, A, B, T, U, answered, asks, done, raised

INNER = Interrupt("inner", question_id(f"t:{T}|n:inner", 0))
NAMES = {T: "t", U: "u"}


def new(question, value="new", root=T, **fields):
    """An answer that a run has just accepted."""
    id = question and question.id
    words = (question.value,) if question else ()
    return Answer(id or "any", id, value, True, 5, root_task=root, question=words, **fields)


def task(*stack, rows=(), **fields):
    ns = "|".join(f"{NAMES.get(id, 'n')}:{id}" for id in stack)
    return Task(stack[-1], ns, stack, PendingWrites(rows), **fields)


class Run:
    """A run's `Delivery`, and what it has stored. By default no question is compared."""

    def __init__(self, rows, *accepted, repeated=None, match=False, **more):
        self.rows, self.stored = rows, {}
        matcher = QuestionMatcher(match, lambda value: value)
        brought = Accepted(accepted, repeated or {}, **more)
        self.delivery = Delivery(matcher, PendingWrites(rows), {"configurable": {}}, brought)

    def start(self, *stack, given=(), takes=True, replay=True, **fields):
        """The values that the task has, in order."""
        fields.setdefault("rows", self.rows if len(stack) == 1 else ())
        if (answers := self.delivery.start(task(*stack, **fields), given, replay=replay)) is None:
            return None
        for reply in answers.replies:
            if reply.tracked and takes:
                self.delivery.consumed(reply.tracked)
        return [reply.value for reply in answers.replies]

    def ask(self, words, *stack, position=0, **fields):
        reply = self.delivery.ask(task(*stack, **fields), position, words)
        if reply and reply.tracked:
            self.delivery.consumed(reply.tracked)
        return reply and reply.value

    def end(self, how, *stack, asked=()):
        getattr(self.delivery, how)(stack, *[asked] * (how == "paused"))

    def record(self, question=A):
        """The answer's record, as it would be stored now."""
        self.save()
        return self.stored.get(question.id) or PendingWrites(self.rows).answer_to[question.id]

    def save(self):
        for writes in self.delivery.writes_for(self.delivery.unsaved()):
            for _, ((_, value),), _ in writes:
                self.stored[value["id"]] = load_record(value)
        return self


def in_subgraph(**start):
    run = Run([asks(T, INNER)], new(INNER, any_id=True))
    assert run.start(T) == []
    assert run.start(T, "inner", rows=[asks("inner", INNER)], **start) == ["new"]
    return run.save()


def test_an_answer_goes_to_the_task_that_asked_and_to_no_other():
    run = Run([asks(T, A), asks(U, B)], new(A))
    assert (run.start(U), run.start(T), run.ask("a", U)) == ([], ["new"], None)
    assert run.record() == new(A, task=T)
    assert run.delivery.concerns((T, "inner")) and not run.delivery.concerns((U,))


@pytest.mark.parametrize("second", [A2, Interrupt("a2", A.id)], ids=["numbered", "shared id"])
def test_it_follows_the_answers_that_the_task_has_had(second):
    run = Run([asks(T, second), (T, GIVEN, ["old"])], new(second))
    assert run.start(T, given=["old"]) == ["old", "new"]
    assert run.record(second).position == 1


def test_answers_on_record_are_given_again_in_order_unless_it_is_time_travel():
    rows = [answered(A2, "two", slot=1), answered(A, "one"), answered(B, slot=2, state="unseen")]
    assert Run(rows).start(T) == ["one", "two"]
    assert Run(rows).start(T, replay=False) == []
    assert Run(rows, repeated={A.id: "as sent"}).start(T) == ["as sent", "two"]


def test_a_node_may_change_its_answer_and_not_the_record():
    for run in (Run([asks(T, A)], new(A, ["x"])), Run([answered(A, ["x"])])):
        run.start(T)[0].clear()
        assert run.record().value == ["x"]
    lock = threading.Lock()
    assert Run([asks(T, A)], new(A, lock)).record().value is lock


def test_a_replayed_task_gets_the_new_answer_in_place_of_its_last():
    rows = [asks(T, A2), (T, GIVEN, ["one", "two"]), done(T)]
    assert Run(rows, new(A2)).start(T, given=["one", "two"]) == ["one", "new"]
    assert Run([asks(T, A), done(T)], new(A)).start(T) == ["new"]
    offer = new(None, root=None, any_id=True)
    assert Run(rows, offer).start(T, given=["one", "two"], pinned=True) == ["one", "new"]
    assert Run(rows, offer).start(T, given=["one", "two"]) == ["one", "two"]


def test_after_a_bare_failure_an_answer_under_the_old_id_is_unclear():
    rows = [asks(T, A), (T, GIVEN, ["yes"]), raised(T)]
    assert Run(rows, new(A)).start(T, given=["yes"]) is None
    assert Run(rows, new(A, "yes")).start(T, given=["yes"]) == ["yes", "yes"]
    assert Run([asks(T, A2), *rows[1:]], new(A2)).start(T, given=["yes"]) == ["yes", "new"]
    assert Run([asks(T, A), raised(T)], new(A)).start(T) == ["new"]
    for record in (answered(B, state="spent"), answered(A, asker=None, state="unseen")):
        assert Run([*rows, record], new(A)).start(T, given=["yes"]) == ["yes", "new"]


def test_an_answer_for_the_first_question_goes_to_one_and_records_it():
    run = Run([], new(None, root=None, any_id=True))
    assert run.delivery.concerns((U,)) and run.start(T) == run.start(U) == []
    assert (run.ask("b", U), run.ask("a", T)) == ("new", None)
    assert run.record(B) == new(B, root=U, task=U, any_id=True)._replace(key="any")


def test_an_answer_that_may_change_its_id_keeps_its_words_and_its_place():
    def run():
        return Run([asks(T, A)], new(A, any_id=True), match=True)

    assert run().ask("other words", T, "fresh") is None
    assert run().ask("a", U, "fresh") is None
    assert run().ask("a", T, "old", rows=[asks("old", B)]) is None
    assert run().ask("a", T, "old", rows=[asks("old", B)], pinned=True) == "new"
    (taken := run()).ask("a", T, "fresh", position=2)
    assert taken.record() == new(A, any_id=True, task="fresh", position=2)
    assert Run([asks(T, A)], new(A)).ask("a", T, "fresh") is None


def test_in_a_subgraph_only_what_lies_under_the_asking_task_may_take_it():
    run = Run([asks(T, INNER), asks(U, B), answered(B, by=U)], new(INNER, any_id=True))
    assert run.delivery.enter_subgraph(PendingWrites([asks("inner", INNER, B, A)])) == [INNER.id]
    assert run.ask("inner", T, "sibling") is None
    assert run.ask("inner", T, "inner", "below") == "new"
    finished = PendingWrites([asks("inner", INNER), done("inner")])
    assert Run([asks(T, INNER)], new(INNER)).delivery.enter_subgraph(finished) == []


def test_a_subgraph_without_checkpoints_gets_its_recorded_answers_by_its_place():
    run = Run([answered(A, "one", asker="place"), answered(A2, "two", asker="place", slot=1)])
    asked = [run.ask("q", T, "place", position=n) for n in (1, 0, 0, 2)]
    assert asked == ["two", "one", None, None]


@pytest.mark.parametrize("end", ["paused", "failed", "finished"])
@pytest.mark.parametrize("takes", [False, True])
def test_an_answer_that_its_task_never_got_to_is_taken_back(end, takes):
    run = Run([asks(T, A), asks(U, B)], new(A), new(B, root=U))
    run.start(T, takes=takes)
    run.end(end, T)
    assert (run.record().state, run.record(B).state) == (
        "live" if takes else "unused" if end == "finished" else "unseen",
        "live",
    )


def test_an_answer_from_an_earlier_run_is_taken_back_only_if_it_has_no_task():
    run = Run([asks(T, A, INNER), answered(A), answered(INNER, asker=None)])
    run.start(T, takes=False)
    run.delivery.failed((T, "inner"))
    assert run.record(INNER).state == "live"
    run.delivery.failed((T,))
    assert [run.record(q).state for q in (A, INNER)] == ["live", "unseen"]


def test_at_a_breakpoint_no_answer_waits_for_a_task():
    run = Run([asks(T, A), asks(U, B)], new(A), new(B, root=U))
    run.start(T, takes=False)
    run.delivery.reached_breakpoint()
    assert [run.record(q).state for q in (A, B)] == ["live", "unseen"]
    assert run.delivery.last_resume == 5
    assert Run([answered(A, state="spent", round=2)], new(B)).delivery.last_resume == 2


@pytest.mark.parametrize(
    ("event", "stack", "state"),
    [
        ("finished", (T, "inner"), "settled"),
        ("paused", (T, "inner"), "settled"),
        ("finished", (T, "inner", "its @task"), "settled"),
        ("work_is_done", (T, "inner"), "settled"),
        ("failed", (T, "inner"), "live"),
        ("finished", (T, "sibling"), "live"),
        ("work_is_done", (T,), "live"),
        ("work_is_done", (), "live"),
        ("finished", (T,), "live"),  # its own output says as much
    ],
)
def test_an_answer_is_settled_by_work_that_may_rest_on_it(event, stack, state):
    run = in_subgraph()
    run.end(event, *stack)
    assert bool(run.delivery.unsaved()) == (state == "settled")
    assert run.record(INNER).state == state


def test_work_from_before_the_answer_was_taken_settles_nothing():
    run = in_subgraph(takes=False)
    run.delivery.work_is_done((T, "inner"))
    assert run.record(INNER).state == "live"


def test_work_that_starts_after_a_caught_failure_settles_the_answer():
    run = in_subgraph()
    run.start(T, "earlier")
    run.delivery.failed((T, "inner"))
    for stack in ((T, "earlier"), (T, "unknown")):
        run.delivery.finished(stack)
    assert run.record(INNER).state == "live"
    run.start(T, "later")
    run.delivery.finished((T, "later"))
    assert run.record(INNER).state == "settled"


def test_a_caller_that_finishes_settles_the_answers_under_it():
    deep = Interrupt("deep", question_id(f"t:{T}|n:mid|n:inner", 0))
    run = Run([asks(T, deep)], new(deep))
    run.start(T, "mid", "inner", rows=[asks("inner", deep)])
    run.delivery.finished((T, "mid"))
    assert run.record(deep).state == "settled"


def test_a_record_is_due_before_the_writes_of_its_own_stack():
    run = Run([asks(T, INNER)], new(INNER))
    (entry,) = run.delivery.unsaved((U,))  # it has no task yet
    run.start(T, "inner", rows=[asks("inner", INNER)], copies=["subgraph"])
    due = [
        run.delivery.unsaved(stack) for stack in ((), (T,), (T, "inner", "x"), (T, "other"), (U,))
    ]
    assert (due, entry.copies) == ([[entry]] * 3 + [[]] * 2, ["subgraph"])
    run.delivery.failed((T, "inner"))
    assert run.delivery.unsaved((U,)) == [entry]


def test_a_record_that_changed_while_it_was_being_stored_is_stored_again():
    run = Run([asks(T, INNER)], new(INNER))
    run.start(T, "inner", rows=[asks("inner", INNER)])
    writes = run.delivery.writes_for(run.delivery.unsaved())
    first = next(writes)
    run.delivery.finished((T, "inner"))
    assert [write[1][0][1]["state"] for (write,) in (first, *writes)] == ["live", "settled"]
    assert run.delivery.unsaved() == []


@pytest.mark.parametrize("copies", [(), ["subgraph"]])
def test_a_subgraphs_copy_of_a_record_is_stored_anew_on_a_retry(copies):
    run = Run([answered(INNER, asker="inner")])
    assert run.start(T, "inner", copies=copies) == ["yes"]
    assert len(run.delivery.unsaved()) == len(copies)


def test_a_retry_settles_and_takes_back_as_the_first_try_would():
    run = Run([answered(INNER, asker="inner")])
    run.start(T, "inner")
    run.end("paused", T, "other", "inner")
    assert run.record(INNER).state == "settled"
    run.end("paused", U, "has no answer")
    run.delivery.work_is_done((U, "has no answer"))


def test_an_answer_that_was_taken_back_stands_again_if_a_task_asks_for_it():
    run = Run([], new(None, root=None, any_id=True))
    run.end("paused", T)
    run.ask("a2", T, position=1)
    assert run.record(A2).state == "live"


def test_each_graph_on_the_way_down_narrows_who_may_take_an_answer():
    run = Run([asks(T, INNER, A), asks("@task", INNER)], new(INNER, any_id=True), new(A))
    assert run.delivery.enter_subgraph(PendingWrites([asks("inner", INNER, A)])) == [INNER.id, A.id]
    assert run.ask("inner", T, "inner", "below") is None
    assert run.ask("inner", T, "@task", "inner", "below") == "new"


def test_a_replay_inside_a_subgraph_matches_the_words_that_were_stored():
    rows, answer = [asks("old", B), done("old")], new(A, any_id=True)
    for words, got in (("a", "yes"), ("b", "new")):
        run = Run([], answer._replace(question=(words,)), match=True)
        assert run.start(T, "old", rows=rows, given=["yes"], pinned=True) == [got]


def test_a_record_keeps_a_deep_copy():
    run = Run([asks(T, A)], new(A, [["x"]]))
    run.start(T)[0][0].clear()
    assert run.record().value == [["x"]]
