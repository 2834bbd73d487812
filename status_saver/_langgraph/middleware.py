"""Keeps calls under review in LangChain's `HumanInTheLoopMiddleware`, although its rules changed.

The middleware decides anew at each resume which calls to review. Suppose that it asked about a wire
of 500, and the limit in its `when` then rose to 1,000. On the resume it would skip `interrupt()`,
never see the "reject", and let the wire through. So the resumed task gets a view of the middleware
whose rules also cover the calls of the stored question. The middleware then asks that question
again, and applies the decisions itself.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable

from .._resume.reviews import Action, action_requests, is_same_action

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
