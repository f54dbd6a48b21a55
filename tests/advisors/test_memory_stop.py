"""A read or a new turn that immediately follows a stop gets the stopped turn as it was delivered."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pytest
from reactivex import Subject
from reactivex import operators as ops
from reactivex.testing import TestScheduler as VirtualScheduler

from reactive_chat import ChatClient
from reactive_chat.advisors import memory
from reactive_chat.operators import extract_text, map_async, stop_at, stop_when
from reactive_chat.operators._stop_base import StopOperator
from reactive_chat.stores.history.ordering import conversation_queue
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until
from tests.support.steering import NEVER, Conversation, describe


def test_next_turn_waits_for_a_steering_message_that_an_advisor_is_checking():
    conversation, stop, check_result, chunks = Conversation(), Subject(), Future(), []
    is_checking, model = threading.Event(), FakeChatModel(("Partial", NEVER), "Done")

    async def check_message(request, call_next):
        if request.is_steering:
            is_checking.set()
            await asyncio.wrap_future(check_result)
        return call_next(request)

    request = conversation.create_request(model, outer=[check_message])
    request.stream().chat_response().pipe(stop_when(stop)).subscribe(chunks.append)
    wait_until(lambda: chunks)
    conversation.messages.on_next("X")
    assert is_checking.wait(10)
    stop.on_next(None)
    conversation.store.messages("c")
    next_turn = ChatClient(model, advisors=[memory(conversation.store)]).prompt("Next")
    next_turn.context(conversation_id="c").stream().content().subscribe(texts := Subject())
    check_result.set_result(None)
    wait_until(lambda: texts.is_stopped)

    expected = ["user: Q", "assistant: Partial", "user: X", "user: Next", "assistant: Done"]
    assert describe(conversation.store.messages("c")) == expected


def test_chunk_that_precedes_the_signal_is_both_delivered_and_stored(monkeypatch):
    conversation, stop, advance = Conversation(), threading.Event(), StopOperator._advance

    def stop_and_advance(operator, chunk):
        """Another thread's read polls the signal, just after the operator has accepted the chunk."""
        stop.set()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(conversation.store.messages, "c").result()
        return advance(operator, chunk)

    monkeypatch.setattr(StopOperator, "_advance", stop_and_advance)
    chunks = conversation.create_request(FakeChatModel(("Partial", NEVER))).stream().chat_response()
    assert "".join(chunk.text for chunk in chunks.pipe(stop_when(stop))) == "Partial"
    assert describe(conversation.store.messages("c")) == ["user: Q", "assistant: Partial"]


def test_read_between_the_signal_and_the_disposal_stores_no_undelivered_text(monkeypatch):
    conversation, stop, has_chunk, reads = Conversation(), Subject(), threading.Event(), []
    disconnect = StopOperator._disconnect

    async def withhold_chunk(_):
        has_chunk.set()
        await asyncio.sleep(NEVER)

    def read_and_disconnect(operator):
        """No user code runs between the signal and the disconnection, so only a patch can read there."""
        monkeypatch.undo()
        reads.append(describe(conversation.store.messages("c")))
        disconnect(operator)

    chunks = conversation.create_request(FakeChatModel("Undelivered")).stream().chat_response()
    chunks.pipe(map_async(withhold_chunk), stop_when(stop)).subscribe()
    assert has_chunk.wait(10)
    monkeypatch.setattr(StopOperator, "_disconnect", read_and_disconnect)
    stop.on_next(None)
    wait_until(lambda: reads)
    assert reads == [["user: Q"]]


@pytest.mark.parametrize(
    "create_operator", [stop_when, lambda _: stop_at("ne")], ids=["stop_when", "stop_at"]
)
@pytest.mark.parametrize("batch_size", [1, 100])
def test_stop_of_one_subscriber_does_not_truncate_a_shared_turn(create_operator, batch_size):
    conversation, stop, clock = Conversation(), Subject(), VirtualScheduler()
    shared = conversation.create_request(FakeChatModel(("One", 2, " two"))).stream().chat_response().share()
    shared.pipe(create_operator(stop)).subscribe(scheduler=clock)
    shared.buffer_with_count(batch_size).subscribe((chunks := []).extend, scheduler=clock)
    clock.advance_by(1)
    stop.on_next(None)
    clock.advance_by(2)
    assert "".join(chunk.text for chunk in chunks) == "One two"
    assert conversation.get_turn() == ("completed", ["user: Q", "assistant: One two"])


