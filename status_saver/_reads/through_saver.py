"""The reads from the inner saver that runs, edits and queries share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import SEARCH_LIMIT, listing_limit, lists_everything
from .._names import CONF, INTERRUPT, RESUME
from .._resume.history import History
from .._resume.unfinished import has_unfinished_answer, may_follow_a_review
from .._sql.database import Database
from .._store.listed import Question, questions_of
from .._store.marks import RESUMED_AT
from .._store.next_tasks import input_came_between
from .._store.paused_step import NodeFacts, PausedStep
from .._store.pending_writes import PendingWrites
from .._store.records import Answer
from .ancestors import Ancestors
from .without_state import read_links, read_special_writes

# With one of these in its config, `list` leaves checkpoints out. Only Redis looks at `run_id`.
_NARROWING_KEYS = ("checkpoint_id", "checkpoint_ns", "run_id")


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


def read_existing(inner: io.Saver, config: RunnableConfig) -> io.Op[CheckpointTuple]:
    saved = yield from io.get(inner, config)
    if saved is None:
        raise unknown_thread(config)
    return saved


def unknown_thread(config: RunnableConfig) -> LookupError:
    thread_id = config[CONF]["thread_id"]
    return LookupError(f"Thread {thread_id!r} has no checkpoint. Check the id and the database.")


def scan_thread(
    inner: io.Saver, config: RunnableConfig, visit: Callable[[CheckpointTuple], None]
) -> io.Op[None]:
    """Pass each checkpoint of a thread to `visit`, in any order."""
    keys = {key: value for key, value in config[CONF].items() if key not in _NARROWING_KEYS}
    count = 0

    def counting(saved: CheckpointTuple) -> None:
        nonlocal count
        count += 1
        visit(saved)

    yield from io.scan(inner, {"configurable": keys}, counting, listing_limit(inner))
    if count == SEARCH_LIMIT and not lists_everything(inner):
        raise NotImplementedError(
            f"{type(inner).__name__} stopped listing thread {keys['thread_id']!r} at "
            f"{SEARCH_LIMIT:,} checkpoints, so the result would be incomplete."
        )


def read_latest_by_listing(inner: io.Saver, thread_id: str) -> io.Op[CheckpointTuple | None]:
    """Unlike `get_tuple`, a listing does not renew the thread's time to live on Redis."""
    latest: list[CheckpointTuple] = []

    def keep_latest(saved: CheckpointTuple) -> None:
        if not saved.config[CONF].get("checkpoint_ns"):
            latest[:] = [max([*latest, saved], key=lambda each: each.checkpoint["id"])]

    yield from io.scan(inner, {"configurable": {"thread_id": thread_id}}, keep_latest)
    return next(iter(latest), None)


def read_history(inner: io.Saver, config: RunnableConfig, history: History) -> io.Op[None]:
    """Load the earlier checkpoints that `history` asks for."""
    ancestors = Ancestors(inner, config)
    links: dict[str, CheckpointTuple] | None = None
    while parent := history.wanted():
        if links is None and history.searches_far:
            links = yield from _links_to_sought_ids(inner, history, ancestors)
            continue
        id = parent[CONF]["checkpoint_id"]
        history.add((links or {}).get(id) or (yield from ancestors.get(id)))


def _links_to_sought_ids(
    inner: io.Saver, history: History, ancestors: Ancestors
) -> io.Op[dict[str, CheckpointTuple]]:
    """Stand-ins for the checkpoints that a long search only passes through, by id."""
    database = Database.of(inner)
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
    inner: io.Saver, config: RunnableConfig, latest: CheckpointTuple
) -> io.Op[CheckpointTuple | None]:
    """The checkpoint of an answer whose run has not got to its end, if the store shows one."""
    ancestors = Ancestors(inner, config)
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
    inner: io.Saver, config: RunnableConfig, saved: CheckpointTuple
) -> io.Op[list[Answer]]:
    """An agent's answers in the steps between its model's last call and the step of `saved`."""
    ancestors = Ancestors(inner, config)
    found: list[Answer] = []
    while may_follow_a_review(saved) and (parent := (yield from ancestors.parent_of(saved))):
        found += PendingWrites(parent.pending_writes).answers.values()
        saved = parent
    return found


def has_question_or_approved_work(
    inner: io.Saver, config: RunnableConfig, latest: CheckpointTuple
) -> io.Op[bool]:
    step = PendingWrites(latest.pending_writes)
    if step.open or step.correctable:
        return True
    return (yield from find_unfinished_answer(inner, config, latest)) is not None


def read_questions(inner: io.Saver, latest: CheckpointTuple) -> io.Op[list[Question]]:
    step = PendingWrites(latest.pending_writes)
    if not (step.open or step.correctable):
        return []
    # An edit by 0.2.0 recorded no times, so look for the checkpoint that first had the questions.
    first = latest
    earlier = step
    while earlier.carried and not earlier.asked_at:
        parent = yield from Ancestors(inner, latest.config).parent_of(first)
        if parent is None:
            break
        first = parent
        earlier = PendingWrites(parent.pending_writes)
    step.asked_at = {**earlier.asked_at, **step.asked_at}
    return questions_of(latest, step, first.checkpoint["ts"])


def read_subgraphs(
    inner: io.Saver, config: RunnableConfig, paused: PausedStep
) -> io.Op[dict[str, CheckpointTuple]]:
    """The latest checkpoint of each subgraph that a task of the step has started, by task id."""
    found: dict[str, CheckpointTuple] = {}
    for task, ns in paused.subgraph_namespaces():
        if task not in found:
            keys = {**config[CONF], "checkpoint_ns": ns, "checkpoint_id": None}
            saved = yield from io.get(inner, {"configurable": keys})
            if saved and paused.is_parent_of(saved):
                found[task] = saved
    return found


def read_all_subgraphs(
    inner: io.Saver, config: RunnableConfig, history: History, nodes: Mapping[str, NodeFacts]
) -> io.Op[None]:
    """Give `history` the subgraphs of its step at any depth, to find hidden questions."""
    yield from scan_thread(inner, config, history.add_subgraph)
    if history.subgraphs or not history.head:
        return
    # Valkey's saver lists only the top level, so look in the namespaces of the step's tasks.
    steps = [PausedStep(history.head, history.step, nodes)]
    while steps:
        subgraphs = yield from read_subgraphs(inner, config, steps.pop())
        for saved in subgraphs.values():
            history.add_subgraph(saved)
            steps.append(PausedStep(saved, PendingWrites(saved.pending_writes), {}))
