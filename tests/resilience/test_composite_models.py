"""fallback, hedge, rate_limited and compare. Disposal uses real sockets; timers use virtual time."""

import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import reactivex
from reactivex.scheduler import HistoricalScheduler

import reactive_chat as rc
from reactive_chat import FinishReason, Usage, compare, fallback, hedge, operators, rate_limited
from reactive_chat.testing import FakeChatModel
from tests.benchmarks import hedging
from tests.execution.test_meters import SpyMeter
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, Server, build_json_reply, wait_until

ROLE_EVENT = encode_event({"role": "assistant", "content": ""})
parametrize_buffered = pytest.mark.parametrize("buffered", [False, True], ids=["streamed", "buffered"])


class VirtualClock(HistoricalScheduler):
    def __init__(self):
        super().__init__()
        self.start_time = self.now

    @property
    def elapsed_seconds(self):
        return round((self.now - self.start_time).total_seconds(), 2)

    def subscribe_to(self, model, **options):
        return RecordedRun(self, model.stream("Hi", **options))

    def run_to_completion(self, model, **options):
        run = self.subscribe_to(model, **options)
        self.advance_by(3600.0)
        return run


class RecordedRun:
    def __init__(self, clock, stream):
        self.chunks, self.error, self.end_time = [], None, None

        def record_end(error=None):
            self.error, self.end_time = error, clock.elapsed_seconds

        self.dispose = stream.subscribe(self.chunks.append, record_end, record_end, scheduler=clock).dispose

    @property
    def text(self):
        return "".join(make_chunk.text for make_chunk in self.chunks)


class CustomModel(rc.ChatModel):
    """A user-defined model that implements only `stream`."""

    def __init__(self, *items):
        self.items = items

    def stream(self, prompt, **options):
        return reactivex.from_iterable(self.items)


class WrapperModel(rc.ChatModel):
    def __init__(self, inner):
        self.inner = inner

    def stream(self, prompt, **options):
        return self.inner.stream(prompt, **options)


def make_chunk(text):
    return rc.ChatResponse([rc.Generation(rc.AssistantMessage(text))])


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture
def second_server():
    with Server() as running:
        yield running


@parametrize_buffered
def test_fallback_is_one_run_with_the_responding_models_metadata(clock, buffered):
    spy = SpyMeter()
    model = fallback(FakeChatModel(rc.ServerError), FakeChatModel("Hi there", provider="backup", name="b"))
    run = clock.run_to_completion(model, buffered=buffered, meters=[spy])
    assert run.text == "Hi there" and run.chunks[-1].result is None
    assert {(c.metadata.provider, c.metadata.model) for c in run.chunks} == {("backup", "b")}
    assert [ending.status for ending in spy.endings] == ["error", "completed"]
    assert {attempt.run_id for attempt in spy.attempts} == {run.chunks[0].metadata.run_id}


def test_each_subscription_has_a_new_run_id():
    stream = fallback(FakeChatModel("a")).stream("Hi")
    assert stream.run().metadata.run_id != stream.run().metadata.run_id


def test_failure_after_content_falls_back_for_call_but_not_for_stream(server):
    backup_model = FakeChatModel("Complete")
    model = fallback(
        create_mock_model(server.reply(Reply(encode_event("Partial"), 0.02, TRUNCATE)), retries=0),
        backup_model,
    )
    with pytest.raises(rc.TruncatedStreamError) as exc_info:
        list(model.stream("Hi"))
    assert exc_info.value.partial.text == "Partial" and not backup_model.prompts
    assert model.call("Hi").text == "Complete"


@pytest.mark.parametrize(
    ("filtered_text", "buffered", "expected_text"),
    [("", False, "backup"), ("No", False, "No"), ("No", True, "backup")],
)
def test_fallback_on_a_finish_reason(clock, filtered_text, buffered, expected_text):
    model = fallback(
        FakeChatModel((filtered_text, FinishReason.CONTENT_FILTER)),
        FakeChatModel("backup"),
        on_finish="content_filter",
    )
    run = clock.run_to_completion(model, buffered=buffered)
    assert (run.text, run.error) == (expected_text, None)


