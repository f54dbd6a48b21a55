"""The `RunLog` contract, on every backend."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reactive_chat.runs import RunInfo, RunStatus
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest
from tests.support.server import wait_until
from tests.support.stores import create_postgres_store

RUNNING, COMPLETED, FAILED = RunStatus.RUNNING, RunStatus.COMPLETED, RunStatus.FAILED


def create_run(store, run_id, key=None, idempotency_key=None, metadata=None, lease=600, retention=600):
    return store.create_run(RunInfo(run_id, RUNNING, key, idempotency_key, metadata), lease, retention)


def append(store, run_id, *arguments):
    return store.append_entries([AppendRequest(run_id, *arguments)])[0]


def read(store, run_id, after=0, limit=100, commands_after=0):
    return store.read_runs([ReadRequest(run_id, after, limit, commands_after)])[0]


def parse_all(documents):
    return list(map(json.loads, documents))


def test_entries_are_read_in_pages(store):
    documents = [{"text": f"{index} é\0\u2028😀"} for index in range(12)]
    create_run(store, "a")
    assert append(store, "a", 0, [json.dumps(item, ensure_ascii=False).encode() for item in documents]) == 12
    requests = [ReadRequest("a", 0, 5), ReadRequest("b", 0, 5), ReadRequest("a", 9, 5), ReadRequest("a")]
    first, unknown, last, state = store.read_runs(requests)
    assert (parse_all(first.entries), parse_all(last.entries)) == (documents[:5], documents[9:])
    assert unknown is None
    assert (state.status, state.entry_count, list(state.entries), state.error) == (RUNNING, 12, [], None)


def test_an_append_applies_only_at_its_expected_position(store):
    create_run(store, "a")
    create_run(store, "b")
    requests = [AppendRequest("a", 0, [b"1", b"2"]), AppendRequest("c", 0), AppendRequest("b", 3, [b"1"])]
    assert store.append_entries(requests) == store.append_entries(requests) == [2, None, 0]
    assert append(store, "a", 1, [b"3"], COMPLETED) == 2
    assert (read(store, "a").status, parse_all(read(store, "a").entries)) == (RUNNING, [1, 2])


def test_a_run_ends_once(store):
    create_run(store, "a")
    assert append(store, "a", 0, [b"1"], FAILED, b'{"kind": "x"}') == 1
    assert append(store, "a", 1, [b"2"], COMPLETED) is None
    store.expire_runs(["a"])
    snapshot = read(store, "a")
    assert (snapshot.status, snapshot.entry_count, json.loads(snapshot.error)) == (FAILED, 1, {"kind": "x"})
    assert not snapshot.is_lease_expired


def test_commands_are_added_only_while_the_run_is_running(store):
    create_run(store, "a")
    for run_id, command in [("a", b"1"), ("b", b"9"), ("a", b"2")]:
        store.append_command(run_id, command)
    append(store, "a", 0, [], COMPLETED)
    store.append_command("a", b"3")
    assert [parse_all(read(store, "a", commands_after=n).commands) for n in (0, 1, None)] == [[1, 2], [2], []]


def test_a_key_has_one_running_run(store):
    first = create_run(store, "a", "key", "request 1", {"question": ["é", 1]})
    assert first == RunInfo("a", RUNNING, "key", "request 1", {"question": ["é", 1]}) == store.find_run("key")
    assert create_run(store, "a", "key", "request 1") == create_run(store, "b", "key") == first
    assert create_run(store, "c", "other", "request 1").id == "c"
    append(store, "a", 0, [], COMPLETED)
    assert create_run(store, "d", "key").id == store.find_run("key").id == "d"
    repeated = create_run(store, "e", "key", "request 1")
    assert (repeated.id, repeated.status) == ("a", COMPLETED)
    assert read(store, "b") is read(store, "e") is store.find_run("unknown") is None


def test_concurrent_creation_has_one_winner(store):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda index: create_run(store, f"r{index}", "key").id, range(8)))) == 1


def test_an_expired_lease_fences_the_producer(store):
    create_run(store, "a", "key", lease=0.02)
    create_run(store, "b")
    wait_until(lambda: read(store, "a").is_lease_expired)
    assert append(store, "a", 0, [b"1"]) is None
    assert create_run(store, "c", "key").id == "a"
    store.expire_runs(["a", "b", "unknown"])
    assert (read(store, "a").status, read(store, "a").error, read(store, "b").status) == (
        FAILED,
        None,
        RUNNING,
    )
    assert create_run(store, "c", "key").id == "c"


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_run_is_unknown_after_its_retention(store, has_ended):
    create_run(store, "a", "key", "request", lease=600 if has_ended else 0.02, retention=0.02)
    if has_ended:
        append(store, "a", 0, [b"1"], COMPLETED)
    wait_until(lambda: read(store, "a") is None)
    assert store.find_run("key") is None
    assert create_run(store, "b", "key", "request").id == "b"
    store.expire_runs([])
    assert (store.find_run("key").id, read(store, "b").entry_count) == ("b", 0)


def test_clear_deletes_the_conversations_runs_that_have_no_producer(store):
    for run_id, key in [("ended", "7"), ("other", "8")]:
        create_run(store, run_id, key, "request")
        store.append_command(run_id, b"1")
        append(store, run_id, 0, [b"1"], COMPLETED)
    create_run(store, "running", "7")
    create_run(store, "killed", "9", lease=0.02)
    wait_until(lambda: read(store, "killed").is_lease_expired)
    store.clear(7)
    store.clear(9)
    assert read(store, "ended") is read(store, "killed") is store.find_run("9") is None
    assert (store.find_run("7").id, parse_all(read(store, "other").entries)) == ("running", [1])
    create_run(store, "ended")
    assert (list(read(store, "ended").entries), list(read(store, "ended").commands)) == ([], [])


@pytest.mark.slow
def test_postgres_notifications_omit_the_run_id(postgres_url):
    store, topics = create_postgres_store(postgres_url), []
    create_run(store, "run_id")
    with closing(store.watch_runs(0.01)) as changes:
        next(changes)
        store.append_command("run_id", b"1")
        append(store, "run_id", 0, [b"1"])
        wait_until(lambda: topics.extend(next(changes)) or len(topics) == 2)
    assert "run_id" not in "".join(topics)


def test_changes_are_reported_by_topic(store):
    for run_id in "abcd":
        create_run(store, run_id)
    with closing(store.watch_runs(0.01)) as changes:
        assert not next(changes)
        store.append_entries([AppendRequest("a", 0, [b"1"]), AppendRequest("b", 0, [], COMPLETED)])
        store.append_command("c", b"1")
        expected = {store.get_topic("a"), store.get_topic("b"), store.get_topic("c") + COMMAND_TOPIC_SUFFIX}
        deadline = time.monotonic() + 60
        while expected and time.monotonic() < deadline:
            expected -= set(next(changes))
        assert not expected
