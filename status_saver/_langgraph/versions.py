"""Whether the installed LangGraph still has the private names that this package uses.

The package sets no upper bound on LangGraph, because users must be able to take its security fixes.
So a release that our tests have not seen is checked once in each process: first its names, here,
and then its behaviour, in `_selftest.py`.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from types import CodeType

import langgraph.types

from .. import _names as lg

# The releases that the tests run on: the ends of each minor release, and both sides of each change
# in the internals that we use.
SEEN = {
    "1.0.0": "the floor",
    "1.0.1": "the last to store a Send whole",
    "1.0.2": "strips untracked keys from Sends",
    "1.0.4": "the first of the published cases",
    "1.0.8": "the last in which a caller and its @task each take an answer",
    "1.0.9": "fixes that",
    "1.0.10": "the last with skip_done_tasks",
    "1.1.0": "is_replaying; subgraphs replay through list()",
    "1.1.6": "the last in which time travel makes no checkpoint",
    "1.1.8": "time travel forks",
    "1.1.10": "the last 1.1",
    "1.2.0": "error handlers and delta channels",
    "1.2.12": "the last without the status fix",
    "1.2.13": "the status fix",
    "1.2.15": "the last to replay every resumed subgraph",
    "1.2.16": "replays only on time travel",
    "1.2.19": "the last in which a task's questions share an id",
    "1.2.20": "numbered ids, strict resume, and answers kept over a retry",
    "1.2.25": "the last 1.2, and the last for Python 3.10",
    "1.3.1": "the first 1.3",
    "1.3.6": "the last that was seen",
}

# The names that we use, by the class or function that mentions them. `a|b` is a renamed one.
_USED = {
    # No public hook sees a run start, its tasks before they run, or its writes in order.
    f"{lg.LOOP_MODULE}:PregelLoop": """
        _first _put_checkpoint put_writes output_writes tick after_tick _suppress_interrupt submit
        checkpointer_put_writes _checkpointer_put_after_previous
        input config cache manager nodes specs channels managed tasks step stop status durability
        is_nested trigger_to_nodes checkpoint checkpoint_config checkpoint_metadata
        checkpoint_pending_writes skip_done_tasks|is_replaying
    """,
    f"{lg.LOOP_MODULE}:SyncPregelLoop": "match_cached_writes __enter__ stack",
    f"{lg.LOOP_MODULE}:AsyncPregelLoop": "amatch_cached_writes __aenter__ stack",
    "langgraph.pregel._executor:AsyncBackgroundExecutor": "tasks",  # writes that have not landed
    f"{lg.GRAPH_MODULE}:Pregel": " ".join(lg.STATE_FRAMES | lg.UPDATE_FRAMES)
    + " on_chain_error updates input_config saved",
    # Which tasks a run will start, before it starts them.
    "langgraph.pregel._algo:prepare_next_tasks": "for_execution updated_channels",
    # Where an answer meets its question.
    "langgraph.types:interrupt": "value idx resume get_null_resume",
    "langgraph.pregel._algo:_scratchpad": "call_counter subgraph_counter",
    "langgraph._internal._runnable:RunnableSeq": "steps",
    "langgraph._internal._runnable:RunnableCallable": "afunc",
    "langgraph.types:Command": "_update_as_tuples",
}
_CONSTANTS = """
    ERROR INTERRUPT RESUME NO_WRITES RETURN TASKS NULL_TASK_ID PUSH PULL CONFIG_KEY_RESUME_MAP
    CONFIG_KEY_RUNTIME CONFIG_KEY_SCRATCHPAD CONFIG_KEY_SEND CONFIG_KEY_TASK_ID
    CONFIG_KEY_CHECKPOINTER
"""

_distribution = importlib.metadata.distribution("langgraph")
VERSION = _distribution.version
# A copy of LangGraph that shadows the installed release could contain anything.
_imported_file = os.path.realpath(langgraph.types.__file__)
_installed_file = os.path.realpath(str(_distribution.locate_file("langgraph/types.py")))
IS_SEEN = VERSION in SEEN and _imported_file == _installed_file


def unsupported(why: str, way_out: str = "") -> RuntimeError:
    return RuntimeError(
        f"status_saver cannot keep its promises on langgraph {VERSION}, which {why}. Upgrade "
        f"status_saver, or pin langgraph to the release that you ran before.{way_out}"
    )


def moved_names() -> Iterator[str]:
    for location, names in _USED.items():
        module, owner = location.split(":")
        code = [c for c in _code_of(module) if isinstance(c, CodeType) and c.co_name == owner]
        found = {name for each in code for name in _names_in(each)}
        for name in names.split():
            if found.isdisjoint(name.split("|")):
                yield f"{module}.{owner}: {name}"
    constants = _code_of("langgraph._internal._constants")
    for name in _CONSTANTS.split():
        if getattr(lg, name) not in constants:
            yield f"langgraph._internal._constants: {name}"


def _code_of(module: str) -> tuple[object, ...]:
    """The constants in a module's source. Its live objects will not do: tracers wrap them."""
    try:
        spec = importlib.util.find_spec(module)
        return tuple(spec.loader.get_code(module).co_consts)  # type: ignore[union-attr]
    except (ImportError, AttributeError):
        return ()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names, *code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple):  # the names of a call's keyword arguments
            yield from (name for name in constant if isinstance(name, str))
