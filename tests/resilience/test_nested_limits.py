"""A call nested in a stream that holds the same concurrency limit succeeds or raises; it never deadlocks."""

import asyncio
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from reactivex import operators as ops

from reactive_chat import ChatClient, ConfigurationError, Meter, ToolCall, batch, rate_limited
from reactive_chat import operators as chat
from reactive_chat.resilience import concurrency_limit
from reactive_chat.stores import RedisStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import Reply, wait_until


@pytest.fixture(autouse=True)
def short_deadlock_check_interval(monkeypatch):
    monkeypatch.setattr(concurrency_limit, "TICK_SECONDS", 0.05)


@pytest.fixture(params=["in process", "redis"])
def model(request, server):
    uses_redis = request.param == "redis"
    store = RedisStore(request.getfixturevalue("redis_url"), prefix=uuid.uuid4().hex) if uses_redis else None
    first, *rest = encode_response("a", "b", "c")
    return rate_limited(
        create_mock_model(server.reply(Reply(first, rest[0], 0.1, *rest[1:]))), concurrency=1, store=store
    )


def stream_text(model):
    return ChatClient(model).prompt("Hi").stream().content()


def call_in_for_loop(model):
    for _ in stream_text(model):
        model.call("Hi")


def call_in_operator(model):
    stream_text(model).pipe(ops.map(lambda _: model.call("Hi"))).run()


def call_in_callback(model):
    errors = []
    stream_text(model).subscribe(lambda _: model.call("Hi"), errors.append)
    wait_until(lambda: errors, 30)
    raise errors[0]


def call_on_same_event_loop(model):
    async def read_stream():
        async for _ in stream_text(model):
            model.call("Hi")

    asyncio.run(read_stream())


def call_on_new_event_loop(model):
    for _ in stream_text(model):
        asyncio.run(model.acall("Hi"))


def call_between_batch_rows(model):
    for _ in batch(range(9), lambda _: stream_text(model)):
        model.call("Hi")


@pytest.mark.parametrize(
    "make_nested_call",
    [
        call_in_for_loop,
        call_in_operator,
        call_in_callback,
        call_on_same_event_loop,
        call_on_new_event_loop,
        call_between_batch_rows,
    ],
)
def test_nested_blocking_call_raises_and_the_limit_remains_usable(model, make_nested_call):
    with pytest.raises(ConfigurationError, match="concurrency=1"):
        make_nested_call(model)
    assert model.call("Hi").text == "abc"


def test_nested_call_on_another_thread_raises_after_the_detection_timeout(model, monkeypatch):
    monkeypatch.setattr(concurrency_limit, "_OTHER_THREAD_TICKS", 6)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ConfigurationError, match="Deadlock"):
        for _ in stream_text(model):
            pool.submit(model.call, "Hi").result(30)


def test_nested_calls_on_all_threads_do_not_deadlock():
    model, barrier = rate_limited(FakeChatModel("a b"), concurrency=2), threading.Barrier(2)

    def make_nested_call():
        for _ in stream_text(model):
            barrier.wait(30)
            return model.call("Hi")

    with ThreadPoolExecutor(2) as pool:
        errors = [
            future.exception(30) for future in [pool.submit(make_nested_call), pool.submit(make_nested_call)]
        ]
    assert ConfigurationError in map(type, errors)


def test_nested_awaited_call_succeeds(model):
    async def append_response(text):
        return text + (await model.acall("Hi")).text

    async def read_stream():
        return [await append_response(text) async for text in stream_text(model)]

    expected, received = ["aabc", "babc", "cabc"], []

    async def on_next(text):
        received.append(await append_response(text))

    assert asyncio.run(asyncio.wait_for(read_stream(), 30)) == expected
    assert list(stream_text(model).pipe(chat.map_async(append_response, concurrency=1))) == expected
    stream_text(model).subscribe(on_next)
    wait_until(lambda: received == expected, 30)


def test_stream_is_prefetched_only_while_a_request_waits_for_its_permit():
    ended_prompts = []

    class RecordingMeter(Meter):
        def after(self, attempt, ending):
            ended_prompts.append(attempt.prompt.messages[0].text)

    async def read_stream():
        model = rate_limited(FakeChatModel("word " * 50), concurrency=1)
        stream = aiter(model.stream("outer", meters=[RecordingMeter()]))
        first = await anext(stream)
        await asyncio.sleep(0.1)
        assert ended_prompts == []
        await model.acall("inner", meters=[RecordingMeter()])
        assert ended_prompts == ["outer", "inner"]
        return first.text + "".join([chunk.text async for chunk in stream])

    assert asyncio.run(asyncio.wait_for(read_stream(), 30)) == "word " * 50


def test_slow_consumer_or_free_permit_is_not_reported_as_a_deadlock(model):
    with ThreadPoolExecutor(1) as pool:
        stream = iter(stream_text(model))
        next(stream)
        pending_call = pool.submit(model.call, "Hi")
        time.sleep(0.5)
        assert not pending_call.done()
        assert list(stream) == ["b", "c"] and pending_call.result(30).text == "abc"
    two_permit_model = rate_limited(FakeChatModel("a", (0.5, "b")), concurrency=2)
    assert [two_permit_model.call("Hi").text for _ in stream_text(two_permit_model)] == ["b"]


def test_a_tool_may_call_the_model_that_called_it():
    fake = FakeChatModel(ToolCall("c1", "function", "ask_model"), "inner", "outer")
    model = rate_limited(fake, concurrency=1)

    def ask_model() -> str:
        return model.call("Hi").text

    assert list(ChatClient(model, tools=[ask_model]).prompt("Hi").stream().content()) == ["outer"]
    assert fake.prompts[-1].messages[-1].text == "inner"
