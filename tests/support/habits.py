"""In-memory savers with the habits of langgraph-checkpoint-redis 0.5.2, from its source."""

import asyncio
import threading
import time

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt

FILTER_KEYS = {"source", "step", "thread_id", "run_id"}


class ErrorsAsDicts(JsonPlusSerializer):
    def dumps_typed(self, obj):
        if isinstance(obj, BaseException):
            obj = {"lc": 2, "id": [type(obj).__module__, type(obj).__name__], "kwargs": {}}
        return super().dumps_typed(obj)


class Client:
    """The commands that are sent to the saver's client. `test_claims.py` uses a real one."""

    def __init__(self):
        self.keys = {}

    def set(self, key, value, nx, ex):
        own = [value]
        return self.keys.setdefault(key, own) is own

    def delete(self, key):
        del self.keys[key]


class RedisLikeSaver(BaseCheckpointSaver):
    put_delay = 0.003  # seconds, in which a task's writes can overtake their checkpoint
    hides_early_writes = True  # until a later write to the same checkpoint
    most_listed = 10_000
    loads_questions_as_dicts = False  # as earlier releases did

    def __init__(self):
        super().__init__(serde=ErrorsAsDicts())
        self._redis = Client()
        self.renewed = set()  # the threads whose time to live a read has renewed
        self.documents = {}
        self.writes = {}
        self.mutex = threading.RLock()

    def put(self, config, checkpoint, metadata, new_versions):
        time.sleep(self.put_delay)
        keys = config["configurable"]
        place = (keys["thread_id"], keys["checkpoint_ns"], checkpoint["id"])
        parent_id = keys.get("checkpoint_id")
        with self.mutex:
            self.documents[place] = {
                "checkpoint": self.serde.dumps_typed(checkpoint),
                "metadata": self.serde.dumps_typed(metadata),  # without the config's metadata
                "run_id": keys.get("run_id", metadata.get("run_id")),
                "parent_id": parent_id if parent_id != checkpoint["id"] else None,
                "has_writes": not self.hides_early_writes,
            }
        return as_config(*place)

    def put_writes(self, config, writes, task_id, task_path=""):
        keys = config["configurable"]
        place = (keys["thread_id"], keys.get("checkpoint_ns", ""), keys["checkpoint_id"])
        with self.mutex:
            for n, (channel, value) in enumerate(writes):
                row = (task_id, channel, self.serde.dumps_typed(value))
                self.writes.setdefault(place, {})[task_id, WRITES_IDX_MAP.get(channel, n)] = row
            if place in self.documents:
                self.documents[place]["has_writes"] = True

    def get_tuple(self, config):
        keys = config["configurable"]
        wanted = (keys["thread_id"], keys.get("checkpoint_ns", ""))
        self.renewed.add(keys["thread_id"])
        with self.mutex:
            places = [place for place in self.documents if place[:2] == wanted]
            places = [place for place in places if keys.get("checkpoint_id") in (None, place[2])]
            return self.load(max(places)) if places else None

    def list(self, config, *, filter=None, before=None, limit=None):
        if unknown := set(filter or ()) - FILTER_KEYS:
            raise ValueError(f"Unsupported filter key: {unknown.pop()}")
        keys = config["configurable"] if config else {}
        names = ("thread_id", "checkpoint_ns", "checkpoint_id", "run_id")
        found = []
        with self.mutex:
            for place in sorted(self.documents, key=lambda place: place[2], reverse=True):
                values = dict(zip(names, (*place, self.documents[place]["run_id"]), strict=True))
                if before and place[2] >= before["configurable"]["checkpoint_id"]:
                    continue
                if all(not keys.get(name) or keys[name] == values[name] for name in names):
                    found.append(self.load(place))
        found = [saved for saved in found if (filter or {}).items() <= saved.metadata.items()]
        yield from found[: min(limit or self.most_listed, self.most_listed)]

    def delete_thread(self, thread_id):
        with self.mutex:
            for table in (self.documents, self.writes):
                for place in [place for place in table if place[0] == thread_id]:
                    del table[place]

    get_next_version = InMemorySaver.get_next_version

    def load(self, place):
        document = self.documents[place]
        writes = [(task, channel, self.load_value(v)) for task, channel, v in self.rows_at(place)]
        return CheckpointTuple(
            as_config(*place),
            self.serde.loads_typed(document["checkpoint"]),
            self.serde.loads_typed(document["metadata"]),
            document["parent_id"] and as_config(*place[:2], document["parent_id"]),
            writes,
        )

    def rows_at(self, place):
        return self.writes.get(place, {}).values() if self.documents[place]["has_writes"] else ()

    def load_value(self, stored):
        value = self.serde.loads_typed(stored)
        if self.loads_questions_as_dicts and isinstance(value, list):
            return [{"value": q.value, "id": q.id} if type(q) is Interrupt else q for q in value]
        return value

    async def aput(self, *args):
        return await asyncio.to_thread(self.put, *args)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        self.put_writes(config, writes, task_id)

    async def aget_tuple(self, config):
        return self.get_tuple(config)

    async def alist(self, config, **arguments):
        for saved in self.list(config, **arguments):
            yield saved

    async def adelete_thread(self, thread_id):
        self.delete_thread(thread_id)


class ShallowRedisLikeSaver(RedisLikeSaver):
    """Keeps one checkpoint for each namespace, with the writes of all the earlier ones."""

    def put(self, config, *rest):
        stored = super().put(without_checkpoint_id(config), *rest)
        new = tuple(stored["configurable"].values())
        with self.mutex:
            for place in [p for p in self.documents if p[:2] == new[:2] and p != new]:
                del self.documents[place]
        return stored

    def get_tuple(self, config):
        return super().get_tuple(without_checkpoint_id(config))

    def list(self, config, **arguments):
        for saved in super().list(config, **arguments):
            thread_id, ns, checkpoint_id = saved.config["configurable"].values()
            yield saved._replace(config=as_config(thread_id, ns or "__empty__", checkpoint_id))

    def rows_at(self, place):
        places = sorted(other for other in self.writes if other[:2] == place[:2])
        return {key: row for other in places for key, row in self.writes[other].items()}.values()


def as_config(thread_id, ns, checkpoint_id):
    keys = {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    return {"configurable": keys}


def without_checkpoint_id(config):
    return {**config, "configurable": {**config["configurable"], "checkpoint_id": None}}


class AsyncShallowRedisLikeSaver(ShallowRedisLikeSaver):
    """Its listing stops at 100, ignores a filter key that it does not know, and has no writes."""

    async def alist(self, config, *, filter=None, before=None, limit=None):
        known = {key: value for key, value in (filter or {}).items() if key in FILTER_KEYS}
        for saved in self.list(config, filter=known, before=before, limit=limit or 100):
            yield saved._replace(pending_writes=None)
