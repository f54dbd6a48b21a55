"""A turn waits for a stopped turn's pending work, unless that work could be waiting for it."""

import threading
from concurrent.futures import Future

import pytest
from reactivex.operators import delay

from reactive_chat import ChatClient, Flux, UserMessage
from reactive_chat.advisors import memory
from reactive_chat.advisors._memory.tool_log import delay_next_turn, run_after_unfinished_calls
from reactive_chat.flux.context import EMPTY_CONTEXT
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until
from tests.support.steering import NEVER, Conversation, describe


@pytest.mark.parametrize("style", ["await", "blocking", "blocking after await", "operator", "side request"])
def test_advisor_of_a_stopped_turns_steering_message_can_start_a_turn_in_the_conversation(style):
    conversation, chunks, subscriptions = Conversation(), [], []
    client = ChatClient(FakeChatModel("Allowed"), advisors=[memory(conversation.store)])
    check = client.prompt("Check").context(conversation_id="c")

    def stop_turn(request, call_next):
        if request.is_steering:
            subscriptions[0].dispose()
        return call_next(request)

    async def pass_request(request, call_next):
        return call_next(request)

    async def await_check(request, call_next):
        if request.is_steering:
            await check.acall()
        return call_next(request)

    def block_on_check(request, call_next):
        if request.is_steering:
            check.call()
        return call_next(request)

    def chain_check(request, call_next):
        checks = Flux.just(0).pipe(delay(0.001)).flat_map(lambda _: check.stream().content()).take_last(1)
        return checks.flat_map(lambda _: call_next(request)) if request.is_steering else call_next(request)

    async def send_side_request(request, call_next):
        if request.is_steering:
            await call_next(request.with_messages([UserMessage("Check")]))
        return call_next(request)

    advisors = {
        "await": [await_check],
        "blocking": [block_on_check],
        "blocking after await": [pass_request, block_on_check],
        "operator": [chain_check],
        "side request": [send_side_request],
    }[style]
    model = FakeChatModel(("Partial", NEVER), "Allowed")
    request = conversation.create_request(model, outer=[stop_turn, *advisors])
    subscriptions.append(request.stream().content().subscribe(chunks.append))
    wait_until(lambda: chunks)
    threading.Thread(target=conversation.messages.on_next, args=["X"], daemon=True).start()
    wait_until(lambda: len(conversation.store.turns("c")) == 2)

    expected = ["user: Check", "assistant: Allowed", "user: Q", "assistant: Partial", "user: X"]
    assert describe(conversation.store.messages("c")) == expected


def test_turn_that_starts_as_the_awaited_work_ends_does_not_wait_for_it_again(caplog):
    """The work is done but still registered. No user code runs in that interval, so this calls internals."""
    work, starts = Future(), []
    work.add_done_callback(lambda _: run_after_unfinished_calls("c", EMPTY_CONTEXT, lambda: starts.append(1)))
    delay_next_turn("c", work)
    work.set_result(None)
    assert (starts, caplog.text) == ([1], "")
