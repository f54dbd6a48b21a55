"""Fixtures for the store backends, and for their servers."""

import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager

import psycopg
import pytest

from reactive_chat.stores import InProcessStore, PostgresStore, RedisStore, SQLiteStore
from tests.support.postgres_server import PostgresServer
from tests.support.server import wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_redis():
    """Run a Redis server on loopback, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            wait_until(lambda: is_listening(port))
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def run_postgres(**settings):
    """Run a PostgreSQL server on loopback, with its defaults except for `settings`, and yield its URL."""
    with PostgresServer(**settings) as server:
        yield server.url


@pytest.fixture(scope="session")
def redis_url():
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    with run_redis() as url:
        yield url


@pytest.fixture(scope="session")
def postgres_url():
    if not shutil.which("postgres"):
        pytest.skip("postgres is not installed")
    with run_postgres(fsync="off") as url:
        yield url


@pytest.fixture
def database(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def create_postgres_store(url):
    return PostgresStore(url, schema=f"test_{uuid.uuid4().hex}")


SERVER_STORES = [pytest.param(name, marks=pytest.mark.slow) for name in ("redis", "postgres")]
with_shared_stores = pytest.mark.parametrize("store", ["sqlite", *SERVER_STORES], indirect=True)


@pytest.fixture(params=["in process", "sqlite", *SERVER_STORES])
def store(request, tmp_path):
    if request.param == "redis":
        return RedisStore(request.getfixturevalue("redis_url"), prefix=uuid.uuid4().hex)
    if request.param == "postgres":
        return create_postgres_store(request.getfixturevalue("postgres_url"))
    return SQLiteStore(tmp_path / "store.db") if request.param == "sqlite" else InProcessStore()
