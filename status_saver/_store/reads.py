"""The reads from the inner saver that runs, edits and queries share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .. import _ops as ops
from .._errors import ResumeError
from .._format.archive import Archive, archive_config
from .._format.marks import RESUMED_AT, was_made_before
from .._format.records import Answer
from .._format.repairs import repaired, repaired_write
from .._format.status import Question, questions_of
from .._format.step import NodeFacts, Step, input_came_between, parent_id_of, top_level_config
from .._names import CONF, INTERRUPT, RESUME
from .._resume.history import History
from .._resume.unfinished import has_unfinished_answer, may_follow_a_review
from .._sql import saver_tables
from .._sql.database import POSTGRES, Database, is_database_error
from .._sql.saver_tables import latest_checkpoints
from .store import SEARCH_LIMIT, Store

# With one of these in its config, `list` leaves checkpoints out. Only Redis looks at `run_id`.
_NARROWING_KEYS = ("checkpoint_id", "checkpoint_ns", "run_id")
_NO_SUCH_THREAD = "__status_saver__"


def head_config(thread: object) -> RunnableConfig:
    """The config of a thread's latest top-level checkpoint, from its id or any of its configs."""
    keys = dict(thread.get(CONF) or {}) if isinstance(thread, Mapping) else {"thread_id": thread}
    if keys.get("thread_id") is None:
        raise TypeError("Pass a thread id, or a config with config['configurable']['thread_id'].")
    keys.pop("checkpoint_id", None)
    return {CONF: {**keys, "thread_id": str(keys["thread_id"]), "checkpoint_ns": ""}}


def config_at(config: RunnableConfig, checkpoint_id: str | None) -> RunnableConfig:
    """`config` at another checkpoint, or at the latest. A saver may need its other keys."""
    return {**config, "configurable": {**config[CONF], "checkpoint_id": checkpoint_id}}


def read_existing(store: Store, config: RunnableConfig) -> ops.Op[CheckpointTuple]:
    saved = yield from store.get(config)
    if saved is None:
        raise unknown_thread(config)
    return saved


def unknown_thread(config: RunnableConfig) -> LookupError:
    thread_id = config[CONF]["thread_id"]
    return LookupError(f"Thread {thread_id!r} has no checkpoint. Check the id and the database.")


def raise_if_store_is_to_blame(store: Store, error: Exception) -> ops.Op[None]:
    """A job over many threads skips a damaged thread, but must end if no thread can be read.

    For example, a sync saver raises `NotImplementedError` in an async call. So does a serializer
    that meets one value of an unknown type, and only a read of another thread tells the two apart.
    """
    if is_database_error(error):
        raise error
    yield from store.get(head_config(_NO_SUCH_THREAD))


def scan_thread(
    store: Store, config: RunnableConfig, visit: Callable[[CheckpointTuple], None]
) -> ops.Op[None]:
    """Pass each checkpoint of a thread to `visit`, in any order."""
    keys = {key: value for key, value in config[CONF].items() if key not in _NARROWING_KEYS}
    count = 0

    def counting(saved: CheckpointTuple) -> None:
        nonlocal count
        count += 1
        visit(saved)

    yield from store.scan({"configurable": keys}, counting, store.listing_limit)
    if count == SEARCH_LIMIT and not store.lists_everything:
        raise NotImplementedError(
            f"{type(store.saver).__name__} stopped listing thread {keys['thread_id']!r} at "
            f"{SEARCH_LIMIT:,} checkpoints, so the result would be incomplete."
        )


def read_latest_by_listing(store: Store, thread_id: str) -> ops.Op[CheckpointTuple | None]:
    """Unlike `get_tuple`, a listing does not renew the thread's time to live on Redis."""
    latest: list[CheckpointTuple] = []

    def keep_latest(saved: CheckpointTuple) -> None:
        if not saved.config[CONF].get("checkpoint_ns"):
            latest[:] = [max([*latest, saved], key=lambda each: each.checkpoint["id"])]

    yield from store.scan({"configurable": {"thread_id": thread_id}}, keep_latest)
    return next(iter(latest), None)


def read_history(store: Store, config: RunnableConfig, history: History) -> ops.Op[None]:
    """Load the earlier checkpoints that `history` asks for."""
    ancestors = Ancestors(store, config)
    links: dict[str, CheckpointTuple] | None = None
    while parent := history.wanted():
        if links is None and history.searches_far:
            links = yield from _links_to_sought_ids(store, history, ancestors)
            continue
        id = parent[CONF]["checkpoint_id"]
        history.add((links or {}).get(id) or (yield from ancestors.get(id)))