def test_on_finish_ignores_other_finish_reasons_and_the_last_model():
    filtered_model = FakeChatModel(("No", FinishReason.CONTENT_FILTER))
    assert (
        fallback(FakeChatModel("Fine"), filtered_model, on_finish="content_filter").call("Hi").text == "Fine"
    )
    response = fallback(filtered_model, filtered_model, on_finish="content_filter").call("Hi")
    assert response.result.metadata.finish_reason == "content_filter"


def test_failing_model_is_skipped_until_its_cool_down_expires(clock):
    flaky_model = FakeChatModel(rc.ServerError, rc.ServerError, "recovered")
    model = fallback(flaky_model, FakeChatModel("backup"), failures=2, cool_down=30)
    runs = []
    for _ in range(4):
        runs.append(clock.subscribe_to(model))
        clock.advance_by(14.0)
    assert len(flaky_model.prompts) == 2 and {run.text for run in runs} == {"backup"}
    assert clock.run_to_completion(model).text == "recovered"


def test_model_in_cool_down_is_tried_last():
    model = fallback(
        FakeChatModel(rc.ServerError, "recovered"), FakeChatModel("backup", rc.ServerError), failures=1
    )
    assert [model.call("Hi").text for _ in range(2)] == ["backup", "recovered"]


def test_bad_requests_and_meter_rejections_do_not_start_a_cool_down():
    model = fallback(FakeChatModel(rc.BadRequestError, "first"), FakeChatModel("backup"), failures=1)
    assert model.call("Hi").text == "backup"
    with pytest.raises(PermissionError):
        model.call("Hi", meters=[SpyMeter(PermissionError("Over budget"))])
    assert model.call("Hi").text == "first"


def test_all_models_failed_error_lists_every_cause():
    model = fallback(
        FakeChatModel(("Partial", rc.ServerError("down")), name="a"), FakeChatModel(KeyError("odd"), name="b")
    )
    with pytest.raises(rc.AllModelsFailedError, match=r"fake:a: ServerError: down.*b: KeyError") as exc_info:
        model.call("Hi")
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert [type(cause) for cause in error.errors] == [rc.ServerError, KeyError]
    assert error.retryable and error.partial.text == "Partial"


def test_fallback_skips_a_model_that_does_not_support_an_option(server):
    assert (
        fallback(create_mock_model(server), FakeChatModel("backup")).call("Hi", context_size=9).text
        == "backup"
    )


@parametrize_buffered
@pytest.mark.parametrize(
    ("primary_script", "expected_text", "expected_end_time", "request_count"),
    [
        ((0.5, "a", 9, "a"), "aa", 9.5, 1),
        ((2, "a", 9, "a"), "aa", 11, 2),
        ((9, "a"), "b", 3, 2),
        ((0.25, rc.ServerError), "b", 2.25, 2),
        ((2, FinishReason.STOP), "b", 3, 2),
    ],
    ids=["before the delay", "after the delay but first", "slow", "failed", "empty"],
)
def test_hedge_selects_the_first_model_to_emit_content(
    clock, buffered, primary_script, expected_text, expected_end_time, request_count
):
    spy = SpyMeter()
    run = clock.run_to_completion(
        hedge(FakeChatModel(primary_script), FakeChatModel((2, "b")), after=1),
        buffered=buffered,
        meters=[spy],
    )
    assert (run.text, run.end_time, len(spy.endings)) == (expected_text, expected_end_time, request_count)


def test_hedge_returns_an_empty_response_if_the_other_models_fail(clock):
    run = clock.run_to_completion(
        hedge(FakeChatModel((2, FinishReason.LENGTH)), FakeChatModel((5, rc.ServerError)), after=1)
    )
    assert run.error is None and run.chunks[0].result.metadata.finish_reason == "length"


def test_buffered_hedge_restarts_when_the_selected_model_fails_or_retries(clock):
    failing_script = (1.5, "Partial", 1, rc.ServerError)
    for primary in FakeChatModel(failing_script), FakeChatModel(failing_script, (500, "late"), retries=1):
        assert (
            clock.run_to_completion(hedge(primary, FakeChatModel((2, "b")), after=1), buffered=True).text
            == "b"
        )


