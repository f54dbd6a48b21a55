import asyncio
import dataclasses
import pickle
import threading

import pytest
import reactivex

import reactive_chat as rc
from reactive_chat import ChatClient
from reactive_chat import operators as chat
from reactive_chat.advisors import attach
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until


def add(a: int, b: int = 1):
    return a + b


def make_tool_request(add_tool=add):
    """Build a request whose model calls `add(a=1)` and then responds with "Done"."""
    model = FakeChatModel(rc.ToolCall("c1", "function", "add", '{"a": 1}'), "Done")
    return ChatClient(model).prompt("Go").tools(add_tool)


def attach_sources(request, next):
    return next(request.with_system("Source")).pipe(attach(sources=["a"]))


async def return_fixed_response(request, next):
    return reactivex.just(rc.ChatResponse([rc.Generation(rc.AssistantMessage("No"))]))


def test_first_advisor_is_outermost_and_each_runs_once_per_subscription():
    received = []

    def advise_outer(request, next):
        received.append("outer start")
        return next(request.with_context(n=request.context["n"] + 1)).pipe(
            chat.on_end(lambda _: received.append("outer end"))
        )

    async def advise_inner(request, next):
        received.append(request.context["n"])
        return next(request).pipe(chat.on_end(lambda _: received.append("inner end")))

    spec = make_tool_request().advisors(advise_outer, advise_inner).context(n=1)
    flux = spec.stream().content()
    assert received == []
    assert (list(flux), asyncio.run(spec.acall()).content()) == (["Done"], "Done")
    assert received == ["outer start", 2, "inner end", "outer end"] * 2


def test_attached_data_reaches_the_caller():
    spec = pickle.loads(pickle.dumps(make_tool_request().advisors(attach_sources)))
    chunks = list(spec.stream().chat_response())
    aggregated, short_circuited = (
        variant.call().chat_response() for variant in (spec, spec.advisors(return_fixed_response))
    )
    for response in (
        chunks[0],
        chunks[-1],
        aggregated,
        short_circuited,
        rc.ChatResponse.from_json(aggregated.to_json()),
    ):
        assert response.metadata.attached == {"sources": ["a"]}


def test_short_circuiting_advisor_sends_no_request():
    model = FakeChatModel("Yes")
    assert ChatClient(model, advisors=[return_fixed_response]).prompt("Hi").call().content() == "No"
    assert not model.prompts


async def await_next_stream(request, next):
    return await next(request)


@pytest.mark.parametrize(
    "advisor", [lambda request, next: None, lambda request, next: next("Hi"), await_next_stream]
)
def test_advisor_misuse_raises_configuration_error(advisor):
    with pytest.raises(rc.ConfigurationError, match="advisor"):
        ChatClient(FakeChatModel("Hi"), advisors=[advisor]).prompt("Hi").call()


def test_advisor_exception_fails_the_stream():
    errors = []
    ChatClient(FakeChatModel("Hi"), advisors=[lambda *_: 1 / 0]).prompt("Hi").stream().content().subscribe(
        on_error=errors.append
    )
    wait_until(lambda: errors)
    assert isinstance(errors[0], ZeroDivisionError)


def test_disposal_cancels_an_async_advisor():
    started, ended, model = threading.Event(), threading.Event(), FakeChatModel("Hi")

    async def sleep_until_cancelled(request, next):
        started.set()
        try:
            await asyncio.sleep(3600)
        finally:
            ended.set()

    subscription = (
        ChatClient(model, advisors=[sleep_until_cancelled]).prompt("Hi").stream().content().subscribe()
    )
    assert started.wait(30)
    subscription.dispose()
    assert ended.wait(30)
    assert not model.prompts


def test_tool_hooks_nest_and_must_return_a_result():
    def make_hook_advisor(suffix):
        async def append_suffix(call, proceed):
            text = (await proceed()).text
            return suffix and rc.ToolMessage(text + suffix, call.id)

        return lambda request, next: next(request.with_tool_hook(append_suffix))

    spec = make_tool_request(rc.tool(add, return_direct=True))
    assert spec.advisors(make_hook_advisor("a"), make_hook_advisor("b")).call().content() == "2ba"
    with pytest.raises(rc.ConfigurationError, match="hook"):
        make_tool_request().advisors(make_hook_advisor(None)).call()


def test_attached_data_round_trips_through_json():
    @dataclasses.dataclass
    class Source:
        page: int

    def call_with_attachment(item):
        spec = ChatClient(FakeChatModel("Hi")).prompt("Hi")
        return spec.advisors(lambda request, next: next(request).pipe(attach(source=item))).call()

    response = call_with_attachment(Source(1)).chat_response()
    assert response.metadata.attached == {"source": {"page": 1}}
    assert rc.ChatResponse.from_json(response.to_json()) == response
    with pytest.raises(rc.ConfigurationError, match="attach"):
        call_with_attachment(object())
