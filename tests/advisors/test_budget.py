"""`budget`, on every store."""

import asyncio
import pickle
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest
import redis

import reactive_chat as rc
from reactive_chat import ChatClient, Price, ToolCall, Usage
from reactive_chat.advisors import BudgetExceededError, budget
from reactive_chat.stores import InProcessStore, PostgresStore, RedisStore, SQLiteStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_usage
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until
from tests.support.stores import with_shared_stores

PROMPT_TOKENS = 5  # The estimate for "Hi".
PRICES = {"openai:*": Price(1000, 2000), "fake:*": Price(1000, 2000)}

WORKER_SCRIPT = """
import asyncio, pickle, sys
request, count = pickle.load(sys.stdin.buffer)
async def main():
    for result in await asyncio.gather(*(request.acall() for _ in range(count)), return_exceptions=True):
        print(type(result).__name__ if isinstance(result, Exception) else "answered")
asyncio.run(main())
"""


@contextmanager
def start_worker(request, count=1):
    with subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], stdin=-1, stdout=-1) as process:
        try:
            process.stdin.write(pickle.dumps((request, count)))
            process.stdin.close()
            yield process
        finally:
            process.kill()


def build_request(model, *budgets, **options):
    return ChatClient(model, advisors=budgets, **options).prompt("Hi")


def create_model(prompt=PROMPT_TOKENS, completion=10, **settings):
    return FakeChatModel(("Hi", Usage(prompt, completion)), **settings)


def reply_with_max_tokens(request):
    return Reply(
        encode_event("Hi", "length"), encode_usage(PROMPT_TOKENS, request.json["max_completion_tokens"]), DONE
    )


def wait_for_settlement(limit, requests=1):
    wait_until(lambda: limit.spent().requests == requests)
    assert limit.spent().reserved == 0
    return limit.spent()


def test_spend_is_reported_by_key_and_model(store):
    limit = budget(money="1.00", per=("team", "user"), store=store, prices=PRICES)
    for user, name in [("ann", "a"), ("ann", "b c"), ("ann", "a"), (7, "a")]:
        build_request(create_model(name=name), limit).context(team='x":y', user=user).call()
    ann = limit.spent(team='x":y', user="ann")
    assert (ann.tokens, ann.cost, ann.remaining) == (45, Decimal("0.075"), Decimal("0.925"))
    assert (ann.requests, ann.estimated) == (3, False)
    assert {model: spend.tokens for model, spend in ann.by_model.items()} == {"fake:a": 30, "fake:b c": 15}
    assert {key[1]: spend.requests for key, spend in limit.report().items()} == {"ann": 3, "7": 1}


@pytest.mark.parametrize("amount", [{"tokens": 150}, {"money": "0.29"}])
def test_max_tokens_shrinks_to_the_remainder_and_the_next_request_is_rejected(server, store, amount):
    limit = budget(**amount, store=store, prices=PRICES, default_max_tokens=100, per="user")
    request = build_request(create_mock_model(server.reply(reply_with_max_tokens)), limit).context(user="ann")
    request.call()
    for expected_text in "Hi", "":
        with pytest.raises(BudgetExceededError, match="per user") as caught:
            request.call()
        assert caught.value.partial.text == expected_text
    request.context(user="bob").call()
    assert [sent.json["max_completion_tokens"] for sent in server.requests] == [100, 40, 100]
    spend = limit.spent(user="ann")
    assert (spend.tokens, spend.remaining, spend.estimated) == (150, 0, False)


def test_explicit_max_tokens_is_never_reduced(store):
    limit, model = budget(tokens=100, store=store), create_model()
    with pytest.raises(BudgetExceededError):
        build_request(model, limit, max_tokens=96).call()
    build_request(model, limit, max_tokens=95).call()
    assert [prompt.options.max_tokens for prompt in model.prompts] == [95]


