"""`return_direct` tools whose text streams as the answer."""

import asyncio
import threading

import pytest

from reactive_chat import ChatClient, Flux, ToolError, ToolMessage, ToolProgress, Usage, tool
from reactive_chat import operators as chat
from reactive_chat.advisors import log, memory, telemetry
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from reactive_chat.tools import keep_result
from tests.support.server import wait_until
from tests.support.streaming_tools import build_client, describe_messages, list_event_data

CALL = ("assistant", "")
INTERRUPTED = ("tool", "This call was interrupted. It may have taken effect.")
HANG = object()


def create_tool(*items, name="write", **settings):
    async def write():
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield await asyncio.Future() if item is HANG else item

    return tool(write, name=name, return_direct=True, **settings)


class Conversation:
    def __init__(self, *tools, advisors=()):
        self.store = InProcessStore()
        client = build_client(*tools, advisors=[memory(self.store), *advisors])
        self.client, self.request = client, client.prompt("Go").context(conversation_id="1")
        self.chunks, self.text = self.request.stream().chat_response(), self.request.stream().content()

    def assert_stored(self, *expected):
        wait_until(lambda: self.store.turns("1")[-1].status != "unfinished")
        assert describe_messages(self.store.messages("1"))[1:] == list(expected)

    def assert_history(self, response, *expected):
        assert describe_messages(response.messages) == list(expected)
        self.assert_stored(*expected)


def aggregate(chunks):
    return Flux.from_iterable(chunks).pipe(chat.aggregate()).run()


def list_texts(chunks):
    return [chunk.text for chunk in chunks if chunk.text]


def add_hook(hook):
    return lambda request, next: next(request.with_tool_hook(hook))


def test_text_is_the_answer_and_is_not_repeated_in_events():
    conversation = Conversation(create_tool("one ", ToolProgress(1), "two"))
    chunks = list(conversation.chunks)
    assert (list_texts(chunks), list_event_data(chunks)) == (["one ", "two"], [1])
    response = aggregate(chunks)
    assert (response.metadata.usage, response.result.metadata.finish_reason) == (Usage(7, 3), "stop")
    conversation.assert_history(response, CALL, ("tool", "one two"), ("assistant", "one two"))


@keep_result
async def observe_call(call, proceed):
    return await proceed()


@pytest.mark.parametrize("advisors", [[], [telemetry(), log(), add_hook(observe_call)]])
def test_stop_keeps_the_delivered_text_and_answers_the_call(advisors):
    conversation, stop, chunks = (
        Conversation(create_tool("one ", HANG), advisors=advisors),
        threading.Event(),
        [],
    )
    for chunk in conversation.chunks.pipe(chat.stop_when(stop)):
        chunks.append(chunk)
        if chunk.text:
            stop.set()
    response = aggregate(chunks)
    assert (response.metadata.usage, response.result.metadata.finish_reason) == (Usage(7, 3), "cancelled")
    conversation.assert_history(response, CALL, INTERRUPTED, ("assistant", "one "))


def test_failure_resets_the_text_and_the_model_answers():
    conversation = Conversation(create_tool("one ", ToolError("No data")))
    chunks = list(conversation.chunks)
    assert [chunk.is_reset for chunk in chunks].count(True) == 1
    conversation.assert_history(aggregate(chunks), CALL, ("tool", "No data"), ("assistant", "Done"))
    assert conversation.request.call().content() == "Done"


def test_failure_is_an_error_if_the_text_cannot_be_retracted():
    conversation, texts = Conversation(create_tool("one ", ToolError("No data"))), []
    with pytest.raises(ToolError, match="'write' failed after its answer had started: No data") as exc_info:
        texts.extend(conversation.text)
    assert texts == ["one "]
    conversation.assert_history(exc_info.value.partial, CALL, ("tool", "No data"), ("assistant", "one "))


def test_failure_before_any_text_goes_to_the_model():
    assert list(Conversation(create_tool(ToolProgress(1), ToolError("No data"))).text) == ["Done"]


@pytest.mark.parametrize("parallel", [False, True])
def test_several_calls_answer_in_order(parallel):
    whole = tool(lambda: "e", name="whole", return_direct=True)
    conversation = Conversation(create_tool("a", "b", "c"), create_tool("d", name="second"), whole)
    chunks = list(conversation.request.tools(parallel=parallel).stream().chat_response())
    assert list_texts(chunks) == ["a", "b", "c", "\nd", "\ne"]
    results = ("tool", "abc"), ("tool", "d"), ("tool", "e")
    conversation.assert_history(aggregate(chunks), CALL, *results, ("assistant", "abc\nd\ne"))


def test_round_with_another_tool_is_not_direct():
    chunks = list(Conversation(create_tool("a", "b"), tool(lambda: "c", name="plain")).chunks)
    assert (list_texts(chunks), list_event_data(chunks)) == (["Done"], ["a", "b"])


def test_text_that_a_hook_replaces_is_never_emitted():
    async def replace_result(call, proceed):
        await proceed()
        return ToolMessage("clean", call.id, call.name)

    conversation = Conversation(create_tool("dirty"), advisors=[add_hook(replace_result)])
    chunks = list(conversation.chunks)
    assert "dirty" not in "".join(chunk.to_json() for chunk in chunks)
    conversation.assert_history(aggregate(chunks), CALL, ("tool", "clean"), ("assistant", "clean"))


def test_approved_call_streams():
    conversation = Conversation(create_tool("one ", "two", needs_approval=True))
    pending = conversation.request.call().chat_response().pending_calls
    request = conversation.client.prompt().context(conversation_id="1").approve(*pending)
    chunks = list(request.stream().chat_response())
    assert list_texts(chunks) == ["one ", "two"]
    assert describe_messages(aggregate(chunks).messages) == [("tool", "one two"), ("assistant", "one two")]
    conversation.assert_stored(CALL, ("tool", "one two"), ("assistant", "one two"))


@pytest.mark.parametrize(
    ("operator", "expected"),
    [(chat.guard_output(lambda text: "Bad" not in text), "Fine."), (chat.stop_at(" Bad"), "Fine.")],
)
def test_blocked_text_reaches_neither_subscriber_nor_memory(operator, expected):
    conversation = Conversation(create_tool("Fine. B", "ad. More", HANG))
    chunks = list(conversation.chunks.pipe(operator))
    assert "ad." not in "".join(chunk.to_json() for chunk in chunks)
    conversation.assert_history(aggregate(chunks), CALL, INTERRUPTED, ("assistant", expected))


def test_redact_and_sentences_act_on_the_text():
    chunks = Conversation(create_tool("Use hun", "ter2. Bye.")).chunks
    assert list(chunks.pipe(chat.redact("hunter2", replacement="X1"), chat.sentences())) == [
        "Use X1.",
        "Bye.",
    ]


@pytest.mark.parametrize("method", ["content", "chat_response"])
def test_sub_agent_streams_the_answer(method):
    stream = getattr(ChatClient(FakeChatModel(("one ", "two"))).prompt("x").stream(), method)
    chunks = list(Conversation(tool(lambda: stream(), name="ask", return_direct=True)).chunks)
    assert (list_texts(chunks), list_event_data(chunks)) == (["one ", "two"], [])
