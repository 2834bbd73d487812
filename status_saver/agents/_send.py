"""`send_message`, which makes an agent's thread take a message, whatever state the thread is in.

It takes the thread's lock, reads the thread and makes the first move that applies, again and again:

    The thread                                   The move
    has open questions that we may reject        answer them with a rejection
    has approved work left                       finish that work
    has a step that must not continue            cancel, which keeps the finished calls' results
    is at rest                                   reply to any call that lacks a reply, and send

The first two moves stop before the model. So only the last move calls the model.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command, Interrupt

from .. import _io as io
from .._edit.cancel import cancel
from .._errors import NotAllowedError
from .._locks.base import Lock, Need
from .._locks.lease import LockLease
from .._locks.waiting import then_release
from .._names import CONF, CONFIG_KEY_LEASE
from .._reads.ancestors import Ancestors
from .._reads.through_saver import find_unfinished_answer, head_config
from .._resume.unfinished import only_model_call_is_left
from .._run.run_lock import wait_as_new_input
from .._run.shown import last_run_id
from .._saver import StatusSaver
from .._store.digest import same
from .._store.metadata import user_metadata
from .._store.next_tasks import tasks_by_id
from .._store.pending_writes import PendingWrites
from . import _conversation as conversation
from ._layout import Agent, messages_key, model_nodes, stops_before_model
from ._subagents import results_by_call

logger = logging.getLogger("status_saver")

_MOST_REJECTIONS = 10  # a tool or a subagent may ask again for ever
_MOST_MOVES = 50


def send_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = True,
    **kwargs: Any,
) -> Any:
    """Send a user's message to a thread in any state, and return what `agent.invoke` returns.

    Open questions are rejected, finished calls keep their results, and every call gets a reply.

    Args:
        rejection: For a tool that asks by itself: the answer that means no, or a function that
            makes that answer from the `Interrupt`. Without it, the question is cancelled.
        finish_approved: Approved calls that have no result run first. If one of them raises, the
            message is not sent. False closes such calls instead.
        kwargs: These go to `agent.invoke`, as `context` does.
    """
    return io.run(_Sending(agent, config, message, rejection, finish_approved, kwargs).send())


async def asend_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = True,
    **kwargs: Any,
) -> Any:
    """`send_message`, for `await`."""
    sending = _Sending(agent, config, message, rejection, finish_approved, kwargs)
    return await io.arun(sending.send())


class _Sent(NamedTuple):
    result: Any


class _Sending:
    def __init__(
        self,
        agent: Agent,
        config: RunnableConfig,
        message: str | BaseMessage,
        rejection: Any,
        finish_approved: bool,
        kwargs: Mapping[str, Any],
    ) -> None:
        # Through one of its methods, because another wrapper may stand around the `StatusSaver`.
        method = getattr(getattr(agent, "checkpointer", None), "list_answers", None)
        saver = getattr(method, "__self__", None)
        if not isinstance(saver, StatusSaver):
            raise TypeError("send_message takes an agent that has checkpointer=StatusSaver(inner).")
        if not isinstance(config, Mapping):
            raise TypeError("send_message takes the agent, its config, and then the message.")
        if not isinstance(message, str | BaseMessage):
            raise TypeError("The message must be text, or a message such as a HumanMessage.")
        self._key = messages_key(agent)
        if self._key not in agent.channels:
            raise TypeError(f"send_message takes an agent whose state has the key {self._key!r}.")
        self._agent = agent
        self._saver = saver
        self._head = head_config(config)
        self._config: RunnableConfig = {**config, **self._head}
        self._message = HumanMessage(message) if isinstance(message, str) else message
        self._rejection = rejection
        self._finishes_approved = finish_approved
        self._kwargs = kwargs
        self._rejections_left = _MOST_REJECTIONS

    def send(self) -> io.Op[Any]:
        for _ in range(_MOST_MOVES):
            if sent := (yield from self._move_under_lock()):
                return sent.result
        raise RuntimeError("The thread does not come to rest, and the message was not sent.")

    def _move_under_lock(self) -> io.Op[_Sent | None]:
        if self._saver._locks is None:
            return (yield from self._move(None))
        lease = yield from self._saver._locks.lease(self._head, Need(may_start_thread=True))

        def take_and_move() -> io.Op[_Sent | None]:
            timeout = self._saver._options.lock_timeout
            yield from wait_as_new_input(lease, timeout, last_run_id(lease.thread_id))
            return (yield from self._move(lease))

        return (yield from then_release(lease, take_and_move()))

    def _move(self, lease: LockLease | None) -> io.Op[_Sent | None]:
        inner = self._saver.inner
        saved = yield from io.get(inner, self._head)
        if saved is None:
            return _Sent((yield from self._invoke({self._key: [self._message]}, lease)))
        state = yield from io.call(self._agent.get_state, self._agent.aget_state, self._head)
        messages = state.values.get(self._key, [])
        step = PendingWrites(saved.pending_writes)
        has_approved_work = yield from self._has_approved_work(saved, step, messages)
        may_run = self._finishes_approved or not has_approved_work

        if may_run and (rejections := self._rejections(step)):
            yield from self._reject(rejections, saved, lease)
        elif may_run and has_approved_work:
            yield from self._run_tools(None, saved, lease)
        elif tasks_by_id(saved, step) and (step.output or has_approved_work):
            as_it_was: RunnableConfig = {
                **self._config,
                "metadata": self._metadata_before_message(saved),
            }
            yield from cancel(inner, as_it_was, None, lease.lock if lease else Lock(None))
        else:
            so_far = yield from results_by_call(inner, self._head, saved)
            repairs = conversation.repairs(
                messages,
                lambda call: conversation.closing_reply(
                    call, so_far.get(call["id"]) or so_far.get(None, ())
                ),
            )
            return _Sent((yield from self._invoke({self._key: [*repairs, self._message]}, lease)))
        return None

    def _has_approved_work(
        self, saved: CheckpointTuple, step: PendingWrites, messages: Any
    ) -> io.Op[bool]:
        if step.at_breakpoint:
            return (yield from self._stopped_before_approved_calls(saved, step, messages))
        answered = yield from find_unfinished_answer(self._saver.inner, self._head, saved)
        if answered is None or only_model_call_is_left(saved, answered.checkpoint, messages):
            return False
        # A task that has raised on a rejection or a malformed review would only raise again.
        raised_on_no = {
            task
            for id, question in step.correctable.items()
            if conversation.action_requests(question.interrupt.value)
            or same(step.answer_to[id].value, self._rejection_of(question.interrupt))
            for task in question.listed_by
        }
        at_rest = (
            task in raised_on_no or step.finished(task) or step.waiting(task)
            for task in tasks_by_id(saved, step)
        )
        return not (raised_on_no and all(at_rest))

    def _stopped_before_approved_calls(
        self, saved: CheckpointTuple, step: PendingWrites, messages: Any
    ) -> io.Op[bool]:
        """A breakpoint of the agent itself is a second gate, which a message must not pass."""
        gates = self._agent.interrupt_before_nodes
        next_nodes = (task.name for task in tasks_by_id(saved, step).values())
        is_at_gate = gates == "*" or any(node in gates for node in next_nodes)
        if is_at_gate or not conversation.lacks_replies(messages):
            return False
        inner = self._saver.inner
        parent = yield from Ancestors(inner, self._head).parent_of(saved)
        answered = parent and (yield from find_unfinished_answer(inner, self._head, parent))
        if not answered:
            return False
        # If the model has run since the answer, then the calls are newer than that answer.
        then, now = answered.checkpoint["versions_seen"], saved.checkpoint["versions_seen"]
        return any(then.get(node) == now.get(node) for node in model_nodes(self._agent))

    def _rejections(self, step: PendingWrites) -> dict[str, Any]:
        questions = step.open.items() if self._rejections_left else ()
        answers = {id: self._rejection_of(question.interrupt) for id, question in questions}
        return {id: answer for id, answer in answers.items() if answer is not None}

    def _rejection_of(self, question: Interrupt) -> Any:
        if conversation.is_review(question.value):
            return conversation.rejection_of_review(question.value)
        return self._rejection(question) if callable(self._rejection) else self._rejection

    def _reject(
        self, rejections: dict[str, Any], saved: CheckpointTuple, lease: LockLease | None
    ) -> io.Op[None]:
        """Whatever comes of this, the next move goes by what the store then shows."""
        self._rejections_left -= 1
        try:
            yield from self._run_tools(Command(resume=rejections), saved, lease)
        except NotAllowedError:  # a requester may not answer, but may withdraw the request
            self._rejections_left = 0
        except Exception as error:
            thread_id = self._head[CONF]["thread_id"]
            logger.warning("Thread %r: a rejection ended in %s.", thread_id, type(error).__name__)

    def _run_tools(
        self, input: Command[Any] | None, saved: CheckpointTuple, lease: LockLease | None
    ) -> io.Op[Any]:
        breakpoints = self._kwargs.get("interrupt_before") or self._agent.interrupt_before_nodes
        stops = "*" if breakpoints == "*" else [*breakpoints, *stops_before_model(self._agent)]
        metadata = self._metadata_before_message(saved)
        return self._invoke(input, lease, metadata, interrupt_before=stops)

    def _metadata_before_message(self, saved: CheckpointTuple) -> dict[str, Any]:
        """The open questions stay those of the last request, with its requester and its team."""
        return {**self._config.get("metadata", {}), **user_metadata(saved)}

    def _invoke(
        self,
        input: Any,
        lease: LockLease | None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> io.Op[Any]:
        handover = {CONFIG_KEY_LEASE: [lease]} if lease else {}
        config: RunnableConfig = {**self._config, "configurable": self._head[CONF] | handover}
        if metadata is not None:
            config["metadata"] = metadata
        kwargs = {**self._kwargs, **kwargs}
        return io.call(
            lambda: self._agent.invoke(input, config, **kwargs),
            lambda: self._agent.ainvoke(input, config, **kwargs),
        )
