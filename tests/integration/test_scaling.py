"""Rate limits shared between processes through Redis, and clients pickled to worker processes."""

import asyncio
import multiprocessing
import socket
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate

import pytest
import redis

from reactive_chat import (
    ChatClient,
    ConfigurationError,
    RateLimitError,
    StoreError,
    ToolCall,
    Usage,
    advisors,
    chat_model,
    fallback,
    hedge,
    rate_limited,
    tool,
)
from reactive_chat.resilience import shared_limit
from reactive_chat.stores import InProcessStore, RedisStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response
from tests.support.server import Reply, wait_until

SPAWN = multiprocessing.get_context("spawn")
WORKER_COUNT = 3
TIMEOUT_SECONDS = 50  # Below the 60 s rate limit window, after which a blocked request would be admitted.
LEASE_SECONDS = 5


@pytest.fixture
def redis_store(redis_url):
    return RedisStore(redis_url, prefix=uuid.uuid4().hex)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(WORKER_COUNT, SPAWN) as workers:
        yield workers


def count_responses(model, request_count, expected_count, all_responses=None, grace_seconds=0.5, **options):
    """Send concurrent requests, and return how many complete. The others are cancelled.

    Waits until `all_responses`, a list that processes can share, has `expected_count` items, and then
    for `grace_seconds`, in which a request that should stay blocked could complete.
    """
    all_responses = [] if all_responses is None else all_responses

    async def send_request():
        all_responses.append((await model.acall("Hi", **options)).text)

    async def send_requests():
        tasks = [asyncio.create_task(send_request()) for _ in range(request_count)]
        await asyncio.to_thread(wait_until, lambda: len(all_responses) >= expected_count, TIMEOUT_SECONDS)
        done, _ = await asyncio.wait(tasks, timeout=grace_seconds)
        return len([task.result() for task in done])

    return asyncio.run(send_requests())


def count_responses_in_workers(pool, model, requests_per_worker, expected_count, **options):
    with SPAWN.Manager() as manager:
        arguments = model, requests_per_worker, expected_count, manager.list()
        futures = [pool.submit(count_responses, *arguments, **options) for _ in range(WORKER_COUNT)]
        return sum(future.result() for future in futures)


def record_concurrency_events(store):
    """Send six requests, and return `(time, 1)` for each start and `(time, -1)` for each end."""
    events = []

    def generate_reply(prompt):
        events.append((time.monotonic(), 1))
        yield 0.2
        events.append((time.monotonic(), -1))
        yield "Hello"

    model = rate_limited(FakeChatModel(generate_reply), concurrency=2, store=store)
    assert count_responses(model, 6, 6) == 6
    return events


def test_processes_share_requests_per_minute(redis_store, pool, server):
    server.reply(Reply(*encode_response("Hello")))
    model = rate_limited(
        chat_model("openai:m", base_url=f"{server.url}/v1", api_key="k"), rpm=7, store=redis_store
    )
    assert count_responses_in_workers(pool, model, 5, 7) == len(server.requests) == 7


def test_processes_share_tokens_per_minute(redis_store, pool):
    model = rate_limited(FakeChatModel(("Hello", Usage(50, 250))), tpm=1000, store=redis_store)
    assert count_responses_in_workers(pool, model, 3, 3, max_tokens=280) == 3


def test_processes_share_concurrency(redis_store, pool):
    events = sorted(
        event
        for worker_events in pool.map(record_concurrency_events, [redis_store] * WORKER_COUNT)
        for event in worker_events
    )
    assert max(accumulate(delta for _, delta in events)) == 2


def test_unused_tokens_are_refunded_and_an_excess_is_charged(redis_store):
    small_model = rate_limited(FakeChatModel(("Hello", Usage(5, 5))), tpm=1000, store=redis_store)
    assert count_responses(small_model, 5, 5, max_tokens=900) == 5
    large_model = rate_limited(FakeChatModel(("Hello", Usage(5, 2000))), tpm=1000, store=redis_store)
    assert count_responses(large_model, 1, 1) == 1
    assert count_responses(small_model, 1, 0) == 0


def test_a_request_larger_than_the_limit_is_admitted_alone(redis_store):
    model = rate_limited(FakeChatModel(("Hello", Usage(5, 500))), tpm=100, store=redis_store)
    assert count_responses(model, 2, 1, max_tokens=500) == 1


def test_cancelled_waiters_consume_no_capacity(redis_store):
    limits = {"rpm": 2, "tpm": 1000, "concurrency": 1, "store": redis_store}
    model = rate_limited(FakeChatModel(("Hello", Usage(5, 495))), **limits)
    assert count_responses(model, 1, 1) == 1
    assert count_responses(model, 3, 0, max_tokens=900) == 0
    assert count_responses(model, 1, 1) == 1


def test_a_stopped_stream_releases_its_lease(redis_store):
    model = rate_limited(FakeChatModel(("Hel", 3600, "lo"), "Hello"), concurrency=1, store=redis_store)
    for _ in model.stream("Hi"):
        break
    assert count_responses(model, 1, 1) == 1


