"""Throwaway database servers on loopback."""

import contextlib
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

POSTGRES_VARIABLE = "STATUS_SAVER_TEST_POSTGRES"


class NoServerError(Exception):
    """The program is not installed."""


@contextlib.contextmanager
def required(server):
    """If the server is not installed, skip the test. In CI, fail it."""
    import pytest

    try:
        with server as address:
            yield address
    except NoServerError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def find(program, package):
    folders = [os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    if path := shutil.which(program, path=os.pathsep.join(folders)):
        return path
    raise NoServerError(f"{program} is not installed: get {package}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _unprivileged(name):
    """Servers refuse to run as root."""
    return name if os.geteuid() == 0 else None


def connect_to(port):
    return lambda: socket.create_connection(("127.0.0.1", port))


@contextlib.contextmanager
def _folder(user=None):
    with tempfile.TemporaryDirectory(prefix="status-saver-") as folder:
        if user:
            shutil.chown(folder, user)
        yield folder


@contextlib.contextmanager
def serving(command, folder, connect, user=None, stop=signal.SIGTERM, env=None):
    log = Path(folder, "server.log")
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, user=user, cwd=folder, env=env
        )
    try:
        deadline = time.monotonic() + 60
        while True:
            try:
                connect().close()
                break
            except Exception as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}") from error
                time.sleep(0.05)
        yield server
    finally:
        server.send_signal(stop)
        server.wait()


class Cluster(contextlib.ExitStack):
    """A new PostgreSQL server that can be restarted."""

    def __init__(self, *, fsync=False, standby=False, settings=()):
        super().__init__()
        self._package = f"Debian's postgresql, or set {POSTGRES_VARIABLE} to a URI"
        initdb, self._user = find("initdb", self._package), _unprivileged("postgres")
        self._folder, self._fsync = self.enter_context(_folder(self._user)), fsync
        self._server, self.port = self.enter_context(contextlib.ExitStack()), free_port()
        self.uri = f"postgresql://test:test-secret@127.0.0.1:{self.port}/postgres"
        Path(self._folder, "password").write_text("test-secret")
        setup = [initdb, "data", "-U", "test", "-E", "UTF8", "-N", "-A", "md5", "--pwfile=password"]
        subprocess.run(setup, check=True, capture_output=True, user=self._user, cwd=self._folder)
        with Path(self._folder, "data/postgresql.conf").open("a") as conf:
            conf.writelines(f"{setting}\n" for setting in settings)
        if standby:
            Path(self._folder, "data/standby.signal").touch()
        self.restart()

    def restart(self):
        import psycopg

        self._server.close()
        command = [find("postgres", self._package), "-D", "data", "-h", "127.0.0.1"]
        command += ["-p", str(self.port), "-k", self._folder, *([] if self._fsync else ["-F"])]
        connect = lambda: psycopg.connect(self.uri)  # noqa: E731
        self._server.enter_context(
            serving(command, self._folder, connect, self._user, signal.SIGINT)
        )


@contextlib.contextmanager
def postgres(*, fsync=False):
    """The conninfo of a server: the one in the environment, or a new one."""
    if uri := os.environ.get(POSTGRES_VARIABLE):
        yield uri
    else:
        with Cluster(fsync=fsync) as cluster:
            yield cluster.uri


class Relay(contextlib.ExitStack):
    """Passes TCP on to a port of this machine, and can swallow what some connections send."""

    def __init__(self, port):
        super().__init__()
        self.silent = set()  # by the port that the server sees each come from
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()

    def _accept(self, listener, port):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.callback(far.close)
                for ends in ((near, far), (far, near)):
                    arguments = (*ends, far.getsockname()[1])
                    threading.Thread(target=self._pass_on, args=arguments, daemon=True).start()

    def _pass_on(self, source, target, name):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if name not in self.silent:
                    target.sendall(data)
            if name not in self.silent:  # else not even its end gets through
                target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def schema(uri):
    """The conninfo of a new schema with the checkpoint tables in it."""
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    name = f"test_{uuid.uuid4().hex}"
    conninfo = psycopg.conninfo.make_conninfo(uri, options=f"-c search_path={name}")
    with PostgresSaver.from_conn_string(conninfo) as saver:
        saver.conn.execute(f"CREATE SCHEMA {name}")
        saver.setup()
    try:
        yield conninfo
    finally:
        with psycopg.connect(uri, autocommit=True) as admin:
            admin.execute(f"DROP SCHEMA {name} CASCADE")


