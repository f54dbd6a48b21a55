"""ChatClient and its request builder, with call() and stream()."""

import asyncio
import pickle
import threading

import pytest
import reactivex
from reactivex import operators as ops

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatModel,
    ChatOptions,
    ChatResponse,
    ChatResponseMetadata,
    ConfigurationError,
    Flux,
    Generation,
    Media,
    Prompt,
    ToolCall,
    ToolMessage,
    TruncatedStreamError,
    Usage,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.advisors import meter
from reactive_chat.operators import aggregate, on_end
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import TRUNCATE, Reply

QUESTION = "Why is the sky blue?"


@pytest.fixture
def client(server):
    return ChatClient(
        create_mock_model(server.reply(Reply(*encode_response("Ray", "leigh")))), system="Be brief."
    )


def get_sent_messages(server):
    return [(message["role"], message["content"]) for message in server.requests[-1].json["messages"]]


def print_all(flux):
    done = threading.Event()
    flux.subscribe(print, on_completed=done.set)
    assert done.wait(30)


def test_call_and_stream(client, server, capsys):
    response = client.prompt(QUESTION).call().chat_response()
    assert response.result.output.text == "Rayleigh"
    assert response.result.metadata.finish_reason == "stop"
    assert response.metadata.usage.total_tokens == 7
    assert get_sent_messages(server) == [("system", "Be brief."), ("user", QUESTION)]

    flux = client.prompt(QUESTION).stream().chat_response()
    assert len(server.requests) == 1
    print_all(flux.pipe(chat.skip_empty(), chat.extract_text()))
    assert capsys.readouterr().out == "Ray\nleigh\n"

    async def main():
        return [text async for text in client.prompt("Hi").stream().content()]

    assert list(client.prompt("Hi").stream().content()) == asyncio.run(main()) == ["Ray", "leigh"]


def test_text_and_usage_can_be_extracted_with_flat_map(client, capsys):
    token_counts = []

    def handle_chunk(chunk):
        if chunk.result is None or chunk.result.output is None:
            return reactivex.empty()
        if chunk.metadata.usage is not None:
            token_counts.append((chunk.metadata.usage.prompt_tokens, chunk.metadata.usage.completion_tokens))
        return reactivex.just(chunk.result.output.text)

    print_all(client.prompt(QUESTION).stream().chat_response().pipe(ops.flat_map(handle_chunk)))
    assert (capsys.readouterr().out.split(), token_counts) == (["Ray", "leigh"], [(5, 2)])


@pytest.mark.parametrize("send_request", [lambda spec: spec.call(), lambda spec: asyncio.run(spec.acall())])
def test_call_sends_one_request_eagerly(client, server, send_request):
    result = send_request(client.prompt("Hi"))
    assert len(server.requests) == 1
    assert (result.content(), result.chat_response().metadata.usage) == ("Rayleigh", Usage(5, 2))
    assert len(server.requests) == 1


def test_call_retries_a_truncated_response_and_stream_does_not(client, server):
    truncated_reply = Reply(encode_event("partial"), TRUNCATE)
    server.reply(truncated_reply, truncated_reply, Reply(*encode_response("complete")))
    with pytest.raises(TruncatedStreamError):
        list(client.prompt("Hi").stream().content())
    assert client.prompt("Hi").call().content() == "complete"


@pytest.mark.parametrize(
    ("build_request", "messages"),
    [
        (lambda spec: spec.user("{x} $y %s"), [("system", "Be brief."), ("user", "{x} $y %s")]),
        (lambda spec: spec.user("a").system("1").system("{2}"), [("system", "{2}"), ("user", "a")]),
        (
            lambda spec: spec.system(None).messages(
                ["a", AssistantMessage("b")], {"role": "user", "content": "c"}
            ),
            [("user", "a"), ("assistant", "b"), ("user", "c")],
        ),
    ],
)
def test_builder_methods_set_the_messages(client, server, build_request, messages):
    build_request(client.prompt()).call()
    assert get_sent_messages(server) == messages


def test_a_user_message_with_media(client, server):
    client.prompt().user("Look", Media("image/png", b"png")).call()
    assert [part["type"] for part in get_sent_messages(server)[-1][1]] == ["text", "image_url"]


def test_the_builder_is_immutable_and_sends_nothing(client, server):
    base = client.prompt("a")
    repr(base.user("b").system("other").options(seed=1).stream().content()), repr(base), repr(client)
    base.call()
    assert (len(server.requests), get_sent_messages(server)) == (1, [("system", "Be brief."), ("user", "a")])
    assert "seed" not in server.requests[0].json