@pytest.mark.parametrize(
    ("model", "options", "tokens", "expected_max_tokens"),
    [
        ({}, {"n": 4}, 405, 100),
        ({}, {"reasoning_budget": 8000}, 10_005, 10_000),
        ({}, {"reasoning_budget": 2000}, 2020, None),
        ({"name": "claude-x"}, {"reasoning_effort": "low"}, 1000, None),
        ({"provider": "qwen"}, {"reasoning_budget": 2000, "max_tokens": 100}, 2104, None),
        ({"provider": "qwen"}, {"reasoning_budget": 2000, "n": 2}, 4205, 100),
    ],
)
def test_reservation_includes_candidates_and_reasoning(store, model, options, tokens, expected_max_tokens):
    model = create_model(**model)
    request = build_request(model, budget(tokens=tokens, store=store), **options)
    if expected_max_tokens is None:
        with pytest.raises(BudgetExceededError):
            request.call()
    else:
        request.call()
        assert model.prompts[0].options.max_tokens == expected_max_tokens


def test_two_budgets_both_apply_and_a_rejection_charges_neither(store):
    large, small, model = (
        budget(tokens=9000, store=store),
        budget(tokens=30, store=store, name="n"),
        create_model(),
    )
    build_request(model, large, small).call()
    with pytest.raises(BudgetExceededError):
        build_request(model, large, small).call()
    assert [prompt.options.max_tokens for prompt in model.prompts] == [25]
    assert (wait_for_settlement(large).tokens, wait_for_settlement(small).tokens) == (15, 15)


def test_each_tool_round_is_reserved_and_charged(store):
    def get_time() -> str:
        return "noon"

    limit = budget(tokens=250, store=store)
    model = FakeChatModel((ToolCall(id="1", name="get_time", arguments="{}"), Usage(100, 20)))
    with pytest.raises(BudgetExceededError):
        build_request(model, limit, tools=[get_time]).call()
    assert wait_for_settlement(limit, 2).tokens == 240


def test_retries_are_charged(server, store):
    server.reply(
        build_json_reply({}, 503, {"retry-after": "0"}),
        Reply(encode_event("x" * 40), TRUNCATE),
        Reply(*encode_response("a")),
    )
    build_request(create_mock_model(server), limit := budget(tokens=9000, store=store)).call()
    spend = wait_for_settlement(limit, 3)
    assert (spend.tokens, spend.estimated, spend.cost) == (0 + (PROMPT_TOKENS + 10) + 6, True, None)


def test_cancelled_hedge_request_is_charged(server, store):
    limit, model = (
        budget(tokens=9000, store=store),
        create_mock_model(server.reply(Reply(HANG), Reply(*encode_response("a")))),
    )
    build_request(rc.hedge(model, model, after=0), limit).call()
    assert wait_for_settlement(limit, 2).tokens == PROMPT_TOKENS + 6


def test_disposed_stream_is_charged(server, store):
    limit = budget(tokens=9000, store=store)
    for _ in (
        build_request(create_mock_model(server.reply(Reply(encode_event("x" * 400), HANG))), limit)
        .stream()
        .content()
    ):
        assert limit.spent().reserved == PROMPT_TOKENS + 4096
        break
    assert (wait_for_settlement(limit).tokens, limit.spent().estimated) == (PROMPT_TOKENS + 100, True)


def test_cancellation_at_any_time_leaks_no_reservation(server, store):
    limit = budget(tokens=10**6, store=store)
    request = build_request(create_mock_model(server.reply(Reply(HANG))), limit)

    async def main():
        for index in range(20):
            task = asyncio.ensure_future(request.acall())
            await asyncio.sleep(index / 2000)
            task.cancel()
        last = asyncio.ensure_future(request.user("Last").acall())
        await asyncio.to_thread(wait_until, lambda: any(b"Last" in r.body for r in server.requests), 20)
        last.cancel()

    asyncio.run(main())
    wait_until(lambda: limit.spent().reserved == 0)
    assert limit.spent().tokens >= PROMPT_TOKENS * len(server.requests)


