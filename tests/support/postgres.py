"""A real PostgreSQL server on loopback, for the tests of one process."""

import atexit
import functools
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.services import free_port, unavailable
from tests.support.waiting import until


@functools.cache
def shared_server():
    """Return this process's server, started on first use. A test that stops it must restart it."""
    server = PostgresServer()
    atexit.register(server.remove)
    server.start()
    return server


class PostgresServer:
    """A throwaway server with its own data folder and a free loopback port."""

    def __init__(self):
        self._programs = _find_programs()
        self._as_user = _unprivileged_user()
        self._folder = Path(tempfile.mkdtemp(prefix="gpudeck-postgres-"))
        self._numbers = itertools.count()
        self._process = None
        if self._as_user:
            os.chown(self._folder, self._as_user["user"], self._as_user["group"])
        self.port = free_port()
        options = ["-A", "trust", "-U", "gpudeck", "-E", "UTF8", "--no-locale", "--no-sync"]
        assert self._run("initdb", "-D", "data", *options).wait() == 0, self._log()

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "fsync=off"]
        self._process = self._run("postgres", "-D", "data", *options)
        until(self._accepts_queries, timeout=60)

    def crash(self):
        """Stop the server at once, without a checkpoint, so the next start replays its log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://gpudeck@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """Create an empty database, and return its URL."""
        name = f"test{next(self._numbers)}"
        execute(self.url("postgres"), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *arguments):
        with open(self._folder / "log", "a") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, **self._as_user
            )

    def _log(self):
        return (self._folder / "log").read_text()

    def _accepts_queries(self):
        import psycopg

        assert self._process.poll() is None, self._log()
        try:
            return execute(self.url("postgres"), "SELECT 1")
        except psycopg.OperationalError:
            return False


def execute(url, sql):
    """Run one statement on a connection of its own, and return the rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def _find_programs():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        unavailable("psycopg, the driver for PostgreSQL, is not installed")
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *debian]))
    if initdb is None:
        unavailable("PostgreSQL's server is not installed")
    return Path(initdb).resolve().parent


def _unprivileged_user():
    """Return the `Popen` arguments that drop root, because PostgreSQL refuses to run as root."""
    if os.getuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
