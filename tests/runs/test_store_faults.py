"""Runs on a store that is slow, unavailable or corrupt, and with slow subscribers."""

import itertools
import sqlite3
import threading
import time
from contextlib import closing

import pytest
import reactivex

from reactive_chat import Flux, StoreError, ToolCall, tool
from reactive_chat.runs import RunInfo, RunLeaseExpiredError, RunManager, RunNotFoundError, RunStatus
from reactive_chat.stores import SQLiteStore
from reactive_chat.testing import FakeChatModel
from tests.runs.support import (
    NEVER,
    UnreliableStore,
    build_chunk,
    get_stored_texts,
    join_text,
    raise_store_error,
    read_until_error,
    run_on_new_loop,
    stream_turn,
    wait_for_events,
)
from tests.support.openai_chat import create_mock_model, encode_event
from tests.support.server import HANG, Reply, wait_until


@pytest.mark.parametrize("hook", ["before_append", "after_append", "before_read"])
def test_failed_operations_lose_and_repeat_nothing(hook):
    store, counter = UnreliableStore(), itertools.count()
    setattr(store, hook, lambda: next(counter) % 2 or raise_store_error())
    manager, texts = RunManager(store), [f"{index} " for index in range(2000)]
    run_id = manager.start(
        Flux.from_iterable(map(build_chunk, texts)).take(2000 if "append" in hook else 300)
    )
    events = list(manager.attach(run_id))
    assert [event.chunk.text for event in events] == texts[: 2000 if "append" in hook else 300]


def test_a_slow_store_pauses_the_stream():
    store, released, counter = UnreliableStore(), threading.Event(), itertools.count()
    store.before_append = released.wait
    manager = RunManager(store)
    run_id = manager.start(Flux.from_iterable(build_chunk("x" * 1000) for _ in counter).take(500))
    time.sleep(0.05)
    assert next(counter) < 50
    released.set()
    assert len(list(manager.attach(run_id))) == 500


def test_a_slow_subscriber_delays_nobody():
    manager, source = RunManager(), reactivex.Subject()
    run_id = manager.start(source)
    source.on_next(build_chunk("a"))
    slow = iter(manager.attach(run_id))
    assert next(slow).cursor == 1
    for _ in range(1000):
        source.on_next(build_chunk("a"))
    source.on_completed()
    assert len(list(manager.attach(run_id))) == 1001
    assert [event.cursor for event in slow] == list(range(2, 1002))


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_run_ends_only_after_its_turn_is_stored(is_stopped):
    store = UnreliableStore()
    store.before_history_write = lambda: time.sleep(0.05)
    manager = RunManager(store)
    run_id = manager.start(stream_turn(FakeChatModel(("a", NEVER * is_stopped)), store))
    wait_for_events(manager, run_id)
    manager.stop(run_id) if is_stopped else list(manager.attach(run_id))
    # `read_records` does not wait for this process's queued writes, so it sees what another process would.
    [record] = store.read_records("chat", None)
    assert (b'"stopped"' if is_stopped else b'"completed"') in record


@pytest.mark.slow
def test_a_producer_without_its_lease_ends_the_request_and_stores_only_the_logged_text(server):
    store, released = UnreliableStore(), threading.Event()
    server.reply(Reply(encode_event("a"), released, encode_event("b"), HANG))
    manager = RunManager(store, lease_timeout=2)
    run_id = manager.start(stream_turn(create_mock_model(server), store), key="chat")
    wait_for_events(manager, run_id)
    store.before_append = raise_store_error
    released.set()
    events, error = read_until_error(manager.attach(run_id))
    assert (type(error), error.partial.text, join_text(events)) == (RunLeaseExpiredError, "a", "a")
    assert server.requests[0].client_disconnected.wait(60)
    wait_until(lambda: get_stored_texts(store) == ["Hi", "a"])


def test_a_tool_does_not_run_unless_its_call_is_logged():
    calls, store = [], UnreliableStore()

    @tool
    def pay():
        """Pay."""
        calls.append("pay")

    store.before_append = raise_store_error
    manager, model = (
        RunManager(store, lease_timeout=0.1),
        FakeChatModel(ToolCall("c1", "function", "pay", "{}")),
    )
    run_id = manager.start(stream_turn(model, store, tools=[pay]))
    manager.drain(600)
    wait_until(lambda: manager.get_status(run_id) == "failed" and store.turns("chat")[0].status == "stopped")
    assert calls == []


@pytest.mark.slow
@run_on_new_loop
async def test_a_blocked_loop_keeps_its_lease():
    manager = RunManager(lease_timeout=1.5)
    run_id = await manager.astart(FakeChatModel((0.01, "a")).stream("Hi"))
    time.sleep(2)
    assert join_text([event async for event in manager.attach(run_id)]) == "a"


def test_a_subscriber_fails_after_a_long_outage():
    store = UnreliableStore()
    store.before_read = raise_store_error
    with pytest.raises(StoreError, match="Connection refused"):
        list(RunManager(store, lease_timeout=0.1).attach("run_" + "0" * 32))


@pytest.mark.parametrize(
    "statement",
    ["UPDATE run_entries_v1 SET data = '{\"version\": 2}'", "DELETE FROM run_entries_v1 WHERE position = 1"],
)
def test_a_corrupt_log_is_an_error(tmp_path, statement):
    manager = RunManager(SQLiteStore(tmp_path / "runs.db"))
    list(manager.attach(run_id := manager.start(FakeChatModel("Hi").stream("Hi"))))
    with closing(sqlite3.connect(tmp_path / "runs.db", autocommit=True)) as connection:
        connection.execute(statement)
    with pytest.raises(StoreError, match="corrupt"):
        list(manager.attach(run_id))


def test_a_new_manager_deletes_the_expired_runs_of_an_exited_process(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    store.create_run(RunInfo("a", RunStatus.RUNNING, metadata="confidential"), 0.01, 0.01)
    manager = RunManager(store, retention=1)
    manager.start(reactivex.never())
    wait_until(lambda: b"confidential" not in store.path.read_bytes())
    manager.drain(0)


def test_an_expired_run_is_deleted_without_further_calls(tmp_path):
    path = tmp_path / "runs.db"
    manager = RunManager(SQLiteStore(path), retention=0.05)
    run_id = manager.start(FakeChatModel("confidential").stream("Hi"), metadata="confidential")
    manager.drain(600)
    wait_until(lambda: b"confidential" not in path.read_bytes())
    with pytest.raises(RunNotFoundError):
        manager.get_status(run_id)
