"""One call of `invoke` or `stream`, with all its subgraphs.

A run has one `Run`, and one `GraphRun` (`graph.py`) for each graph that it enters. This is what
happens when a caller sends `Command(resume={id: "yes"})` to a thread that waits in the node `pay`:

1. LangGraph reads the checkpoint. `start.py` takes the thread's lock first, and then reads.
2. LangGraph is about to apply the Command. `Run.start` removes the answer from the Command, lets
   LangGraph apply the rest, and asks the rule table (`admission.py`). The table accepts the answer.
3. The step's tasks are about to start. `RunAnswers` finds that the answer belongs to `pay`, and
   its record is stored. From here on, a crash cannot lose the answer.
4. `pay` calls `interrupt()`, which returns "yes".
5. `pay` returns. Its output is stored, and then the next checkpoint.
6. The run ends. After its last write, `run_lock.py` releases the lock.

If the table refuses in step 2, the run raises before any node starts or anything is stored.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

from .._errors import ResumeError, StaleResumeError, error_for
from .._langgraph.loop import Loop
from .._options import Options
from .._resume.context import RunFindings
from .._resume.history import History
from .._resume.matching import QuestionMatcher
from .._resume.request import Request
from .._resume.rules import refusal_for
from .._resume.task_answers import TaskAncestry
from .._resume.thread_facts import lost_a_node
from .._store.checkpoint_ids import id_after
from .._store.digest import Reload
from .._store.pending_writes import PendingWrites, QuestionVersion
from .admission import Admission, Admitted
from .answers import RunAnswers
from .start import FirstRead

logger = logging.getLogger("status_saver")


class Run:
    def __init__(self, loop: Loop, options: Options, reload: Reload, first: FirstRead) -> None:
        """`loop` is the outermost loop."""
        self.options = options
        self.first = first
        self.lock = first.lock
        self.matcher = QuestionMatcher(options.match_questions, reload)
        self.answers = RunAnswers(self.matcher, loop.thread_id)
        self._loop = loop
        self._admitted = Admitted()
        self._newest_checkpoint_id = first.latest_id
        self._a_task_has_failed = False
        self.tasks_at_breakpoints: set[str] = set()  # a subgraph below each has reached one
        self._has_logged_never_consumed = False

    @classmethod
    def for_lone_subgraph(cls, loop: Loop, options: Options, reload: Reload) -> Run:
        """For a subgraph that has a `StatusSaver` of its own, in a parent graph that has none."""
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
        self._admitted = result
        resumes_the_step = loop.checkpoint["id"] == loaded_id
        if resumes_the_step and self._has_answers_to_track(history.step):
            self.answers.open(history.step, result.accepted, loop.write_config)
        return True

    def enter_subgraph(self, loop: Loop, step: PendingWrites) -> None:
        """A subgraph continues from `step`. Only now can we see whether its nodes still exist."""
        answered = self.answers.enter_subgraph(step)
        protects = self.options.protect_pauses and self.first.request.resumes
        at_stake = list(step.open) if protects else answered
        if not (at_stake and lost_a_node(loop.checkpoint, step, loop.nodes)):
            return
        tasks = loop.next_tasks()
        is_gone = any(step.has_unknown_caller(id, tasks) for id in at_stake)
        findings = RunFindings(
            answered_node_is_gone=is_gone and bool(answered), waiting_node_is_gone=is_gone
        )
        if error := self.error_for(findings):
            self._raise_or_log(error)
            loop.pause([question.interrupt for question in step.open.values()])

    @property
    def admitted(self) -> Admitted:
        return self._admitted

    # Refusals during the run

    def error_for(
        self, findings: RunFindings, ids: Iterable[str] | None = None
    ) -> ResumeError | None:
        refuse = refusal_for(findings)
        if refuse is None:
            return None
        open_ids = self.first.history.step.open if ids is None else ids
        return error_for(self._loop.thread_id, refuse.reason, refuse.problem, open_ids)

    def has_lost_an_answer(self, ancestry: TaskAncestry) -> bool:
        """Whether a task under `ancestry` has finished without asking for its answer."""
        return self.matcher.is_on and self.answers.any_never_consumed(ancestry)

    def report_lost_answer(self) -> None:
        """Raises. With `strict=False` it logs instead, once."""
        unanswered = [id for id in self.first.history.step.open if not self.answers.has(id)]
        error = self.error_for(RunFindings(answer_was_never_consumed=True), unanswered)
        if error and not self._has_logged_never_consumed:
            self._raise_or_log(error)
            self._has_logged_never_consumed = True

    # What the graphs of the run tell each other

    def saw_checkpoint(self, id: str) -> None:
        self._newest_checkpoint_id = max(self._newest_checkpoint_id, id)

    def id_for_new_checkpoint(self, id: str) -> str:
        if id <= self._newest_checkpoint_id:
            id = id_after(self._newest_checkpoint_id, id)
        if id > self._newest_checkpoint_id:
            self._newest_checkpoint_id = id
        return id

    def task_failed(self) -> None:
        self._a_task_has_failed = True

    @property
    def a_task_has_failed(self) -> bool:
        return self._a_task_has_failed

    def version_of_new_question(self, id: str) -> QuestionVersion:
        """The version that a question which was just asked will have, once it is stored."""
        if resume_no := self.answers.resume_no_under(id):
            return id, resume_no
        head = self.first.history.head
        is_in_loaded_step = head and head.checkpoint["id"] == self._loop.checkpoint["id"]
        return self.first.history.step.version(id) if is_in_loaded_step else (id, 0)

    def _has_answers_to_track(self, step: PendingWrites) -> bool:
        ids_may_change = self.matcher.is_on or step.carried or self.options.protect_pauses
        has_answers = self._admitted.accepted.answers or step.answers
        return bool(has_answers or (step.questions and ids_may_change))

    def _raise_or_log(self, error: ResumeError) -> None:
        if self.options.strict or not isinstance(error, StaleResumeError):
            raise error
        logger.warning("Dropped an answer, and ran nothing. %s", error)