def test_options_override_field_by_field(server):
    model = create_mock_model(
        server.reply(Reply(*encode_response("a"))), seed=1, top_p=0.1, extra_body={"x": {"a": 1}}
    )
    client = ChatClient(model, top_p=0.2, temperature=1, stop="client")
    spec = client.prompt(Prompt.of("Hi", stop="prompt")).options(ChatOptions(temperature=0))
    spec.options(extra_body={"x": {"b": 2}}).call()
    expected = {"seed": 1, "top_p": 0.2, "temperature": 0, "stop": ["prompt"], "x": {"a": 1, "b": 2}}
    assert {name: server.requests[0].json[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda client: ChatClient("openai:gpt-test"), "chat_model"),
        (lambda client: ChatClient(client.model, max_token=1), "'max_tokens'"),
        (lambda client: client.prompt("Hi").options(sed=1), "'seed'"),
        (lambda client: client.prompt("Hi").options({"seed": 1}), "ChatOptions"),
        (lambda client: client.prompt().system(None).call(), "no messages"),
        (lambda client: client.prompt().user(["a", 1]), "cannot hold"),
    ],
)
def test_invalid_argument_error_names_the_cause(client, server, invalid_call, message):
    with pytest.raises(ConfigurationError, match=message):
        invalid_call(client)
    assert not server.requests


def test_client_is_picklable_and_its_repr_omits_the_api_key(client):
    client.prompt("Hi").call()
    assert pickle.loads(pickle.dumps(client)).prompt("Hi").call().content() == "Rayleigh"
    assert "sk-test-key" not in repr((client, client.prompt("Hi"), client.prompt("Hi").stream()))


def test_a_custom_model_implements_stream_only():
    class MockModel(ChatModel):
        def stream(self, prompt, **options):
            return reactivex.just(ChatResponse([Generation(AssistantMessage("Mock reply"))]))

    spec = ChatClient(MockModel()).prompt("Hi")
    assert isinstance(spec.stream().chat_response(), Flux)
    texts = spec.call().content(), *spec.stream().content(), MockModel().call("Hi").text
    assert (*texts, asyncio.run(MockModel().acall("Hi")).text) == ("Mock reply",) * 4


def make_on_end_advisor(endings):
    return lambda request, next: next(request).pipe(on_end(endings.append))


def test_custom_model_tool_results_properties_and_raw_are_preserved():
    result = ToolMessage("12", "c")

    class CustomModel(ChatModel):
        def stream(self, prompt, **options):
            output = AssistantMessage("Hi", properties={"source": "cache"})
            return reactivex.just(
                ChatResponse([Generation(output)], ChatResponseMetadata(raw={"a": 1}), [result])
            )

    spec = ChatClient(CustomModel(), advisors=[make_on_end_advisor([])]).prompt("Hi")
    response = spec.call().chat_response()
    assert response.result.output == AssistantMessage("Hi", properties={"source": "cache"})
    assert response.tool_results == (result,)
    assert [c.metadata.raw for c in spec.stream().chat_response() if c.text] == [{"a": 1}]


@pytest.mark.parametrize("is_aggregated", [False, True])
def test_custom_model_tool_rounds_are_preserved(is_aggregated):
    def look_up() -> str:
        return "Oslo"

    class AgentModel(ChatModel):
        def stream(self, prompt, **options):
            first = "Wait", ToolCall("1", "function", "look_up", "{}"), Usage(1, 1)
            inner = ChatClient(FakeChatModel(first, ("Done", Usage(10, 10))), tools=[look_up])
            chunks = inner.prompt(prompt).stream().chat_response()
            return chunks.pipe(aggregate()) if is_aggregated else chunks

    endings, records = [], []
    client = ChatClient(AgentModel(), advisors=[make_on_end_advisor(endings), meter(records.append)])
    response = client.prompt("Hi").call().chat_response()
    assert [message.text for message in response.messages] == ["Wait", "Oslo", "Done"]
    assert response.result.metadata.finish_reason == "stop" and not response.pending_calls
    assert [source.usage.total_tokens for source in (response.metadata, *endings, *records)] == [22] * 3


def test_a_custom_models_pending_calls_stay_pending():
    def look_up() -> str:
        return "Oslo"

    def pay() -> str:
        return "Paid"

    class AgentModel(ChatModel):
        def stream(self, prompt, **options):
            model = FakeChatModel(
                tuple(ToolCall(name, "function", name, "{}") for name in ("look_up", "pay"))
            )
            inner = ChatClient(model, tools=[look_up, tool(needs_approval=True)(pay)])
            return inner.prompt(prompt).stream().chat_response()

    response = (
        ChatClient(AgentModel(), advisors=[make_on_end_advisor([])]).prompt("Hi").call().chat_response()
    )
    assert [r.text for r in response.tool_results] == ["Oslo"] and [c.id for c in response.pending_calls] == [
        "pay"
    ]
