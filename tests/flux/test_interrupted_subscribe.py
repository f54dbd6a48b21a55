"""Ctrl-C while a stream is being subscribed to, when the caller has nothing to dispose yet."""

import asyncio
import inspect
import itertools
import sys
import weakref
from uuid import uuid4

import pytest
import reactivex
from reactivex import operators as ops

from reactive_chat import ChatClient, Flux, hedge, rate_limited
from reactive_chat.advisors import memory
from reactive_chat.flux.runtime.event_loops import get_background_loop
from reactive_chat.flux.runtime.shutdown import pending_work
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply, wait_until

CONSUMERS = {"subscribe": lambda flux: flux.subscribe(), "for": list, "run": lambda flux: flux.run()}


@pytest.fixture
def model(server):
    hanging, complete = Reply(encode_event("a"), HANG), Reply(encode_response("a"))
    return create_mock_model(server.reply(lambda request: hanging if b"hang" in request.body else complete))


@pytest.fixture(autouse=True)
def discard_leaked_work():
    """After a failure, it would block the interpreter's exit."""
    earlier_work = set(pending_work)
    yield
    for token in pending_work.keys() - earlier_work:
        pending_work.pop(token, None)


def count_request_tasks():
    async def count_tasks():
        await asyncio.sleep(0)
        return sum("_perform" in task.get_coro().__qualname__ for task in asyncio.all_tasks())

    return asyncio.run_coroutine_threadsafe(count_tasks(), get_background_loop()).result()


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("phase", ["subscription", "emission"])
def test_request_that_has_started_is_closed(server, model, consumer, phase):
    def interrupt(_):
        wait_until(lambda: server.requests)
        raise KeyboardInterrupt

    limited = rate_limited(create_mock_model(server), concurrency=1)
    other = (
        reactivex.defer(interrupt) if phase == "subscription" else reactivex.of(1).pipe(ops.map(interrupt))
    )
    with pytest.raises(KeyboardInterrupt):
        CONSUMERS[consumer](Flux.wrap(reactivex.merge(limited.stream("hang"), other)))
    wait_until(server.requests[0].client_disconnected.is_set)
    assert limited.call("Hi").text == "a"


STREAMS = {
    "model": lambda model: model.stream("hang"),
    "hedge": lambda model: hedge(model, model, after=0).stream("hang"),
    "rate_limited": lambda model: rate_limited(model, concurrency=1).stream("hang"),
    "memory": lambda model: (
        ChatClient(model, advisors=[memory()])
        .prompt("hang")
        .context(conversation_id=uuid4())
        .stream()
        .content()
    ),
}


def subscribe_with_interrupt(flux, call_index):
    """Return the disposed subscription, or None if it was interrupted at the given function call.

    Python runs a signal handler when a function starts, so the trace function raises there.
    """

    def interrupt(frame, *_):
        is_ours = frame.f_globals["__name__"].startswith("reactive_chat.")
        # Python ignores an exception while it finalizes a generator.
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == call_index:
            raise KeyboardInterrupt

    calls, previous_trace = itertools.count(), sys.gettrace()
    try:
        sys.settrace(interrupt)
        subscription = flux.subscribe()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(previous_trace)
    subscription.dispose()
    return subscription


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", STREAMS)
def test_interrupt_at_any_function_call_leaves_no_request(model, name):
    model.call("Hi")
    wait_until(lambda: not count_request_tasks())
    earlier_work = set(pending_work)
    for call_index in itertools.count():
        subscription = subscribe_with_interrupt(STREAMS[name](model), call_index)
        wait_until(lambda: not count_request_tasks() and earlier_work.issuperset(pending_work), 30)
        if subscription:
            break
    assert call_index > 10


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_interrupt_at_any_function_call_returns_the_permit(model):
    limited = rate_limited(model, concurrency=1)
    for call_index in itertools.count():
        subscription = subscribe_with_interrupt(limited.stream("hang"), call_index)
        assert asyncio.run(asyncio.wait_for(limited.acall("Hi"), 30)).text == "a"
        if subscription:
            break
    assert call_index > 10


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_interrupt_after_any_builtin_call_in_the_queue_leaves_the_conversation_usable(model):
    """Python also runs a signal handler when a builtin function returns."""

    def interrupt(frame, event, function):
        is_in_queue = frame.f_globals["__name__"] == "reactive_chat.stores.history.ordering"
        # Python 3.15 runs no signal handler between `__enter__` and the body of a `with` statement.
        is_eligible = event == "c_return" and is_in_queue and function.__name__ != "__enter__"
        if is_eligible and next(calls) == 0:
            raise KeyboardInterrupt

    client = ChatClient(model, advisors=[memory()])
    for call_index in itertools.count():
        calls, conversation_id = itertools.count(-call_index), uuid4()
        flux = client.prompt("Hi").context(conversation_id=conversation_id).stream().content()
        try:
            sys.setprofile(interrupt)
            subscription = flux.subscribe()
        except KeyboardInterrupt:
            subscription = None
        finally:
            sys.setprofile(None)
        answer = client.prompt("Hi").context(conversation_id=conversation_id).acall()
        assert asyncio.run(asyncio.wait_for(answer, 30)).content() == "a"
        if subscription:
            break
    assert call_index > 5


def test_completed_inner_subscriptions_are_not_retained():
    class Marker:
        def __call__(self, value):
            return value

    def create_inner(_):
        markers.add(marker := Marker())
        return Flux.wrap(reactivex.of(1)).map(marker)

    markers, counts = weakref.WeakSet(), []
    source = reactivex.concat_with_iterable(map(create_inner, range(3000)))
    Flux.wrap(source).subscribe(lambda _: counts.append(len(markers)))
    assert len(counts) == 3000 and max(counts) < 1500
