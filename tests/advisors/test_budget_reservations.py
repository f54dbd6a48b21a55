"""A budget cuts or refuses only what its balance cannot cover, and bounds concurrent spending."""

import asyncio
import itertools
import threading
from contextlib import ExitStack

import pytest

import reactive_chat as rc
from reactive_chat import (
    BudgetExceededError,
    FinishReason,
    Media,
    Price,
    ToolCall,
    Usage,
    UserMessage,
    chat_model,
)
from reactive_chat.advisors import budget
from reactive_chat.testing import FakeChatModel
from tests.advisors.test_budget import (
    PROMPT_TOKENS,
    build_request,
    create_model,
    start_worker,
    wait_for_settlement,
    with_shared_stores,
)
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_usage
from tests.support.server import HANG, Reply, wait_until

LONG_ANSWER = " word" * 6000
REASONING_MODEL = "gpt-5"


def create_reasoning_model(server):
    return chat_model(f"openai:{REASONING_MODEL}", base_url=server.url, api_key="test-key")


def call_concurrently(request, count):
    async def main():
        return await asyncio.gather(*(request.acall() for _ in range(count)), return_exceptions=True)

    return asyncio.run(main())


def reply_with_hidden_reasoning(request):
    """Reason for 9,000 tokens, unless the request's limit is lower."""
    tokens = min(request.json.get("max_completion_tokens", 9000), 9000)
    finish = encode_event("Hi", "stop") if tokens == 9000 else encode_event("", "length")
    return Reply(finish, encode_usage(PROMPT_TOKENS, tokens), DONE)


@pytest.mark.parametrize("tokens", [6005, 10**9])
def test_answer_that_the_balance_covers_is_complete(store, tokens):
    model, limit = FakeChatModel(LONG_ANSWER), budget(tokens=tokens, store=store)
    assert build_request(model, limit).call().content() == LONG_ANSWER
    assert model.prompts[0].options.max_tokens is None  # It could exceed the model's limit.
    assert wait_for_settlement(limit).tokens == 6005


@pytest.mark.parametrize("tokens", [1000, 5000])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_cut_answer_raises_with_partial(store, tokens, is_streamed):
    limit, deltas = budget(tokens=tokens, store=store), []
    request = build_request(FakeChatModel(LONG_ANSWER), limit)
    with pytest.raises(BudgetExceededError, match="answer was cut") as caught:
        deltas.extend(request.stream().content()) if is_streamed else request.call()
    text = caught.value.partial.text
    assert "".join(deltas) == (text if is_streamed else "")
    assert (
        len(text.split()) + PROMPT_TOKENS == wait_for_settlement(limit).tokens == pytest.approx(tokens, abs=1)
    )


@pytest.mark.parametrize("tokens", [1000, 6000])
def test_endless_response_is_cut_and_disconnected(server, store, tokens):
    limit = budget(tokens=tokens, store=store)
    server.reply(Reply(itertools.cycle([encode_event("word ") * 200, 0.001])))
    with pytest.raises(BudgetExceededError) as caught:
        build_request(create_mock_model(server), limit).call()
    assert (
        len(caught.value.partial.text.split()) + PROMPT_TOKENS == wait_for_settlement(limit).tokens > tokens
    )
    assert server.requests[0].client_disconnected.wait(20)


@pytest.mark.parametrize(
    ("settings", "options"), [({}, {"max_tokens": 20}), ({"default_max_tokens": 20}, {})]
)
def test_callers_own_limit_is_not_an_error(settings, options):
    response = build_request(FakeChatModel(LONG_ANSWER), budget(tokens=1000, **settings), **options).call()
    assert response.content() == " word" * 20


@pytest.mark.parametrize("tokens", [1000, 10**6])
def test_models_own_limit_is_not_an_error(tokens):
    model = FakeChatModel(("Hi", Usage(5, 100), FinishReason.LENGTH))
    assert build_request(model, budget(tokens=tokens)).call().content() == "Hi"


def test_streamed_reasoning_and_tool_arguments_count_as_output(server):
    call = {"index": 0, "id": "1", "function": {"name": "pay", "arguments": "1234"}}
    for delta in {"reasoning_content": " word"}, {"tool_calls": [call]}:
        server.reply(Reply(itertools.cycle([encode_event(delta) * 200, 0.001])))
        with pytest.raises(BudgetExceededError, match="answer was cut"):
            build_request(create_mock_model(server), budget(tokens=5000)).call()


def test_cut_tool_call_does_not_run_and_fallback_is_not_tried():
    calls, backup = [], FakeChatModel("Backup")

    def pay() -> None:
        calls.append(True)

    model = FakeChatModel((ToolCall(id="1", name="pay", arguments="{}"), *[" word"] * 1000))
    with pytest.raises(BudgetExceededError):
        build_request(rc.fallback(model, backup), budget(tokens=500), tools=[pay]).call()
    assert (calls, backup.prompts) == ([], [])


@pytest.mark.parametrize("name", ["fake", REASONING_MODEL])
@pytest.mark.parametrize(("tokens", "options"), [(20_000, {}), (300, {}), (300, {"max_tokens": 100})])
def test_short_concurrent_calls_all_succeed(store, name, tokens, options):
    limit = budget(tokens=tokens, store=store)
    results = call_concurrently(build_request(create_model(name=name, delay=0.002), limit, **options), 10)
    assert [result.content() for result in results] == ["Hi"] * 10
    assert wait_for_settlement(limit, 10).tokens == 150


def test_concurrent_long_answers_use_the_balance_and_no_more(store):
    limit = budget(tokens=20_000, store=store)
    results = call_concurrently(build_request(FakeChatModel(LONG_ANSWER), limit), 6)
    assert {type(result) for result in results if isinstance(result, Exception)} == {BudgetExceededError}
    assert limit.spent().tokens == pytest.approx(20_000, abs=25)


