"""Pipelines with several runs or several subscribers, which a stack of the tables cannot express."""

import asyncio
import operator

import pytest
import reactivex
from reactivex import operators as ops
from reactivex.subject import Subject

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatResponse,
    ConfigurationError,
    Generation,
    OverloadedError,
    ToolCall,
    batch,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.advisors import memory
from reactive_chat.testing import FakeChatModel

STALLED_ANSWER = ("one", " STOP", 3600, " late")
TAKE_TWO = chat.extract_text(), ops.take(2)


def create_summary(_):
    return FakeChatModel("summary", delay=0.001).stream("Summarize")


@pytest.mark.parametrize(
    "operators",
    [
        (chat.stop_at("END"), chat.aggregate(), ops.flat_map(create_summary)),
        (chat.stop_at("END"), ops.delay(0.01)),
        (chat.stop_at("END"), ops.ignore_elements()),
        (*TAKE_TWO, ops.reduce(operator.add), ops.flat_map(create_summary)),
        (chat.extract_text(), ops.take_while(lambda text: text != "END"), ops.to_list()),
    ],
)
def test_text_that_a_later_operator_consumes_is_stored(operators):
    advisor = memory()
    client = ChatClient(FakeChatModel(("One. ", "Two. ", "END", " three")), advisors=[advisor])
    list(client.prompt("Hi").context(conversation_id="a").stream().chat_response().pipe(*operators))
    assert [message.text for message in advisor.store.messages("a")] == ["Hi", "One. Two. "]


def test_next_turn_sees_a_turn_that_take_ended():
    model = FakeChatModel(("One. ", "Two. ", "Three."), "Next")
    request = ChatClient(model, advisors=[memory()]).prompt().context(conversation_id="a")
    list(request.user("Hi").stream().content().take(2) + request.user("More").stream().content())
    assert [message.text for message in model.prompts[1].messages] == ["Hi", "One. Two. ", "More"]


@pytest.mark.parametrize("read_count", range(1, 7))
def test_stalled_subscriber_does_not_block_a_later_one(read_count):
    def look_up() -> str:
        return "found"

    async def read_with_two_subscribers():
        model = FakeChatModel(("Wait. ", ToolCall("1", "function", "look_up", "{}")), "Done", delay=0.001)
        request = ChatClient(model, tools=[look_up], advisors=[memory()]).prompt("Hi")
        replayed = request.context(conversation_id="a").stream().chat_response().pipe(ops.replay())
        replayed.connect()
        stalled = aiter(replayed)
        for _ in range(read_count):
            await anext(stalled)
        await asyncio.sleep(0.02)
        return "".join([chunk.text async for chunk in replayed])

    assert asyncio.run(asyncio.wait_for(read_with_two_subscribers(), 30)) == "Wait. Done"


async def request_draft_first(request, next):
    await next(request)
    return next(request)


def create_moderation(chunk):
    return create_summary(chunk).last().map(lambda _: chunk)


@pytest.mark.parametrize("stop_operator", ["stop_at", "stop_when"])
@pytest.mark.parametrize(
    "create_stream",
    [
        lambda: FakeChatModel(STALLED_ANSWER).stream("Hi").pipe(chat.map_async(create_moderation)),
        lambda: FakeChatModel(OverloadedError, STALLED_ANSWER).stream("Hi").retry(2),
        lambda: create_summary(None).last().flat_map(lambda _: FakeChatModel(STALLED_ANSWER).stream("Hi")),
        lambda: (
            ChatClient(FakeChatModel("draft", STALLED_ANSWER), advisors=[request_draft_first])
            .prompt("Hi")
            .stream()
            .chat_response()
        ),
    ],
    ids=["map_async", "retry", "flat_map", "advisor"],
)
def test_stop_operators_ignore_runs_whose_chunks_were_consumed_upstream(create_stream, stop_operator):
    signal = Subject()
    stopped = create_stream().pipe(
        chat.stop_at("STOP") if stop_operator == "stop_at" else chat.stop_when(signal)
    )
    response = (
        stopped.do_action(lambda chunk: "STOP" in chunk.text and signal.on_next(1))
        .pipe(chat.aggregate())
        .run()
    )
    assert response.text == {"stop_at": "one ", "stop_when": "one STOP"}[stop_operator]


def create_text(prompt):
    return ChatClient(FakeChatModel("one two three")).prompt(prompt).stream().content()


@pytest.mark.parametrize(
    "last_operator",
    [ops.retry(2), ops.map(str.lower), ops.timeout(3600), ops.catch(lambda *_: reactivex.empty())],
)
def test_text_is_joined_through_a_plain_observable(last_operator):
    (row,) = batch(["Hi"], lambda item: reactivex.just(item).pipe(ops.flat_map(create_text), last_operator))
    assert (row.value, row.error) == ("one two three", None)


def test_empty_text_row_does_not_stop_a_checkpointed_batch(tmp_path):
    def create_row(item):
        return chat.extract_text()(reactivex.just(item).pipe(ops.filter(bool), ops.flat_map(create_summary)))

    assert [row.value for row in batch(["", "Hi"], create_row, checkpoint=tmp_path / "rows")] == [
        "",
        "summary",
    ]


@pytest.mark.parametrize("history", ["paused by run=False", "rebuilt without properties"])
def test_masked_arguments_never_reach_a_tool(history):
    received_keys = []

    @tool(needs_approval=True)
    def use_key(key: str) -> str:
        received_keys.append(key)
        return "used"

    model = FakeChatModel(ToolCall("masked_1", "function", "use_key", '{"key": "hunter2"}'), "Done")
    request = ChatClient(model, tools=[use_key]).prompt("Use it")
    chunks = request.tools(run=history != "paused by run=False").stream().chat_response()
    paused = chunks.pipe(chat.redact("hunter2"), chat.aggregate()).run()
    if history == "paused by run=False":
        request.messages(paused.messages).approve(*paused.pending_calls).call()
        assert received_keys == ["hunter2"]
    else:
        with pytest.raises(ConfigurationError, match="arguments are masked"):
            request.messages(AssistantMessage(paused.pending_calls)).approve(*paused.pending_calls).call()
        assert received_keys == []


def test_stop_at_emits_withheld_text_before_a_hand_made_empty_chunk():
    chunks = reactivex.of(ChatResponse([Generation(AssistantMessage("one ST"))]), ChatResponse())
    assert [(chunk.text, chunk.is_terminal) for chunk in chat.stop_at("STOP")(chunks)] == [
        ("one ", False),
        ("ST", False),
        ("", True),
    ]