@parametrize_buffered
@pytest.mark.parametrize("wrap_model", [lambda model: model, WrapperModel, fallback, rate_limited])
def test_hedge_closes_the_losing_connection_at_the_first_content(server, second_server, buffered, wrap_model):
    resume, spy = threading.Event(), SpyMeter()
    server.reply(Reply(ROLE_EVENT, HANG))

    def reply_after_first_request(_):
        wait_until(lambda: server.requests, 30)
        return Reply(encode_event("Won"), resume, *encode_response())

    second_server.reply(reply_after_first_request)
    model = hedge(
        wrap_model(create_mock_model(server)), wrap_model(create_mock_model(second_server)), after=0.02
    )
    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            model.stream("Hi", buffered=buffered, meters=[spy]).pipe(operators.aggregate()).run
        )
        try:
            wait_until(lambda: server.requests and server.requests[0].client_disconnected.is_set())
        finally:
            resume.set()
    assert future.result().text == "Won"
    assert [(e.status, e.outraced) for e in spy.endings] == [("cancelled", True), ("completed", False)]
    assert spy.endings[0].usage.estimated


@pytest.mark.parametrize(
    "make_stream",
    [
        lambda model, **options: hedge(model, model, after=0).stream("Hi", **options),
        lambda model, **options: compare([model, model], "Hi", **options),
    ],
    ids=["hedge", "compare"],
)
def test_disposal_closes_every_socket(server, make_stream):
    spy = SpyMeter()
    subscription = make_stream(
        create_mock_model(server.reply(Reply(ROLE_EVENT, HANG))), meters=[spy]
    ).subscribe()
    wait_until(lambda: len(server.requests) == 2)
    subscription.dispose()
    wait_until(lambda: all(r.client_disconnected.is_set() for r in server.requests) and len(spy.endings) == 2)
    assert not any(ending.outraced for ending in spy.endings)


def test_disposal_cancels_the_hedge_timer(clock):
    backup_model = FakeChatModel("b")
    clock.subscribe_to(hedge(FakeChatModel((9, "a")), backup_model, after=1)).dispose()
    clock.advance_by(60.0)
    assert not backup_model.prompts


def test_nested_hedge_losers_are_marked_outraced_and_release_their_permits(clock):
    slow_model, spy = rate_limited(FakeChatModel((9, "a")), concurrency=1), SpyMeter()
    model = hedge(
        fallback(FakeChatModel(rc.ServerError), hedge(slow_model, slow_model, after=0.5)),
        FakeChatModel("c"),
        after=1,
    )
    assert clock.run_to_completion(model, meters=[spy]).text == "c"
    assert len(spy.attempts) == len(spy.endings) and len({a.run_id for a in spy.attempts}) == 1
    assert all(ending.outraced for ending in spy.endings if ending.status == "cancelled")
    assert clock.run_to_completion(slow_model).text == "a"


@parametrize_buffered
def test_slow_consumer_pauses_the_selected_model(buffered):
    received, model = [], fallback(FakeChatModel("one two three"), FakeChatModel("backup"))

    async def block_consumer(_):
        await asyncio.sleep(60)

    stream = model.stream("Hi", buffered=buffered).pipe(reactivex.operators.do_action(received.append))
    subscription = stream.subscribe(block_consumer)
    wait_until(lambda: received)
    subscription.dispose()
    assert [item.text for item in received] == ["one"]


def get_end_times(clock, model, count, **options):
    runs = [clock.subscribe_to(model, **options) for _ in range(count)]
    clock.advance_by(3600.0)
    return [run.end_time for run in runs]


@pytest.mark.parametrize(
    ("reply", "limits", "options", "expected"),
    [
        ("a", {"rpm": 2}, {}, [0, 0, 60, 60, 120]),
        ((5, "a"), {"concurrency": 2}, {}, [5, 5, 10, 10, 15]),
        ((1, "a", Usage(5, 90)), {"tpm": 100}, {"max_tokens": 90}, [1, 61, 121]),
        ((1, "a", Usage(2, 1)), {"tpm": 100}, {"max_tokens": 80}, [1, 2, 3]),
        ((70, "a", Usage(5, 500)), {"tpm": 100, "concurrency": 1}, {}, [70, 200]),
        ("a", {"tpm": 1}, {}, [0, 60]),
    ],
    ids=["rpm", "concurrency", "tpm", "refund", "long request", "too large"],
)
def test_rate_limits_delay_requests_in_fifo_order(clock, reply, limits, options, expected):
    assert (
        get_end_times(clock, rate_limited(FakeChatModel(reply), **limits), len(expected), **options)
        == expected
    )


