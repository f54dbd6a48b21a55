"""What a request that a tool sends inherits from the run that called the tool."""

import asyncio
import threading

import pytest

from reactive_chat import BudgetExceededError, ChatClient, Flux, Meter, ToolCall, Usage, rate_limited, tool
from reactive_chat.advisors import budget, memory, meter
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.advisors.test_observability import InMemorySdk
from tests.support.protocols import model_for, openai_chat
from tests.support.server import HANG, Reply, wait_until
from tests.support.streaming_tools import AgentModel, build_client, describe_messages, stream_chunks

PARENT_TOKENS = 20


def return_flux(request):
    return lambda: request.stream().content()


def await_call(request):
    async def ask():
        return (await request.acall()).content()

    return ask


def iterate_async(request):
    async def ask():
        async for text in request.stream().content():
            yield text

    return ask


def call_in_thread(request):
    return lambda: request.call().content()


def iterate_in_thread(request):
    def ask():
        yield from request.stream().content()

    return ask


every_style = pytest.mark.parametrize(
    "style", [return_flux, await_call, iterate_async, call_in_thread, iterate_in_thread]
)


def create_tool(style, model=None, advisors=(), **settings):
    client = ChatClient(model or FakeChatModel(["Hi", Usage(60, 40)]), advisors=advisors)
    return tool(style(client.prompt("x")), name="ask", **settings)


@every_style
@pytest.mark.parametrize("is_shared", [False, True])
def test_parent_is_charged_once(style, is_shared):
    records, limit = [], budget(tokens=100_000, per="user")
    advisors = [limit, meter(records.append)]
    client = build_client(create_tool(style, advisors=advisors if is_shared else ()), advisors=advisors)
    response = client.prompt("Go").context(user="ann").call().chat_response()
    assert (response.tool_results[0].text, response.metadata.usage.total_tokens) == ("Hi", PARENT_TOKENS)
    assert limit.spent(user="ann").tokens == PARENT_TOKENS + 100
    assert [(r.usage.total_tokens, r.context["user"]) for r in records] == [(n, "ann") for n in (10, 100, 10)]
    assert records[0].run_id == records[2].run_id != records[1].run_id


class ForwardingModel(AgentModel):
    def stream(self, prompt, **options):
        return Flux.from_async_iterable(self._generate(prompt))

    async def _generate(self, prompt):
        async for chunk in self.chunks.stream(prompt):
            yield chunk


def test_nested_agents_and_custom_models_are_charged_once():
    outer, inner, endings = budget(tokens=100_000), budget(tokens=100_000), []

    class EndingMeter(Meter):
        def after(self, attempt, ending):
            endings.append(ending)

    leaf = create_tool(call_in_thread, ForwardingModel(FakeChatModel(["Hi", Usage(60, 40)])))
    middle = tool(await_call(build_client(leaf, advisors=[inner]).prompt("Go")), name="middle")
    build_client(middle, advisors=[outer]).prompt("Go").options(meters=[EndingMeter()]).call()
    assert (outer.spent().tokens, inner.spent().tokens, len(endings)) == (140, 120, 5)


@every_style
def test_parent_budget_rejects_a_sub_agent(style):
    model = FakeChatModel("Hi")
    ask = tool(style(ChatClient(model).prompt("word " * 10_000)), name="ask")
    [result] = (
        build_client(ask, advisors=[budget(tokens=2000)]).prompt("Go").call().chat_response().tool_results
    )
    assert result.detail.startswith(BudgetExceededError.__name__) and not model.prompts


def test_subscriber_does_not_inherit_from_the_tool():
    limit, other, done = budget(tokens=100_000), FakeChatModel("x").stream("x"), threading.Event()

    def on_next(chunk):
        if chunk.tool_events:
            other.subscribe(on_completed=done.set)

    async def main():
        await stream_chunks(create_tool(iterate_async), advisors=[limit]).do_action(on_next)
        await asyncio.to_thread(done.wait)

    asyncio.run(main())
    assert limit.spent().tokens == PARENT_TOKENS + 100


