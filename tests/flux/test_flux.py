"""Flux scheduling, backpressure, disposal and multicasting."""

import asyncio
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import Future
from contextvars import ContextVar, copy_context

import pytest
import reactivex as rx
from reactivex import operators as ops
from reactivex.scheduler import NewThreadScheduler, TimeoutScheduler
from reactivex.subject import Subject
from reactivex.testing import ReactiveTest, TestScheduler

from reactive_chat import ChatError, Flux, Status, TruncatedStreamError
from reactive_chat import operators as chat
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, wait_until

WORDS = list("abcdef")
current_user = ContextVar("current_user", default="anonymous")


def stream_chunks(server, *steps):
    return create_mock_model(server.reply(Reply(*(steps or encode_response(*WORDS)))), retries=0).stream("Hi")


def stream_text(server, *steps):
    return stream_chunks(server, *steps).pipe(chat.extract_text())


def run_in_thread(function):
    """Run `function` on a daemon thread and return its Future, so that a deadlock fails with a timeout."""
    future = Future()

    def run_function():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run_function], daemon=True).start()
    return future


async def wait_until_async(condition):
    await asyncio.to_thread(wait_until, condition)


def consume_with_for(flux, on_item):
    for item in flux:
        on_item(item)


def consume_with_run(flux, on_item):
    flux.do_action(on_item).run()


def consume_with_subscribe(flux, on_item, **options):
    completion = Future()
    flux.subscribe(on_item, completion.set_exception, lambda: completion.set_result(None), **options)
    completion.result(30)


async def consume_with_async_for(flux, on_item):
    async for item in flux:
        on_item(item)


async def consume_with_await(flux, on_item):
    await flux.do_action(on_item)


async def consume_with_subscribe_in_loop(flux, on_item):
    completion = Future()
    flux.subscribe(on_item, completion.set_exception, lambda: completion.set_result(None))
    await asyncio.wrap_future(completion)


def run_consumer(consumer, flux, on_item):
    if coroutine := consumer(flux, on_item):
        asyncio.run(asyncio.wait_for(coroutine, 30))


CONSUMERS = [
    consume_with_for,
    consume_with_run,
    consume_with_subscribe,
    consume_with_async_for,
    consume_with_await,
    consume_with_subscribe_in_loop,
]
parametrize_consumers = pytest.mark.parametrize("consumer", CONSUMERS)


def collect_items(flux, consumer=consume_with_for):
    received = []
    run_consumer(consumer, flux, received.append)
    return received


def get_logged_errors(caplog):
    return [record.exc_info and record.exc_info[1] for record in caplog.records]