def test_retries_count_against_the_rate_limit(clock):
    assert get_end_times(clock, rate_limited(FakeChatModel(rc.ServerError, "a", retries=1), rpm=1), 1) == [60]


def test_retry_after_delays_all_queued_requests(clock):
    model = rate_limited(FakeChatModel(rc.RateLimitError("Slow down", retry_after=20), "a"), concurrency=1)
    assert get_end_times(clock, model, 3) == [0, 20, 20]


@pytest.mark.parametrize(
    "first_reply",
    [
        build_json_reply({"error": "Slow down"}, 429, {"retry-after-ms": "200"}),
        Reply(
            *encode_response("a"),
            headers={"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "200ms"},
        ),
    ],
    ids=["retry-after", "none remaining"],
)
def test_rate_limit_headers_delay_the_next_request(server, first_reply):
    model = rate_limited(
        create_mock_model(server.reply(first_reply, Reply(*encode_response("a"))), retries=0), concurrency=1
    )
    list(compare([model, model], "Hi"))
    assert server.requests[1].arrived - server.requests[0].arrived >= 0.19


@pytest.mark.parametrize(("limits", "expected_end_time"), [({"rpm": 1}, 65), ({"concurrency": 1}, 10)])
def test_disposed_request_is_removed_from_the_queue(clock, limits, expected_end_time):
    fake = FakeChatModel((5, "a"))
    model = rate_limited(fake, **limits)
    _, second, third = (clock.subscribe_to(model) for _ in range(3))
    second.dispose()
    clock.advance_by(600.0)
    assert third.end_time == expected_end_time and len(fake.prompts) == 2


def test_long_queue_of_synchronous_responses_is_drained(clock):
    assert get_end_times(clock, rate_limited(FakeChatModel((1, "a"), "b"), concurrency=1), 90) == [1] * 90


def test_threads_and_loops_share_one_limit():
    lock, active_request_ids, concurrency_samples = threading.Lock(), set(), []

    class ConcurrencyMeter(rc.Meter):
        def before(self, attempt):
            with lock:
                active_request_ids.add(attempt.request_id)
                concurrency_samples.append(len(active_request_ids))

        def after(self, attempt, ending):
            active_request_ids.remove(attempt.request_id)

    class MeteredModel(WrapperModel):
        def stream(self, prompt, **options):
            return self.inner.stream(prompt, meters=[ConcurrencyMeter()])

    model = rate_limited(MeteredModel(FakeChatModel((0.002, "a"))), concurrency=2)

    async def call_concurrently():
        return [r.text for r in await asyncio.gather(*(model.acall("Hi") for _ in range(10)))]

    def run_calls(number):
        return asyncio.run(call_concurrently()) if number % 2 else [model.call("Hi").text for _ in range(10)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_calls, range(6), timeout=60)) == [["a"] * 10] * 6
    assert max(concurrency_samples) == 2


def test_cancelled_tasks_leak_no_permits():
    model = rate_limited(FakeChatModel((0.001, "a")), concurrency=2)

    async def main():
        tasks = [asyncio.create_task(model.acall("Hi")) for _ in range(100)]
        for task in tasks:
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return await asyncio.wait_for(model.acall("Hi"), 30)

    assert asyncio.run(main()).text == "a"


def test_unpickled_copies_share_one_rate_limit(clock):
    pickled = pickle.dumps(rate_limited(CustomModel(make_chunk("a")), rpm=1))
    first = clock.subscribe_to(pickle.loads(pickled))
    second = clock.subscribe_to(pickle.loads(pickled))
    clock.advance_by(600.0)
    assert (first.end_time, second.end_time) == (0, 60)