@every_style
@pytest.mark.parametrize("is_traced", [False, True])
def test_spans_are_children_of_the_tool_span(style, is_traced):
    sdk = InMemorySdk()
    ask = create_tool(style, FakeChatModel("Hi", name="sub"), [sdk.make_advisor()] * is_traced)
    build_client(ask, advisors=[sdk.make_advisor()]).prompt("Go").call()
    assert sdk.get_parent_names("chat sub") == ["invoke_agent" if is_traced else "execute_tool ask"]
    assert sdk.get_parent_names("invoke_agent") == ["execute_tool ask"] * is_traced + [None]


@every_style
def test_disposal_closes_the_connection(style, server):
    server.reply(Reply(HANG))
    subscription = stream_chunks(create_tool(style, model_for(openai_chat, server))).subscribe()
    wait_until(lambda: server.requests)
    subscription.dispose()
    wait_until(server.requests[0].client_disconnected.is_set)


def test_blocking_tool_sends_no_request_after_its_timeout():
    model, release, errors = FakeChatModel("Hi"), threading.Event(), []

    @tool(timeout=0.2)
    def ask():
        release.wait(10)
        try:
            ChatClient(model).prompt("x").call()
        except asyncio.CancelledError as error:
            errors.append(error)

    build_client(ask).prompt("Go").call()
    release.set()
    wait_until(lambda: errors)
    assert not model.prompts


@every_style
def test_sub_agents_share_a_concurrency_limit_but_not_memory(style):
    store = InProcessStore()
    calls = [ToolCall(name, "function", name, "{}") for name in "ab"]
    model = rate_limited(
        FakeChatModel(lambda p: {"Go": calls, "x": ["H", "i"], "Hi": "Done"}[p.messages[-1].text]),
        concurrency=1,
    )
    tools = [tool(style(ChatClient(model).prompt("x")), name=name) for name in "ab"]
    client = ChatClient(model, tools=tools, advisors=[memory(store)])
    assert list(client.prompt("Go").context(conversation_id="1").stream().content()) == ["Done"]
    assert describe_messages(store.messages("1"))[2:] == [
        ("tool", "Hi"),
        ("tool", "Hi"),
        ("assistant", "Done"),
    ]


@pytest.mark.parametrize("parent_limit, own_limit", [(2000, 10**6), (10**6, 2000)])
def test_the_lower_limit_of_a_shared_account_applies(parent_limit, own_limit):
    store, model = InProcessStore(), FakeChatModel(["Hi", Usage(60, 40)])
    parent, own = budget(tokens=parent_limit, store=store), budget(tokens=own_limit, store=store)
    for prompt, is_rejected in ("word " * 10_000, True), ("x", False):
        ask = tool(return_flux(ChatClient(model, advisors=[own]).prompt(prompt)), name="ask")
        [result] = build_client(ask, advisors=[parent]).prompt("Go").call().chat_response().tool_results
        assert result.is_error == is_rejected
    assert parent.spent().tokens == 2 * PARENT_TOKENS + 100


@pytest.mark.parametrize(
    "style, tokens",
    [(return_flux, 10**6), (call_in_thread, 10**6), pytest.param(await_call, 1000, marks=pytest.mark.slow)],
)
def test_a_custom_models_sub_agent_is_charged_once(style, tokens):
    """With 1000 tokens, the custom model's open request has reserved the whole balance."""
    records, limit = [], budget(tokens=tokens)
    model = AgentModel(build_client(create_tool(style)).prompt("Go").stream().chat_response())
    client = ChatClient(rate_limited(model, concurrency=1), advisors=[limit, meter(records.append)])
    assert client.prompt("Go").call().content() == "Done"
    assert limit.spent().tokens == sum(r.usage.total_tokens for r in records) == PARENT_TOKENS + 100
