"""The same approval and the same inbox in DBOS, on the same Postgres server."""

import asyncio
import contextlib
import uuid
from functools import partial

import psycopg
from dbos import DBOS
from langgraph.types import Command
from psycopg.rows import dict_row

from status_saver import StatusSaver
from tests.support.graphs import ask, chain
from tests.support.savers import aopen_saver, open_saver

from .fill import fill
from .load import AT_ONCE, approvals_at_once
from .measure import Side, address, compare, is_wanted
from .works import new_thread, node

APPROVALS, DAY = 100_000, 86_400
# DBOS gathers its notifications for a moment, which a lone approval has to wait out.
SETTINGS = {"defaults": {}, "1 ms": {"notification_coalesce_sec": 0.001}}
TABLES = ("workflow_status", "operation_outputs", "workflow_events", "workflow_events_history")


@DBOS.workflow()
def gate():
    DBOS.set_event("question", "pay")
    return DBOS.recv("answer", DAY)


@DBOS.workflow()
async def agate():
    await DBOS.set_event_async("question", "pay")
    return await DBOS.recv_async("answer", DAY)


def approve():
    handle = DBOS.start_workflow(gate)
    assert DBOS.get_event(handle.workflow_id, "question") == "pay"
    DBOS.send(handle.workflow_id, "yes", "answer")
    assert handle.get_result() == "yes"
    return handle.workflow_id


async def aapprove():
    handle = await DBOS.start_workflow_async(agate)
    assert await DBOS.get_event_async(handle.workflow_id, "question") == "pay"
    await DBOS.send_async(handle.workflow_id, "yes", "answer")
    assert await handle.get_result() == "yes"


@contextlib.contextmanager
def launched(postgres, **settings):
    """DBOS in a schema of its own. Gives a connection to that."""
    schema = f"dbos_{uuid.uuid4().hex}"
    place = {"system_database_url": postgres, "dbos_system_schema": schema}
    DBOS(config={"name": "peer", "log_level": "ERROR", **place, **settings})
    DBOS.launch()
    options = {"autocommit": True, "row_factory": dict_row, "options": f"-c search_path={schema}"}
    with psycopg.connect(postgres, **options) as conn:
        try:
            yield conn
        finally:
            DBOS.destroy()
            conn.execute(f"DROP SCHEMA {schema} CASCADE")


async def beside(theirs, ours, seconds, pairs=6):
    async def prepare_theirs():
        return theirs

    async def prepare_ours():
        return ours

    return await compare(prepare_theirs, prepare_ours, seconds, pairs)


async def approval(call, postgres, settings, seconds):
    """Ask, read the question, answer and finish."""
    with address("pool", postgres) as place, launched(postgres, **settings):
        async with call.saver("pool", place) as inner:
            saver = StatusSaver(inner)
            graph = chain(gate=node(call, ask("pay"))).compile(checkpointer=saver)

            async def ours():
                thread = new_thread()
                (asked,) = (await call(graph, "invoke", {"log": []}, thread))["__interrupt__"]
                result = await call(graph, "invoke", Command(resume={asked.id: "yes"}), thread)
                assert "__interrupt__" not in result

            async def theirs():
                await (aapprove() if call.is_async else asyncio.to_thread(approve))

            return await beside(theirs, ours, seconds, pairs=100)


async def at_once(postgres, seconds):
    """Many approvals at once, each side with a pool of ten."""
    settings = {"sys_db_pool_size": 10, **SETTINGS["1 ms"]}
    with address("pool", postgres) as place, launched(postgres, **settings):
        async with aopen_saver("pool", place, pool_size=10) as inner:
            ours = await approvals_at_once(StatusSaver(inner))()

            def theirs():
                return asyncio.gather(*(aapprove() for _ in range(AT_ONCE)))

            return await beside(theirs, ours, seconds)


def copy_rows(conn, table, waiting, done):
    """Make copies under new ids: one in a hundred of `waiting`, and the others of `done`."""
    columns = [c[0] for c in conn.execute(f"SELECT * FROM {table} LIMIT 0").description]
    changed = {"workflow_uuid": "'t' || n", "created_at": "created_at + n"}
    values = ", ".join(changed.get(name, f'"{name}"') for name in columns)
    conn.execute(
        f"INSERT INTO {table} SELECT {values} FROM generate_series(1, {APPROVALS}) n JOIN {table} "
        f"ON workflow_uuid = CASE WHEN n % 100 = 0 THEN '{waiting}' ELSE '{done}' END"
    )


def fill_dbos(conn):
    done, waiting = approve(), DBOS.start_workflow(gate)
    DBOS.get_event(waiting.workflow_id, "question")
    for table in TABLES:
        copy_rows(conn, table, waiting.workflow_id, done)
    DBOS.send(waiting.workflow_id, "yes", "answer")
    waiting.get_result()
    conn.execute(f"ANALYZE {', '.join(TABLES)}")


def dbos_ids():
    page = DBOS.list_workflows(status="PENDING", limit=50, load_input=False, load_output=False)
    assert len(page) == 50
    return [workflow.workflow_id for workflow in page]


def dbos_questions():
    assert [DBOS.get_event(id, "question") for id in dbos_ids()] == ["pay"] * 50


async def inbox(postgres, seconds):
    """The first 50 that wait, oldest first, each with its question."""
    with (
        address("postgres", postgres) as place,
        open_saver("postgres", place) as inner,
        launched(postgres) as conn,
    ):
        fill("postgres", inner, chain(gate=ask("pay")).compile(checkpointer=inner), APPROVALS)
        await asyncio.to_thread(fill_dbos, conn)
        saver = StatusSaver(inner)
        saver.create_index()

        async def ours():
            page = saver.questions(oldest_first=True, limit=50)
            assert [question.value for question in page] == ["pay"] * 50

        return {
            name: await beside(partial(asyncio.to_thread, theirs), ours, seconds)
            for name, theirs in (("with questions", dbos_questions), ("ids alone", dbos_ids))
        }


def alone(work):
    """In an event loop of its own: DBOS takes over a loop's executor, and shuts it down."""
    return asyncio.to_thread(asyncio.run, work)


async def run(options, postgres):
    for side in ("sync", "async"):
        for name, settings in SETTINGS.items():
            if is_wanted(options, "approval"):
                work = approval(Side(side == "async"), postgres, settings, options.seconds)
                yield {"work": "approval", "side": side, "dbos": name, **await alone(work)}
    if is_wanted(options, "at_once"):
        figures = await alone(at_once(postgres, options.seconds))
        yield {"work": "200 at once", "side": "async", "dbos": "1 ms", **figures}
    if is_wanted(options, "inbox"):
        for name, figures in (await alone(inbox(postgres, options.seconds))).items():
            yield {"work": "inbox", "side": "sync", "dbos": name, **figures}
