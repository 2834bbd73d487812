import gc
import importlib.metadata
import zlib

import pytest

from .support import released, servers
from .support.app import open_app
from .support.savers import open_saver
from .support.servers import required

pytest.register_assert_rewrite("tests.support.listings")

MAIN_STORES = "memory,sqlite,postgres"
MORE_STORES = "pool,pgbouncer,pipeline,encrypted,inside,outside,habits,mongodb,mariadb"


def pytest_addoption(parser):
    parser.addoption(
        "--stores",
        default=MAIN_STORES,
        help=f"the savers that scenarios run on, from {MAIN_STORES}, {MORE_STORES} (or `more`), "
        "valkey and dynamodb",
    )
    parser.addoption(
        "--sample",
        action="store_true",
        help="run each scenario twice, and not on every store, side and durability",
    )


def pytest_report_header():
    packages = ("langgraph", "langgraph-checkpoint", "langgraph-checkpoint-postgres", "langchain")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def own_parameters(test):
    names = [mark.args[0] for mark in test.iter_markers("parametrize")]
    return {n for each in names for n in (each.split(", ") if isinstance(each, str) else each)}


def pytest_generate_tests(metafunc):
    """A test that takes `app` runs on each store, side and durability, unless it names its own."""
    own = own_parameters(metafunc.definition)
    stores = metafunc.config.getoption("stores").replace("more", MORE_STORES).split(",")
    for name, values in {
        "store": stores,
        "side": ["invoke", "ainvoke"],
        "durability": ["sync", "async", "exit"],
    }.items():
        if name in metafunc.fixturenames and name not in own:
            metafunc.parametrize(name, values)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        items[:] = sample(items)
    for item in items:
        if "store" in item.fixturenames and "store" not in own_parameters(item):
            item.add_marker("scenario")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every later collection would scan all imported modules and all test items


def sample(items):
    """Of each test, one sync and one async setting. Its name picks them, so all are in use.

    One of the two always has the default durability.
    """
    groups = {}
    for item in items:
        params = parameters(item)
        own = {k: v for k, v in params.items() if k not in ("store", "durability", "side")}
        name = f"{item.nodeid.partition('[')[0]}{own}"
        groups.setdefault(name, {}).setdefault(params.get("side"), []).append(item)
    chosen = []
    for sides in groups.values():
        first = next(iter(sides.values()))[0]
        has_default = zlib.crc32(first.nodeid.encode()) % len(sides)
        for index, group in enumerate(sides.values()):
            if index == has_default:
                default = [each for each in group if parameters(each).get("durability") == "async"]
                group = default or group
            chosen.append(group[zlib.crc32(group[0].nodeid.encode()[::-1]) % len(group)])
    return chosen


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.fixture(scope="session")
def postgres_server():
    with required(servers.postgres()) as uri:
        yield uri


@pytest.fixture(scope="session")
def postgres_schema(postgres_server):
    with servers.schema(postgres_server) as conninfo:
        yield conninfo


@pytest.fixture
def postgres(postgres_schema):
    """The conninfo of a schema with empty checkpoint tables."""
    import psycopg

    with psycopg.connect(postgres_schema) as conn:
        for table in ("checkpoints", "checkpoint_blobs", "checkpoint_writes"):
            conn.execute(f"DELETE FROM {table}")
    return postgres_schema


@pytest.fixture
def own_schema(postgres_server):
    """As `postgres`, for a test that changes the schema."""
    with servers.schema(postgres_server) as conninfo:
        yield conninfo


@pytest.fixture(scope="session")
def spare_server(postgres_server):
    with servers.Cluster() as cluster:
        yield cluster.uri


@pytest.fixture(scope="session")
def pgbouncer(postgres_schema):
    with required(servers.pgbouncer(postgres_schema)) as uri:
        yield uri


@pytest.fixture(scope="session")
def statement_mode(postgres_schema):
    with required(servers.pgbouncer(postgres_schema, "statement")) as uri:
        yield uri


@pytest.fixture(scope="session")
def mongodb():
    pytest.importorskip("langgraph.checkpoint.mongodb")  # which the matrix does not install
    with required(servers.mongodb()) as uri:
        yield uri


@pytest.fixture(scope="session")
def mariadb():
    pytest.importorskip("langgraph.checkpoint.mysql")  # which the matrix does not install
    with required(servers.mariadb()) as uri:
        yield uri


@pytest.fixture(scope="session")
def valkey():
    with required(servers.valkey()) as uri:
        yield uri


@pytest.fixture(scope="session")
def moto():
    with servers.moto() as endpoint:
        yield endpoint


@pytest.fixture
def address(request, store, tmp_path):
    """Where an empty store of the kind `store` is."""
    if store in ("postgres", "pool", "pipeline"):
        return request.getfixturevalue("postgres")
    if store.startswith("pgbouncer"):
        request.getfixturevalue("postgres")
        return request.getfixturevalue("pgbouncer")
    if store in ("mongodb", "mariadb"):
        uri = request.getfixturevalue(store)
        with open_saver(store, uri) as saver:
            for thread_id in {s.config["configurable"]["thread_id"] for s in saver.list(None)}:
                saver.delete_thread(thread_id)
        return uri
    if store == "valkey":
        with open_saver(store, uri := request.getfixturevalue(store)) as saver:
            saver.client.flushdb()
        return uri
    if store == "dynamodb":
        return servers.dynamodb_table(request.getfixturevalue("moto"))
    return str(tmp_path / "runs.db")


@pytest.fixture
def app(store, address, side, durability):
    with open_app(store, address, side == "ainvoke", durability) as app:
        yield app


@pytest.fixture(scope="session", params=released.COMMITS)
def old_worker(request, tmp_path_factory):
    """A process that runs an earlier release."""
    site = released.install(request.param, tmp_path_factory.mktemp(request.param))
    with released.OldWorker(site) as worker:
        worker.version = request.param
        yield worker
