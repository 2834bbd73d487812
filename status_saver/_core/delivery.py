"""Which task gets which answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._langgraph.names import question_id
from .codec import Answer, Earlier, asked_in
from .ledger import Ledger
from .replies import Entry, Replies, Reply, Stack
from .step import Step, id_of
from .values import Live
from .words import is_asked_in


class Task(NamedTuple):
    """A task that is about to start, or is calling `interrupt()`."""

    id: str  # in a subgraph without checkpoints, where ids change, its place in the graph
    ns: str
    stack: Stack
    step: Step  # the stored writes of its own graph
    copies: Sequence[RunnableConfig] = ()  # the checkpoints of the subgraphs that it lies in
    pinned: bool = False  # its graph was sent to a checkpoint of the caller's choice
    takes_offers: bool = True  # False in a subgraph that a node resumes with its own Command

    def asked(self, id: str, calls: int) -> bool:
        """Whether a question that it lists is its own, and not that of a task under it."""
        likeliest = question_id(self.ns, len(self.step.given.get(self.id, ())))
        is_carried = self.step.carried.get(id) == self.id
        return id == likeliest or is_carried or is_asked_in(self.ns, id, calls)


class Delivery(Ledger):
    def enter_subgraph(self, step: Step) -> list[str]:
        """A subgraph goes on from `step`. Returns its open questions that have an answer.

        Only a task that lists such a question, or lies under one that does, may take the answer.
        """
        for id, task in step.carried.items():  # an edit has given its tasks new ids
            if (entry := self.entries.get(id)) and entry.record.task not in (None, task):
                entry.record = entry.record._replace(task=task)
                self._of_task.setdefault(task, []).append(entry)
        answered = []
        for id, question in step.questions.items():
            if (entry := self.entries.get(id)) and entry.record.task is None:
                self._place(entry, (*entry.stack, *question.listed_by))
                answered += [id] * (id in step.open)
        return answered

    def start(self, task: Task, given: Sequence[Any], *, replay: bool) -> Replies | None:
        """A task's answers: those `given` in its RESUME row, and those on record.

        None if it failed on a bare saver, and it is not clear which question its new answer is for.
        """
        if replies := self._restart(task.id):
            return replies
        self._started[task.id] = len(self._started)
        if task.id in task.step.output:
            self._ran_before.add(task.id)
        entries = list(self._of_task.get(task.id, ())) if replay else []
        count = len(given)
        for entry in sorted(entries, key=lambda entry: entry.record.position):
            self._place(entry, task.stack, task.copies)
            if entry.record.stands and entry.record.position == count:
                count += 1
                if entry.copies:  # a correction, or a crash, leaves the copies behind
                    self.unsaved[entry] = None
        # A finished task that runs again is being replayed, and its last question is the open one.
        reopened = task.step.finished(task.id) and count > 0
        if new := self._new_answer(task, reopened=reopened):
            if given and task.step.failed(task.id) and self._is_unclear(new, task, given):
                return None
            self._bind(new, task, count - reopened)
            given, entries = given[: count - reopened], self._with(new, entries, task)
        replies = self._replies[task.id] = self._arrange(task, given, entries)
        return replies

    def ask(self, task: Task, position: int, question: Any) -> Reply | None:
        """The answer for one call of `interrupt()`, if there is one."""
        replies = self._replies.get(task.id)
        if task.id not in self._started:  # in a subgraph without checkpoints
            for known in self._of_task.get(task.id, ()):
                if not known.taken and self._is_for(known, task, position, question):
                    self._place(known, task.stack)
                    return Reply(known.value, known)
        elif replies is None:
            return None  # the task has ended, and this is a coroutine or thread that outlives it
        elif reply := replies.ask(position, question):
            if reply.entry and reply.entry.record.state == "held":
                self._take_up(reply.entry, max(position, len(task.step.given.get(task.id, ()))))
            return reply
        if (entry := self._offered(task, question)) is None:
            return None
        self._bind(entry, task, position)
        if not entry.record.question:
            self._change(entry, question=Live(question, self.words.reload).as_stored)
        reply = Reply(entry.value, entry, self._shown(entry.record, task))
        if replies:
            replies.add(position, reply)
        return reply

    def name(self, task: Task, question: Interrupt) -> tuple[str, Interrupt | None]:
        """The id for the question that a task has paused at, and the open one that it replaces."""
        calls = self.count(task)
        stored = [q for q in task.step.asked.get(task.id, ()) if task.asked(id_of(q), calls)]
        old = next((q for q in stored if q.id in task.step.open), None)
        if old and old.id in self.entries and self.entries[old.id].brought:
            old = None
        if old and self.words.reads_as(old, question.value):
            return old.id, None
        shown = [q.id for q in stored]
        if any(asked_in(task.ns, id) for id in shown):
            shown.append(question.id)  # it may have been shown before the words first changed

        def is_used(id: str) -> bool:
            return id in shown or id in self.entries or id in self.step.used_ids

        return self.words.id_for(question, task.ns, is_used), old

    def count(self, task: Task) -> int:
        """The most answers that a task can have taken."""
        entries = self._of_task.get(task.id, ())
        return len(task.step.given.get(task.id, ())) + sum(
            1 + len(e.record.earlier) for e in entries
        )

    def passed_over(self, task: Task) -> Interrupt | None:
        """A question that this run has answered, and that its task has not asked."""
        replies = self._replies.get(task.id)
        unused = replies.unused if replies else ()
        return next((r.shown for r in unused if r.entry and r.entry.brought), None)

    def _new_answer(self, task: Task, *, reopened: bool) -> Entry | None:
        """The answer under the id of a question that this very task asked."""
        asked = task.step.asked.get(task.id, ())
        for id in map(id_of, asked):
            entry = self.entries.get(id)
            if entry and entry.record.task is None and task.asked(id, self.count(task)):
                return entry
        return self._offered(task, asked[0].value) if asked and reopened and task.pinned else None

    def _with(self, new: Entry, entries: list[Entry], task: Task) -> list[Entry]:
        """A task's entries with its new one, which takes over the row of its last if it can."""
        last = next((e for e in entries if self.step.is_past(e.record) and e.record.taken), None)
        by_words = self._shown(new.record, task) or (last and self._shown(last.record, task))
        if last and new.brought and not new.record.earlier and not by_words:
            # Else a task that asks in a loop would load one more row at each turn.
            new.record = new.record.after(last.record, "used")
            self.unsaved.pop(last, None)
            for index in (entries, self._of_task[task.id], self._under[task.id]):
                index.remove(last)
            del self.entries[last.record.id]
        return [*entries, new]

    def _arrange(self, task: Task, given: Sequence[Any], entries: list[Entry]) -> Replies:
        by_position: dict[int, Reply] = dict(enumerate(map(Reply, given)))
        by_words: list[Reply] = []
        entries = sorted(entries, key=lambda e: (e.record.resume_no, e.record.position))
        if self.words.match or task.step.carried:
            # What has words on record is taken out of the RESUME row, which has none.
            known = {e.position: e for entry in entries for e in _used_before(entry.record)}
            for entry in entries:
                if entry.record.state != "held":
                    known.pop(entry.record.position, None)
            found: list[tuple[Answer | Earlier, Any, Entry | None]]
            found = [(each, each.value, None) for each in known.values()]
            unbound = {}
            for record, value, owner in found + [(e.record, e.value, e) for e in entries]:
                if shown := self._shown(record, task):
                    by_words.append(Reply(value, owner, shown))
                    by_position.pop(record.position, None)
                elif record.position < len(given):
                    unbound[record.position] = Reply(given[record.position])
            if self.words.match and _all_on_record(given, by_words, task):
                by_position = {}  # a crash can leave the row behind the records
            by_position |= unbound
        for entry in entries:
            position = entry.record.position
            if (
                entry.record.stands
                and position >= len(given)
                and not self._shown(entry.record, task)
            ):
                by_position[position] = Reply(entry.value, entry)
        return Replies(by_position, by_words, self.words)

    def _shown(self, record: Answer | Earlier, task: Task) -> Interrupt | None:
        """The question that an answer was given for, if it may go to no other."""
        bound = self.words.match or record.id in task.step.carried
        return Interrupt(record.question[0], record.id or "") if bound and record.question else None

    def _is_for(self, entry: Entry, task: Task, position: int, question: Any) -> bool:
        if shown := self._shown(entry.record, task):
            return self.words.reads_as(shown, question)
        return entry.record.stands and entry.record.position == position

    def _offered(self, task: Task, question: Any) -> Entry | None:
        """An answer that may go to a question under another id than it was given for."""
        asked_before = task.id in task.step.asked and not task.pinned
        for entry in self._offered_to(task.stack[0]) if task.takes_offers else ():
            record = entry.record
            if (
                record.task is not None
                or not record.any_id
                or not set(entry.stack) <= {*task.stack}
            ):
                continue
            if asked_before and record.id and record.state != "held":
                continue
            by_words = record.same_words or record.state == "held" or self.words.match
            shown = by_words and record.question and Interrupt(record.question[0], record.id or "")
            if not shown or self.words.reads_as(shown, question):
                return entry
        return None

    def _is_unclear(self, entry: Entry, task: Task, given: Sequence[Any]) -> bool:
        """Bare, "raised on answer 1" and "failed on the way to question 2" are stored alike."""
        records = (*self.step.answers.values(), *task.step.answers.values())
        recorded = any(r.task == task.id or r.id == entry.record.id for r in records)
        numbered = entry.record.id == question_id(task.ns, len(given))
        return not (recorded or numbered or Live(entry.value).equals(given[-1]))

    def _bind(self, entry: Entry, task: Task, position: int) -> None:
        id = entry.record.id or question_id(task.ns, position)
        if entry.record.id is None:
            self.entries[id] = self.entries.pop(None)
        place = {"root_task": task.stack[0], "task": task.id, "position": position}
        self._change(entry, id=id, state="live", same_words=False, **place)
        self._of_task.setdefault(task.id, []).append(entry)
        self._place(entry, task.stack, task.copies)


def _all_on_record(given: Sequence[Any], by_words: list[Reply], task: Task) -> bool:
    """Whether each answer in a task's RESUME row has a record. One stored unwrapped has none."""
    # The row was written when the task paused, so it cannot hold the answer to that question.
    paused_at = set(map(id_of, task.step.asked.get(task.id, ())))
    earlier = [
        reply.value
        for reply in by_words
        if not (reply.entry and reply.entry.brought)
        if not (reply.shown and reply.shown.id in paused_at)
    ]
    return len(earlier) >= len(given)


def _used_before(record: Answer) -> list[Earlier]:
    return [earlier for earlier in record.predecessors if earlier.outcome == "used"]
