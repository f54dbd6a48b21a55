"""`cached`: concurrent equal requests share one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from reactivex import throw, timer
from reactivex.testing import TestScheduler

from reactive_chat import BudgetExceededError, ChatClient, Meter, ServerError, Usage, advisors, cached
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply


def collect_text(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_waiters_stream_live_and_survive_the_owners_disposal(server, store):
    gate, records = Event(), []
    server.reply(Reply(encode_event("A"), gate, *encode_response("B")))
    client = ChatClient(cached(create_mock_model(server), store), advisors=[advisors.meter(records.append)])
    owner, *waiters = (iter(client.prompt("Hi").stream().chat_response()) for _ in range(3))
    firsts = [next(stream) for stream in (owner, *waiters)]
    assert [(c.text, c.metadata.is_cached) for c in firsts] == [("A", False), ("A", True), ("A", True)]
    assert len({chunk.metadata.request_id for chunk in firsts}) == 3
    owner.close()
    gate.set()
    for chunks in map(list, waiters):
        assert (collect_text(chunks), chunks[-1].metadata.usage) == ("B", Usage(0, 0))
    assert client.prompt("Hi").call().content() == "AB"
    assert ([record.usage for record in records], len(server.requests)) == ([Usage(5, 1)], 1)


def test_request_is_cancelled_when_the_last_subscriber_leaves(server):
    model = cached(create_mock_model(server.reply(Reply(encode_event("A"), HANG))), InProcessStore())
    streams = [iter(model.stream("Hi")) for _ in range(2)]
    assert [next(stream).text for stream in streams] == ["A", "A"]
    for stream in streams:
        stream.close()
    assert server.requests[0].client_disconnected.wait(10)


def test_threads_and_event_loops_send_one_request(server, store):
    model = cached(create_mock_model(server.reply(Reply(0.02, *encode_response("A", "B")))), store)
    calls = [
        lambda: asyncio.run(model.acall("Hi")).text,
        lambda: model.call("Hi").text,
        lambda: collect_text(model.stream("Hi")),
    ]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda call: call(), calls * 8)) == ["AB"] * 24
    assert len(server.requests) == 1


def test_waiter_outlives_the_owners_event_loop(server):
    server.reply(Reply(encode_event("A"), HANG), Reply(*encode_response("Whole")))
    model, chunks, completed = cached(create_mock_model(server), InProcessStore()), [], Event()

    async def read_first_chunk():
        async for _ in model.stream("Hi"):
            await asyncio.to_thread(model.stream("Hi").subscribe, chunks.append, None, completed.set)
            break

    asyncio.run(read_first_chunk())
    assert completed.wait(10)
    assert collect_text(chunks) == "Whole"


def test_blocking_equal_call_inside_a_stream_does_not_deadlock():
    fake = FakeChatModel("One two")

    async def nest_in_loop(model):
        return [model.call("Hi").text async for _ in model.stream("Hi")]

    assert set(asyncio.run(nest_in_loop(cached(fake, InProcessStore())))) == {"One two"}
    model = cached(fake, InProcessStore())
    assert set(model.stream("Hi").map(lambda _: model.call("Hi").text)) == {"One two"}


def run_concurrently(*streams):
    """Return each stream's text and error."""
    clock, outcomes = TestScheduler(), [([], []) for _ in streams]
    for stream, (chunks, errors) in zip(streams, outcomes, strict=True):
        stream.subscribe(chunks.append, errors.append, scheduler=clock)
    clock.advance_by(100.0)
    return [(collect_text(chunks), *errors) for chunks, errors in outcomes]


def test_failure_reaches_each_waiter_and_a_buffered_one_sends_again():
    fake = FakeChatModel(("Par", 1.0, ServerError("Down")), "Whole")
    model = cached(fake, InProcessStore())
    owner, waiter, buffered = run_concurrently(*(model.stream("Hi", buffered=i == 2) for i in range(3)))
    assert (owner[0], waiter[0], buffered) == ("Par", "Par", ("Whole",))
    assert isinstance(waiter[1], ServerError)
    assert waiter[1] is not owner[1]
    assert len(fake.prompts) == 2


class Rejection(Meter):
    def before(self, attempt):
        return timer(1.0).flat_map(lambda _: throw(BudgetExceededError("No balance")))


class TokenLimit(Meter):
    def before(self, attempt):
        return 1


@pytest.mark.parametrize("meter", [Rejection(), TokenLimit()])
def test_waiter_is_not_limited_by_the_owners_meter(meter):
    model = cached(FakeChatModel("One two", delay=1), InProcessStore())
    owner, waiter = run_concurrently(model.stream("Hi", meters=[meter]), model.stream("Hi", buffered=True))
    assert owner[0] != "One two"
    assert waiter == ("One two",)