class TestScheduling:
    def test_only_subscribing_sends_a_request(self, server):
        flux = stream_text(server).map(str.upper)
        repr(flux), iter(flux), aiter(flux), flux.publish()
        time.sleep(0.05)
        assert not server.requests
        assert (flux.run(), flux.run(), len(server.requests)) == ("F", "F", 2)

    @parametrize_consumers
    def test_operators_and_timers_use_the_subscribers_thread_and_context(self, server, consumer):
        observations = set()

        def record_context(_):
            observations.add((threading.current_thread(), current_user.get()))

        flux = stream_text(server).do_action(record_context).delay(0.005).do_action(record_context)
        context = copy_context()
        context.run(current_user.set, "alice")
        assert context.run(collect_items, flux, consumer) == WORDS
        assert {user for _, user in observations} == {"alice"}
        threads = {thread for thread, _ in observations}
        if consumer is consume_with_subscribe:
            assert {thread.name for thread in threads} == {"reactive_chat-worker"}
        else:
            assert threads == {threading.current_thread()}

    @parametrize_consumers
    def test_each_subscription_has_an_isolated_context(self, server, consumer):
        def swap_user(text):
            previous_user = current_user.get()
            current_user.set(text)
            return previous_user

        context = copy_context()
        assert context.run(collect_items, stream_text(server).map(swap_user), consumer) == [
            "anonymous",
            *WORDS[:-1],
        ]
        assert context.run(current_user.get) == "anonymous"

    @parametrize_consumers
    def test_callbacks_of_merged_sources_are_serialized(self, server, consumer):
        lock, overlaps = threading.Lock(), []

        def detect_overlap(_):
            overlaps.append(not lock.acquire(False))
            time.sleep(0.0005)
            lock.release()

        flux = Flux.wrap(rx.merge(*[stream_text(server).do_action(detect_overlap)] * 5))
        assert sorted(collect_items(flux, consumer)) == sorted(WORDS * 5)
        assert not any(overlaps)

    @parametrize_consumers
    @pytest.mark.parametrize(
        "apply_scheduler",
        [
            lambda flux: flux.pipe(ops.subscribe_on(NewThreadScheduler())),
            lambda flux: flux.pipe(ops.observe_on(NewThreadScheduler())),
            lambda flux: flux.pipe(ops.delay(0.002, TimeoutScheduler())),
        ],
        ids=["subscribe_on", "observe_on", "delay"],
    )
    def test_operators_with_their_own_scheduler(self, server, consumer, apply_scheduler):
        assert collect_items(apply_scheduler(stream_text(server)), consumer) == WORDS

    def test_external_scheduler_in_a_running_loop_selects_the_thread_pool(self, server):
        async def main():
            flux = stream_text(server)
            consume_with_subscribe(flux, len, scheduler=NewThreadScheduler())
            return rx.zip(flux, flux).run(), await rx.zip(flux, flux)

        assert run_in_thread(lambda: asyncio.run(main())).result(30) == (("f", "f"), ("f", "f"))

    @parametrize_consumers
    def test_flat_map_emits_pending_items_before_an_error(self, server, consumer):
        received = []
        with pytest.raises(TruncatedStreamError):
            run_consumer(
                consumer,
                stream_text(server, b"".join(map(encode_event, WORDS)), TRUNCATE).flat_map(rx.just),
                received.append,
            )
        assert received == WORDS

    @pytest.mark.parametrize(
        "inner_consumer", [consume_with_for, consume_with_run, consume_with_async_for, consume_with_await]
    )
    def test_blocking_inside_a_plain_observable_callback(self, server, inner_consumer):
        flux, received = stream_text(server).flat_map(rx.just), []
        run_in_thread(
            lambda: rx.of(1).subscribe(lambda _: received.extend(collect_items(flux, inner_consumer)))
        ).result(30)
        assert received == WORDS

    @parametrize_consumers
    def test_blocking_inside_another_streams_callback(self, server, consumer):
        flux = stream_text(server).flat_map(rx.just)
        nested = flux.take(2).map(lambda text: text + "".join(flux))
        assert run_in_thread(lambda: collect_items(nested, consumer)).result(30) == ["aabcdef", "babcdef"]

    def test_iterator_can_be_resumed_inside_a_callback(self, server):
        def main():
            items = iter(stream_text(server).flat_map(rx.just))
            received = [next(items)]
            rx.of(1).subscribe(lambda _: received.extend(items))
            return received

        assert run_in_thread(main).result(30) == WORDS

    def test_blocked_callback_does_not_starve_or_inflate_the_thread_pool(self, server):
        flux, release, completions, threads = stream_text(server), threading.Event(), [], set()
        flux.take(1).subscribe(lambda _: release.wait())
        for _ in range(200):
            flux.subscribe(
                lambda _: threads.add(threading.get_ident()),
                completions.append,
                lambda: completions.append(1),
            )
        try:
            wait_until(lambda: len(completions) == 200, 30)
        finally:
            release.set()
        assert completions == [1] * 200
        assert len(threads) < 20

    def test_ended_subscription_releases_its_callbacks_without_garbage_collection(self):
        def on_next(_):
            pass

        reference = weakref.ref(on_next)
        gc.disable()
        try:
            Flux.just(1).subscribe(on_next)
            del on_next
            wait_until(lambda: reference() is None)
        finally:
            gc.enable()

    def test_thread_pool_grows_with_concurrently_blocked_callbacks(self, server):
        flux, barrier, arrival_indexes = stream_text(server).take(1), threading.Barrier(12), []
        for _ in range(12):
            flux.subscribe(lambda _: arrival_indexes.append(barrier.wait(30)))
        wait_until(lambda: len(arrival_indexes) == 12)


