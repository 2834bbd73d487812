"""The private names of `ToolNode` and of LangChain's review middleware."""

from __future__ import annotations

import copy
import functools
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import FrameType
from typing import Any, Literal, Protocol, cast

from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool

from .._names import GRAPH_MODULE, REMOTE_MODULE
from .._resume.reviews import Action, action_requests, is_same_action

# Runs a `ToolNode`'s calls through an object of ours, on a copy of the node.
#
# A `ToolNode` reads its calls with `_parse_input`, and then runs `_run_one` for each on a thread,
# or `_arun_one` under `asyncio.gather`. Those two pass the call through the agent's middleware, to
# `_execute_tool_sync` or `_execute_tool_async`. The copy belongs to one task, so the app's node
# stays as it is.

Node = Runnable[Any, Any]

_CLASS_NAMES = ("ToolNode", "_ToolNode")  # the agents of LangChain before 1.0.3 have the second
_PACKAGES = ("langgraph.", "langchain.")
_METHODS = ("_func", "_afunc", "_parse_input", "_run_one", "_arun_one")
_IS_OUR_COPY = "_status_saver"


class CallRunner(Protocol):
    def begin(self, calls: Sequence[ToolCall]) -> None:
        """An attempt of the task is about to run these calls."""

    def run(self, call: ToolCall, execute: Callable[[], Any]) -> Any: ...

    async def arun(
        self, call: ToolCall, execute: Callable[[], Awaitable[Any]], *, on_thread: bool
    ) -> Any:
        """`on_thread`: the tool is a plain function, which no cancellation can stop."""

    def execute(self, request: Any, tool: Callable[[Any], Any]) -> Any:
        """The middleware has passed a `ToolCallRequest` on. It may do so again after a failure."""

    async def aexecute(self, request: Any, tool: Callable[[Any], Awaitable[Any]]) -> Any: ...


def tool_node_in(node: object) -> Node | None:
    """The `ToolNode` that a graph's node is: alone, in a pipe, or with retries or fallbacks."""
    kind: type = type(node)
    if _is_tool_node(kind):
        return node  # type: ignore[return-value]
    parts = _parts_of(node)
    found = [each for part in parts if (each := tool_node_in(part))] if parts else []
    is_clear = len(found) == 1 or (found and isinstance(node, RunnableWithFallbacks))
    return found[0] if is_clear else None


def _parts_of(node: object) -> list[Node]:
    """With `vars`, because `getattr` on a node with fallbacks evaluates type hints."""
    values = (vars(node)[field] for field in _fields_of(type(node)))  # type: ignore[arg-type]
    return [part for value in values for part in (value if _is_list(value) else [value])]


def _is_list(value: object) -> bool:
    return type(value) in (list, tuple)


def messages_key(tool_node: Node) -> str:
    """The state key that a `ToolNode` reads and writes. The attribute was public in 1.0.0."""
    return str(getattr(tool_node, "_messages_key", getattr(tool_node, "messages_key", "messages")))


def tool_names(tool_node: Node) -> list[str]:
    return sorted(getattr(tool_node, "tools_by_name", ()))


def can_take_over(tool_node: Node | type) -> bool:
    return all(hasattr(tool_node, name) for name in _METHODS)


def count_calls(tool_node: Node, input: Any) -> int:
    """A `ToolNode` takes a state with messages, a list of messages, or a list of calls."""
    messages: Any = input
    if isinstance(input, dict):
        messages = input.get(messages_key(tool_node), ())
    elif not isinstance(input, list):
        messages = getattr(input, messages_key(tool_node), ())
    if all(isinstance(item, dict) and item.get("type") == "tool_call" for item in messages):
        return len(messages)
    calls = (message.tool_calls for message in reversed(messages) if hasattr(message, "tool_calls"))
    return len(next(calls, ()))


