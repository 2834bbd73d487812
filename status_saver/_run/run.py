"""One call of `invoke` or `stream`, with all its subgraphs.

A run has one `Run`, and one `GraphRun` (`graph.py`) for each graph that it enters. This is what
happens when a caller sends `Command(resume={id: "yes"})` to a thread that waits in the node `pay`:

1. LangGraph reads the checkpoint. `start.py` takes the thread's lock first, and then reads.
2. LangGraph is about to apply the Command. `Run.start` removes the answer from the Command, lets
   LangGraph apply the rest, and asks the rule table (`admission.py`), which accepts the answer.
3. The step's tasks are about to start. `Delivery` finds that the answer belongs to `pay`, and
   its record is stored. From here on, a crash cannot lose the answer.
4. `pay` calls `interrupt()`, which returns "yes".
5. `pay` returns. Its output is stored, and then the next checkpoint.
6. The run ends. After its last write, `run_lock.py` releases the lock.

If the table refuses in step 2, the run raises before any node starts or anything is stored.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from langgraph.types import Interrupt

from .. import _ops as ops
from .._errors import NotAllowedError, ResumeError, StaleResumeError, error_for
from .._format.digest import Reload, same
from .._format.marks import GRAPH, RESUMED_AT, configurable_mark, id_after, user_metadata
from .._format.pending_writes import PendingWrites, id_of
from .._format.records import (
    Answer,
    AskedTimes,
    Breakpoint,
    Marker,
    Record,
    RecordWrite,
    record_write,
)
from .._format.status import parse_time
from .._format.step import was_resumed_since_input
from .._langgraph.hooks import GraphEnd
from .._langgraph.loop import Loop
from .._names import CONF, CONFIG_KEY_FOR_MESSAGE
from .._options import Options
from .._resume import messages as refuse
from .._resume import reviews
from .._resume.authorize import PARENT_IS_HIDDEN, answers_in, check_allowed
from .._resume.delivery import ChangedQuestion, Delivery
from .._resume.facts import lost_a_node
from .._resume.history import History
from .._resume.matching import QuestionMatcher
from .._resume.request import Request, Reviewer
from .._resume.task_answers import TrackedAnswer
from .admission import Admission, Admitted
from .start import FirstRead
from .write_queue import WriteQueue

logger = logging.getLogger("status_saver")

_STEPS_BEFORE_A_SHORTCUT = 3


class Run:
    def __init__(self, loop: Loop, options: Options, reload: Reload, first: FirstRead) -> None:
        """`loop` is the outermost loop."""
        self.options = options
        self.first = first
        self.lock = first.lock
        self.matcher = QuestionMatcher(options.match_questions, reload)
        # As it is stored. MySQL finds a thread under other spellings too, and keys depend on it.
        head = first.history.head
        self.thread_id = str(head.config[CONF]["thread_id"]) if head else loop.thread_id
        self.delivery = Delivery(self.matcher)
        self._resumed_delivery = self.delivery  # it stays when the run moves on
        self.admitted = Admitted()
        self.a_task_has_failed = False
        step = first.history.step
        self._is_retrying = bool(step.retrying)
        # A thread that has never paused stores just what it would unwrapped, in a retry too.
        self._has_paused = (
            bool(step.answers) or step.was_stopped or was_resumed_since_input(step.checkpoint)
        )
        self.remote_graph_asks_again = False
        self._loop = loop
        self._newest_checkpoint_id = first.latest_id
        self.tasks_at_breakpoints: set[str] = set()  # a subgraph below each has reached one
        self._has_logged_never_consumed = False
        self._change_metadata = iter([first.change_metadata])  # any task's thread may take it

    @classmethod
    def for_lone_subgraph(cls, loop: Loop, options: Options, reload: Reload) -> Run:
        """For a graph that LangGraph takes for a subgraph, but whose parent's run we cannot see.

        For example, a node queues a job with its config, and a worker invokes a graph with that.
        """
        request = Request.of(loop.input, reload)
        return cls(
            loop, options, reload, FirstRead(request, History(None, request, every_step=True))
        )

    # Starting

    def start(self, apply_input: Callable[[], None]) -> bool:
        """Apply the top-level graph's input, and admit the run. False if it must run nothing."""
        loop = self._loop
        history = self.first.history
        loaded_id = loop.checkpoint["id"]
        admission = Admission(loop, self.first, self.options, self.matcher.reload)
        admission.before_input()
        if self.first.kept_metadata:
            loop.add_checkpoint_metadata(self.first.kept_metadata)
        if history.step.command_writes:
            loop.let_latest_update_win()
        if self.first.request.answers:
            loop.remove_answers_from_input()
            if history.superseded:
                # The store keeps a task's first output, from which a DeltaChannel would be rebuilt.
                loop.snapshot_deltas()
            else:
                loop.keep_finished_tasks()
        apply_input()
        result = admission.after_input()
        if isinstance(result, ResumeError):
            self._raise_or_log(result)
            return False
        self.admitted = result
        if loop.checkpoint["id"] == loaded_id:
            self.delivery = Delivery(self.matcher, history.step, loop.write_config, result.accepted)
            self._resumed_delivery = self.delivery
        return True

    def enter_subgraph(self, loop: Loop, step: PendingWrites) -> None:
        """A subgraph continues from `step`. Only now can we see whether its nodes still exist."""
        answered = self.delivery.enter_subgraph(step)
        at_stake = list(step.open) if self.first.request.resumes else answered
        if not (at_stake and lost_a_node(loop.checkpoint, step, loop.nodes)):
            return
        tasks = loop.next_tasks()
        if any(step.has_unknown_caller(id, tasks) for id in at_stake):
            refusal = refuse.NODE_REMOVED if answered else refuse.WOULD_DROP_QUESTION
            self._raise_or_log(self.error(refusal))
            loop.pause([question.interrupt for question in step.open.values()])

    def authorize_in_subgraph(self, loop: Loop, step: PendingWrites) -> None:
        """Check an answer that a node passes to its subgraph, which no admission has seen."""
        authorize = self.options.authorize
        if authorize is None:
            return
        request = Request.of(loop.input, self.matcher.reload)
        by = Reviewer(loop.config.get("metadata", {}), self.matcher.reload).name
        is_spent = bool(step.resume_values or loop.is_finished) and not step.open  # on a rerun
        answers = [] if is_spent else answers_in(request, step, by)
        if self._loop.is_nested and step.open and not answers:
            raise NotAllowedError(self.thread_id, PARENT_IS_HIDDEN)
        latest = self.first.history.latest
        check_allowed(authorize, self.thread_id, answers, user_metadata(latest) if latest else {})

    # Refusals during the run

    def error(self, refusal: refuse.Refuse, open_ids: Iterable[str] | None = None) -> ResumeError:
        ids = self.first.history.step.open if open_ids is None else open_ids
        return error_for(self.thread_id, *refusal, ids)

    def report_lost_answer(self) -> None:
        """Raises. With `strict=False` it logs instead, once."""
        unanswered = [id for id in self.first.history.step.open if not self.delivery.has(id)]
        if not self._has_logged_never_consumed:
            self._raise_or_log(self.error(refuse.NEVER_CONSUMED, unanswered))
            self._has_logged_never_consumed = True

    # What the graphs of the run tell each other

    def marks(self, step_number: int) -> dict[str, Any]:
        """What we add to the metadata of a top-level checkpoint. A short, plain run needs none."""
        loaded = self.first.history.step
        is_long = step_number >= loaded.number + _STEPS_BEFORE_A_SHORTCUT
        if is_long and self.first.request.resumes and self.first.history.head:
            return {**self._own_marks, RESUMED_AT: loaded.checkpoint["id"]}
        return self._own_marks

    @functools.cached_property
    def _own_marks(self) -> dict[str, Any]:
        loop = self._loop
        latest = self.first.history.latest
        stored = latest.metadata if latest and self.first.request.resumes else {}
        marks = configurable_mark(stored, loop.config)
        return marks if loop.is_plain else {GRAPH: loop.fingerprint, **marks}

    def answers_so_far(self) -> list[Answer]:
        """Those of the resumed step, and of a review just before that step."""
        resumed = self._resumed_delivery
        own = (
            resumed.records()
            if resumed.is_resumed_step
            else self.first.history.step.answers.values()
        )
        return [*self.first.earlier_reviews, *own]

    @functools.cached_property
    def keeps_all_reviews(self) -> bool:
        """Whether someone has said no, so that no waiting call may run without its own answer."""
        if self._loop.config[CONF].get(CONFIG_KEY_FOR_MESSAGE):
            return True
        return not all(reviews.approves_all(r.value) for r in self._resumed_delivery.records())

    def writes_for(self, answers: Sequence[TrackedAnswer]) -> Iterator[list[RecordWrite]]:
        return self._resumed_delivery.writes_for(answers)

    def saw_checkpoint(self, id: str) -> None:
        self._newest_checkpoint_id = max(self._newest_checkpoint_id, id)

    def id_for_new_checkpoint(self, id: str) -> str:
        if id <= self._newest_checkpoint_id:
            id = id_after(self._newest_checkpoint_id, id)
        if id > self._newest_checkpoint_id:
            self._newest_checkpoint_id = id
        return id

    def shows(self, ids: Iterable[str]) -> None:
        if self.first.shown:
            self.first.shown.add(ids)

    def _shows_nothing(self) -> None:
        if self.first.shown:
            self.first.shown.run_failed()

    # Ending

    def note_retry(self, tasks: list[str], queue: WriteQueue) -> bool:
        """A retry that is killed must look like any other stopped run, despite the old error.

        Returns whether there is a record to store before the tasks start.
        """
        if not (tasks and self._has_paused) or self.first.history.superseded:
            return False
        self._is_retrying = True
        marker = Marker("retrying", {task: task for task in tasks})
        queue.add([record_write(self._loop.write_config, marker)])
        return True

    def store_new_metadata(self, queue: WriteQueue) -> None:
        if change := next(self._change_metadata, None):
            queue.add(change=change)

    def leave_resumed_step(self, queue: WriteQueue) -> None:
        """The resumed step has ended, and its answers must reach no later step."""
        self._store_changed_answers(queue)
        self.delivery = Delivery(self.matcher)

    def end(self, how: GraphEnd, queue: WriteQueue, *, has_moved_on: bool) -> None:
        """Store why the run stops, and raise if an answer has found no question.

        In the store, a breakpoint, the recursion limit, a user's Stop and a crash all leave a
        checkpoint with work to do. `recover` is for the last, so the others get a record.

        Args:
            has_moved_on: The run has made a checkpoint since the one that it loaded.
        """
        delivery = self.delivery
        if how in ("failed", "cancelled"):
            self._shows_nothing()
        if how in ("cancelled", "closed"):
            how = "failed"
            if not self._loop.has_paused_task:
                self._store_record(Marker("stopped", {}), queue)
        if self._is_retrying and not has_moved_on:
            self._store_record(Marker("retrying", {}), queue)
        if how == "failed" and (missed := delivery.run_failed()):
            queue.add(answers=missed)
        if how == "out of steps":
            self._store_record(Marker("out_of_steps", {}), queue)
        if has_moved_on:
            delivery.step_ended()

        lost_answer = delivery.has_lost_an_answer()
        if how == "paused":
            is_at_breakpoint = bool(self.tasks_at_breakpoints)
        else:
            is_at_breakpoint = how == "breakpoint" or lost_answer
        if is_at_breakpoint:
            delivery.reached_breakpoint()
        if is_at_breakpoint or how not in ("paused", "failed"):
            self._store_changed_answers(queue)
        if is_at_breakpoint:
            last_resume = 0 if has_moved_on else delivery.last_resume
            self._store_record(Breakpoint(last_resume, lost_answer and how != "paused"), queue)
            self.shows([self._loop.checkpoint["id"]])

        if how == "failed":
            return
        if lost_answer:
            self.report_lost_answer()
        if self.remote_graph_asks_again:
            self._raise_or_log(self.error(refuse.NOT_DELIVERED_TO_REMOTE, ()))
        for change in delivery.changed:
            self._report_change(change)

    def _store_changed_answers(self, queue: WriteQueue) -> None:
        if answers := self.delivery.unsaved():
            queue.add(answers=answers)

    def _store_record(self, record: Record, queue: WriteQueue) -> None:
        self._loop.store_now()  # a record must not be stored before its checkpoint
        queue.add([record_write(self._loop.write_config, record)])

    def _report_change(self, change: ChangedQuestion) -> None:
        """Any question may change once. One that changes at every answer can never be answered.

        But a price may well move twice, and a node that asks in a new order on each run passes over
        an answer or two before it takes them all. Such changes get one more round.
        """
        shown, asked, times = change
        what_differs = self.matcher.what_differs(shown, asked.value)
        if times >= (2 if self.matcher.looks_like_noise(shown, asked.value) else 3):
            self._shows_nothing()
            self._raise_or_log(self.error(refuse.keeps_changing(what_differs), [asked.id]))
        else:
            logger.warning(
                "Thread %r: question %s has changed since it was shown (%s), and is asked anew.",
                self.thread_id,
                shown.id,
                what_differs,
            )

    def _raise_or_log(self, error: ResumeError) -> None:
        if self.options.strict or not isinstance(error, StaleResumeError):
            raise error
        logger.warning("Dropped an answer, and ran nothing. %s", error)


