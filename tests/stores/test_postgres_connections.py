"""How `PostgresStore` connects: first use, privileges, failures, restarts, forks and exit."""

import asyncio
import gc
import pickle
import socket
import subprocess
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from reactive_chat import ChatClient, ConfigurationError, StoreError
from reactive_chat.advisors import budget, memory
from reactive_chat.stores import PostgresStore
from reactive_chat.testing import FakeChatModel
from tests.support.installs import build_import_restriction
from tests.support.postgres_server import PASSWORD, PostgresServer
from tests.support.server import wait_until
from tests.support.stores import create_postgres_store

PREAMBLE = """
import atexit, gc, os, signal, sys, threading
from reactive_chat.stores import PostgresStore
store = PostgresStore(sys.argv[1], schema=sys.argv[2])
"""
FORK_SCRIPT = """
done, changes = threading.Event(), store.watch_runs(0.01)
next(changes)

def write():
    while not done.is_set():
        store.add_turn("parent", "Hi")

writer = threading.Thread(target=write)
writer.start()
try:
    for _ in range(4):
        if not (child := os.fork()):
            signal.alarm(60)
            store.add_turn("child", "Hi")
            changes.close()
            gc.collect()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        next(changes)
finally:
    done.set()
"""


GEVENT_SCRIPT = """
from gevent import joinall, monkey, spawn
monkey.patch_all()
changes = store.watch_runs(600)
next(changes)
spawn(next, changes)
joinall([spawn(store.add_turn, index, "Hi") for index in range(30)], raise_error=True)
os._exit(0)
"""


def build_command(store, script):
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning", "-W", "ignore:Monkey-patching"]
    return [sys.executable, *warnings, "-c", PREAMBLE + script, store.url, store.schema]


def run_script(store, script):
    result = subprocess.run(build_command(store, script), capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def assert_fails_without_password(operation, error_type, cause):
    with pytest.raises(error_type, match=cause) as caught:
        operation()
    assert "sesame" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_concurrent_first_use_creates_the_tables_once(postgres_url):
    store = create_postgres_store(postgres_url)
    command = build_command(store, "print(flush=True); sys.stdin.read(); store.add_turn('a', 'Hi')")
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1)) for _ in range(4)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
    assert ([worker.returncode for worker in workers], len(store.messages("a"))) == ([0] * 4, 4)


def test_a_role_without_create_works_once_the_tables_exist(postgres_url, database):
    owner = create_postgres_store(postgres_url)
    role = schema = owner.schema
    database.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    store = PostgresStore(postgres_url.replace("//postgres:", f"//{role}:"), schema=schema)
    with pytest.raises(StoreError, match="permission denied for database"):
        store.conversations()
    owner.conversations()
    with pytest.raises(StoreError, match="permission denied for schema"):
        store.conversations()
    database.execute(f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    database.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}")
    client = ChatClient(FakeChatModel("Hello"), advisors=[memory(store), budget(tokens=9000, store=store)])
    client.prompt("Hi").context(conversation_id="a").call()
    assert len(owner.messages("a")) == 2


def test_a_role_that_owns_only_the_schema_creates_the_tables(postgres_url, database):
    role = f"test_{uuid.uuid4().hex}"
    database.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {role}")
    assert PostgresStore(postgres_url.replace("//postgres:", f"//{role}:"), schema=role).conversations() == []


def test_a_wrong_password_is_reported(postgres_url):
    store = PostgresStore(postgres_url.replace(PASSWORD, "sesame"))
    assert_fails_without_password(store.conversations, StoreError, "password authentication failed")


@pytest.mark.parametrize("cause", ["refused", pytest.param("timeout", marks=pytest.mark.slow)])
def test_an_unreachable_server_is_reported(cause):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if cause == "timeout":
            listener.listen()
        store = PostgresStore(
            f"postgresql://u:sesame@127.0.0.1:{listener.getsockname()[1]}?connect_timeout=2"
        )
        assert_fails_without_password(store.conversations, StoreError, cause)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://u:sesame@127.0.0.1/db",
        "postgresql://u:sesame%@127.0.0.1/db",
        "postgresql://u:open@sesame@127.0.0.1/db",
        "postgresql://u:sesame/1@127.0.0.1/db",
        "password=open sesame",
        None,
    ],
)
def test_an_invalid_url_is_rejected(url):
    assert_fails_without_password(
        lambda: PostgresStore(url).conversations(), ConfigurationError, "url must be"
    )