def with_runner(node: Any, runner: CallRunner) -> Node:
    """A copy of the node, if `tool_node_in` finds a `ToolNode` in it. Otherwise the node itself."""
    if tool_node_in(node) is None:
        return cast(Node, node)
    if not _is_tool_node(type(node)):  # type: ignore[arg-type]

        def changed(value: Any) -> Any:
            if _is_list(value):
                return list(map(changed, value))
            return with_runner(value, runner)

        fields = _fields_of(type(node))  # type: ignore[arg-type]
        wrapper: Node = node.model_copy(update={name: changed(vars(node)[name]) for name in fields})
        return wrapper

    def execute(request: Any, *args: Any) -> Any:
        return runner.execute(request, lambda each: node._execute_tool_sync(each, *args))

    def aexecute(request: Any, *args: Any) -> Awaitable[Any]:
        return runner.aexecute(request, lambda each: node._execute_tool_async(each, *args))

    inner = copy.copy(node)
    vars(inner).update(_execute_tool_sync=execute, _execute_tool_async=aexecute)
    clone = copy.copy(node)

    def parse_input(*args: Any) -> Any:
        calls, input_type = node._parse_input(*args)
        runner.begin(calls)
        return calls, input_type

    def run_one(call: ToolCall, *args: Any) -> Any:
        return runner.run(call, functools.partial(inner._run_one, call, *args))

    def arun_one(call: ToolCall, *args: Any) -> Awaitable[Any]:
        on_thread = _runs_on_thread(node.tools_by_name.get(call["name"]))
        return runner.arun(
            call, functools.partial(inner._arun_one, call, *args), on_thread=on_thread
        )

    vars(clone).update(func=clone._func, afunc=clone._afunc, _parse_input=parse_input)
    vars(clone).update(_run_one=run_one, _arun_one=arun_one, **{_IS_OUR_COPY: True})
    return clone  # type: ignore[no-any-return]


def passes_calls_on(tool_node: Node) -> bool:
    """Whether `CallRunner.execute` will be called."""
    return hasattr(tool_node, "_execute_tool_sync") and hasattr(tool_node, "_execute_tool_async")


def is_foreign_tool_node(node: object) -> bool:
    """Whether it is a `ToolNode` whose calls do not go through a `CallRunner`."""
    kind: type = type(node)
    return _is_tool_node(kind) and _IS_OUR_COPY not in vars(node)


def _runs_on_thread(tool: BaseTool | None) -> bool:
    if hasattr(tool, "coroutine"):  # a tool that was made from a function
        return tool.coroutine is None  # type: ignore[union-attr]
    return getattr(type(tool), "_arun", None) is BaseTool._arun


# These two run for each node of each run, and `isinstance` on a `Runnable` is slow.


@functools.lru_cache(maxsize=256)
def _fields_of(kind: type) -> tuple[str, ...]:
    """The fields in which a kind of `Runnable` keeps the ones that it wraps."""
    if issubclass(kind, RunnableBindingBase):
        return ("bound",)
    if issubclass(kind, RunnableWithFallbacks):
        return ("runnable", "fallbacks")
    return ("first", "middle", "last") if issubclass(kind, RunnableSequence) else ()


@functools.lru_cache(maxsize=256)
def _is_tool_node(kind: type) -> bool:
    """By name, because importing `langgraph.prebuilt` is slow, and fails on some 1.0 installs.

    An app's own class of that name counts only if it is a copy of LangGraph's.
    """
    named = (base for base in kind.__mro__ if base.__name__ in _CLASS_NAMES)
    return any(base.__module__.startswith(_PACKAGES) or can_take_over(base) for base in named)


# Keeps calls under review in LangChain's `HumanInTheLoopMiddleware`, although its rules changed.
#
# The middleware decides anew at each resume which calls to review. Suppose that it asked about a
# wire of 500, and the limit in its `when` then rose to 1,000. On the resume it would skip
# `interrupt()`, never see the "reject", and let the wire through. So the resumed task gets a view
# of the middleware whose rules also cover the calls of the stored question. The middleware then
# asks that question again, and applies the decisions itself.

Middleware = Any  # LangChain is an optional dependency
Rules = dict[str, dict[str, Any]]
"""The middleware's `interrupt_on`."""

_MODULE = "langchain.agents.middleware.human_in_the_loop"
_DEEP_AGENTS_REPAIR_NODE = "PatchToolCallsMiddleware.before_agent"


def closes_dangling_calls(nodes: Mapping[str, object]) -> bool:
    """Whether the agent replies by itself to calls that a message cuts off, as deep agents do."""
    return _DEEP_AGENTS_REPAIR_NODE in nodes


def middleware_in(node: object) -> Middleware | None:
    """The review middleware whose `after_model` a graph's node is."""
    kind = getattr(sys.modules.get(_MODULE), "HumanInTheLoopMiddleware", None)
    attributes = getattr(node, "__dict__", {})
    owner = getattr(attributes.get("func") or attributes.get("afunc"), "__self__", None)
    return owner if kind and isinstance(owner, kind) else None


