"""What `estimate()` counts, and its upper bound on the cost."""

import asyncio
import io
import itertools
import time
from dataclasses import dataclass
from decimal import Decimal

import pytest
import reactivex

from reactive_chat import (
    ChatClient,
    ConfigurationError,
    Flux,
    Media,
    Price,
    batch,
    chat_model,
    fallback,
    hedge,
)
from reactive_chat import operators as chat
from reactive_chat.advisors import budget, memory, meter
from reactive_chat.runs import RunManager
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_usage
from tests.support.server import Reply

TEXT = "abcd" * 6  # 10 tokens, with the message's own 4. Its upper bound is 140.
PER_TOKEN = Price(1_000_000, 2_000_000)
PRICES = {"fake:*": PER_TOKEN, "fake:expensive": Price(10_000_000, 20_000_000)}


@dataclass
class Label:
    name: str


def lookup_city(name: str) -> str:
    """Look up a city."""
    return name


def create_model(name="fake"):
    return FakeChatModel("Hi", name=name, max_tokens=5)


def estimate_one(model, prices=PRICES, **options):
    return batch([TEXT], lambda text: model.stream(text, **options)).estimate(prices)


def test_the_estimate_bounds_a_real_run_whose_answers_reach_their_limit(server):
    records, prices = [], {"openai:*": PER_TOKEN}
    model = create_mock_model(server)
    advisors = [meter(records.append, prices)]
    client = ChatClient(model, system="Classify.", tools=[lookup_city], advisors=advisors, max_tokens=7)
    history, image = [{"role": "user", "content": "Earlier"}], Media("image/png", b"\x89PNG")

    def ask(text):
        return client.prompt(history).user(text, image).output(Label).stream().chat_response()

    rows = batch(["a" * 40, None, "b" * 4000, float("nan")], ask, progress=False)
    estimate = rows.estimate(prices)
    assert (server.requests, records) == ([], [])

    server.reply(Reply(encode_event("{}"), encode_event(finish="length"), DONE))
    prompt_tokens = [row.value.metadata.prompt_estimate for row in rows if row.value]
    assert (estimate.request_count, estimate.prompt_tokens) == (len(server.requests), sum(prompt_tokens))
    assert (estimate.row_count, estimate.missing_count) == (4, 2)

    records.clear()

    def reply_with_a_token_for_each_byte(request):
        usage = encode_usage(len(request.body), 7)
        return Reply(encode_event("{}"), encode_event(finish="length"), usage, DONE)

    server.reply(reply_with_a_token_for_each_byte)
    list(rows)
    assert estimate.max_cost >= sum(record.cost for record in records) > 4000
    assert "media" in estimate.unknowns


@pytest.mark.parametrize(
    ("price", "options", "expected"),
    [
        (PER_TOKEN, {}, 140 + 2 * 5),
        (PER_TOKEN, {"n": 3}, 140 + 2 * 15),
        (Price(1e6, 2e6, cache_write=3e6), {}, 420 + 10),
        (Price(1e6, 2e6, reasoning=4e6), {}, 140 + 20),
        (Price(1e6, 2e6, request=7), {}, 157),
        (Price(1, 1, above={139: Price(2e6, 4e6)}), {}, 280 + 20),
    ],
)
def test_the_highest_rates_apply(price, options, expected):
    assert estimate_one(create_model(), {"fake:*": price}, **options).max_cost == expected


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("openai:gpt-4o-mini", {}, 16_384),
        ("openai:gpt-4.1-mini", {}, 32_768),
        ("openai:gpt-5", {}, 128_000),
        ("anthropic:claude-sonnet-4-5", {}, 32_000),
        ("anthropic:claude-sonnet-4-5", {"reasoning_budget": 40_000}, 64_000),
        ("openrouter:anthropic/claude-sonnet-4.5", {}, 64_000),
        ("qwen:qwen-plus", {"max_tokens": 10, "reasoning_budget": 100}, 110),
        ("qwen:qwen-plus", {"max_tokens": 10}, None),
        ("xai:grok-4", {}, None),
        ("groq:llama-3.3-70b-versatile", {}, None),
    ],
)
def test_the_output_limit_is_the_highest_that_can_apply(server, name, options, expected):
    model = chat_model(name, api_key="key", base_url=server.url)
    estimate = estimate_one(model, {name: Price(0, 1_000_000)}, **options)
    assert estimate.max_cost == expected
    assert ("output_limit" in estimate.unknowns) == (expected is None)


