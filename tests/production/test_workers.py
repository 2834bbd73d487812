"""Several processes on one database."""

import os
import time
from pathlib import Path

import pytest
from langgraph.types import Command, interrupt

from status_saver import PostgresLock, ResumeError, ThreadBusyError
from status_saver._locks.base import lock_key as key

from ..support.app import open_app
from ..support.graphs import Boom, ask, chain, config, fan, say
from ..support.processes import CONTEXT, Child, note

pytestmark = pytest.mark.processes
SHARED = pytest.mark.parametrize(
    "store", ["sqlite", "postgres", "pool", "pgbouncer", "pgbouncer pool"]
)
ONE_DURABILITY = pytest.mark.parametrize("durability", ["async"])
WORKERS = 8


def paying(ledger, questions, hold=None, raises=False):
    def node(question):
        def pay(state):
            note(ledger, interrupt(question))
            if hold:
                hold()
            if raises:
                raise Boom
            return {"log": [question]}

        return pay

    return fan(**{question: node(question) for question in questions})


def click(app, ledger, questions, answer, start, refusals, raises=False, lock=...):
    """One of several workers that are released together."""

    def hold():  # a slow bank: it answers once every other click has been refused
        for _ in range(WORKERS - 1 if refusals else 0):
            assert refusals.acquire(timeout=30)

    g = app.compile(paying(ledger, questions, hold, raises), lock=lock)
    start.wait()
    try:
        return g.resume(answer)
    except ResumeError:
        refusals.release()
        raise


def together(app, ledger, questions, answers, refusals=None, **options):
    start = CONTEXT.Barrier(WORKERS)
    arguments = (start, refusals, options.get("raises", False), options.get("lock", ...))
    children = [Child(app, click, ledger, questions, answer, *arguments) for answer in answers]
    return [child.result() for child in children]


@SHARED
@pytest.mark.parametrize("raises", [False, True])
def test_eight_clicks_pay_once(app, tmp_path, raises):
    ledger = tmp_path / "ledger"
    answer = {app.start(paying(ledger, ["pay"])).id_of("pay"): "yes"}
    answers = [answer, "yes"] * (WORKERS // 2)
    results = together(app, ledger, ["pay"], answers, CONTEXT.Semaphore(0), raises=raises)
    kinds = sorted(type(result).__name__ for result in results)
    assert kinds == sorted(["Boom" if raises else "dict"] + ["StaleResumeError"] * 7)
    assert ledger.read_text() == "yes\n"


@SHARED
@pytest.mark.slow
def test_eight_answers_to_eight_questions_all_count(app, tmp_path):
    ledger, questions = tmp_path / "ledger", [f"q{n}" for n in range(WORKERS)]
    g = app.start(paying(ledger, questions))
    results = together(app, ledger, questions, [{g.id_of(q): q} for q in questions])
    assert [type(result) for result in results] == [dict] * WORKERS
    assert sorted(ledger.read_text().split()) == g.log == questions


def stand(app, reached):
    app.compile(chain(n=lambda s: [interrupt("pay"), reached.set(), time.sleep(60)])).resume("yes")


@SHARED
@ONE_DURABILITY
def test_a_killed_worker_frees_the_thread(app):
    app.start(chain(n=ask("pay")))
    reached = CONTEXT.Event()
    child = Child(app, stand, reached)
    assert reached.wait(30)
    app.compile(chain(n=ask("pay")), lock_timeout=0.05).refused(ThreadBusyError, None)
    child.process.kill()
    assert app.compile(chain(n=ask("pay"))).invoke(None)["log"] == ["pay=yes"]
    child.result()


@pytest.mark.parametrize("store", ["sqlite"])
@ONE_DURABILITY
def test_one_empty_lock_file_serves_every_thread(app):
    g = app.start(chain(n=say("n")))
    descriptors = len(os.listdir("/dev/fd"))
    for n in range(20):
        g.invoke({"log": []}, config(f"t{n}"))
    files = {file.name: file.stat().st_size for file in Path(app.address).parent.iterdir()}
    assert (files.keys(), files["runs.db-locks"]) == (
        {"runs.db", "runs.db-wal", "runs.db-shm", "runs.db-locks"},
        0,
    )
    assert len(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.parametrize("store", ["sqlite"])
@ONE_DURABILITY
def test_where_no_lock_file_can_be_made_claims_keep_workers_apart(app, tmp_path):
    os.mkdir(f"{app.address}-locks")
    ledger = tmp_path / "ledger"
    app.start(paying(ledger, ["pay"]))
    results = together(app, ledger, ["pay"], ["yes"] * WORKERS, CONTEXT.Semaphore(0))
    assert (results.count({"log": ["pay"]}), ledger.read_text()) == (1, "yes\n")


@pytest.mark.parametrize("store", ["sqlite"])
@ONE_DURABILITY
def test_a_lock_file_that_only_others_can_open_refuses_a_resume(app, tmp_path):
    (tmp_path / "theirs").touch()
    os.symlink(tmp_path / "theirs", f"{app.address}-locks")  # which even root cannot open for it
    g = app.start(chain(n=ask("pay")))
    error = g.refused(ResumeError, Command(resume="ok"), match="runs.db-locks.*writable")
    assert error.reason == "no_lock"


@pytest.mark.parametrize("store", ["postgres", "pool", "pgbouncer pool"])
def test_a_run_whose_connection_is_cut_fails_and_can_be_resumed(app):
    import psycopg

    cuts, later = [], []

    def pay(state):
        answer = interrupt("pay")
        with psycopg.connect(app.address, autocommit=True) as conn:
            holders = "FROM pg_locks WHERE locktype = 'advisory' AND classid = %s AND objid = %s"
            if not cuts:
                (schema,) = conn.execute("SELECT current_schema()").fetchone()
                halves = divmod(key(schema, "t"), 2**32)
                cuts.extend(
                    conn.execute(f"SELECT pg_terminate_backend(pid, 5000) {holders}", halves)
                )
        return {"log": [answer]}

    builder = chain(pay=pay, ship=later.append)
    g = app.start(builder)
    with pytest.raises(psycopg.OperationalError):
        g.resume("yes")
    assert cuts == [(True,)]
    if app.kind.endswith("pool"):  # its own connections are sound, so only the lost lock stopped it
        assert later == []
        assert g.invoke(None)["log"] == ["yes"]
    else:
        with open_app(app.kind, app.address, app.is_async, app.durability) as again:
            assert again.compile(builder).invoke(None)["log"] == ["yes"]


@ONE_DURABILITY
def test_behind_a_pooler_a_direct_lock_keeps_workers_apart(
    postgres, pgbouncer, side, durability, tmp_path
):
    ledger, lock = tmp_path / "ledger", PostgresLock(postgres)
    with open_app("pool", pgbouncer, side == "ainvoke", durability) as app:
        app.start(paying(ledger, ["pay"]), lock=lock)
        results = together(app, ledger, ["pay"], ["yes"] * 8, CONTEXT.Semaphore(0), lock=lock)
    lock.close()
    assert (results.count({"log": ["pay"]}), ledger.read_text()) == (1, "yes\n")


def test_a_postgres_lock_refuses_a_bad_uri():
    with pytest.raises(ValueError, match="no valid") as caught:
        PostgresLock("postgresql+psycopg://me:secret@db/app")
    assert "secret" not in str(caught.value)


def test_lock_keys_stay_the_same_so_that_mixed_releases_share_locks():
    assert key("public", "order-7") == 822624750049816642
