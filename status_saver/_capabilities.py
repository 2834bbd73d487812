"""A proxy class for each kind of inner saver, with that saver's capabilities, and `prune`.

LangGraph's server decides whether a saver can `prune`, for example, by checking whether its class
overrides that method of `BaseCheckpointSaver`. And `__getattr__` cannot forward such a method,
because Python finds the base class's stub first. So one class cannot stand in for every saver.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from ._retention.removers import prunes_itself
from ._store.store import Store

# Read from the installed base class, so that methods added in later releases are forwarded too.
_METHODS = tuple(
    name
    for name, member in vars(BaseCheckpointSaver).items()
    if inspect.isfunction(member) and not name.startswith("_") and name != "with_allowlist"
)
# Python looks these up on the class alone.
_DUNDERS = (
    *("__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__len__", "__bool__", "__iter__", "__contains__"),
)


def mirror(proxy: type, inner: BaseCheckpointSaver[Any]) -> type:
    """The subclass of `proxy` that stands for `inner`."""
    names = [name for name in _METHODS if _overrides(inner, name)]
    names += ["prune", "aprune"] if prunes_itself(Store(inner)) else []
    names += [name for name in _DUNDERS if hasattr(type(inner), name)]
    return _subclass(unmirrored(proxy), frozenset(names))


def unmirrored(proxy: type) -> type:
    """The class that `mirror` made `proxy` from, or `proxy` itself."""
    original: type = vars(proxy).get("_mirrors", proxy)
    return original


def _overrides(inner: Any, name: str) -> bool:
    method = getattr(inner, name)
    is_stub = getattr(method, "__func__", None) is getattr(BaseCheckpointSaver, name)
    return not (is_stub and method.__self__ is inner)


@functools.cache
def _subclass(proxy: type, names: frozenset[str]) -> type:
    """`names` are the methods that the inner saver implements."""
    members: dict[str, Any] = {"__module__": proxy.__module__, "_mirrors": proxy}
    for name in (*_METHODS, *_DUNDERS):
        base = getattr(BaseCheckpointSaver, name, None)
        ours = getattr(proxy, name, None)
        if name in names:
            if ours is base and name == "get_next_version":  # called on every step
                members[name] = property(operator.attrgetter(f"inner.{name}"))
            elif ours is base:
                members[name] = _forwarder(name, base)
        elif base and getattr(ours, "__module__", "").startswith(f"{__package__}."):
            members[name] = base  # the inner saver lacks the method, so hide our version too
    return type(proxy)(proxy.__name__, (proxy,), members)


def _forwarder(name: str, base: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.inner, name)(*args, **kwargs)
        return self if result is self.inner else result

    async def aforward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = await getattr(self.inner, name)(*args, **kwargs)
        return self if result is self.inner else result

    is_async = name in ("__aenter__", "__aexit__") or inspect.iscoroutinefunction(base)
    method: Callable[..., Any] = aforward if is_async else forward
    return functools.wraps(base)(method) if base else method
