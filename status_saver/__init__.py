"""Trustworthy pause and resume for LangGraph: `compile(checkpointer=StatusSaver(inner))`."""

import importlib
from typing import TYPE_CHECKING

from . import _old_modules

_old_modules.register()

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:  # LangGraph takes a second to import, which `status-saver --help` need not wait for

    def __getattr__(name):
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api = importlib.import_module("._api", __name__)
        globals().update({each: getattr(api, each) for each in (*api.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