@contextlib.contextmanager
def pgbouncer(conninfo, mode="transaction", size=20):
    """The conninfo of a pooler in front of `conninfo`."""
    import psycopg

    program, user, port = (
        find("pgbouncer", "Debian's pgbouncer"),
        _unprivileged("nobody"),
        free_port(),
    )
    with psycopg.connect(conninfo) as conn:
        info, path = conn.info, conn.execute("SHOW search_path").fetchone()[0]
        target = f"host={info.host} port={info.port} dbname={info.dbname} user={info.user}"
        target += f" password={info.password}" if info.password else ""
    with _folder(user) as folder:
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\napp = {target} connect_query='SET search_path TO {path}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\ndefault_pool_size = {size}\n"
            f"server_reset_query = SELECT pg_advisory_unlock_all()\n"  # and keep the search_path
        )
        uri = f"postgresql://test@127.0.0.1:{port}/app"
        with serving([program, "pgbouncer.ini"], folder, lambda: psycopg.connect(uri), user):
            yield uri


@contextlib.contextmanager
def mongodb():
    program, port = find("mongod", "conda-forge's mongodb"), free_port()
    with _folder() as folder:
        command = [program, "--dbpath", folder, "--bind_ip", "127.0.0.1", "--port", str(port)]
        with serving([*command, "--nounixsocket"], folder, connect_to(port)):
            yield f"mongodb://127.0.0.1:{port}"


@contextlib.contextmanager
def mariadb():
    import pymysql

    package = "Debian's mariadb-server"
    program, user, port = find("mariadbd", package), _unprivileged("mysql"), free_port()
    with _folder(user) as folder:
        options = ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}"]
        setup = [find("mariadb-install-db", package), *options]
        subprocess.run(setup, check=True, capture_output=True, user=user, cwd=folder)
        options += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        options += ["--skip-grant-tables", "--innodb-flush-log-at-trx-commit=0"]
        options += ["--character-set-server=utf8mb4"]
        connect = lambda: pymysql.connect(host="127.0.0.1", port=port, user="root")  # noqa: E731
        with serving([program, *options], folder, connect, user):
            with connect() as conn:
                conn.cursor().execute("CREATE DATABASE app CHARACTER SET utf8mb4")
            yield f"mysql://root@127.0.0.1:{port}/app"


@contextlib.contextmanager
def valkey():
    program, port = find("valkey-server", "conda-forge's valkey-server"), free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with _folder() as folder, serving(command, folder, connect_to(port)):
        yield f"valkey://127.0.0.1:{port}"


@contextlib.contextmanager
def redis():
    program, port = find("redis-server", "Debian's redis-server"), free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with _folder() as folder, serving(command, folder, connect_to(port)):
        yield f"redis://127.0.0.1:{port}"


@contextlib.contextmanager
def moto():
    """The endpoint of a stand-in for AWS."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _folder() as folder, serving(command, folder, connect_to(port)):
        yield f"http://127.0.0.1:{port}"


@functools.cache
def aws_session():
    """With credentials of its own, so that boto3 looks for no real ones."""
    import boto3

    return boto3.Session("test", "test", region_name="us-east-1")


def dynamodb_table(endpoint):
    """The address of a new checkpoint table."""
    name = uuid.uuid4().hex
    aws_session().client("dynamodb", endpoint_url=endpoint).create_table(
        TableName=name,
        KeySchema=[
            {"AttributeName": "PK", "KeyType": "HASH"},
            {"AttributeName": "SK", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("PK", "SK")],
        BillingMode="PAY_PER_REQUEST",
    )
    return f"{endpoint}/{name}"