def test_a_process_admits_requests_in_fifo_order(redis_store):
    fake = FakeChatModel("Hello")
    model = rate_limited(fake, concurrency=1, store=redis_store)

    async def send_requests():
        await asyncio.gather(*(model.acall(str(index)) for index in range(20)))

    asyncio.run(send_requests())
    assert [prompt.messages[0].text for prompt in fake.prompts] == [str(index) for index in range(20)]


def test_retry_after_blocks_only_limits_with_the_same_name_in_other_processes(redis_store, pool):
    throttled = rate_limited(
        FakeChatModel(RateLimitError("Slow down", retry_after=50)), store=redis_store, name="a"
    )
    with pytest.raises(RateLimitError):
        throttled.call("Hi")
    models = [rate_limited(FakeChatModel("Hello"), store=redis_store, name=name) for name in "ab"]
    assert list(pool.map(count_responses, models, [1, 1], [0, 1])) == [0, 1]


def hold_lease(store):
    shared_limit.LEASE_SECONDS = LEASE_SECONDS
    rate_limited(FakeChatModel((3600, "Hello")), concurrency=1, store=store).call("Hi")


def test_a_lease_is_renewed_until_its_worker_exits(redis_store):
    model = rate_limited(FakeChatModel("Hello"), concurrency=1, store=redis_store)
    worker = SPAWN.Process(target=hold_lease, args=[redis_store])
    worker.start()
    try:
        with redis.Redis.from_url(redis_store.url) as client:
            wait_until(lambda: client.keys(f"{redis_store.prefix}:*:leases"))
        assert count_responses(model, 1, 0, grace_seconds=LEASE_SECONDS + 1) == 0
    finally:
        worker.kill()
        worker.join()
    assert count_responses(model, 1, 1) == 1


def test_an_unreachable_redis_fails_the_request():
    fake = FakeChatModel("Hello")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        store = RedisStore(f"redis://:sesame@127.0.0.1:{reserved.getsockname()[1]}")
        for _ in range(2):
            with pytest.raises(StoreError) as exception_info:
                rate_limited(fake, rpm=1, store=store).call("Hi")
    assert not fake.prompts and "sesame" not in str(exception_info.value)


@pytest.mark.parametrize("settings", [{"name": "a"}, {"store": InProcessStore()}])
def test_only_redis_shares_limits(settings):
    with pytest.raises(ConfigurationError, match=r"(?i)store"):
        rate_limited(FakeChatModel("Hello"), rpm=1, **settings)


def double_number(number: int) -> int:
    return 2 * number


def limit_max_tokens(request, next):
    return next(request.with_options(max_tokens=1))


def get_message_texts(client):
    return [message.text for message in client.prompt("Hi").call().chat_response().messages]


def test_a_used_client_with_tools_and_advisors_is_picklable(redis_store, pool):
    call = ToolCall("c1", "function", "double_number", '{"number": 21}')
    model = rate_limited(FakeChatModel(call, "Hello there", call, "Bye now"), rpm=10, store=redis_store)
    client = ChatClient(model, tools=[double_number], advisors=[limit_max_tokens])
    assert get_message_texts(client) == ["", "42", "Hello"]
    assert pool.submit(get_message_texts, client).result() == ["", "42", "Bye"]


@tool(name="twice")
async def double_number_async(number: int) -> int:
    return 2 * number


def assert_has_usage(record):
    assert record.usage is not None


def run_turn(client):
    return client.prompt("Hi").context(conversation_id="c", user="ann").call().content()


def test_a_used_client_with_every_advisor_is_picklable(store, pool, server):
    def handle_request(request):
        if request.json["messages"][-1]["role"] == "tool":
            results = [message for message in request.json["messages"] if message["role"] == "tool"]
            return Reply(*encode_response(" ".join(result["content"] for result in results)))
        call = {"index": 0, "function": {"name": "twice", "arguments": '{"number": 21}'}}
        return Reply(encode_event({"tool_calls": [call]}, finish="tool_calls"), DONE)

    budget = advisors.budget(tokens=10**6, per="user", store=store)
    all_advisors = [
        advisors.log(),
        advisors.telemetry(),
        advisors.memory(store),
        advisors.meter(assert_has_usage),
        budget,
    ]
    model = fallback(
        hedge(rate_limited(create_mock_model(server.reply(handle_request)), concurrency=1), after=3600)
    )
    client = ChatClient(model, tools=[double_number, double_number_async], advisors=all_advisors)
    assert run_turn(client) == "42"
    spent = budget.spent(user="ann").tokens
    if isinstance(store, InProcessStore):
        with pytest.raises(ConfigurationError, match="another process"):
            pool.submit(run_turn, client).result()
    else:
        assert pool.submit(run_turn, client).result() == "42 42"
        assert budget.spent(user="ann").tokens > spent