class TestBackpressure:
    @staticmethod
    def stream_infinite_text(server):
        return stream_text(server, (encode_event(f"{n} " + "x" * 8000) for n in itertools.count()))

    @staticmethod
    def wait_until_server_blocks(server):
        bytes_sent = -1
        while bytes_sent != (bytes_sent := sum(request.bytes_sent for request in server.requests)):
            assert bytes_sent < 40e6, "the client kept reading the socket despite backpressure"
            time.sleep(0.1)

    @pytest.mark.parametrize(
        "transform",
        [
            lambda flux: flux.map(str).filter(bool).flat_map(rx.just),
            lambda flux: Flux.wrap(rx.merge(rx.defer(lambda _: flux), rx.never())),
            lambda flux: flux.share(),
        ],
        ids=["operators", "wrap", "share"],
    )
    @pytest.mark.parametrize("mode", ["for", "async for", "blocked callback", "async callback"])
    def test_slow_consumer_pauses_socket_reads_without_dropping_items(self, server, transform, mode):
        flux, received = transform(self.stream_infinite_text(server)).take(1500), []

        def record_item(text):
            received.append(int(text.partition(" ")[0]))
            if len(received) == 1:
                self.wait_until_server_blocks(server)

        async def record_item_async(text):
            record_item(text) if received else await asyncio.to_thread(record_item, text)

        async def iterate_async():
            async for text in flux:
                await record_item_async(text)

        {
            "for": lambda: consume_with_for(flux, record_item),
            "async for": lambda: asyncio.run(iterate_async()),
            "blocked callback": lambda: consume_with_subscribe(flux, record_item),
            "async callback": lambda: consume_with_subscribe(flux, record_item_async),
        }[mode]()
        assert received == list(range(1500))
        assert server.requests[0].client_disconnected.wait(30)


class TestDisposal:
    @pytest.mark.parametrize("reply", [Reply(HANG, status=None), Reply(HANG), Reply(encode_event("a"), HANG)])
    @pytest.mark.parametrize("mode", ["dispose", "dispose in loop", "cancel await", "cancel async for"])
    def test_disposal_closes_an_idle_connection(self, server, caplog, reply, mode):
        endings = []
        flux = create_mock_model(server.reply(reply)).stream("Hi").pipe(chat.on_end(endings.append))

        async def main():
            if mode.startswith("cancel"):
                stop = asyncio.create_task(
                    (consume_with_await if "await" in mode else consume_with_async_for)(flux, id)
                ).cancel
            else:
                stop = (
                    flux.subscribe() if "loop" in mode else await asyncio.to_thread(flux.subscribe)
                ).dispose
            await wait_until_async(lambda: server.requests)
            await asyncio.sleep(0.02)
            stop(), stop()
            await wait_until_async(lambda: server.requests[0].client_disconnected.is_set() and endings)

        asyncio.run(main())
        assert [ending.status for ending in endings] == [Status.CANCELLED]
        assert (len(server.requests), get_logged_errors(caplog)) == (1, [])

    def test_break_closes_the_connection(self, server):
        for _ in stream_text(server, encode_event("a"), HANG):
            break
        assert server.requests[0].client_disconnected.wait(30)

    @pytest.mark.parametrize("mode", ["break", "aclose", "take"])
    def test_exiting_async_for_closes_the_connection(self, server, mode):
        async def main():
            flux = stream_text(server, encode_event("a"), HANG)
            if mode == "aclose":
                items = aiter(flux)
                assert await anext(items) == "a"
                await items.aclose()
                assert await anext(items, "ended") == "ended"
            else:
                async for _ in flux.take(1) if mode == "take" else flux:
                    if mode == "break":
                        break
            await wait_until_async(server.requests[0].client_disconnected.is_set)

        asyncio.run(main())

    def test_nothing_is_delivered_after_disposal_from_a_callback(self, server):
        received, resume = [], threading.Event()
        flux = stream_text(server, resume, b"".join(map(encode_event, WORDS)), HANG)
        subscription = flux.subscribe(
            lambda text: (received.append(text), subscription.dispose()), received.append
        )
        resume.set()
        wait_until(lambda: server.requests and server.requests[0].client_disconnected.is_set())
        assert received == ["a"]

    def test_subscription_is_disposed_when_its_event_loop_closes(self, server, caplog):
        received, endings = [], []

        async def main():
            stream_chunks(server, encode_event("a"), HANG).pipe(chat.on_end(endings.append)).subscribe(
                received.append
            )
            await wait_until_async(lambda: received)

        asyncio.run(main())
        assert server.requests[0].client_disconnected.wait(30)
        assert ([ending.response.text for ending in endings], get_logged_errors(caplog)) == (["a"], [])