def call_in_event_loop(model):
    return asyncio.run(asyncio.wait_for(model.acall("Hi"), 30)).text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_wait_for_its_parents_requests(server):
    limited_model = rate_limited(
        create_mock_model(server.reply(Reply(HANG), Reply(*encode_response("a")))), concurrency=1
    )
    subscription = limited_model.stream("Hi").subscribe()
    wait_until(lambda: server.requests)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            assert pool.submit(call_in_event_loop, hedge(fallback(limited_model), after=1)).result(30) == "a"
    finally:
        subscription.dispose()


def test_compare_labels_chunks_and_continues_after_a_failure(clock):
    models = [
        FakeChatModel((1, "a", 2, "a")),
        FakeChatModel((2, "b", rc.ServerError)),
        CustomModel(make_chunk("c")),
    ]
    run = RecordedRun(clock, compare(models, "Hi"))
    clock.advance_by(60.0)
    labelled_texts = [(item.label, item.chunk.text) for item in run.chunks if item.chunk.text]
    assert labelled_texts == [
        ("custom:CustomModel", "c"),
        ("fake:fake", "a"),
        ("fake:fake #2", "b"),
        ("fake:fake", "a"),
    ]
    assert [item.label for item in run.chunks if item.error] == ["fake:fake #2"]
    assert (run.error, run.end_time) == (None, 3)


@pytest.mark.parametrize("wrap_model", [fallback, rate_limited, lambda model: hedge(model, after=1)])
@pytest.mark.parametrize(
    "custom_model", [CustomModel(make_chunk("a"), make_chunk("b")), WrapperModel(FakeChatModel(("a", "b")))]
)
def test_wrapped_custom_model_satisfies_the_stream_contract_and_is_metered_once(wrap_model, custom_model):
    spy = SpyMeter()
    chunks = list(wrap_model(custom_model).stream("Hi", meters=[spy]))
    assert [item.text for item in chunks] == ["a", "b", "", ""] and len(spy.endings) == 1
    assert chunks[2].result.metadata.finish_reason and chunks[3].result is None


def test_buffered_custom_model_can_be_stopped_mid_response(clock):
    stream = fallback(WrapperModel(FakeChatModel(("a", 5, "b")))).stream("Hi", buffered=True)
    run = RecordedRun(clock, stream.pipe(operators.stop_when(reactivex.timer(1.0))))
    clock.advance_by(60.0)
    assert (run.error, run.end_time) == (None, 1)
    assert run.chunks[0].result.metadata.finish_reason == "cancelled"


def test_custom_model_that_emits_the_wrong_type_is_an_error():
    with pytest.raises(rc.InvalidDataError, match="'CustomModel' must emit ChatResponse, got str"):
        rate_limited(CustomModel("a", "b")).call("Hi")


@pytest.mark.parametrize("before_result", [reactivex.empty(), reactivex.of(5, 6)])
def test_observable_returned_by_a_meter_admits_the_request_once(before_result):
    fake, spy = FakeChatModel("a"), SpyMeter(before_result)
    assert fake.call("Hi", meters=[spy]).text == "a"
    assert len(fake.prompts) == len(spy.endings) == 1


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (fallback, "at least one"),
        (lambda: compare([], "Hi"), "at least one"),
        (lambda: fallback("openai:gpt"), "Expected a model"),
        (lambda: fallback(CustomModel(), on_finish="content-filter"), "content_filter"),
        (lambda: fallback(CustomModel(), failures=0), "failures"),
        (lambda: fallback(CustomModel(), cool_down=-1), "cool_down"),
        (lambda: hedge(CustomModel(), after="1"), "after"),
        (lambda: rate_limited(CustomModel(), rpm=0), "rpm"),
    ],
)
def test_invalid_arguments_are_rejected(make_model, message):
    with pytest.raises(rc.ConfigurationError, match=message):
        make_model()


def test_the_hedging_benchmark_counts_every_request():
    latencies, request_count = hedging.measure_hedging(after=None, prompts=5)
    assert len(latencies) == request_count == 5


def test_compare_rejects_a_single_model_argument():
    with pytest.raises(rc.ConfigurationError, match="list or dict of models"):
        compare(FakeChatModel("a"), "Hi")