def _links_to_sought_ids(
    store: Store, history: History, ancestors: Ancestors
) -> ops.Op[dict[str, CheckpointTuple]]:
    """Stand-ins for the checkpoints that a long search only passes through, by id."""
    database = store.database
    keys = history.head.config[CONF] if history.head else {}
    if not (database and database.has_standard_reads) or keys.get("checkpoint_ns") != "":
        return {}
    channels = (INTERRUPT, RESUME)
    writes = yield from read_special_writes(database, keys["thread_id"], channels, history.sought)
    for stub in (yield from ancestors.archive()).stubs:
        writes.setdefault(stub.checkpoint["id"], stub.pending_writes or [])
    places = history.narrow_search(writes)
    if not places:
        return {}
    links = yield from read_links(database, keys["thread_id"], after=min(places))
    return {id: link for id, link in links.items() if id not in places}


def find_unfinished_answer(
    store: Store, config: RunnableConfig, latest: CheckpointTuple
) -> ops.Op[CheckpointTuple | None]:
    """The checkpoint of an answer whose run has not got to its end, if the store shows one."""
    ancestors = Ancestors(store, config)
    saved = latest
    while (found := has_unfinished_answer(saved)) is None:
        if resumed_at := saved.metadata.get(RESUMED_AT):
            parent = yield from ancestors.get(str(resumed_at))
        else:
            parent = yield from ancestors.parent_of(saved)
        if parent is None or input_came_between(parent, saved):
            return None
        saved = parent
    return saved if found else None


def read_last_review(
    store: Store, config: RunnableConfig, saved: CheckpointTuple
) -> ops.Op[list[Answer]]:
    """An agent's answers in the steps between its model's last call and the step of `saved`."""
    ancestors = Ancestors(store, config)
    found: list[Answer] = []
    while may_follow_a_review(saved) and (parent := (yield from ancestors.parent_of(saved))):
        found += Step(parent).answers.values()
        saved = parent
    return found


def has_question_or_approved_work(
    store: Store, config: RunnableConfig, latest: CheckpointTuple
) -> ops.Op[bool]:
    step = Step(latest)
    if step.open or step.correctable:
        return True
    return (yield from find_unfinished_answer(store, config, latest)) is not None


def read_questions(store: Store, latest: CheckpointTuple) -> ops.Op[list[Question]]:
    step = Step(latest)
    if not (step.open or step.correctable):
        return []
    # An edit by 0.2.0 recorded no times, so look for the checkpoint that first had the questions.
    first = latest
    earlier = step
    while earlier.carried and not earlier.asked_at:
        parent = yield from Ancestors(store, latest.config).parent_of(first)
        if parent is None:
            break
        first = parent
        earlier = Step(parent)
    step.asked_at = {**earlier.asked_at, **step.asked_at}
    return questions_of(step, first.checkpoint["ts"])


def read_subgraphs(
    store: Store, config: RunnableConfig, paused: Step
) -> ops.Op[dict[str, CheckpointTuple]]:
    """The latest checkpoint of each subgraph that a task of the step has started, by task id."""
    found: dict[str, CheckpointTuple] = {}
    for task, ns in paused.subgraph_namespaces():
        if task not in found:
            keys = {**config[CONF], "checkpoint_ns": ns, "checkpoint_id": None}
            saved = yield from store.get({"configurable": keys})
            if saved and paused.is_parent_of(saved):
                found[task] = saved
    return found


def read_all_subgraphs(
    store: Store, config: RunnableConfig, history: History, nodes: Mapping[str, NodeFacts]
) -> ops.Op[None]:
    """Give `history` the subgraphs of its step at any depth, to find hidden questions."""
    yield from scan_thread(store, config, history.add_subgraph)
    if history.subgraphs or not history.head:
        return
    # Valkey's saver lists only the top level, so look in the namespaces of the step's tasks.
    steps = [history.step.in_graph(nodes)]
    while steps:
        subgraphs = yield from read_subgraphs(store, config, steps.pop())
        for saved in subgraphs.values():
            history.add_subgraph(saved)
            steps.append(Step(saved).in_graph({}))


# Loads the earlier checkpoints of a thread, or their stubs where `prune` has deleted them.


class Ancestors:
    """Make one for each walk, because it keeps the archive that it has loaded."""

    def __init__(self, store: Store, config: RunnableConfig) -> None:
        self._store = store
        self._config = config
        self._archive: Archive | None = None

    def parent_of(self, saved: CheckpointTuple) -> ops.Op[CheckpointTuple | None]:
        parent_id = parent_id_of(saved)
        return (yield from self.get(parent_id)) if parent_id else None

    def get(self, checkpoint_id: str) -> ops.Op[CheckpointTuple | None]:
        saved = yield from self._store.get(config_at(self._config, checkpoint_id))
        if saved:  # a shallow saver gives its one checkpoint for any id
            return saved if saved.checkpoint["id"] == checkpoint_id else None
        if self._config[CONF].get("checkpoint_ns"):
            return None
        return (yield from self.archive()).in_place_of(checkpoint_id)

    def archive(self) -> ops.Op[Archive]:
        if self._archive is None:
            self._archive = Archive((yield from self._store.get(archive_config(self._config))))
        return self._archive