@with_shared_stores
def test_200_requests_from_four_processes_stay_within_the_budget(server, store):
    limit = budget(tokens=105 * 120, store=store)
    request = build_request(create_mock_model(server.reply(reply_with_max_tokens)), limit, max_tokens=100)
    with ExitStack() as stack:
        processes = [stack.enter_context(start_worker(request, 50)) for _ in range(4)]
        outcomes = [line for process in processes for line in process.stdout.read().split()]
    assert sorted(outcomes) == [b"BudgetExceededError"] * 80 + [b"answered"] * 120
    assert (len(server.requests), wait_for_settlement(limit, 120).tokens) == (120, 105 * 120)


@with_shared_stores
def test_reservation_of_a_killed_worker_is_charged_in_full(server, store):
    limit = budget(money=1, store=store, prices=PRICES, expires_after=0.2)
    with start_worker(build_request(create_mock_model(server.reply(Reply(HANG))), limit, max_tokens=100)):
        wait_until(lambda: server.requests, 60)
    spend = wait_for_settlement(limit)
    assert (spend.tokens, spend.cost, spend.remaining) == (105, Decimal("0.205"), Decimal("0.795"))
    assert spend.by_model["openai:gpt-test"].estimated


def test_request_with_an_expired_reservation_is_charged_once(server, store):
    limit, resume = budget(tokens=9000, store=store, expires_after=0.01), threading.Event()
    for _ in (
        build_request(
            create_mock_model(server.reply(Reply(encode_event("a"), resume, *encode_response()))), limit
        )
        .stream()
        .content()
    ):
        assert wait_for_settlement(limit).estimated
        resume.set()
    assert (wait_for_settlement(limit).tokens, limit.spent().estimated) == (5, False)


def test_in_process_budget_is_rejected_in_another_process():
    with start_worker(build_request(create_model(), budget(tokens=100))) as process:
        assert process.stdout.read().split() == [b"ConfigurationError"]


def test_unavailable_store_rejects_the_request(tmp_path):
    (tmp_path / "text.db").write_text("not a database" * 100)
    with socket.socket() as unused_port:
        unused_port.bind(("127.0.0.1", 0))
        unreachable = RedisStore(f"redis://127.0.0.1:{unused_port.getsockname()[1]}")
        for store in unreachable, SQLiteStore(tmp_path / "text.db"):
            with pytest.raises(rc.StoreError):
                build_request((model := create_model()), budget(tokens=100, store=store)).call()
            assert model.prompts == []


@with_shared_stores
def test_newer_ledger_version_raises_store_error(store):
    request = build_request(create_model(), limit := budget(tokens=100, store=store))
    request.call()
    if isinstance(store, SQLiteStore):
        with closing(sqlite3.connect(store.path)) as db, db:
            db.execute("UPDATE ledger_accounts SET version = 2")
    elif isinstance(store, PostgresStore):
        with psycopg.connect(store.url) as db:
            db.execute(f"UPDATE {store.schema}.store_version SET version = 2")
    else:
        with redis.Redis.from_url(store.url) as client:
            client.hset(next(client.scan_iter(f"{store.prefix}*", _type="hash")), "version", 2)
    for operation in request.call, limit.spent:
        with pytest.raises(rc.StoreError, match="version 2"):
            operation()


def test_batch_stops_only_when_the_budget_is_exhausted(store):
    limit, model = budget(tokens=330, store=store), create_model(delay=0.01)
    request, rows = build_request(model, limit, max_tokens=100), []
    with pytest.raises(BudgetExceededError):
        rows.extend(
            row for row in rc.batch(range(1000), lambda _: request.stream().content(), progress=False)
        )
    assert sum(row.error is None for row in rows) == len(model.prompts) == 16
    assert wait_for_settlement(limit, 16).remaining == 90


