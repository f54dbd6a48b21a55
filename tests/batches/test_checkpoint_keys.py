"""A row resumes if its content is equal, in any process and at any position, and never otherwise."""

import os
import sqlite3
import subprocess
import sys
import threading
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import count
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import httpx
import httpx2
import numpy as np
import openai
import pandas as pd
import polars as pl
import pydantic
import pytest
import reactivex
import redis

from reactive_chat import ChatClient, ConfigurationError, ToolContext, batch
from reactive_chat.testing import FakeChatModel
from tests.batches.support import Agent, create_echo_model, run_rows
from tests.support.server import build_json_reply

Point = namedtuple("Point", "x y")
Level = Enum("Level", "A B")


@dataclass
class Order:
    tags: set[str]


class Customer(pydantic.BaseModel):
    name: str
    tags: frozenset[str] = frozenset("abcdef")


class Repository:
    def __init__(self, user):
        self._user, self._lock, self.owner = user, threading.Lock(), self


def build_values(directory, n):
    """Each value differs from every other, and between `n` of 0 and 1."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        database_row = database.execute("SELECT ?", [n]).fetchone()
    table = {"name": ["x", "y"], "count": [n, None]}
    return [
        *(n, float(n), bool(n), str(n), bytes(n), Decimal(n), np.float32(n + 2), np.datetime64(n, "ns")),
        *([n], (n,), Point(n, 0), {"a": n, "b": ["c"]}, OrderedDict(a=n), {n, *"abcdef"}, Level(n + 1)),
        *(datetime(2020, 1, n + 1, tzinfo=UTC), Path(str(n)), Order({str(n), *"abcdef"})),
        *(Customer(name=str(n)), Repository(n), lambda: n, partial(max, n), f"\ud800{n}"),
        *(np.arange(5000) * (np.arange(5000) != 2500 + n), pd.DataFrame(table), pl.DataFrame(table)),
        *(pd.DataFrame(table).iloc[0], pl.Series([n]), pd.Series([1], index=[n])),
        *(database_row, {n: 1}.keys(), pd.DataFrame([[0] * 50 + [n] + [0] * 50], columns=["a"] * 101)),
        sqlite3.connect(Path(directory, f"{n}.sqlite")),
        redis.Redis("127.0.0.1", db=n),  # It never connects.
    ]


def list_resumed_flags(directory, role, n):
    values, request = build_values(directory, n), ChatClient(FakeChatModel("ok")).prompt("Hi")
    with closing(values[-2]):
        if role == "item":
            rows = run_rows(values, lambda _: request.stream().content(), Path(directory, "rows"))
        else:
            stream_row = lambda i: request.context(value=values[i]).stream().content()  # noqa: E731
            rows = run_rows(range(len(values)), stream_row, Path(directory, "rows"))
    assert [row.error for row in rows if row.error] == []
    return [row.resumed for row in rows]


@pytest.mark.parametrize("role", ["item", "context"])
def test_equal_content_resumes_and_different_content_does_not(tmp_path, role):
    assert not any(list_resumed_flags(tmp_path, role, 0))
    assert not any(list_resumed_flags(tmp_path, role, 1))
    assert all(list_resumed_flags(tmp_path, role, 0))


@pytest.mark.slow
def test_keys_are_equal_in_another_process(tmp_path):
    program = (
        f"import sys; from {__name__} import list_resumed_flags\n"
        "print({flag for role in ('item', 'context') for flag in list_resumed_flags(sys.argv[1], role, 0)})"
    )
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", program, tmp_path], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]
    assert outputs == ["{False}\n", "{True}\n"]


def test_context_keeps_users_apart_and_stays_out_of_the_file(path):
    def get_balance(context: ToolContext) -> str:
        return {"user-ann": "100", "user-bob": "7"}[context["user"]]

    agent = Agent(get_balance)
    for user, balance, is_resumed in ("ann", "100", False), ("bob", "7", False), ("ann", "100", True):
        (row,) = run_rows(["My balance?"], partial(agent.stream, user=f"user-{user}"), path)
        assert (row.value.text, row.resumed) == (balance, is_resumed)
    assert "user-" not in path.read_text() and "My balance?" not in path.read_text()


def test_reordering_adding_and_removing_rows_sends_only_what_is_new(path):
    model = create_echo_model()
    run_rows(list("abc"), model.stream, path)
    rows = run_rows(list("dca"), model.stream, path)
    assert [(row.value.text, row.resumed) for row in rows] == [("d!", False), ("c!", True), ("a!", True)]
    assert len(model.prompts) == 4


@pytest.mark.parametrize(
    "list_rows",
    [lambda frame: [row for _, row in frame.iterrows()], pd.DataFrame.iterrows, pd.DataFrame.itertuples],
)
def test_table_row_counts_by_its_label_unless_that_is_a_position(path, list_rows):
    def list_flags(frame):
        return [row.resumed for row in run_rows(list_rows(frame), lambda _: model.stream("Hi"), path)]

    table, model = pd.DataFrame({"text": ["a", "b"], "count": [1, 2]}), create_echo_model()
    assert list_flags(table) == [False, False]
    assert list_flags(table[::-1].reset_index(drop=True)) == [True, True]
    assert list_flags(table.set_axis(["ann", "bob"])) == [False, False]
    assert list_flags(table.set_axis(["eve", "bob"])) == [False, True]


def test_rows_of_a_nested_batch_are_keyed_by_their_items(path):
    def stream_user(user):
        def get_user() -> str:
            executions.append(user)
            return user

        return Agent(get_user).stream("Who am I?")

    def list_answers(users):
        answers = batch(users, stream_user).map(lambda row: row.value.text).to_list()
        return run_rows(["a"], lambda _: answers, path)[0].value

    executions = []
    for users in ["ann", "bob", "ann"], ["bob", "ann", "eve", "ann"]:
        assert list_answers(users) == users
    assert sorted(executions) == ["ann", "ann", "bob", "eve"]


def test_equal_rows_are_separate_samples(path):
    numbers = count()
    model = FakeChatModel(lambda _: str(next(numbers)))
    run_rows(["a", "a"], model.stream, path, 1)
    rows = run_rows(["a", "b", "a", "a"], model.stream, path, 1)
    assert [row.value.text for row in rows] == ["0", "2", "1", "3"]


def test_shared_context_value_that_tools_change_is_read_once(path):
    def send_email(context: ToolContext) -> str:
        context["outbox"].append(1)
        return "sent"

    agent = Agent(send_email)
    for expected in [1, 1, 1], []:
        outbox = []
        run_rows(list("abc"), partial(agent.stream, outbox=outbox), path, 1)
        assert outbox == expected


def test_shared_object_inside_each_rows_context_is_read_once(path):
    def send_email(context: ToolContext) -> str:
        context["services"].outbox.append(context["services"].user)
        return "sent"

    def stream_row(user):
        return agent.stream("Hi", services=SimpleNamespace(user=user, outbox=outbox))

    agent, outbox = Agent(send_email), []
    run_rows(list("abc"), stream_row, path, 1)
    outbox.clear()
    run_rows(list("cdba"), stream_row, path, 1)
    assert outbox == ["d"]


def test_rows_own_context_is_read_once_however_many_rows_pass_it(path):
    def add_note(context: ToolContext) -> str:
        context["notes"].append(1)
        executions.append(1)
        return "added"

    def stream_row(item):
        if item:
            return client.prompt("Hi").context(notes=[]).stream().content()
        step = agent.stream("Hi", notes=[])
        return reactivex.concat(step, rows_done, step).count()

    agent, client, executions = Agent(add_note), ChatClient(FakeChatModel("ok")), []
    for _ in range(2):
        rows_done = reactivex.subject.AsyncSubject()
        for row in batch(range(200), stream_row, 2, ordered=False, checkpoint=path):
            assert row.error is None
            if row.index == 199:
                rows_done.on_completed()
    assert len(executions) == 2


@pytest.mark.parametrize(
    ("create_client", "use_client"),
    [
        (lambda user: httpx.Client(headers={"user": user}), lambda client, url: client.post(url)),
        (lambda user: httpx2.Client(auth=(user, "password")), lambda client, url: client.post(url)),
        (lambda user: openai.OpenAI(api_key=user), lambda client, _: client.chat),
    ],
    ids=["httpx", "httpx2", "openai"],
)
def test_client_counts_by_its_settings_and_not_by_its_use(path, server, create_client, use_client):
    def is_resumed(client):
        request = ChatClient(FakeChatModel("ok")).prompt("Hi").context(client=client)
        return run_rows(["a"], lambda _: request.stream().content(), path)[0].resumed

    server.reply(build_json_reply({}, headers={"set-cookie": "session=1"}))
    with closing(create_client("ann")) as client, closing(create_client("bob")) as other_client:
        assert not is_resumed(client)
        use_client(client, server.url)
        assert is_resumed(client) and not is_resumed(other_client)


def test_used_executor_queue_and_model_keep_their_key(path):
    model, results = FakeChatModel("ok"), Queue()
    with ThreadPoolExecutor() as executor:
        request = ChatClient(model).prompt("Hi").context(executor=executor, results=results, model=model)
        for is_resumed in False, True:
            assert run_rows(["a"], lambda _: request.stream().content(), path)[0].resumed is is_resumed
            executor.submit(results.put, 1).result()


def test_large_object_inside_every_item_is_read_once(path):
    class Catalog:
        def __getstate__(self):
            reads.append(1)
            return list(range(1000))

    catalog, reads = Catalog(), []
    run_rows([(n, catalog) for n in range(300)], lambda _: FakeChatModel("ok").stream("Hi"), path)
    assert len(reads) == 1


def test_item_that_is_nested_too_deeply_fails_its_row(path):
    item = []
    for _ in range(5000):
        item = [item]
    failed, finished = run_rows([item, "a"], lambda _: FakeChatModel("ok").stream("Hi"), path)
    assert isinstance(failed.error, ConfigurationError) and finished.value.text == "ok"
