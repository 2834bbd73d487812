"""Opens each kind of inner saver, on either side."""

import contextlib
import sqlite3

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Interrupt

from .habits import RedisLikeSaver, ShallowRedisLikeSaver
from .servers import aws_session

AES_KEY = "sixteen byte key"
POOL = {"autocommit": True, "prepare_threshold": None}


def _serde(kind):
    if kind == "encrypted":
        return EncryptedSerializer.from_pycryptodome_aes(key=AES_KEY.encode())
    return None


@contextlib.contextmanager
def open_saver(kind, address=None, pool_size=2, **pool_options):
    if kind in ("memory", "inside", "outside"):
        yield InMemorySaver()
    elif kind in ("habits", "shallow habits"):
        yield RedisLikeSaver() if kind == "habits" else ShallowRedisLikeSaver()
    elif kind in ("sqlite", "encrypted"):
        with contextlib.closing(sqlite3.connect(address, check_same_thread=False)) as conn:
            yield SqliteSaver(conn, serde=_serde(kind))
    elif kind in ("postgres", "pipeline"):
        from langgraph.checkpoint.postgres import PostgresSaver

        with PostgresSaver.from_conn_string(address, pipeline=kind == "pipeline") as saver:
            yield saver
    elif kind == "claims":
        with open_saver("sqlite", address) as saver:
            yield Forwarding(saver)
    elif kind == "pgbouncer":
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg import Connection

        with Connection.connect(address, **POOL) as conn:
            yield PostgresSaver(conn)
    elif kind in ("pool", "pgbouncer pool"):
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg_pool import ConnectionPool

        with ConnectionPool(address, min_size=pool_size, kwargs=POOL, **pool_options) as pool:
            pool.wait()
            yield PostgresSaver(pool)
    elif kind == "valkey":
        from langgraph_checkpoint_aws import ValkeySaver

        with ValkeySaver.from_conn_string(address) as saver:
            yield saver
    elif kind == "dynamodb":
        from langgraph_checkpoint_aws import DynamoDBSaver

        endpoint, _, table = address.rpartition("/")
        yield DynamoDBSaver(table, session=aws_session(), endpoint_url=endpoint)
    elif kind == "mongodb":
        from langgraph.checkpoint.mongodb import MongoDBSaver

        with MongoDBSaver.from_conn_string(address) as saver:
            yield saver
    else:
        from langgraph.checkpoint.mysql.pymysql import PyMySQLSaver

        with PyMySQLSaver.from_conn_string(address) as saver:
            saver.setup()
            yield saver


@contextlib.asynccontextmanager
async def aopen_saver(kind, address=None, pool_size=2, **pool_options):
    if kind in ("sqlite", "encrypted"):
        import aiosqlite

        async with aiosqlite.connect(address) as conn:
            yield AsyncSqliteSaver(conn, serde=_serde(kind))
    elif kind in ("postgres", "pipeline"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        async with AsyncPostgresSaver.from_conn_string(address, pipeline=kind == "pipeline") as s:
            yield s
    elif kind == "claims":
        async with aopen_saver("sqlite", address) as saver:
            yield Forwarding(saver)
    elif kind == "pgbouncer":
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg import AsyncConnection

        async with await AsyncConnection.connect(address, **POOL) as conn:
            yield AsyncPostgresSaver(conn)
    elif kind in ("pool", "pgbouncer pool"):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg_pool import AsyncConnectionPool

        async with AsyncConnectionPool(
            address, min_size=pool_size, kwargs=POOL, open=False, **pool_options
        ) as pool:
            await pool.wait()
            yield AsyncPostgresSaver(pool)
    elif kind == "valkey":
        from langgraph_checkpoint_aws import AsyncValkeySaver

        async with AsyncValkeySaver.from_conn_string(address) as saver:
            with open_saver(kind, address) as sync:  # for sync nodes that call a subgraph
                for name in ("get_tuple", "list", "put", "put_writes", "delete_thread"):
                    setattr(saver, name, getattr(sync, name))
                yield saver
    elif kind == "mariadb":
        from langgraph.checkpoint.mysql.aio import AIOMySQLSaver

        async with AIOMySQLSaver.from_conn_string(address) as saver:
            await saver.setup()
            yield saver
    else:
        with open_saver(kind, address) as saver:
            yield saver


class LosesErrors(JsonPlusSerializer):
    """As Redis's serializer does."""

    def dumps_typed(self, obj):
        return super().dumps_typed(None if isinstance(obj, BaseException) else obj)


class LosesClasses(JsonPlusSerializer):
    """Loads a question of one of these classes as a dict, as strict msgpack does."""

    def __init__(self, *classes):
        super().__init__()
        self.classes = classes

    def dumps_typed(self, obj):
        return super().dumps_typed(self.plain(obj))

    def plain(self, obj):
        if isinstance(obj, list | tuple):
            return [self.plain(item) for item in obj]
        if isinstance(obj, Interrupt):
            return Interrupt(self.plain(obj.value), obj.id)
        return vars(obj) if isinstance(obj, self.classes) else obj


class Forwarding(BaseCheckpointSaver):
    """Someone else's wrapper."""

    def __init__(self, inner):
        super().__init__(serde=inner.serde)
        self.inner = inner
        self.get_next_version = inner.get_next_version

    def get_tuple(self, config):
        return self.inner.get_tuple(config)

    async def aget_tuple(self, config):
        return await self.inner.aget_tuple(config)

    def list(self, config, **kwargs):
        yield from self.inner.list(config, **kwargs)

    async def alist(self, config, **kwargs):
        async for saved in self.inner.alist(config, **kwargs):
            yield saved

    def put(self, *args):
        return self.inner.put(*args)

    async def aput(self, *args):
        return await self.inner.aput(*args)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.inner.put_writes(config, writes, task_id, task_path)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        await self.inner.aput_writes(config, writes, task_id, task_path)

    def delete_thread(self, thread_id):
        self.inner.delete_thread(thread_id)

    async def adelete_thread(self, thread_id):
        await self.inner.adelete_thread(thread_id)

    def __getattr__(self, name):
        if name.removeprefix("a") not in ("cancel", "questions", "list_answers"):
            raise AttributeError(name)
        return getattr(self.inner, name)


def spy(saver, around, *, is_async=False):
    """Run each read and write of `saver` in the context `around(method name, arguments)`."""

    def watch(name):
        real = getattr(saver, "a" + name if is_async else name)

        def call(*args):
            with around(name, args):
                return real(*args)

        async def acall(*args):
            with around(name, args):
                return await real(*args)

        method = acall if is_async else call
        method.__wrapped__ = real
        setattr(saver, "a" + name if is_async else name, method)

    for name in ("get_tuple", "put", "put_writes"):
        watch(name)
    return saver
