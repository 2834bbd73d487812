"""`ReviewMiddleware`, which takes an answer's record from the node that asks to the tool.

LangChain's middleware asks in one node, and the tools run in the next step. So the record travels
in a private key of the state. In the middleware's `per_call` mode the tool's own task asks, and
`get_answer()` needs no help.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import ToolCall
from langgraph.config import get_config

from .. import _io as io
from .._names import CONF, CONFIG_KEY_CHECKPOINTER
from .._run.answering import acting_on, get_answer
from .._store.answer_log import AnswerRecord
from .._store.thread_status import parse_time
from ._conversation import action_requests, last_calls

_STATE_KEY = "status_saver_review"
_FORMAT_VERSION = 1
# Early releases of the middleware do not wrap tool calls themselves.
_BASE_WRAPS_CALLS = HumanInTheLoopMiddleware.wrap_tool_call is not AgentMiddleware.wrap_tool_call


_BaseState: Any = HumanInTheLoopMiddleware.state_schema


class _ReviewState(_BaseState, total=False):  # type: ignore[misc, call-arg]
    status_saver_review: Annotated[dict[str, Any], PrivateStateAttr]


class ReviewMiddleware(HumanInTheLoopMiddleware):
    """`HumanInTheLoopMiddleware`, behind which a reviewed tool can call `get_answer()`.

    The record's `key` is that of the question, then a hyphen and the id of the tool call.
    """

    name = "HumanInTheLoopMiddleware"  # names the node, at which threads may be waiting
    state_schema = _ReviewState

    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        update = super().after_model(state, runtime)
        if update and "messages" in update:
            return {**update, _STATE_KEY: _dump(get_answer())}
        # No call was reviewed, so an earlier review must not vouch for these calls.
        is_cleared = state.get(_STATE_KEY) == {}
        return update if is_cleared else {**(update or {}), _STATE_KEY: {}}

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        with acting_on(io.run(self._record_for(request))):
            if _BASE_WRAPS_CALLS:
                return super().wrap_tool_call(request, handler)
            return handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with acting_on(await io.arun(self._record_for(request))):
            if _BASE_WRAPS_CALLS:
                return await super().awrap_tool_call(request, handler)
            return await handler(request)

    def _record_for(self, request: Any) -> io.Op[AnswerRecord | None]:
        call = request.tool_call
        stored = request.state.get(_STATE_KEY)
        if stored is None and call["name"] in self.interrupt_on:
            record = yield from _last_review_on_record()
        else:
            record = _load(stored) if stored else None
        same_id = [c for c in last_calls(request.state["messages"]) if c["id"] == call["id"]]
        if record is None or not any(_is_about(record, each) for each in same_id):
            return None
        key = f"{record.key}-{call['id']}"
        if len(same_id) > 1:  # some models repeat an id, but each call's Send has its own number
            key += f"-{get_config()['metadata']['langgraph_path'][1]}"
        return dataclasses.replace(record, key=key)


def _dump(record: AnswerRecord) -> dict[str, Any]:
    """As plain data, which loads under any serializer's allowlist."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {**fields, "at": record.at and record.at.isoformat(), "version": _FORMAT_VERSION}


def _load(stored: Mapping[str, Any]) -> AnswerRecord:
    fields = {field.name: stored[field.name] for field in dataclasses.fields(AnswerRecord)}
    fields["at"] = stored["at"] and parse_time(stored["at"])
    return AnswerRecord(**fields)


def _last_review_on_record() -> io.Op[AnswerRecord | None]:
    """For calls that were approved under the plain middleware, which left nothing in the state."""
    config = get_config()
    saver = config[CONF][CONFIG_KEY_CHECKPOINTER]
    records = yield from io.call(saver.list_answers, saver.alist_answers, config)
    reviews = (r for r in reversed(records) if r.outcome == "used" and action_requests(r.question))
    return next(reviews, None)


def _is_about(record: AnswerRecord, call: ToolCall) -> bool:
    """Early releases of the middleware put a reviewer's edit into the call itself."""
    edits = (each["edited_action"] for each in record.answer["decisions"] if each["type"] == "edit")
    actions = (*action_requests(record.question), *edits)
    return any((each["name"], each["args"]) == (call["name"], call["args"]) for each in actions)
