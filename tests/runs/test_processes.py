"""Runs whose producer is another process, which is killed, suspended, forked or shut down."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import reactivex

from reactive_chat import Flux
from reactive_chat.runs import RunLeaseExpiredError, RunManager, ShutdownError
from reactive_chat.stores import RedisStore, SQLiteStore
from tests.runs.support import build_chunk, get_stored_texts, join_text, read_until_error, wait_for_events
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, wait_until
from tests.support.stores import is_listening, with_shared_stores

pytestmark = pytest.mark.slow

PREAMBLE = """
import pickle, sys
from reactive_chat import chat_model
from reactive_chat.runs import RunManager
from tests.runs.support import stream_turn
store = pickle.loads(bytes.fromhex(sys.argv[1]))
manager = RunManager(store, lease_timeout=2)
stream = stream_turn(chat_model("openai:gpt-test", base_url=sys.argv[2], api_key="sk-test"), store)
"""
START = "print(manager.start(stream, key='chat'), flush=True)\n"


@contextmanager
def run_producer(store, server, code=START, setup=""):
    """Yield the process, and the run id that it prints."""
    program = setup + PREAMBLE + textwrap.dedent(code)
    command = [sys.executable, "-c", program, pickle.dumps(store).hex(), server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def sqlite_store(tmp_path):
    return SQLiteStore(tmp_path / "runs.db")


@with_shared_stores
def test_another_process_steers_and_stops_a_run(store, server):
    server.reply(Reply(encode_event("One"), HANG), Reply(encode_event("Two"), HANG))
    manager = RunManager(store)
    with run_producer(store, server) as (process, run_id):
        wait_for_events(manager, run_id)
        manager.steer(run_id, "Shorter")
        manager.attach(run_id).filter(lambda event: event.chunk.text == "Two").take(1).run()
        manager.stop(run_id)
        assert get_stored_texts(store) == ["Hi", "One", "Shorter", "Two"]
        assert process.wait(60) == 0


@with_shared_stores
def test_subscribers_of_a_killed_producer_get_one_error(store, server):
    server.reply(Reply(encode_event("a"), encode_event("b"), HANG))
    signals = []
    with run_producer(store, server) as (process, run_id):
        wait_for_events(RunManager(store), run_id, 2)
        for after in (None, 2):
            RunManager(store, lease_timeout=2).attach(run_id, after).subscribe(on_error=signals.append)
        process.kill()
    wait_until(lambda: len(signals) == 2)
    assert [(type(error), error.partial.text) for error in signals] == [(RunLeaseExpiredError, "ab")] * 2
    assert RunManager(store).start(Flux.just(), key="chat") != run_id


@with_shared_stores
def test_a_suspended_producer_writes_nothing_after_its_lease(store, server):
    released, manager = threading.Event(), RunManager(store)
    server.reply(Reply(encode_event("a"), released, encode_event("b"), HANG))
    with run_producer(store, server) as (process, run_id):
        wait_for_events(manager, run_id)
        process.send_signal(signal.SIGSTOP)
        released.set()
        # A process that is suspended inside a transaction keeps its lock, so it resumes on a timer.
        resume = threading.Timer(2.5, process.send_signal, [signal.SIGCONT])
        resume.start()
        wait_until(lambda: manager.get_run("chat").status == "failed")
        assert process.wait(60) == 0
    assert server.requests[0].client_disconnected.wait(60)
    events, error = read_until_error(manager.attach(run_id))
    assert (join_text(events), type(error), get_stored_texts(store)) == (
        "a",
        RunLeaseExpiredError,
        ["Hi", "a"],
    )


@pytest.mark.parametrize(
    "setup", ["", "from gevent import monkey; monkey.patch_all()"], ids=["threads", "gevent"]
)
def test_the_exit_waits_for_a_run(sqlite_store, server, setup):
    server.reply(Reply(0.2, *encode_response("a", "b")))
    with run_producer(sqlite_store, server, setup=setup) as (process, run_id):
        assert process.wait(60) == 0
    assert RunManager(sqlite_store).get_status(run_id) == "completed"
    assert get_stored_texts(sqlite_store) == ["Hi", "ab"]


def test_the_exit_fails_an_idle_run(sqlite_store, server):
    code = "import reactivex; stream = reactivex.never()\n" + START
    with run_producer(sqlite_store, server, code) as (process, run_id):
        assert process.wait(60) == 0
    assert type(read_until_error(RunManager(sqlite_store).attach(run_id))[1]) is ShutdownError


def test_a_forked_child_has_its_own_runs(sqlite_store, server):
    server.reply(Reply(encode_event("a"), HANG), Reply(*encode_response("b")))
    code = """
        import os
        parent_id = manager.start(stream)
        manager.attach(parent_id).take(1).run()
        if pid := os.fork():
            sys.exit(os.waitpid(pid, 0)[1])
        manager.stop(parent_id)
        print(manager.start(stream), flush=True)
    """
    with run_producer(sqlite_store, server, code) as (process, run_id):
        assert process.wait(60) == 0
    assert join_text(RunManager(sqlite_store).attach(run_id)) == "b"
    assert get_stored_texts(sqlite_store) == ["Hi", "a", "Hi", "b"]


@pytest.mark.parametrize("is_finished_in_time", [True, False])
def test_uvicorn_gives_runs_its_grace_period(sqlite_store, server, is_finished_in_time):
    released, manager = threading.Event(), RunManager(sqlite_store)
    server.reply(Reply(encode_event("a"), released, 0.3, *encode_response("b")))
    code = f"""
        import uvicorn
        async def app(scope, receive, send):
            await receive()
            print(await manager.astart(stream), flush=True)
            await send({{"type": "lifespan.startup.complete"}})
            await receive()
            await send({{"type": "lifespan.shutdown.complete"}})
        timeout = {60 if is_finished_in_time else 1}
        uvicorn.run(app, port=0, log_level="error", timeout_graceful_shutdown=timeout)
    """
    with run_producer(sqlite_store, server, code) as (process, run_id):
        wait_for_events(manager, run_id)
        process.terminate()
        if is_finished_in_time:
            released.set()
        process.wait(60)
    if is_finished_in_time:
        assert join_text(manager.attach(run_id)) == "ab"
    else:
        assert type(read_until_error(manager.attach(run_id))[1]) is ShutdownError
    assert get_stored_texts(sqlite_store) == ["Hi", "ab" if is_finished_in_time else "a"]


def test_a_redis_restart_loses_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    @contextmanager
    def run_redis():
        options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always".split()
        with subprocess.Popen(["redis-server", *options], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield
            finally:
                process.kill()

    store, source, events = RedisStore(f"redis://127.0.0.1:{port}"), reactivex.Subject(), []
    manager = RunManager(store, lease_timeout=60)
    with run_redis():
        run_id = manager.start(source)
        subscription = RunManager(store, lease_timeout=60).attach(run_id).subscribe(events.append)
        source.on_next(build_chunk("a"))
        wait_until(lambda: events)
    source.on_next(build_chunk("b"))
    with run_redis():
        source.on_next(build_chunk("c"))
        source.on_completed()
        wait_until(lambda: join_text(events) == "abc")
        subscription.dispose()
        assert list(manager.attach(run_id)) == events


def test_redis_deletes_every_key_of_an_expired_run(redis_url):
    import redis

    manager = RunManager(RedisStore(redis_url, prefix := os.urandom(8).hex()), lease_timeout=2, retention=0.5)
    run_id = manager.start(Flux.just(build_chunk("a")) + reactivex.never(), key="chat")
    RunManager(RedisStore(redis_url, prefix)).stop(run_id)
    with redis.Redis.from_url(redis_url) as client:
        wait_until(lambda: not client.keys(f"{prefix}:*"))


def test_redis_serves_more_than_a_hundred_concurrent_calls(redis_url):
    import redis

    manager = RunManager(RedisStore(redis_url, os.urandom(8).hex()))
    with redis.Redis.from_url(redis_url) as client, ThreadPoolExecutor(120) as pool:
        client.client_pause(500)
        assert list(pool.map(manager.get_run, range(120))) == [None] * 120
