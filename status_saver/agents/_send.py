"""`send_message`, which makes an agent's thread take a message, whatever state the thread is in.

It takes the thread's lock, reads the thread and makes the first move that applies, again and again:

    The thread                                   The move
    has open questions that we may reject        answer them with a rejection
    has approved work left, and the caller asks  finish that work
    has a step that must not continue            cancel, which keeps the finished calls' results
    is at rest                                   reply to any call that lacks a reply, and send

The first two moves stop before the model. So only the last move calls the model.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command, Interrupt

from .. import StatusSaver
from .. import _ops as ops
from .._edit.cancel import cancel
from .._errors import NotAllowedError
from .._format.digest import same
from .._format.marks import configurable_keys, kept_metadata, user_metadata
from .._format.step import Step
from .._locks.base import Need
from .._locks.locked_work import Handover
from .._names import CONF, CONFIG_KEY_FOR_MESSAGE
from .._resume import reviews
from .._resume.unfinished import only_model_call_is_left
from .._run.run_lock import wait_as_new_input
from .._run.shown import last_run_id
from .._store.reads import Ancestors, find_unfinished_answer, head_config
from . import _conversation as conversation
from ._layout import Agent, messages_key, model_nodes, stops_before_model
from ._subagents import results_by_call

logger = logging.getLogger("status_saver")

_MOST_REJECTIONS = 10  # a tool or a subagent may ask again for ever
_MOST_MOVES = 50
_NEED = Need(may_start_thread=True)
_FOR_EVERY_RUN = ("context", "durability", "interrupt_after")  # other keywords shape the output


def send_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = False,
    **kwargs: Any,
) -> Any:
    """Send a user's message to a thread in any state, and return what `agent.invoke` returns.

    Open questions are rejected, finished calls keep their results, and every call gets a reply.

    Args:
        rejection: For a tool that asks by itself: the answer that means no, or a function that
            makes that answer from the `Interrupt`. Without it, the question is cancelled.
        finish_approved: Approved calls that have no result run first, instead of being closed. If
            one of them raises, the message is not sent.
        kwargs: These go to `agent.invoke`, as `context` does.
    """
    return ops.run(_Sending(agent, config, message, rejection, finish_approved, kwargs).send())


async def asend_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = False,
    **kwargs: Any,
) -> Any:
    """`send_message`, for `await`."""
    sending = _Sending(agent, config, message, rejection, finish_approved, kwargs)
    return await ops.arun(sending.send())


def stream_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = False,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """`send_message`, but it yields what `agent.stream` yields for the new turn.

    Nothing is sent until the first chunk is asked for. Closing the generator frees the thread.
    """
    sending = _Sending(agent, config, message, rejection, finish_approved, kwargs)

    def chunks() -> Generator[Any, None, None]:
        input, turn_config, held = ops.run(sending.prepare())
        try:
            yield from agent.stream(input, turn_config, **kwargs)
        finally:
            ops.run(held.release_unless_taken())

    return chunks()


def astream_message(
    agent: Agent,
    config: RunnableConfig,
    message: str | BaseMessage,
    rejection: Callable[[Interrupt], Any] | Any = None,
    *,
    finish_approved: bool = False,
    **kwargs: Any,
) -> AsyncGenerator[Any, None]:
    """`stream_message`, for `async for`."""
    sending = _Sending(agent, config, message, rejection, finish_approved, kwargs)

    async def chunks() -> AsyncGenerator[Any, None]:
        input, turn_config, held = await ops.arun(sending.prepare())
        try:
            stream: Any = agent.astream(input, turn_config, **kwargs)
            async with contextlib.aclosing(stream):
                async for chunk in stream:
                    yield chunk
        finally:
            await ops.arun(held.release_unless_taken())

    return chunks()


class _Turn(NamedTuple):
    """The run that sends the message. Its config passes on the lock that `held` has."""

    input: Any
    config: RunnableConfig
    held: Handover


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
        self._given_config: RunnableConfig = {**config, **self._head}
        self._config = self._given_config  # later also with the thread's own `configurable` keys
        self._passed_metadata = config.get("metadata") or {}
        self._message = HumanMessage(message) if isinstance(message, str) else message
        self._rejection = rejection
        self._finishes_approved = finish_approved
        self._kwargs = kwargs
        self._rejections_left = _MOST_REJECTIONS

    def send(self) -> ops.Op[Any]:
        input, config, held = yield from self.prepare()
        try:
            return (yield from self._invoke(input, config, self._kwargs))
        finally:
            yield from held.release_unless_taken()

    def prepare(self) -> ops.Op[_Turn]:
        """Make all the moves but the last."""
        locks = self._saver._store.locks
        for _ in range(_MOST_MOVES):
            lease = (yield from locks.lease(self._head, _NEED)) if locks else None
            held = Handover(lease)
            turn = None
            try:
                if lease:
                    timeout = self._saver._options.lock_timeout
                    yield from wait_as_new_input(lease, timeout, last_run_id(lease.thread_id))
                if turn := (yield from self._move(held)):
                    return turn
            finally:
                if turn is None:
                    yield from held.release_unless_taken()
        raise RuntimeError(
            f"The message was not sent, because thread {self._head[CONF]['thread_id']!r} kept "
            f"asking or running while its open calls were being closed. Cancel the thread, and "
            f"send the message again."
        )

    def _move(self, held: Handover) -> ops.Op[_Turn | None]:
        store = self._saver._store
        saved = yield from store.get(self._head)
        if saved is None:
            return _Turn({self._key: [self._message]}, held.config(self._config), held)
        kept = kept_metadata(configurable_keys(saved.metadata), self._given_config)
        self._config = {**self._given_config, "configurable": {**kept, **self._head[CONF]}}
        state = yield from ops.call(self._agent.get_state, self._agent.aget_state, self._head)
        messages = state.values.get(self._key, [])
        step = Step(saved)
        has_approved_work = yield from self._has_approved_work(saved, step, messages)
        may_run = self._finishes_approved or not has_approved_work

        if may_run and (rejections := self._rejections(step)):
            yield from self._reject(rejections, saved, held)
        elif may_run and has_approved_work:
            yield from self._run_tools(None, saved, held)
        elif step.tasks and (step.output or has_approved_work):
            as_it_was: RunnableConfig = {
                **self._config,
                "metadata": self._metadata_before_message(saved),
            }
            yield from cancel(store, as_it_was, None, held.lock)
        else:
            so_far = yield from results_by_call(store, self._head, saved)
            repairs = conversation.repairs(
                messages,
                lambda call: conversation.closing_reply(
                    call, so_far.get(call["id"]) or so_far.get(None, ())
                ),
            )
            metadata = {
                **kept_metadata(saved.metadata, self._given_config),
                **self._passed_metadata,
            }
            config = held.config({**self._config, "metadata": metadata})
            return _Turn({self._key: [*repairs, self._message]}, config, held)
        return None

    def _has_approved_work(self, saved: CheckpointTuple, step: Step, messages: Any) -> ops.Op[bool]:
        if step.at_breakpoint:
            return (yield from self._stopped_before_approved_calls(saved, step, messages))
        answered = yield from find_unfinished_answer(self._saver._store, self._head, saved)
        if answered is None or only_model_call_is_left(saved, answered.checkpoint, messages):
            return False
        # A task that has raised on a rejection or a malformed review would only raise again.
        raised_on_no = {
            task
            for id, question in step.correctable.items()
            if reviews.action_requests(question.interrupt.value)
            or same(step.answer_to[id].value, self._rejection_of(question.interrupt))
            for task in question.listed_by
        }
        at_rest = (
            task in raised_on_no or step.finished(task) or step.waiting(task) for task in step.tasks
        )
        return not (raised_on_no and all(at_rest))

    def _stopped_before_approved_calls(
        self, saved: CheckpointTuple, step: Step, messages: Any
    ) -> ops.Op[bool]:
        """A breakpoint of the agent itself is a second gate, which a message must not pass."""
        gates = self._agent.interrupt_before_nodes
        next_nodes = (task.name for task in step.tasks.values())
        is_at_gate = gates == "*" or any(node in gates for node in next_nodes)
        is_at_gate |= step.breakpoint is not None and step.breakpoint.lost_answer
        if is_at_gate or not conversation.lacks_replies(messages):
            return False
        store = self._saver._store
        parent = yield from Ancestors(store, self._head).parent_of(saved)
        answered = parent and (yield from find_unfinished_answer(store, self._head, parent))
        if not answered:
            return False
        # If the model has run since the answer, then the calls are newer than that answer.
        then, now = answered.checkpoint["versions_seen"], saved.checkpoint["versions_seen"]
        return any(then.get(node) == now.get(node) for node in model_nodes(self._agent))

    def _rejections(self, step: Step) -> dict[str, Any]:
        questions = step.open.items() if self._rejections_left else ()
        answers = {id: self._rejection_of(question.interrupt) for id, question in questions}
        return {id: answer for id, answer in answers.items() if answer is not None}

    def _rejection_of(self, question: Interrupt) -> Any:
        if reviews.is_review(question.value):
            return conversation.rejection_of_review(question.value)
        return self._rejection(question) if callable(self._rejection) else self._rejection

    def _reject(
        self, rejections: dict[str, Any], saved: CheckpointTuple, held: Handover
    ) -> ops.Op[None]:
        """Whatever comes of this, the next move goes by what the store then shows."""
        self._rejections_left -= 1
        try:
            yield from self._run_tools(Command(resume=rejections), saved, held)
        except NotAllowedError:  # a requester may not answer, but may withdraw the request
            self._rejections_left = 0
        except Exception as error:
            thread_id = self._head[CONF]["thread_id"]
            logger.warning("Thread %r: a rejection ended in %s.", thread_id, type(error).__name__)

    def _run_tools(
        self, input: Command[Any] | None, saved: CheckpointTuple, held: Handover
    ) -> ops.Op[Any]:
        breakpoints = self._kwargs.get("interrupt_before") or self._agent.interrupt_before_nodes
        stops = "*" if breakpoints == "*" else [*breakpoints, *stops_before_model(self._agent)]
        config: RunnableConfig = {
            **self._config,
            "configurable": {**self._config[CONF], CONFIG_KEY_FOR_MESSAGE: True},
            "metadata": self._metadata_before_message(saved),
        }
        kwargs = {key: value for key, value in self._kwargs.items() if key in _FOR_EVERY_RUN}
        return self._invoke(input, held.config(config), {**kwargs, "interrupt_before": stops})

    def _metadata_before_message(self, saved: CheckpointTuple) -> dict[str, Any]:
        """The open questions stay those of the last request, with its requester and its team."""
        return {**self._passed_metadata, **user_metadata(saved)}

    def _invoke(self, input: Any, config: RunnableConfig, kwargs: Mapping[str, Any]) -> ops.Op[Any]:
        return ops.call(
            lambda: self._agent.invoke(input, config, **kwargs),
            lambda: self._agent.ainvoke(input, config, **kwargs),
        )
