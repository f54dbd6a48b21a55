"""`Flux.create` and its sink."""

import asyncio
import itertools
import threading

import pytest
import reactivex
from reactivex.disposable import Disposable
from reactivex.testing import TestScheduler

from reactive_chat import ConfigurationError, Flux
from tests.support.server import wait_until


def create_counter(style, produced):
    """An endless source that obeys demand, and appends each item to `produced`."""

    def emit_next(sink):
        produced.append(len(produced))
        sink.on_next(produced[-1])

    def produce_with_callback(sink):
        while sink.has_demand:
            emit_next(sink)
        sink.on_demand(lambda: produce_with_callback(sink))

    async def produce_async(sink):
        while True:
            await sink.wait_for_demand()
            emit_next(sink)

    def produce_on_thread(sink):
        def run_loop():
            is_ready = threading.Semaphore(0)
            sink.on_dispose(is_ready.release)
            while not sink.is_disposed:
                emit_next(sink)
                sink.on_demand(is_ready.release)
                is_ready.acquire()

        threading.Thread(target=run_loop, daemon=True).start()

    producers = {"callback": produce_with_callback, "async": produce_async, "thread": produce_on_thread}
    return Flux.create(producers[style])


parametrize_styles = pytest.mark.parametrize("style", ["callback", "async", "thread"])


@parametrize_styles
def test_producer_is_paused_by_a_slow_consumer(style):
    produced = []
    for index, item in enumerate(itertools.islice(create_counter(style, produced), 2000)):
        assert item == index
        assert len(produced) <= index + (2 if index < 30 else 35)


@parametrize_styles
def test_take_ends_an_endless_producer(style):
    produced, results = [], []
    create_counter(style, produced).take(3).to_list().subscribe(results.append)
    wait_until(lambda: results)
    assert (results, len(produced) <= 4) == ([[0, 1, 2]], True)


def test_async_producer_that_never_waits_can_be_disposed():
    async def take_items():
        return await create_counter("async", []).take(100).count()

    assert asyncio.run(take_items()) == 100


@pytest.mark.parametrize("is_async", [False, True])
def test_producer_error_follows_the_queued_items(is_async):
    def produce(sink):
        sink.on_next("a")
        sink.on_next("b")
        raise ZeroDivisionError

    async def produce_async(sink):
        produce(sink)

    received = []
    with pytest.raises(ZeroDivisionError):
        received.extend(Flux.create(produce_async if is_async else produce))
    assert received == ["a", "b"]


@pytest.mark.parametrize("ending", ["completion", "error", "disposal"])
def test_cleanup_runs_once_and_later_signals_are_ignored(ending):
    sinks, cleanups, signals = [], [], []

    def produce(sink):
        sinks.append(sink)
        sink.on_dispose(lambda: cleanups.append("callback"))
        return Disposable(lambda: cleanups.append("returned"))

    subscription = Flux.create(produce).subscribe(
        signals.append, lambda _: signals.append("error"), lambda: signals.append("completion")
    )
    (sink,) = sinks
    {
        "completion": sink.on_completed,
        "error": lambda: sink.on_error(ValueError()),
        "disposal": subscription.dispose,
    }[ending]()
    sink.on_next("late")
    sink.on_completed()
    subscription.dispose()
    assert signals == [ending] * (ending != "disposal")
    assert (cleanups, sink.is_disposed, sink.has_demand) == (["callback", "returned"], True, False)


def test_timers_use_the_subscribers_clock():
    clock = TestScheduler()
    flux = Flux.create(lambda sink: sink.scheduler.schedule_relative(50, lambda *_: sink.on_next("a")))
    assert [(message.time, message.value.value) for message in clock.start(lambda: flux).messages] == [
        (250, "a")
    ]


def test_producer_must_be_callable():
    with pytest.raises(ConfigurationError, match="producer must be callable, got list"):
        Flux.create([])


def test_on_demand_does_not_grow_the_stack():
    def produce(sink):
        sink.on_next("a")
        sink.on_demand(lambda: produce(sink))

    assert Flux.create(produce).take(5000).count().run() == 5000


def test_handler_error_reaches_a_downstream_catch():
    failing = Flux.create(lambda sink: sink.subscribe_to(reactivex.of(1), lambda _: 1 / 0))
    assert list(failing.catch(reactivex.of("caught"))) == ["caught"]


def test_failing_cleanup_is_logged_and_the_others_still_run(caplog):
    cleanups = []

    def produce(sink):
        sink.on_dispose(lambda: 1 / 0)
        sink.on_completed()
        return lambda: cleanups.append("returned")

    assert (list(Flux.create(produce)), cleanups) == ([], ["returned"])
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_item_is_delivered_while_its_producer_blocks_after_sleep_zero():
    async def produce(sink):
        sink.on_next("started")
        await asyncio.sleep(0)
        sink.on_next(is_delivered.wait(10))

    is_delivered = threading.Event()
    assert list(Flux.create(produce).do_action(lambda _: is_delivered.set())) == ["started", True]