class TestCallbacks:
    @pytest.mark.parametrize("in_loop", [False, True])
    @pytest.mark.parametrize("source", ["model", "truncated", "wrapped"])
    def test_async_callbacks_are_awaited_in_order(self, server, in_loop, source):
        steps = (*map(encode_event, WORDS), TRUNCATE) if source == "truncated" else ()
        flux, received = Flux.wrap(rx.of(*WORDS)) if source == "wrapped" else stream_text(server, *steps), []

        async def record_item(item="end"):
            await asyncio.sleep(0.01 if item == "a" else 0)
            received.append(("error" if isinstance(item, ChatError) else item, current_user.get()))

        async def main():
            current_user.set("alice")
            if in_loop:
                flux.subscribe(record_item, record_item, record_item)
            else:
                await asyncio.to_thread(flux.subscribe, record_item, record_item, record_item)
            await wait_until_async(lambda: len(received) == 7)

        asyncio.run(main())
        assert received == [(item, "alice") for item in [*WORDS, "error" if source == "truncated" else "end"]]

    @pytest.mark.parametrize("has_error_handler", [False, True])
    @pytest.mark.parametrize("failing_stage", ["callback", "async callback", "operator", "shared callback"])
    def test_a_raised_error_disposes_and_is_reported_once(
        self, server, caplog, failing_stage, has_error_handler
    ):
        flux, errors, error = (
            stream_text(server, encode_event("a") + encode_event("b"), HANG),
            [],
            ValueError("callback failed"),
        )

        def raise_error(_):
            raise error

        async def raise_error_async(_):
            raise error

        flux = {"operator": flux.map(raise_error), "shared callback": flux.share()}.get(failing_stage, flux)
        flux.subscribe(
            raise_error_async if failing_stage == "async callback" else raise_error,
            errors.append if has_error_handler else None,
        )
        wait_until(lambda: (errors or caplog.records) and server.requests[0].client_disconnected.is_set())
        assert (errors, get_logged_errors(caplog)) == (([error], []) if has_error_handler else ([], [error]))

    def test_async_callback_that_awaits_a_cancelled_future_fails_the_stream(self, server, caplog):
        async def await_cancelled_future(text):
            received.append(text)
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future

        received, flux = [], stream_text(server, encode_event("a") + encode_event("b"), HANG)
        with pytest.raises(RuntimeError, match="cancelled"):
            consume_with_subscribe(flux, await_cancelled_future)
        assert server.requests[0].client_disconnected.wait(30)
        assert (received, get_logged_errors(caplog)) == (["a"], [])

    @pytest.mark.parametrize("failing_callback", [None, "on_error", "on_completed"])
    def test_unhandled_error_is_logged_once(self, server, caplog, failing_callback):
        flux = (
            stream_text(server)
            if failing_callback == "on_completed"
            else stream_text(server, encode_event("a"), TRUNCATE)
        )
        flux.subscribe(**({failing_callback: lambda *_: 1 / 0} if failing_callback else {}))
        wait_until(lambda: caplog.records)
        time.sleep(0.03)
        assert list(map(type, get_logged_errors(caplog))) == [
            ZeroDivisionError if failing_callback else TruncatedStreamError
        ]

    @parametrize_consumers
    def test_consumer_exception_propagates_and_is_not_logged(self, server, caplog, consumer):
        with pytest.raises(ZeroDivisionError):
            run_consumer(consumer, stream_text(server, encode_event("a"), HANG), lambda _: 1 / 0)
        assert server.requests[0].client_disconnected.wait(30)
        assert not caplog.records

    def test_subscribe_accepts_an_observer_object(self, server):
        subject, received = Subject(), []
        subject.pipe(ops.to_list()).subscribe(received.append)
        stream_text(server).subscribe(subject)
        wait_until(lambda: received == [WORDS])

    @pytest.mark.parametrize("consumer", [consume_with_run, consume_with_await])
    def test_an_empty_stream_has_no_last_item(self, consumer):
        with pytest.raises(rx.internal.SequenceContainsNoElementsError):
            collect_items(Flux.wrap(rx.empty()), consumer)


