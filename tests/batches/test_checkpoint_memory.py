"""A row under `memory()` resumes, and its turn is stored once."""

from functools import partial

import pytest
from reactivex import operators as ops

from reactive_chat import ChatClient, tool
from reactive_chat import operators as chat
from reactive_chat.advisors import memory
from reactive_chat.stores import InProcessStore, SQLiteStore, TurnStatus
from reactive_chat.testing import FakeChatModel
from tests.batches.support import Agent, create_echo_model, run_row, run_rows


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "history.sqlite")


def list_texts(store):
    return [message.text for message in store.messages("ann")]


def create_row_function(model, store):
    client = ChatClient(model, advisors=[memory(store)])
    return lambda item: client.prompt(item).context(conversation_id="ann").stream().content()


@pytest.mark.parametrize("items", [["a", "b", "a"], list(map(str, range(70)))], ids=["short", "long"])
def test_finished_rows_resume_without_a_duplicate_turn(path, store, items):
    model, expected = create_echo_model(), [text for item in items for text in (item, f"{item}!")]
    run_rows(items, create_row_function(model, store), path, 1)
    for resumed_store in store, InProcessStore():
        assert all(row.resumed for row in run_rows(items, create_row_function(model, resumed_store), path, 1))
        assert (list_texts(resumed_store), len(model.prompts)) == (expected, len(items))


def test_another_checkpoint_adds_its_own_turn(tmp_path, store):
    for name in "first", "second":
        run_row(create_row_function(create_echo_model(), store), tmp_path / name)
    assert list_texts(store) == ["a", "a!"] * 2


def test_chain_whose_later_step_failed_has_each_turn_once(path, store):
    def ask_again(text):
        if failures:
            raise failures.pop()
        return ask(text)

    ask, failures = create_row_function(create_echo_model(), store), [OSError()]
    rows = [run_row(lambda item: ask(item).reduce(str.__add__, "").flat_map(ask_again), path) for _ in "123"]
    assert [row.value for row in rows] == [None, "a!!", "a!!"]
    assert list_texts(store) == ["a", "a!", "a!", "a!!"]


@pytest.mark.parametrize("attempt_count", [1, 2])
def test_failed_turn_is_completed_without_repeating_its_tool(path, store, attempt_count):
    def send_email() -> str:
        emails.append(1)
        return "sent"

    def stream_row(item):
        return agent.stream(item, conversation_id="ann").pipe(chat.aggregate(), ops.retry(attempt_count))

    agent, emails = Agent(send_email, advisors=[memory(store)]), []
    agent.failure_count = 1
    assert [run_row(stream_row, path) for _ in range(3)][-1].resumed
    assert [turn.status for turn in store.turns("ann")] == [TurnStatus.COMPLETED]
    assert (list_texts(store), len(emails)) == (["a", "", "sent", "sent"], 1)
    assert len(agent.model.prompts[-1].messages) == 3


@pytest.mark.parametrize("approves_in_row", [False, True])
def test_resumed_row_does_not_make_an_approved_call_pending_again(path, store, approves_in_row):
    def pay() -> str:
        payments.append(1)
        return "paid"

    def approve(response):
        return agent.client.prompt().context(conversation_id="ann").approve(*response.pending_calls)

    def stream_row(item):
        paused = agent.stream(item, conversation_id="ann").pipe(chat.aggregate())
        return paused.flat_map(lambda r: approve(r).stream().content()) if approves_in_row else paused

    agent, payments = Agent(tool(pay, needs_approval=True), advisors=[memory(store)]), []
    first = run_row(stream_row, path)
    if not approves_in_row:
        approve(first.value).call()
    row = run_row(stream_row, path)
    assert (row.error, row.resumed, store.pending_calls("ann"), len(payments)) == (None, True, (), 1)
    assert list_texts(store) == ["a", "", "paid", "paid"]


def test_row_that_starts_again_stores_no_masked_question(path, store):
    def stream_row(prefix, item):
        def ask(response):
            request = client.prompt(prefix + response.text).context(conversation_id="ann")
            return request.stream().chat_response().pipe(chat.redact("hunter2"))

        return first.stream(item).pipe(chat.aggregate()).flat_map(ask)

    first, client = FakeChatModel("hunter2"), ChatClient(FakeChatModel("ok"), advisors=[memory(store)])
    for prefix in "Old ", "New ":
        run_row(partial(stream_row, prefix), path)
    assert list_texts(store) == ["Old hunter2", "ok", "New hunter2", "ok"]