def test_a_budgets_default_max_tokens_limits_the_output():
    client = ChatClient(FakeChatModel("Hi"), advisors=[budget(tokens=10**6, default_max_tokens=20)])
    assert batch([TEXT], lambda t: client.prompt(t).stream().content()).estimate(PRICES).max_cost == 180


def test_an_unknown_price_and_output_limit_name_their_remedies():
    estimate = estimate_one(FakeChatModel("Hi"), None)
    assert (estimate.request_count, estimate.prompt_tokens, estimate.max_cost) == (1, 10, None)
    assert "prices={'fake:fake': Price(input, output)}" in estimate.unknowns["price"]
    assert "'max_tokens'" in estimate.unknowns["output_limit"]
    assert "Maximum cost: unknown" in repr(estimate)


def test_a_free_model_needs_no_output_limit():
    assert estimate_one(FakeChatModel("Hi"), {"fake:*": Price(0, 0)}).max_cost == 0


def test_the_catalog_prices_a_known_model(server):
    model = chat_model("openai:gpt-4o-mini", api_key="key", base_url=server.url)
    assert estimate_one(model, None, max_tokens=100).max_cost == Decimal("0.000081")


@pytest.mark.parametrize(
    ("combine", "request_count", "max_cost"),
    [
        (fallback, 1, 1500),
        (lambda a, b: fallback(b, a), 1, 1500),
        (lambda a, b: fallback(a, b, on_finish="length"), 2, 1650),
        (lambda a, b: hedge(a, b, after=60), 2, 1650),
        (lambda a, b: fallback(hedge(a, a, after=1), a), 2, 300),
        (lambda a, b: hedge(fallback(a, b), a, after=1), 2, 1650),
    ],
)
def test_failover_counts_each_model_that_can_be_billed(combine, request_count, max_cost):
    estimate = estimate_one(combine(create_model(), create_model("expensive")))
    assert (estimate.request_count, estimate.max_cost) == (request_count, max_cost)


def test_failover_omits_a_model_that_rejects_the_options(server):
    unsupported = create_mock_model(server)
    assert estimate_one(fallback(unsupported, create_model()), top_k=1).max_cost == 150
    assert isinstance(estimate_one(fallback(unsupported), top_k=1).errors[0], ConfigurationError)


def test_stored_history_is_counted():
    client = ChatClient(FakeChatModel(TEXT), advisors=[memory()]).prompt(TEXT).context(conversation_id="a")
    client.call()
    assert batch([1], lambda _: client.stream().content()).estimate().prompt_tokens == 30


def test_concurrent_requests_count_and_dependent_ones_do_not():
    model = create_model()

    async def gather(text):
        return await asyncio.gather(*(model.acall(text) for _ in range(3)))

    def count_requests(fn):
        return batch([TEXT] * 20, fn).estimate().request_count / 20

    assert count_requests(lambda t: model.stream(t).zip(model.stream(t))) == 2
    assert count_requests(lambda t: model.stream(t).share().zip(model.stream(t).share())) == 2
    assert count_requests(lambda t: Flux.just(t).pipe(chat.map_async(gather))) == 3
    assert (
        count_requests(lambda t: Flux.from_iterable([t] * 4).pipe(chat.map_async(model.acall, concurrency=4)))
        == 4
    )
    assert count_requests(lambda t: batch([t] * 5, model.stream, progress=False)) == 5
    assert count_requests(lambda t: model.stream(t).flat_map(lambda chunk: model.stream(chunk.text))) == 1