def test_rows_in_flight_do_not_reduce_max_tokens_in_a_batch(store):
    model = create_model(delay=0.01)
    request = build_request(model, budget(tokens=10_000, store=store))
    rows = list(rc.batch(range(12), lambda _: request.stream().content(), progress=False))
    assert [row.value for row in rows] == ["Hi"] * 12
    assert {prompt.options.max_tokens for prompt in model.prompts} == {None}


@pytest.mark.parametrize(
    ("period", "start", "next_start"),
    [
        ("day", (2028, 2, 29), (2028, 3, 1)),
        ("week", (2028, 2, 28), (2028, 3, 6)),
        ("month", (2028, 2, 1), (2028, 3, 1)),
        (timedelta(hours=6), (2028, 2, 1, 6), (2028, 2, 1, 12)),
    ],
)
def test_limit_resets_in_each_period(store, monkeypatch, period, start, next_start):
    start, next_start = datetime(*start, tzinfo=UTC), datetime(*next_start, tzinfo=UTC)
    request = build_request(create_model(), limit := budget(tokens=30, period=period, store=store))
    monkeypatch.setattr(time, "time", start.timestamp)
    request.call()
    monkeypatch.setattr(time, "time", lambda: next_start.timestamp() - 1)
    with pytest.raises(BudgetExceededError) as caught:
        request.call()
    assert caught.value.retry_after == 1
    monkeypatch.setattr(time, "time", next_start.timestamp)
    request.call()
    assert [limit.spent(at).tokens for at in (start - timedelta(seconds=1), start, next_start)] == [0, 15, 15]


def test_large_money_amounts_are_exact(store):
    limit = budget(money=9_000_000, store=store, prices={"fake:*": Price("0.000001", 10**6)})
    build_request(create_model(1, 20_000), limit, max_tokens=20_000).call()
    build_request(create_model(1, 1), limit).call()
    assert limit.spent().remaining == 9_000_000 - Decimal("20001.000000000002")


@pytest.mark.parametrize("provider", ["ollama", "vllm", "local", "openai-compatible"])
def test_money_budget_rejects_a_model_without_a_price(provider):
    model = create_model(provider=provider, name="gpt-4o")
    with pytest.raises(rc.ConfigurationError, match=f"{provider}:gpt-4o, whose price is unknown"):
        build_request(model, budget(money=1)).call()
    assert model.prompts == []
    assert (
        build_request(model, budget(money=0, prices={f"{provider}:*": Price(0, 0)})).call().content() == "Hi"
    )


def test_only_money_budgets_require_the_cost_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices.data_snapshot", None)
    model = create_model(provider="openai", name="not-looked-up-before")
    build_request(model, limit := budget(tokens=100)).call()
    assert (limit.spent().tokens, limit.spent().cost) == (15, None)
    with pytest.raises(rc.ConfigurationError, match="pip install"):
        build_request(model, budget(money=1)).call()


def test_a_prompt_longer_than_its_estimate_is_charged_in_full(store):
    request = build_request(create_model(500), limit := budget(tokens=100, store=store))
    request.call()
    with pytest.raises(BudgetExceededError):
        request.call()
    assert (wait_for_settlement(limit).tokens, limit.spent().remaining) == (510, 0)


@pytest.mark.parametrize("context", [{}, {"user": None}, {"user": ""}, {"user": object()}])
def test_missing_context_key_is_rejected(context):
    with pytest.raises(rc.ConfigurationError, match="per 'user'"):
        build_request(create_model(), budget(tokens=100, per="user")).context(**context).call()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens": 1, "money": 1},
        {"tokens": -1},
        {"money": "$5"},
        {"money": 10**30},
        {"tokens": 1, "period": "daily"},
        {"tokens": 1, "per": None},
        {"tokens": 1, "store": InProcessStore},
    ],
)
def test_invalid_arguments_are_rejected(settings):
    with pytest.raises(rc.ConfigurationError):
        budget(**settings)
