"""A stored turn names the run that wrote it, so that a page can read the history and then attach."""

import json

import pytest

from reactive_chat import ChatClient, ToolCall, tool
from reactive_chat.advisors import memory
from reactive_chat.runs import RunManager
from reactive_chat.testing import FakeChatModel

CALLS = ToolCall("1", "function", "refund", "{}"), ToolCall("2", "function", "refund", "{}")


def execute_run(runs, request):
    run_id = runs.start(request.stream().chat_response(), key="c")
    list(runs.attach(run_id))
    return run_id


def create_request(store, *replies, tools=()):
    client = ChatClient(FakeChatModel(*replies), advisors=[memory(store)], tools=tools)
    return client.prompt().context(conversation_id="c")


def test_a_turn_without_a_run_has_the_released_fields(store):
    create_request(store, "ok").user("Hi").call()
    assert store.turns("c")[0].run_id is None
    assert not json.loads(store.read_records("c", 1)[0]).keys() & {"run_id", "earlier_roles"}


def test_a_runs_new_turn_is_omitted_while_unfinished_and_after_its_end(store):
    runs = RunManager()

    def refund() -> str:
        return f"{len(store.turns('c'))} {len(store.turns('c', before_run=runs.get_run('c').id))}"

    store.add_turn("c", "Earlier")
    expected = store.turns("c")
    run_id = execute_run(runs, create_request(store, CALLS[0], "ok", tools=[refund]).user("Hi"))
    assert store.messages("c")[-2].text == "2 1"
    assert [turn.run_id for turn in store.turns("c", before_run="other")] == [None, run_id]
    assert store.turns("c", before_run=run_id) == expected


@pytest.mark.parametrize("has_waiting_message", [False, True])
def test_a_continued_turn_is_returned_as_it_was_paused(store, has_waiting_message):
    @tool(needs_approval=True)
    def refund() -> str:
        return "refunded"

    request = create_request(store, CALLS, "ok", tools=[refund])
    execute_run(runs := RunManager(), request.user("Refund both"))
    if has_waiting_message:
        store.add_turn("c", [*store.drop_last_turn("c"), "A steering message"])
    (expected,) = store.turns("c")
    run_id = execute_run(runs, request.user("Thanks").approve(*expected.pending_calls))
    (actual,) = store.turns("c", before_run=run_id)
    assert store.turns("c")[0].status == "completed"
    assert (actual.id, actual.status, actual.messages) == (expected.id, "paused", expected.messages)
    assert actual.pending_calls == expected.pending_calls != ()