def test_unknowns_are_data_and_are_displayed():
    client = ChatClient(create_model(), tools=[lookup_city], web_search=True)

    def ask(text):
        if text != TEXT:
            raise ValueError(text)
        return client.prompt(text).stream().content()

    estimate = batch([TEXT] + ["<b>"] * 30, ask).estimate(PRICES)
    assert list(estimate.errors) == list(range(1, 31))
    always = {"later_requests", "retries"}
    assert estimate.unknowns.keys() == always | {"failed_rows", "tool_rounds", "searches"}
    assert estimate_one(create_model()).unknowns.keys() == always
    assert all(text in repr(estimate) for text in estimate.unknowns.values())
    assert "30 failed" in estimate._repr_html_()
    assert "row 1: ValueError(&#x27;&lt;b&gt;&#x27;)" in estimate._repr_html_()


def test_an_empty_batch_and_skipped_rows_cost_nothing():
    for items in ([], [1]):
        estimate = batch(items, lambda _: reactivex.empty()).estimate()
        assert (estimate.request_count, estimate.max_cost, estimate.unknowns) == (0, 0, {})


def test_a_function_that_returns_no_stream_fails_its_row():
    assert "fn must return a stream" in str(batch([1], str).estimate().errors[0])


@pytest.mark.parametrize("create_items", [lambda: iter("ab"), lambda: io.StringIO("a\nb")])
def test_one_shot_input_is_rejected_unread(create_items):
    rows = batch(create_items(), create_model().stream, progress=False)
    with pytest.raises(ConfigurationError, match="Pass a list"):
        rows.estimate()
    assert len(list(rows)) == 2


@pytest.mark.parametrize("items", [itertools.count(), reactivex.never(), aiter(Flux.just(1))])
def test_input_that_may_be_endless_is_rejected(items):
    with pytest.raises(ConfigurationError, match="Pass a list"):
        batch(items, create_model().stream).estimate()


def test_one_shot_input_with_a_length_stays_unread():
    from tqdm import tqdm

    items = tqdm(iter("ab"), total=2, disable=True)
    with pytest.raises(ConfigurationError, match="Pass a list"):
        batch(items, create_model().stream).estimate()
    assert list(items) == ["a", "b"]


def test_both_forms_work_on_a_running_loop_and_leave_other_requests_alone():
    model = create_model()
    rows = batch([TEXT] * 3, model.stream)

    async def main():
        estimate, answer = await asyncio.gather(rows.aestimate(PRICES), model.acall("Real"))
        assert (estimate.max_cost, answer.text) == (450, "Hi")
        assert await rows.aestimate(PRICES) == rows.estimate(PRICES) == estimate
        await model.acall("Real")

    asyncio.run(main())
    assert len(model.prompts) == 2


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_dataframe_is_estimated_at_the_batchs_prices(library):
    table = pytest.importorskip(library).DataFrame({"text": [TEXT] * 3})
    rows = batch(table, lambda row: create_model().stream(row["text"]), prices=PRICES)
    assert rows.estimate().max_cost == 450
    assert rows.estimate({"fake:*": Price(0, 0)}).max_cost == 0


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_slow_subscription_loses_no_concurrent_request(is_shared):
    model = create_model()

    def create_branch(delay):
        time.sleep(delay)
        return model.stream(TEXT).share() if is_shared else Flux.just(TEXT).pipe(chat.map_async(model.acall))

    rows = batch([1], lambda _: Flux.just(0, 0.15, 0.02, 0.02, 0).flat_map(create_branch))
    assert rows.estimate().request_count == 5


def test_an_estimate_starts_no_durable_run():
    runs, model = RunManager(), FakeChatModel("Hello")
    rows = batch(["Hi"], lambda text: runs.attach(runs.start(model.stream(text), key="a")))
    assert "RunManager" in str(rows.estimate().errors[0])
    assert runs.get_run("a") is None
