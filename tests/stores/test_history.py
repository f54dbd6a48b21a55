"""One suite for every conversation store, including a custom one."""

import pickle
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ConfigurationError,
    Media,
    ProviderState,
    Reasoning,
    StoreError,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from reactive_chat.advisors import memory
from reactive_chat.stores import History
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until
from tests.support.stores import with_shared_stores


class CustomStore(History):
    def __init__(self):
        self.rows, self.lock, self.records_read = [], threading.Lock(), 0

    def conversations(self):
        return sorted({name for name, _ in self.rows})

    def read_records(self, conversation, last):
        records = [record for name, record in self.rows if name == conversation][-(last or 0) :]
        self.records_read += len(records)
        return records

    def append_record(self, conversation, record):
        with self.lock:
            self.rows.append((conversation, record))

    def replace_record(self, conversation, old, new):
        with self.lock:
            if found := (conversation, old) in self.rows:
                index = self.rows.index((conversation, old))
                self.rows[index : index + 1] = [(conversation, new)] if new else []
            return found

    def delete_records(self, conversation):
        with self.lock:
            self.rows = [row for row in self.rows if row[0] != conversation]


def build_turn(number):
    return [UserMessage(f"q{number}"), AssistantMessage(f"a{number}")]


def check_editing(store):
    assert (store.conversations(), store.messages("a"), store.drop_last_turn("a")) == ([], [], [])
    for name, number in [("b", 0), ("a", 1), ("a", 2), ("a:é*", 3)]:
        store.add_turn(name, build_turn(number))
    assert store.conversations() == ["a", "a:é*", "b"]
    store.replace_last_answer("a", "cut")
    assert store.drop_last_turn("a") == [UserMessage("q2"), AssistantMessage("cut")]
    assert store.messages("a") == build_turn(1)
    store.clear("a")
    store.drop_last_turn("b")
    assert (store.conversations(), store.messages("a")) == (["a:é*"], [])
    with pytest.raises(ConfigurationError, match="no turn"):
        store.replace_last_answer("a", "text")


def test_store_lists_clears_drops_and_replaces_turns(store):
    check_editing(store)


def test_custom_store_needs_only_the_abstract_methods():
    check_editing(CustomStore())


def test_every_part_type_round_trips_through_storage(store):
    state = ProviderState("anthropic", {"signature": "c2ln", "nested": [1, {"a": None}]})
    messages = [
        UserMessage(["Look\0 😀", Media("image/png", b"\x89\xff")]),
        AssistantMessage([Reasoning("Hm", state), state, ToolCall("1", name="f", state=state)], {"a": 1}),
        ToolMessage("No", "1", "f", is_error=True),
    ]
    store.add_turn(7, messages)
    store.replace_last_answer("7", "Said")
    assert pickle.loads(pickle.dumps(memory(store))).store.messages(7) == [
        *messages,
        AssistantMessage("Said"),
    ]


@pytest.mark.parametrize("invalid", [None, "", " ", True, object, "\ud800"], ids=ascii)
def test_invalid_conversation_id_is_rejected(invalid):
    advisor, model = memory(), FakeChatModel("Hi")
    request = ChatClient(model, advisors=[advisor]).prompt("Hi").context(conversation_id=invalid)
    store = advisor.store
    for operation in (
        store.messages,
        store.clear,
        lambda name: store.add_turn(name, "Hi"),
        lambda _: request.call(),
    ):
        with pytest.raises(ConfigurationError, match="conversation_id"):
            operation(invalid)
    assert not model.prompts


@pytest.mark.parametrize("invalid", [None, [], [None], [SystemMessage("Be brief")]])
def test_invalid_turn_is_rejected(invalid):
    with pytest.raises(ConfigurationError):
        memory().store.add_turn("a", invalid)


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        (b'{"version":2,"id":"t","messages":[]}', "version 2"),
        (b'{"version":3}', "version 3"),
    ],
)
def test_newer_record_raises_store_error(store, record, expected_message):
    store.append_record("a", record)
    client = ChatClient(FakeChatModel("Hi"), advisors=[memory(store)])
    with pytest.raises(StoreError, match=expected_message):
        client.prompt("Hi").context(conversation_id="a").call()
    assert store.read_records("a", None) == [record]


@pytest.mark.parametrize("record", [b"{", b"\xff", b'{"version":1,"id":"t","messages":[{"role":"x"}]}'])
def test_corrupt_record_is_kept_and_left_out_of_the_prompt(store, record, caplog):
    store.add_turn("a", ["Earlier", AssistantMessage("Yes")])
    store.append_record("a", record)
    model = FakeChatModel("Hi")
    ChatClient(model, advisors=[memory(store)]).prompt("Hello").context(conversation_id="a").call()
    assert [message.text for message in model.prompts[0].messages] == ["Earlier", "Yes", "Hello"]
    assert "corrupt" in caplog.text and store.read_records("a", None)[1] == record
    with pytest.raises(StoreError, match="corrupt"):
        store.messages("a")


def test_records_read_per_turn_is_independent_of_history_length():
    read_counts = []
    for length in (400, 4000):
        custom_store, model = CustomStore(), FakeChatModel("Hi")
        for number in range(length):
            custom_store.add_turn("a", build_turn(number))
        ChatClient(model, advisors=[memory(custom_store, max_messages=201)]).prompt("Hi").context(
            conversation_id="a"
        ).call()
        assert len(model.prompts[0].messages) == 201
        read_counts.append(custom_store.records_read)
    assert read_counts[0] == read_counts[1]


def test_concurrent_turns_are_stored_atomically(store):
    model = FakeChatModel(lambda prompt: "a" + prompt.messages[-1].text[1:])
    request = (
        ChatClient(model, advisors=[memory(store)]).prompt().context(conversation_id=(name := uuid.uuid4()))
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: request.user(f"q{n}").call(), range(24)))
    messages = store.messages(name)
    assert set(zip(messages[::2], messages[1::2], strict=True)) == {tuple(build_turn(n)) for n in range(24)}
    assert len(messages) == 48


WRITER_SCRIPT = """
import itertools, pickle, sys, time
store = pickle.loads(bytes.fromhex(sys.argv[1]))
for n in itertools.count():
    text = f"{sys.argv[2]} {n}"
    store.add_turn("a", [text, {"role": "assistant", "content": f"{text} " * 2000}])
    store.add_turn(sys.argv[2], "written")
    time.sleep(0.002)
"""


@pytest.mark.slow
@with_shared_stores
def test_killed_writers_leave_no_partial_turn(store):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, pickle.dumps(store).hex(), w]) for w in "xy"
    ]
    try:
        wait_until(lambda: all(len(store.messages(name)) > 5 for name in "xy"), seconds=60)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    texts = [message.text for message in store.messages("a")]
    assert texts[1::2] == [f"{question} " * 2000 for question in texts[::2]]
    for name in "xy":
        numbers = [int(text[2:]) for text in texts[::2] if text[0] == name]
        assert numbers == list(range(len(numbers)))
        assert len(numbers) >= len(store.messages(name))