@pytest.mark.parametrize("schema", ["", "é" * 32, "a\0", "\ud800", None], ids=ascii)
def test_an_invalid_schema_is_rejected(schema):
    with pytest.raises(ConfigurationError, match="schema must be"):
        PostgresStore("postgresql://127.0.0.1", schema=schema)


@pytest.mark.slow
def test_a_missing_extra_names_the_install_command():
    script = "from reactive_chat.stores import PostgresStore; PostgresStore('postgresql://127.0.0.1')"
    command = [sys.executable, "-c", build_import_restriction("reactive-chat") + script]
    assert 'pip install ".[postgres]"' in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_the_store_reconnects_after_a_restart():
    with PostgresServer(fsync="off") as server, ThreadPoolExecutor(16) as pool:
        store = PostgresStore(server.url)

        def add_turns():
            list(pool.map(store.add_turn, range(32), ["Hi"] * 32))

        add_turns()
        with closing(store.watch_runs(60)) as changes:
            next(changes)
            server.stop()
            with pytest.raises(StoreError):
                next(changes)
        server.start()
        add_turns()
        server.stop()
        for future in [pool.submit(store.conversations) for _ in range(16)]:
            with pytest.raises(StoreError, match="refused"):
                future.result()
        server.start()
        add_turns()
        assert len(store.messages(0)) == 3


def test_a_connection_lost_during_a_statement_fails_only_that_operation(postgres_url, database):
    (store := create_postgres_store(postgres_url)).add_turn("a", "First")
    terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'relation'"
    with ThreadPoolExecutor() as pool, psycopg.connect(postgres_url) as blocker:
        blocker.execute(f"LOCK {store.schema}.history_turns")
        future = pool.submit(store.add_turn, "a", "Lost")
        wait_until(lambda: database.execute(terminate).rowcount)
        with pytest.raises(StoreError):
            future.result()
    assert [message.text for message in store.messages("a")] == ["First"]


def test_copies_share_a_bounded_pool_that_closes_with_the_last_of_them(postgres_url, database):
    def count_connections():
        return database.execute("SELECT FROM pg_stat_activity WHERE application_name = 'copies'").rowcount

    pickled = pickle.dumps(create_postgres_store(f"{postgres_url}?application_name=copies"))
    stores = [pickle.loads(pickled) for _ in range(40)]
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(PostgresStore.conversations, stores)) == [[]] * 40
    assert 1 <= count_connections() <= 8
    stores.clear()
    gc.collect()
    wait_until(lambda: count_connections() == 0)


def test_a_child_forked_while_a_thread_writes_leaves_the_parent_connected(postgres_url):
    run_script(store := create_postgres_store(postgres_url), FORK_SCRIPT)
    assert len(store.messages("child")) == 4


def test_a_store_created_before_gevents_patch_blocks_only_its_own_greenlet(postgres_url):
    run_script(store := create_postgres_store(postgres_url), GEVENT_SCRIPT)
    assert len(store.conversations()) == 30


def test_first_use_by_more_requests_than_the_thread_pool_has_workers(postgres_url):
    store = create_postgres_store(f"{postgres_url}?application_name=burst")
    chat = ChatClient(FakeChatModel("Hello"), advisors=[memory(store)]).prompt("Hi")

    async def send_requests():
        await asyncio.gather(*(chat.context(conversation_id=index).acall() for index in range(400)))

    asyncio.run(send_requests())
    assert len(store.conversations()) == 400


@pytest.mark.parametrize("first_use", ["store.conversations()", ""])
def test_exit_is_silent_and_an_exit_hook_can_write(postgres_url, first_use):
    run_script(
        store := create_postgres_store(postgres_url),
        f"atexit.register(store.add_turn, 'a', 'Hi'); {first_use}",
    )
    assert store.conversations() == ["a"]