def with_questions_kept(
    node: Runnable[Any, Any], questions: Sequence[Any], has_asked: Callable[[], bool]
) -> Runnable[Any, Any]:
    """A copy of a middleware's node, which reviews at least the calls of these batched questions.

    Args:
        has_asked: Whether the node has called `interrupt()` since this was last called.
    """
    middleware = middleware_in(node)
    if middleware is None:
        return node
    view = _with_rules(middleware, lambda rules: _extended(rules, questions))

    def review_if_skipped(state: Any, runtime: Any, update: Any) -> Any:
        """For a subclass that has its own way to leave a review out."""
        if has_asked():
            return update
        plain = _plain_middleware({})
        plain.interrupt_on = _extended({}, questions)
        return {**(update or {}), **(plain.after_model(state, runtime) or {})}

    def after_model(state: Any, **kwargs: Any) -> Any:
        has_asked()
        return review_if_skipped(state, kwargs.get("runtime"), view.after_model(state, **kwargs))

    async def aafter_model(state: Any, **kwargs: Any) -> Any:
        has_asked()
        update = await view.aafter_model(state, **kwargs)
        return review_if_skipped(state, kwargs.get("runtime"), update)

    clone = copy.copy(node)
    for name, function in {"func": after_model, "afunc": aafter_model}.items():
        if vars(node).get(name):
            setattr(clone, name, function)
    return clone


def reviewer_for(question: Action, allowed: Sequence[str]) -> Middleware:
    """A middleware that asks this per-call question again."""
    rule = {"allowed_decisions": list(allowed), "description": question["description"]}
    return _plain_middleware({question["name"]: rule}, interrupt_mode="per_call")


def _plain_middleware(rules: Rules, **options: str) -> Middleware:
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    return HumanInTheLoopMiddleware(rules, **options)  # type: ignore[arg-type]


def _with_rules(middleware: Middleware, change: Callable[[Rules], Rules]) -> Middleware:
    """A view that shares the middleware's attributes, so a subclass can keep its own state."""
    rules = property(
        lambda view: change(middleware.interrupt_on),
        lambda view, value: setattr(middleware, "interrupt_on", value),
    )
    kind: Any = type(middleware)
    members = {"interrupt_on": rules, "interrupt_mode": property(lambda view: "batched")}
    view: Middleware = object.__new__(type(kind)(kind.__name__, (kind,), members))
    view.__dict__ = vars(middleware)
    return view


def _extended(rules: Rules, questions: Sequence[Any]) -> Rules:
    """`questions` has the newest first."""
    extended = dict(rules)
    allowed = {
        config["action_name"]: config["allowed_decisions"]
        for question in reversed(questions)
        for config in question["review_configs"]
    }
    for name in allowed:
        extended[name] = _extended_rule(rules.get(name), allowed[name], questions)
    return extended


def _extended_rule(
    rule: dict[str, Any] | None, allowed: Sequence[str], questions: Sequence[Any]
) -> dict[str, Any]:
    actions = [action for question in questions for action in action_requests(question)]

    def as_asked(call: ToolCall) -> Action | None:
        return next((action for action in actions if is_same_action(call, action)), None)

    def when(request: Any) -> bool:
        is_due = rule is not None and (rule.get("when") is None or rule["when"](request))
        return bool(is_due or as_asked(request.tool_call))

    def description(call: ToolCall, *_: object) -> str:
        return str((as_asked(call) or {}).get("description", ""))

    from_question = {"allowed_decisions": allowed, "description": description}
    return {**(rule or from_question), "when": when}


# Where a task's pause came from, as the traceback of its `GraphInterrupt` shows.
#
# Two origins matter, and a graph's nodes show neither, because a node's own function may call them.

Origin = Literal["one of many tool calls", "remote graph"]


def origin_of_pause() -> Origin | None:
    """Call this as a task ends, when LangGraph's `commit` is on the stack with the exception."""
    commit: FrameType | None = sys._getframe(1)
    while commit and commit.f_code.co_name != "commit":
        commit = commit.f_back
    pause = commit and commit.f_locals.get("exception")
    for frame, _ in traceback.walk_tb(getattr(pause, "__traceback__", None)):
        module = frame.f_globals.get("__name__")
        if module == GRAPH_MODULE:
            break  # a subgraph, which answers for its own tasks
        if module == REMOTE_MODULE:
            return "remote graph"
        if frame.f_code.co_name in ("_func", "_afunc"):
            calls = frame.f_locals.get("tool_calls", ())
            if is_foreign_tool_node(frame.f_locals.get("self")) and len(calls) > 1:
                return "one of many tool calls"
    return None