def check_not_pruned(
    store: Store,
    config: RunnableConfig,
    saved: CheckpointTuple | None,
    latest: CheckpointTuple | None,
    delta_keys: Collection[str],
) -> ops.Op[None]:
    """Raise if `config` names a checkpoint that is gone, or whose `DeltaChannel`s are.

    LangGraph would continue from an empty state, and that would become the thread.
    """
    id = config[CONF].get("checkpoint_id")
    if not (id and latest and was_made_before(id, latest.checkpoint["id"])):
        return
    to_rebuild = set(delta_keys).intersection(saved.checkpoint["channel_versions"] if saved else ())
    while saved:
        to_rebuild -= saved.checkpoint["channel_values"].keys()
        if not (to_rebuild and saved.parent_config):
            return
        saved = yield from store.get(saved.parent_config)
    raise ResumeError(
        str(config[CONF]["thread_id"]),
        f"cannot continue from checkpoint {id}, because that checkpoint or its history was pruned. "
        f"Read the thread's state again, and use a config without a checkpoint_id.",
        reason="pruned",
    )


# Reading a long thread's questions and answers without its state, on SQLite and Postgres.
#
# The saver's own methods load each checkpoint whole. A chat's state grows with every turn, so going
# through its history that way takes time in the square of its length.


def read_special_writes(
    database: Database, thread_id: str, channels: Collection[str], ids: Collection[str] = ()
) -> ops.Op[dict[str, list[PendingWrite]]]:
    """A thread's top-level writes to channels such as RESUME, by checkpoint id.

    With `ids`, writes that plainly contain none of those question ids may be left out.
    """
    serde = database.saver.serde
    # LangGraph's own serializer stores an id as it is. Others may encrypt or compress.
    sought = [id.encode() for id in ids] if serde.__class__ is JsonPlusSerializer else []
    rows = yield from saver_tables.special_writes(database, thread_id, channels)
    found = defaultdict(list)
    for checkpoint_id, task, channel, type, blob in rows:
        if not sought or type != "msgpack" or any(id in blob for id in sought):
            write = (task, channel, serde.loads_typed((type, blob)))
            found[checkpoint_id].append(repaired_write(write))
    return found


def read_links(
    database: Database, thread_id: str, after: str
) -> ops.Op[dict[str, CheckpointTuple]]:
    """The top-level checkpoints after an id, each with only its id, its parent and its metadata."""
    links = {}
    rows = yield from saver_tables.links_after(database, thread_id, after)
    for id, parent_id, metadata in rows:
        config = top_level_config(thread_id, id)
        parent = top_level_config(thread_id, parent_id) if parent_id else None
        links[id] = CheckpointTuple(config, cast(Checkpoint, {"id": id}), metadata, parent, [])
    return links


# Reading many threads at once. On Postgres that takes one query instead of one for each.

_CURRENT_FORMAT = 4  # the saver migrates older checkpoints as it reads them, with another query


def can_read_in_bulk(store: Store) -> bool:
    database = store.database
    return bool(database and database.dialect is POSTGRES and database.has_standard_reads)


def read_in_bulk(store: Store, thread_ids: Sequence[str]) -> ops.Op[dict[str, CheckpointTuple]]:
    """Those threads' latest checkpoints that one query can load. Ask the saver for any others."""
    database = store.database
    if database is None or len(thread_ids) < 2 or not can_read_in_bulk(store):
        return {}
    from langgraph.checkpoint.postgres import PostgresSaver

    loaded = {}
    for row in (yield from latest_checkpoints(database, thread_ids)):
        if row["checkpoint"]["v"] < _CURRENT_FORMAT:
            continue
        try:
            saved = PostgresSaver._load_checkpoint_tuple(database.saver, row)
            loaded[row["thread_id"]] = repaired(saved)
        except Exception:
            # If the thread's data is to blame, the saver's own read raises too, and the caller will
            # meet that error. If not, the private name has changed, and that must not go unseen.
            if (yield from _can_be_read(store, row["thread_id"])):
                raise
    return loaded


def _can_be_read(store: Store, thread_id: str) -> ops.Op[bool]:
    try:
        yield from store.get({"configurable": {"thread_id": thread_id}})
    except Exception:
        return False
    return True