class TestMulticasting:
    @pytest.mark.parametrize("first_consumer", CONSUMERS)
    def test_share_continues_after_the_first_subscriber_is_disposed(self, server, first_consumer):
        resume, received, other_items = threading.Event(), [], []
        shared = stream_text(server, encode_event("0"), resume, *encode_response(*WORDS)).share()
        stop = Subject()
        first_subscriber = run_in_thread(
            lambda: run_consumer(first_consumer, shared.take_until(stop), received.append)
        )
        wait_until(lambda: received)
        shared.subscribe(other_items.append, other_items.append, lambda: other_items.append("completed"))
        stop.on_next(None)
        first_subscriber.result(30)
        resume.set()
        wait_until(lambda: other_items and other_items[-1] not in WORDS)
        if first_consumer in (consume_with_for, consume_with_run, consume_with_subscribe):
            assert (other_items, len(server.requests)) == ([*WORDS, "completed"], 1)
        else:  # The socket belonged to the first subscriber's event loop, which is now closed.
            assert ["event loop shut down" in str(item) for item in other_items] == [True]

    def test_disposing_a_paused_subscriber_resumes_the_others(self, server):
        resume, other_items = threading.Event(), []
        shared = stream_text(
            server, encode_event("0"), resume, b"".join(encode_response(*WORDS * 200))
        ).share()
        for _ in shared:
            shared.subscribe(other_items.append)
            resume.set()
            wait_until(lambda: other_items)
            break
        wait_until(lambda: other_items == WORDS * 200)

    def test_disposing_the_last_subscriber_closes_the_connection(self, server):
        shared, received = stream_text(server, encode_event("a"), HANG).share(), []
        first, second = shared.subscribe(received.append), shared.subscribe()
        wait_until(lambda: received)
        first.dispose()
        assert not server.requests[0].client_disconnected.wait(0.05)
        second.dispose()
        assert server.requests[0].client_disconnected.wait(30)

    def test_share_resubscribes_after_termination(self, server):
        shared = stream_text(server, encode_event("a"), HANG).share()
        assert [run_in_thread(shared.first().run).result(30) for _ in range(2)] == ["a", "a"]

    def test_share_continues_after_the_first_coroutine_completes(self, server):
        async def main():
            shared = stream_text(server, encode_event("0"), 0.05, *encode_response(*WORDS)).share()
            return await asyncio.gather(shared.first(), shared.to_list())

        assert asyncio.run(main()) == ["0", ["0", *WORDS]]

    def test_publish_sends_no_request_until_connect(self, server):
        published, received = stream_text(server).pipe(ops.publish()), []
        assert isinstance(published, rx.ConnectableObservable)
        for _ in range(2):
            published.to_list().subscribe(received.append)
        time.sleep(0.03)
        assert not server.requests
        published.connect()
        wait_until(lambda: received == [WORDS, WORDS])
        assert len(server.requests) == 1

    @parametrize_consumers
    @pytest.mark.parametrize("connect_method", ["connect", "auto_connect"])
    def test_replay_serves_late_subscribers_from_one_request(self, server, consumer, connect_method):
        replayed = stream_text(server).pipe(ops.replay())
        if connect_method == "connect":
            replayed.connect()
        else:
            replayed = replayed.auto_connect()
        assert [collect_items(replayed, consumer), collect_items(replayed, consumer)] == [WORDS, WORDS]
        assert len(server.requests) == 1

    @parametrize_consumers
    def test_publish_with_a_mapper(self, server, consumer):
        pairs = stream_text(server).pipe(ops.publish(lambda shared: rx.zip(shared, shared.pipe(ops.skip(1)))))
        assert (collect_items(pairs, consumer), len(server.requests)) == (list(itertools.pairwise(WORDS)), 1)


