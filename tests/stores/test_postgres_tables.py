"""What `PostgresStore` keeps in its tables: exact records, JSON that SQL can query, and a version."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from reactive_chat import ChatClient, Price, StoreError, ToolCall, Usage
from reactive_chat.advisors import budget, memory
from reactive_chat.stores import PostgresStore
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunStatus
from reactive_chat.testing import FakeChatModel
from tests.support.stores import create_postgres_store

ESCAPE_PARTS = [
    "\\",
    "\\\\",
    "u0000",
    "\\u0000",
    "\\ud83d",
    "\\uDE00",
    "\\uDBFF",
    "\\u00e9",
    "é",
    '"',
    "\0",
    "\n",
]
RECORDS = st.binary() | st.lists(st.sampled_from(ESCAPE_PARTS)).map(
    lambda parts: f'["{"".join(parts)}"]'.encode()
)


def test_any_record_is_exact_and_leaves_the_table_queryable(postgres_url, database):
    store = create_postgres_store(postgres_url)

    @given(RECORDS)
    @example(b' {"z": 1.50, "a": 1e3, "z": -0.0, "n": 123456789012345678901234567890} ')
    @example(b'{"a\\u0000": "\\\\u0000 \\ud83d\\ude00 \\ude00\\ud83d"}')
    @example(b"[NaN]")
    def check_record(record):
        store.append_record("a", record)
        assert store.read_records("a", None) == [record]
        database.execute(f"SELECT data -> 0, data::jsonb FROM {store.schema}.history_turns")
        assert not store.replace_record("a", record + b" ", None)
        assert store.replace_record("a", record, record + b" ")
        assert store.replace_record("a", record + b" ", None)

    check_record()


def test_only_unsupported_characters_are_replaced_in_the_json_column(postgres_url, database):
    store = create_postgres_store(postgres_url)
    store.append_record("a", json.dumps(["\0", "\\u0000", "😀", "\ud800"]).encode())
    query = f"SELECT data::jsonb FROM {store.schema}.history_turns"
    assert database.execute(query).fetchone() == (["\ufffd", "\\u0000", "😀", "\ufffd"],)


def test_any_text_is_a_separate_conversation(postgres_url, database):
    store, long_id = create_postgres_store(postgres_url), random.Random(0).randbytes(10_000).hex()
    ids = ["a\0", "a?", "a\ufffd", "a\\", "%s'; --", long_id, f"{long_id}x"]
    for conversation_id in ids:
        store.add_turn(conversation_id, conversation_id)
    query = f"SELECT conversation_id FROM {store.schema}.history_turns ORDER BY position"
    ids.append(database.execute(query).fetchone()[0])
    store.add_turn(ids[-1], ids[-1])
    assert store.conversations() == sorted(ids)
    assert [[message.text for message in store.messages(id)] for id in ids] == [[id] for id in ids]


def test_one_of_many_concurrent_replacements_succeeds(postgres_url):
    store = create_postgres_store(f"{postgres_url}?options=-c%20default_transaction_isolation%3Dserializable")
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            store.append_record("a", b"0")
            assert sum(pool.map(lambda n: store.replace_record("a", b"0", b"%d" % n), range(1, 9))) == 1


def test_a_run_keeps_any_text(postgres_url):
    store, document = create_postgres_store(postgres_url), b'{"text":"\\u0000\\\\%s\'"}'
    run = RunInfo("r", RunStatus.RUNNING, "k\0" * 3000, "\ud800", {"z": "\0", "a": 1.0})
    assert store.create_run(run, 60, float("inf")) == store.find_run(run.key) == run
    store.append_command("r", document)
    assert store.append_entries([AppendRequest("r", 0, [document, b"1"], RunStatus.FAILED, document)]) == [2]
    snapshot, unknown = store.read_runs([ReadRequest("r", 0, 5, 0), ReadRequest("\0")])
    assert (snapshot.entries, snapshot.commands, snapshot.error) == ([document, b"1"], [document], document)
    assert unknown is None


def test_concurrent_batches_in_opposite_orders_apply_each_append_once(postgres_url):
    store, ids = create_postgres_store(postgres_url), [f"run{index}" for index in range(1000)]
    for run_id in ids:
        store.create_run(RunInfo(run_id, RunStatus.RUNNING), 600, 600)

    def append_batches(run_ids):
        for count in range(3):
            store.append_entries([AppendRequest(run_id, count, [b"%d" % count]) for run_id in run_ids])
            store.expire_runs(run_ids)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(append_batches, [ids, ids[::-1]]))
    snapshots = store.read_runs([ReadRequest(run_id, limit=10) for run_id in ids])
    assert [snapshot.entries for snapshot in snapshots] == [[b"0", b"1", b"2"]] * len(ids)


def test_runs_past_their_retention_are_deleted(postgres_url, database):
    store = create_postgres_store(postgres_url)
    for index in range(150):
        store.create_run(RunInfo(str(index), RunStatus.RUNNING), 600, 0)
    store.append_entries([AppendRequest(str(index), 0, [b"1"], RunStatus.COMPLETED) for index in range(149)])
    store.expire_runs([])
    assert database.execute(f"SELECT id FROM {store.schema}.runs").fetchall() == [("149",)]
    assert database.execute(f"SELECT FROM {store.schema}.run_entries").fetchall() == []


@pytest.mark.parametrize("schema", ['a"; DROP SCHEMA public; --', "Mixed Case, 100%s", "é$$'", "public"])
def test_the_schema_name_is_quoted(postgres_url, database, schema):
    PostgresStore(postgres_url, schema=schema).add_turn("a", "Hi")
    query = psycopg.sql.SQL("SELECT conversation_id FROM {}").format(
        psycopg.sql.Identifier(schema, "history_turns")
    )
    assert database.execute(query).fetchall() == [("a",)]


def test_a_newer_version_is_neither_read_nor_written(postgres_url, database):
    (store := create_postgres_store(postgres_url)).add_turn("a", "Hi")
    database.execute(f"UPDATE {store.schema}.store_version SET version = 2")
    for operation in (store.conversations, lambda: store.clear("a"), lambda: store.find_run("a")):
        with pytest.raises(StoreError, match="format version 2; expected version 1"):
            operation()
    assert database.execute(f"SELECT count(*) FROM {store.schema}.history_turns").fetchone() == (1,)


def test_the_documented_queries(postgres_url, database):
    def refund(order: int) -> str:
        return "done\0"

    store = create_postgres_store(postgres_url)
    model = FakeChatModel(
        (ToolCall("1", "function", "refund", '{"order": 7}'), Usage(1, 2)), ("Yes", Usage(3, 4))
    )
    limit = budget(tokens=10_000, per="user", store=store, prices={"fake:*": Price(1000, 1000)})
    client = ChatClient(model, tools=[refund], advisors=[memory(store), limit])
    client.prompt("Refund\0").context(conversation_id="ann", user="ann").call()
    store.create_run(RunInfo("r", RunStatus.RUNNING, "ann", metadata={"page": 1}), 600, 600)
    page = (
        (Path(__file__).parents[2] / "docs/stores.md")
        .read_text()
        .replace("reactive_chat.", f"{store.schema}.")
    )
    assert [
        database.execute(query).fetchall() for query in re.findall(r"```sql(.*?)```", page, re.DOTALL)
    ] == [
        [("Refund\ufffd",)],
        [("completed", 1)],
        [("refund", 1)],
        [('["ann"]', "fake:fake", 10, Decimal("0.01"))],
        [("ann", {"page": 1}, 0)],
    ]