# Records when a top-level step asked its questions, if its checkpoint's time would be wrong.
#
# Suppose that a node asks "Who?" on Monday, gets its answer on Friday, and then asks "How much?".
# Both questions belong to Monday's checkpoint, so a deadline of two days would end the second
# question at once. The run therefore stores the time of each such late question. All the times go
# into one record, which is written when the step's last task has ended.

_CLOSE_ENOUGH = timedelta(seconds=1)


class AskedTimesRecorder:
    """For the one step of a run in which questions are asked, as the run ends with that step."""

    def __init__(self, loop: Loop, matcher: QuestionMatcher, queue: WriteQueue) -> None:
        self._loop = loop
        self._matcher = matcher
        self._queue = queue
        self._mutex = threading.Lock()
        self._paused: set[str] = set()
        self._times: dict[str, str] = {}
        self._still_running: set[str] = set()
        self._checkpoint_id = ""
        self.has_unsaved = False

    def task_paused(
        self,
        task: str,
        questions: Collection[Interrupt],
        stored: PendingWrites | None,
        skipped: Collection[str],
    ) -> None:
        """`stored` is what earlier runs wrote for the step, or None if this run began the step."""
        now = ops.now()
        with self._mutex:
            self._paused.add(task)
            late = [id_of(q) for q in questions if self._is_late(q, stored, now)]
            if not late:
                return
            if self._checkpoint_id != self._loop.checkpoint["id"]:
                self._checkpoint_id = self._loop.checkpoint["id"]
                self._times = _times_to_keep(stored) if stored else {}
                self._still_running = self._loop.node_tasks_without_output - {*skipped}
                self._still_running -= self._paused
            self._times |= dict.fromkeys(late, now)
            self.has_unsaved = True

    def task_ended(self, task: str) -> None:
        """Store before a stream's reader gets the last question, and with it the thread's lock."""
        with self._mutex:
            self._still_running.discard(task)
            is_last = not self._still_running
        if is_last:
            self.store()

    def store(self) -> None:
        if self.has_unsaved and self._checkpoint_id == self._loop.checkpoint["id"]:
            self._queue.add([record_write(self._loop.write_config, AskedTimes(dict(self._times)))])
        self.has_unsaved = False

    def _is_late(self, question: Interrupt, stored: PendingWrites | None, now: str) -> bool:
        if stored is None:
            delay = parse_time(now) - parse_time(self._loop.checkpoint["ts"])
            # Under durability="exit", the checkpoint gets the time at which the run ends.
            return self._loop.stores_every_step and delay > _CLOSE_ENOUGH
        id = id_of(question)  # a question that is compared gets a new id when it changes
        before = stored.open.get(id) or stored.correctable.get(id)
        if before is None:
            return True
        is_compared = self._matcher.is_approval(question.value)
        return not (is_compared or same(before.interrupt.value, question.value))


def _times_to_keep(stored: PendingWrites) -> dict[str, str]:
    return {id: time for id, time in stored.asked_at.items() if id in stored.questions}
