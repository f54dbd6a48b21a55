"""`chat_completions_response`, with the official SDK as the client."""

import openai
import pytest
import reactivex
from fastapi import FastAPI

from reactive_chat import ChatClient, FinishReason, Reasoning, ToolCall, Usage, tool
from reactive_chat.testing import FakeChatModel
from reactive_chat.web import chat_completions_response
from tests.support.asgi import serve  # noqa: F401
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_sse
from tests.support.server import TRUNCATE, Reply, build_json_reply

REQUEST = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}]}
CALLS = (
    ToolCall("a", "function", "lookup", '{"key": "x"}'),
    ToolCall("b", "function", "lookup", '{"key": "y"}'),
)


def lookup(key: str) -> str:
    return "found"


@pytest.fixture
def create_sdk_client(serve):  # noqa: F811
    def create_sdk_client(flux, **options):
        app = FastAPI()

        @app.post("/v1/chat/completions")
        def create_completion(body: dict):
            include_usage = body.get("stream_options", {}).get("include_usage", False)
            return chat_completions_response(
                flux, stream=body.get("stream"), include_usage=include_usage, **options
            )

        sdk = openai.OpenAI(base_url=serve(app) + "/v1", api_key="k", _strict_response_validation=True)
        return sdk.chat.completions

    return create_sdk_client


@pytest.fixture(params=["streamed", "non_streamed"])
def get_completion(request, create_sdk_client):
    def get_completion(flux, **options):
        sdk = create_sdk_client(flux, **options)
        if request.param == "non_streamed":
            return sdk.create(**REQUEST)
        with sdk.stream(**REQUEST, stream_options={"include_usage": True}) as stream:
            return stream.until_done().current_completion_snapshot

    return get_completion


def test_text_finish_and_usage(get_completion):
    counts = Usage(5, 3, cached_tokens=2, reasoning_tokens=1)
    completion = get_completion(
        FakeChatModel((" a\n\n", "\u2028", "天空 ", counts), name="inner").stream("Hi")
    )
    (choice,) = completion.choices
    assert (choice.message.role, choice.message.content) == ("assistant", " a\n\n\u2028天空 ")
    assert (choice.finish_reason, completion.model, completion.usage.total_tokens) == ("stop", "inner", 8)
    assert completion.usage.prompt_tokens_details.cached_tokens == 2
    assert completion.usage.completion_tokens_details.reasoning_tokens == 1


@pytest.mark.parametrize("texts", [("a", "b"), ()])
def test_plain_text(get_completion, texts):
    completion = get_completion(reactivex.of(*texts), model="mine")
    assert (completion.choices[0].message.content or "") == "".join(texts)
    assert (completion.choices[0].finish_reason, completion.model, completion.usage) == ("stop", "mine", None)


def test_usage_is_streamed_only_on_request(create_sdk_client):
    chunks = list(create_sdk_client(FakeChatModel("Hi there").stream("Hi")).create(**REQUEST, stream=True))
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "stop"]
    assert len({chunk.id for chunk in chunks}) == 1


def test_sdk_ignores_heartbeats(get_completion):
    completion = get_completion(
        FakeChatModel((0.1, "a", 0.1, "b")).stream("Hi"), first_chunk_wait=0, heartbeat=0.02
    )
    assert completion.choices[0].message.content == "ab"


@pytest.mark.parametrize("is_enabled", [False, True])
def test_reasoning_is_sent_only_if_enabled(get_completion, is_enabled):
    completion = get_completion(
        FakeChatModel((Reasoning("Let"), Reasoning(" me"), "Hi")).stream("Hi"), reasoning=is_enabled
    )
    assert completion.choices[0].message.to_dict().get("reasoning_content") == (
        "Let me" if is_enabled else None
    )


def test_refusal_is_sent(server, get_completion):
    server.reply(Reply(encode_event({"refusal": "No."}), encode_event(finish="stop"), DONE))
    assert get_completion(create_mock_model(server).stream("Hi")).choices[0].message.refusal == "No."


def test_several_candidates(server, get_completion):
    texts = encode_event("b", index=1), encode_event("a"), encode_event("d", index=1), encode_event("c")
    server.reply(Reply(*texts, encode_event(finish="stop"), encode_event(finish="length", index=1), DONE))
    choices = get_completion(create_mock_model(server).stream("Hi", n=2)).choices
    assert [(c.index, c.message.content, c.finish_reason) for c in choices] == [
        (0, "ac", "stop"),
        (1, "bd", "length"),
    ]


def test_cancelled_response_has_finish_reason_length(get_completion):
    (choice,) = get_completion(FakeChatModel(("Hel", FinishReason.CANCELLED)).stream("Hi")).choices
    assert choice.finish_reason == "length"


def test_pending_tool_calls_are_sent_to_the_client(get_completion):
    (choice,) = get_completion(FakeChatModel(CALLS).stream("Hi"), tool_calls=True).choices
    sent = [ToolCall(c.id, c.type, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    assert (tuple(sent), choice.finish_reason) == (CALLS, "tool_calls")


def test_calls_that_wait_for_approval_stay_on_the_server(get_completion):
    client = ChatClient(FakeChatModel(CALLS), tools=[tool(lookup, needs_approval=True)])
    (choice,) = get_completion(client.prompt("Hi").stream().chat_response()).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_server_side_tool_rounds_form_one_completion(get_completion):
    client = ChatClient(FakeChatModel((*CALLS, Usage(3, 4)), ("Found", Usage(10, 1))), tools=[lookup])
    completion = get_completion(client.prompt("Hi").stream().chat_response(), tool_calls=True)
    (choice,) = completion.choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "Found",
        None,
        "stop",
    )
    assert completion.usage.total_tokens == 18


def test_provider_401_maps_to_502_and_is_not_retried(server, get_completion):
    server.reply(build_json_reply({"error": {"message": "org-secret"}}, 401))
    with pytest.raises(openai.InternalServerError) as exc_info:
        get_completion(create_mock_model(server).stream("Hi"), first_chunk_wait=30)
    assert (exc_info.value.status_code, exc_info.value.code, len(server.requests)) == (502, "model_error", 1)
    assert "org-secret" not in exc_info.value.response.text


@pytest.mark.parametrize("ending", [TRUNCATE, encode_sse({"error": {"message": "org-secret"}})])
def test_mid_stream_error_raises_in_the_sdk(server, get_completion, ending):
    server.reply(Reply(encode_event("Hel"), ending))
    with pytest.raises(openai.APIError, match="The model failed to answer"):
        get_completion(create_mock_model(server).stream("Hi"))
    assert len(server.requests) == 1


def test_unsupported_item_type_is_rejected(get_completion, caplog):
    with pytest.raises(openai.InternalServerError):
        get_completion(reactivex.just({"a": 1}))
    assert "got dict" in caplog.text


def test_client_messages_reach_the_model(server, serve):  # noqa: F811
    app, model = FastAPI(), create_mock_model(server.reply(Reply(*encode_response("Hello"))))

    @app.post("/chat/completions")
    async def create_completion(body: dict):
        return chat_completions_response(model.stream(body["messages"]), stream=body.get("stream"))

    completion = openai.OpenAI(base_url=serve(app), api_key="k").chat.completions.create(
        **REQUEST, stream=False
    )
    assert completion.choices[0].message.content == "Hello"
    assert server.requests[0].json["messages"] == REQUEST["messages"]