def test_read_after_a_stop_stores_a_buffered_chunk_that_precedes_another_runs_chunk():
    conversation, stop, clock, texts = Conversation(), Subject(), VirtualScheduler(), []
    chunks = conversation.create_request(FakeChatModel(("Partial", NEVER))).stream().chat_response()
    merged = chunks.merge(FakeChatModel((1, "Other", NEVER)).stream("Q"))
    merged.pipe(stop_when(stop), ops.delay(5), extract_text()).subscribe(texts.append, scheduler=clock)
    clock.advance_by(2)
    stop.on_next(None)
    stored = describe(conversation.store.messages("c"))
    clock.advance_by(30)
    assert texts == ["Partial", "Other"]
    assert stored == ["user: Q", "assistant: Partial"]


def test_read_after_two_stops_stores_only_the_text_that_passed_both():
    conversation, clock, texts = Conversation(), VirtualScheduler(), []
    inner_stop, outer_stop = Subject(), Subject()
    chunks = conversation.create_request(FakeChatModel(("One", 3, " two", NEVER))).stream().chat_response()
    stopped = chunks.pipe(stop_when(inner_stop), ops.delay(5), stop_when(outer_stop))
    stopped.pipe(ops.delay(5), extract_text()).subscribe(texts.append, scheduler=clock)
    clock.advance_by(6)
    inner_stop.on_next(None)
    outer_stop.on_next(None)
    stored = describe(conversation.store.messages("c"))
    clock.advance_by(30)
    assert (texts, stored) == (["One"], ["user: Q", "assistant: One"])


def test_read_waits_for_the_write_that_another_thread_is_submitting(monkeypatch):
    conversation, chunks, reads, submit = Conversation(), [], [], conversation_queue.submit

    def read_and_submit(*args, **keywords):
        monkeypatch.undo()
        reads.append(thread.submit(conversation.store.messages, "c"))
        wait(reads, timeout=0.05)  # It must time out.
        return submit(*args, **keywords)

    request = conversation.create_request(FakeChatModel(("Partial", NEVER)))
    subscription = request.stream().chat_response().subscribe(chunks.append)
    wait_until(lambda: chunks)
    monkeypatch.setattr(conversation_queue, "submit", read_and_submit)
    with ThreadPoolExecutor(1) as thread:
        subscription.dispose()
    assert describe(reads[0].result()) == ["user: Q", "assistant: Partial"]


SPLITS = {
    "group_by": lambda chunks, stop: chunks.group_by(lambda chunk: chunk.metadata.run_id).flat_map(stop),
    "window": lambda chunks, stop: chunks.window_with_count(100).concat_map(stop),
    "cache": lambda chunks, stop: chunks.cache().pipe(stop),
    "publish": lambda chunks, stop: chunks.publish(stop),
}


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize(
    ("create_operator", "expected"),
    [(stop_when, "One two END"), (lambda _: stop_at("END"), "One two ")],
    ids=["stop_when", "stop_at"],
)
def test_stop_of_the_only_subscriber_of_a_substream_or_multicast_limits_the_turn(
    name, create_operator, expected
):
    conversation, stop, clock, texts = Conversation(), Subject(), VirtualScheduler(), []
    model = FakeChatModel(("One", " two END", 2, " three"))
    chunks = SPLITS[name](conversation.create_request(model).stream().chat_response(), create_operator(stop))
    chunks.pipe(extract_text()).subscribe(texts.append, scheduler=clock)
    clock.advance_by(1)
    stop.on_next(None)
    clock.advance_by(2)
    assert "".join(texts) == expected
    assert conversation.get_turn() == ("stopped", ["user: Q", f"assistant: {expected}"])


def test_text_that_stop_at_emits_after_it_disconnects_a_multicast_is_stored():
    conversation = Conversation()
    chunks = conversation.create_request(FakeChatModel(("One", " two END"))).stream().chat_response()
    assert "".join(chunks.publish(stop_at("END")).pipe(extract_text())) == "One two "
    assert conversation.get_turn() == ("stopped", ["user: Q", "assistant: One two "])


def test_stop_of_one_subscriber_of_a_window_does_not_truncate_the_turn_for_another():
    conversation, clock, batches = Conversation(), VirtualScheduler(), []

    def subscribe_twice(window):
        window.pipe(stop_at("ne")).subscribe(scheduler=clock)
        window.buffer_with_count(100).subscribe(batches.extend, scheduler=clock)

    chunks = conversation.create_request(FakeChatModel((1, "One", 1, " two"))).stream().chat_response()
    chunks.window_with_count(100).subscribe(subscribe_twice, scheduler=clock)
    clock.advance_by(3)
    assert "".join(chunk.text for chunk in batches) == "One two"
    assert conversation.get_turn() == ("completed", ["user: Q", "assistant: One two"])