class TestAsObservable:
    @pytest.mark.parametrize(
        ("derive", "expected"),
        [
            (lambda flux: flux.pipe(), [1, 2, 3]),
            (lambda flux: flux.pipe(ops.map(str), ops.take(2)), ["1", "2"]),
            (lambda flux: flux.map(str).skip(1).to_list(), [["2", "3"]]),
            (lambda flux: flux.scan(max, 2).distinct_until_changed(), [2, 3]),
            (lambda flux: flux + flux[:1], [1, 2, 3, 1]),
            (lambda flux: flux.sum(), [6]),
            (lambda flux: flux.zip(flux).first(), [(1, 1)]),
            (lambda flux: flux.publish().ref_count(), [1, 2, 3]),
            (lambda flux: flux.partition(lambda n: n > 1)[0], [2, 3]),
            (lambda flux: flux.group_by(lambda n: n % 2).flat_map(ops.to_list()), [[1, 3], [2]]),
        ],
    )
    def test_operators_return_a_flux(self, server, derive, expected):
        derived = derive(stream_text(server, *encode_response("1", "2", "3")).map(int))
        assert isinstance(derived, Flux) and isinstance(derived, rx.Observable)
        assert list(derived) == expected

    @parametrize_consumers
    def test_wrap_moves_items_from_another_thread_to_the_subscribers_thread(self, consumer):
        subject, threads = Subject(), set()

        def emit_numbers():
            wait_until(lambda: subject.observers)
            rx.range(500).subscribe(subject)

        run_in_thread(emit_numbers)
        flux = Flux.wrap(subject.pipe(ops.map(abs))).do_action(
            lambda _: threads.add(threading.current_thread())
        )
        assert collect_items(flux, consumer) == list(range(500))
        if consumer is consume_with_subscribe:  # subscribe() is not bound to the calling thread.
            assert threading.current_thread() not in threads
        else:
            assert threads == {threading.current_thread()}

    @parametrize_consumers
    def test_take_disposes_a_synchronous_wrapped_source(self, consumer):
        numbers = iter(range(100_000))
        assert collect_items(Flux.wrap(rx.from_iterable(numbers)).take(3), consumer) == [0, 1, 2]
        assert next(numbers, 100_000) < 1000

    def test_timers_use_virtual_time(self):
        scheduler = TestScheduler()
        received = scheduler.start(lambda: Flux.wrap(rx.interval(100.0)).take(2).delay(50.0)).messages
        assert received == [
            ReactiveTest.on_next(350, 0),
            ReactiveTest.on_next(450, 1),
            ReactiveTest.on_completed(450),
        ]

    def test_disposal_reaches_the_source_in_virtual_time(self):
        scheduler = TestScheduler()
        source = scheduler.create_cold_observable(
            ReactiveTest.on_next(10, "a"), ReactiveTest.on_next(900, "b")
        )
        assert scheduler.start(lambda: Flux.wrap(source)).messages == [ReactiveTest.on_next(210, "a")]
        assert source.subscriptions == [ReactiveTest.subscribe(200, 1000)]