@pytest.mark.slow
@with_shared_stores
def test_hidden_reasoning_in_several_processes_stays_within_the_budget(server, store):
    limit = budget(tokens=30_000, store=store)
    request = build_request(create_reasoning_model(server.reply(reply_with_hidden_reasoning)), limit)
    with ExitStack() as stack:
        processes = [stack.enter_context(start_worker(request, 4)) for _ in range(2)]
        outcomes = [line for process in processes for line in process.stdout.read().split()]
    assert sorted(outcomes) == [b"BudgetExceededError"] * 5 + [b"answered"] * 3
    assert wait_for_settlement(limit, 4).tokens == 30_000


def test_model_that_billed_hidden_reasoning_is_limited_by_the_provider():
    model = FakeChatModel(("Hi", Usage(5, 1000, reasoning_tokens=999)))
    request = build_request(model, budget(tokens=20_000))
    request.call(), request.call()
    assert [prompt.options.max_tokens for prompt in model.prompts] == [None, 18_990]


@pytest.mark.parametrize("consumer", ["for", "subscribe", "async for"])
def test_subscriber_can_call_the_same_budget(server, store, consumer):
    limit, answers = budget(tokens=3000, store=store), []
    server.reply(Reply(encode_event("a"), 0.01, *encode_response("b")), Reply(*encode_response("inner")))
    request = build_request(create_mock_model(server), limit)
    stream = request.stream().content()

    async def main():
        async for _ in stream:
            answers.append((await request.acall()).content())

    if consumer == "for":
        answers.extend(request.call().content() for _ in stream)
    elif consumer == "subscribe":
        stream.subscribe(lambda _: answers.append(request.call().content()))
    else:
        asyncio.run(main())
    wait_until(lambda: len(answers) == 2, 20)
    assert (answers, wait_for_settlement(limit, 3).estimated) == (["inner"] * 2, False)


def test_stream_that_gave_up_its_reservation_is_still_limited(store):
    limit = budget(tokens=1000, store=store)
    outer = iter(build_request(FakeChatModel("word " * 900), limit).stream().content())
    next(outer)
    build_request(FakeChatModel("word " * 900), limit).call()
    with pytest.raises(BudgetExceededError):
        list(outer)
    assert wait_for_settlement(limit, 2).tokens == 1001


def test_tool_can_call_the_same_budget(store):
    limit = budget(tokens=1000, store=store)

    def ask() -> str:
        return build_request(create_model(), limit).call().content()

    model = FakeChatModel(ToolCall(id="1", name="ask", arguments="{}"), "Done")
    assert build_request(model, limit, tools=[ask]).call().content() == "Done"
    assert limit.spent().requests == 3


def test_request_that_is_cancelled_while_waiting_is_not_sent(server, store):
    limit, resume = budget(tokens=1000, store=store), threading.Event()
    request = build_request(create_mock_model(server.reply(Reply(resume, *encode_response("a")))), limit)

    async def main():
        first = asyncio.ensure_future(request.acall())
        await asyncio.to_thread(wait_until, lambda: server.requests, 20)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request.acall(), 0.05)
        resume.set()
        await first

    asyncio.run(main())
    assert len(server.requests) == wait_for_settlement(limit).requests == 1


@pytest.mark.slow
@with_shared_stores
def test_killed_worker_does_not_keep_the_whole_balance(server, store):
    limit = budget(tokens=20_000, store=store, expires_after=1)
    request = build_request(
        create_reasoning_model(server.reply(Reply(HANG), Reply(*encode_response("a")))), limit
    )
    with start_worker(request):
        wait_until(lambda: server.requests, 60)
    assert request.call().content() == "a"
    spend = wait_for_settlement(limit, 2)
    assert spend.tokens == 20_000 - spend.remaining == PROMPT_TOKENS + 4096 + 6


@pytest.mark.slow
@with_shared_stores
def test_live_request_keeps_its_reservation_past_the_first_lease(server, store):
    limit = budget(tokens=20_000, store=store, expires_after=1)
    request = build_request(create_reasoning_model(server.reply(Reply(HANG))), limit)
    with start_worker(request):
        wait_until(lambda: server.requests, 60)
        with pytest.raises(BudgetExceededError, match="other requests still reserve"):
            request.call()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "options", "media", "expected"),
    [
        ("openai:gpt-x", {}, [], 2),
        ("anthropic:claude-x", {}, [], 1),
        ("anthropic:claude-x", {"cache": True}, [], 2),
        ("anthropic:claude-x", {"extra_body": {"cache_control": {"ttl": "1h"}}}, [], 3),
        ("openai:gpt-x", {}, [Media("audio/wav", b"x")], 4),
    ],
)
def test_reservation_covers_the_highest_prompt_rate(name, options, media, expected):
    units = {"cache_write_1h_tokens": 3 * 10**6, "input_audio_tokens": 4 * 10**6}
    limit = budget(money=0, prices={name: Price(10**6, 0, cache_write=2 * 10**6, units=units)})
    provider, _, model = name.partition(":")
    client = rc.ChatClient(create_model(provider=provider, name=model), advisors=[limit], **options)
    with pytest.raises(BudgetExceededError, match=f"needs {expected * (PROMPT_TOKENS + 1000 * len(media))},"):
        client.prompt(UserMessage(("Hi", *media))).call()


def test_reservation_covers_the_requested_service_tier():
    limit, model = budget(money="0.015"), create_model(provider="openai", name="gpt-5")
    build_request(model, limit, max_tokens=1000).call()
    with pytest.raises(BudgetExceededError):
        build_request(model, limit, max_tokens=1000, extra_body={"service_tier": "priority"}).call()
