"""The app's own metadata, such as a tenant, which a thread keeps until its next new input.

LangGraph stores with each checkpoint only the metadata of the call that made the checkpoint. So a
resume that passes nothing but `answered_by` would take the thread out of its tenant's inbox.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, get_checkpoint_metadata

from .._names import CONF, DELTA_COUNTERS
from .marks import CONFIGURABLE

_LANGGRAPH_METADATA = {"source", "step", "parents", "writes", DELTA_COUNTERS, "thread_id"}
# These describe one run. A resume with the last `run_id` would be taken for that same run, and one
# with the last `answered_by` would go on record under the wrong name.
_RUN_METADATA = {"run_id", "answered_by", "takes_over_from"}
_PRIVATE_PREFIXES = ("__", "checkpoint_", "langgraph_", "ls_", "lc_")


def user_metadata(saved: CheckpointTuple) -> dict[str, Any]:
    """The metadata that the app put on a checkpoint, and that describes the whole thread."""
    return own_keys(saved.metadata)


def own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in metadata.items()
        if key not in _LANGGRAPH_METADATA and key not in _RUN_METADATA
        if not key.startswith(_PRIVATE_PREFIXES)
    }


def kept_metadata(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The thread's keys that a call does not pass. A key that is passed as None is removed."""
    passed = {*(config.get("metadata") or ()), *config.get(CONF, ())}
    return {key: value for key, value in own_keys(stored).items() if key not in passed}


def configurable_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The thread's keys that its runs were given in `configurable`, where nodes look for them."""
    return {key: stored[key] for key in stored.get(CONFIGURABLE, ()) if key in stored}


def configurable_mark(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The metadata that names those keys, after a call with this config."""
    passed = (k for k, v in own_keys(config[CONF]).items() if isinstance(v, str | int | float))
    names = sorted({*stored.get(CONFIGURABLE, ()), *passed})
    return {CONFIGURABLE: names} if names else {}


def metadata_after(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The thread's own metadata after a call that continues the thread."""
    return {**kept_metadata(stored, config), **own_keys(get_checkpoint_metadata(config, {}))}


def has_metadata(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """None also matches a missing key, and a dict matches a dict that has at least its items."""

    def matches(found: Any, wanted: Any) -> bool:
        if isinstance(found, Mapping) and isinstance(wanted, Mapping):
            return has_metadata(found, wanted)
        return bool(found == wanted)

    return all(matches(metadata.get(key), wanted) for key, wanted in filter.items())
