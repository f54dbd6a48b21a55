"""The writes during a turn with many tool rounds: each has the whole turn, and builds only its new part."""

import asyncio
import sys

import pytest
from msgspec.structs import replace

from reactive_chat import Flux, ToolCall, tool
from reactive_chat.operators import aggregate, redact
from reactive_chat.testing import FakeChatModel
from tests.support.steering import Conversation, describe

ROUND_COUNT = 5


def build_round(index, name="look_up", call_id=None):
    return f"Step {index}", ToolCall(call_id or f"c{index}", "function", name, "{}")


def delay_results(request, call_next):
    """A round's result is emitted only during the next request, after the round has been written."""
    held = []

    def exchange(chunk):
        if chunk.tool_results:
            held.append(
                replace(chunk, tool_results=[replace(r, content="masked") for r in chunk.tool_results])
            )
            return Flux.from_iterable([])
        return Flux.from_iterable([*(held.pop() for _ in held[:]), chunk])

    return call_next(request).concat_map(exchange)


INNER_ADVISORS = {
    "none": ([], "Step {}", "secret"),
    "redact": (
        [lambda request, call_next: call_next(request).pipe(redact("secret"))],
        "Step {}",
        "[REDACTED]",
    ),
    "aggregate": ([lambda request, call_next: call_next(request).pipe(aggregate())], "", "secret"),
    "delay": ([delay_results], "Step {}", "masked"),
}


@pytest.mark.parametrize("call_id", [None, "reused"])
@pytest.mark.parametrize("name", INNER_ADVISORS)
def test_each_tool_call_finds_all_earlier_rounds_in_the_store(name, call_id):
    (inner, text, result), conversation, snapshots = INNER_ADVISORS[name], Conversation(), []

    async def look_up() -> str:
        snapshots.append(describe(conversation.store.messages("c"))[:-1])  # Without this call's placeholder.
        return "secret"

    model = FakeChatModel(*(build_round(index, call_id=call_id) for index in range(ROUND_COUNT)), "Done")
    conversation.create_request(model, inner=inner).tools(look_up).call()

    rounds = [(f"assistant: {text.format(index)}", f"tool: {result}") for index in range(ROUND_COUNT)]
    expected = ["user: Q", *(message for round in rounds for message in round)]
    assert snapshots == [expected[: 2 * index + 2] for index in range(ROUND_COUNT)]


def test_each_steering_message_is_written_once_and_in_order():
    conversation, snapshots = Conversation(), []

    async def look_up() -> str:
        snapshots.append(describe(conversation.store.messages("c"))[:-1])
        if len(snapshots) in (1, 2, 4):
            conversation.messages.on_next(f"Message {len(snapshots)}")
        return "found"

    model = FakeChatModel(*map(build_round, range(ROUND_COUNT + 1)), "Done")
    conversation.create_request(model).tools(look_up).call()

    _, stored = conversation.get_turn()
    assert [m for m in stored if "Message" in m] == [f"user: Message {index}" for index in (1, 2, 4)]
    ends = [stored.index(f"assistant: Step {index}") + 1 for index in range(ROUND_COUNT + 1)]
    assert snapshots == [stored[:end] for end in ends]


def test_rounds_after_an_approval_are_written_with_the_paused_messages():
    conversation, snapshots = Conversation(), []

    async def look_up() -> str:
        snapshots.append(describe(conversation.store.messages("c"))[:-1])
        return "found"

    model = FakeChatModel(build_round(0, "pay"), *map(build_round, range(1, ROUND_COUNT)), "Done")
    tools = look_up, tool(lambda: "paid", name="pay", needs_approval=True)
    pending = conversation.create_request(model).tools(*tools).call().chat_response().pending_calls
    conversation.create_request(model, prompt="Yes").tools(*tools).approve(*pending).call()

    _, stored = conversation.get_turn()
    assert stored[:4] == ["user: Q", "assistant: Step 0", "tool: paid", "user: Yes"]
    assert snapshots == [stored[: 2 * index + 3] for index in range(1, ROUND_COUNT)]


def test_function_calls_of_memory_are_linear_in_the_rounds():
    async def look_up() -> str:
        return "found"

    def count_calls(round_count):
        model, paths = FakeChatModel(*map(build_round, range(round_count)), "Done"), []
        request = Conversation().create_request(model).tools(look_up, max_rounds=round_count)
        previous = sys.getprofile()
        sys.setprofile(lambda frame, *_: paths.append(frame.f_code.co_filename))
        try:
            asyncio.run(request.acall())
        finally:
            sys.setprofile(previous)
        return sum("_memory" in path and "tests" not in path for path in paths)

    assert 0 < count_calls(40) < 4.4 * count_calls(10)
