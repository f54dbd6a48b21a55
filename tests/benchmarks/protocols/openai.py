"""OpenAI's Chat Completions."""

import json
import os
import random
import string

from ..clients import ASYNC, BLOCKING, HAND_WRITTEN, Client

MODEL = "openai:x"
BASE_PATH = "/v1"
HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "openai-processing-ms": "212",
    "openai-version": "2020-10-01",
    "x-ratelimit-limit-requests": "10000",
    "x-ratelimit-limit-tokens": "200000",
    "x-ratelimit-remaining-requests": "9999",
    "x-ratelimit-remaining-tokens": "199950",
    "x-ratelimit-reset-requests": "8.64s",
    "x-ratelimit-reset-tokens": "15ms",
    "x-request-id": "req_5f0c2a7d91b34e68a1c0d3e7b9246f85",
}
# A number, because the aiohttp transport interprets None as its default of 100.
MAX_CONNECTIONS = 100_000


def encode_events(tokens):
    rng = random.Random(0)

    def encode_event(choices, usage=None):
        chunk = {
            "id": "chatcmpl-Bq7Zk2LxW9mTn4RcVd8YhJs3PfGa1",
            "object": "chat.completion.chunk",
            "created": 1760000000,
            "model": "gpt-4o-mini-2024-07-18",
            "service_tier": "default",
            "system_fingerprint": "fp_3b8d1c60e7",
            "choices": choices,
            "usage": usage,
            "obfuscation": "".join(rng.choices(string.ascii_letters, k=rng.randrange(16))),
        }
        return f"data: {json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()

    def encode_delta(finish_reason=None, **fields):
        return encode_event([{"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish_reason}])

    usage = {
        "prompt_tokens": 50,
        "completion_tokens": len(tokens),
        "total_tokens": 50 + len(tokens),
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }
    return (
        [encode_delta(role="assistant", content="", refusal=None)],
        [encode_delta(content=token) for token in tokens],
        [encode_delta("stop"), encode_event([], usage), b"data: [DONE]\n\n"],
    )


def _create_unlimited_client(http_client_type):
    import httpx2

    limits = httpx2.Limits(
        max_connections=MAX_CONNECTIONS, max_keepalive_connections=MAX_CONNECTIONS, keepalive_expiry=60
    )
    return http_client_type(limits=limits)


def _get_client_settings(base_url):
    return {"base_url": base_url, "api_key": "k", "timeout": 600}


def _build_tool_options(chat):
    return {"tools": [{"type": "function", "function": tool} for tool in chat.tools]} if chat.tools else {}


def _build_request(chat):
    usage = {"include_usage": True}
    return {
        "model": "x",
        "messages": chat.messages,
        "stream": True,
        "stream_options": usage,
        **_build_tool_options(chat),
    }


def _prepare_sync_request(create, request):
    return lambda: "".join(
        [chunk.choices[0].delta.content or "" for chunk in create(**request) if chunk.choices]
    )


def _prepare_async_request(create, request):
    async def send_request():
        return "".join(
            [chunk.choices[0].delta.content or "" async for chunk in await create(**request) if chunk.choices]
        )

    return send_request


def prepare_sdk(base_url, chat):
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    client = AsyncOpenAI(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultAsyncHttpxClient)
    )
    return _prepare_async_request(client.chat.completions.create, _build_request(chat))


def prepare_sdk_aiohttp(base_url, chat):
    return _prepare_async_request(
        create_aiohttp_sdk_client(base_url).chat.completions.create, _build_request(chat)
    )


def create_aiohttp_sdk_client(base_url):
    from openai import AsyncOpenAI, DefaultAioHttpClient

    return AsyncOpenAI(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultAioHttpClient)
    )


def prepare_sdk_sync(base_url, chat):
    from openai import DefaultHttpxClient, OpenAI

    client = OpenAI(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultHttpxClient)
    )
    return _prepare_sync_request(client.chat.completions.create, _build_request(chat))


def _create_langchain_model(base_url, chat, **http_client):
    from langchain_core.messages import convert_to_messages
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="x", stream_usage=True, **_get_client_settings(base_url), **http_client)
    return model, convert_to_messages(chat.messages), _build_tool_options(chat)


def prepare_langchain(base_url, chat):
    from openai import DefaultAioHttpClient

    model, messages, tools = _create_langchain_model(
        base_url, chat, http_async_client=_create_unlimited_client(DefaultAioHttpClient)
    )

    async def send_request():
        return "".join([chunk.content async for chunk in model.astream(messages, **tools)])

    return send_request


def prepare_langchain_sync(base_url, chat):
    from openai import DefaultHttpxClient

    model, messages, tools = _create_langchain_model(
        base_url, chat, http_client=_create_unlimited_client(DefaultHttpxClient)
    )
    return lambda: "".join([chunk.content for chunk in model.stream(messages, **tools)])


def _configure_litellm(base_url, chat):
    # LiteLLM reads its limits on import.
    os.environ["AIOHTTP_CONNECTOR_LIMIT"] = os.environ["AIOHTTP_CONNECTOR_LIMIT_PER_HOST"] = str(
        MAX_CONNECTIONS
    )
    import litellm

    return litellm, _build_request(chat) | _get_client_settings(base_url) | {"model": "openai/x"}


def prepare_litellm(base_url, chat):
    litellm, request = _configure_litellm(base_url, chat)
    return _prepare_async_request(litellm.acompletion, request)


def prepare_litellm_sync(base_url, chat):
    litellm, request = _configure_litellm(base_url, chat)
    return _prepare_sync_request(litellm.completion, request)


def _convert_to_pydantic_ai(messages):
    from pydantic_ai import messages as types

    part_types = {"system": types.SystemPromptPart, "user": types.UserPromptPart}
    tool_names = {}
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant":
            calls = [
                types.ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])
                for call in message.get("tool_calls", ())
            ]
            tool_names = {call.tool_call_id: call.tool_name for call in calls}
            yield types.ModelResponse([types.TextPart(content), *calls] if content else calls)
        elif call_id := message.get("tool_call_id"):
            yield types.ModelRequest([types.ToolReturnPart(tool_names[call_id], content, call_id)])
        else:
            yield types.ModelRequest([part_types[message["role"]](content)])


def prepare_pydantic_ai(base_url, chat):
    """Use its direct model API, which matches our abstraction level and has no agent graph overhead."""
    from pydantic_ai import messages as message_types
    from pydantic_ai.direct import model_request_stream
    from pydantic_ai.models import ModelRequestParameters
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.tools import ToolDefinition

    model = OpenAIChatModel("x", provider=OpenAIProvider(openai_client=create_aiohttp_sdk_client(base_url)))
    messages = [*_convert_to_pydantic_ai(chat.messages)]
    tools = [
        ToolDefinition(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"]
        )
        for tool in chat.tools
    ]
    parameters = ModelRequestParameters(function_tools=tools)

    async def send_request():
        texts = []
        async with model_request_stream(model, messages, model_request_parameters=parameters) as stream:
            async for event in stream:
                if isinstance(event, message_types.PartDeltaEvent):
                    texts.append(event.delta.content_delta)
                elif isinstance(event, message_types.PartStartEvent):
                    texts.append(event.part.content)
        return "".join(texts)

    return send_request


def prepare_liter_llm(base_url, chat):
    # `chat_stream` rejects the request class that the package's top level exports.
    from liter_llm import create_client
    from liter_llm._internal_bindings import ChatCompletionRequest

    client = create_client("k", base_url, timeout_secs=600)
    request = ChatCompletionRequest.from_json(json.dumps(_build_request(chat)))

    async def send_request():
        chunks = client.chat_stream(request)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])

    return send_request


def prepare_hand_written(base_url, chat):
    """The practical limit: no validation, timeout, retry, backpressure or metadata, and only the text."""
    import aiohttp
    import msgspec

    class Delta(msgspec.Struct):
        content: str | None = None

    class Choice(msgspec.Struct):
        delta: Delta

    class Chunk(msgspec.Struct):
        choices: list[Choice]

    decode_chunk = msgspec.json.Decoder(Chunk).decode
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        headers={"authorization": "Bearer k", "content-type": "application/json"},
    )
    url, request = f"{base_url}/chat/completions", _build_request(chat)

    async def send_request():
        texts, remainder = [], b""
        async with session.post(url, data=msgspec.json.encode(request)) as response:
            async for data in response.content.iter_any():
                *events, remainder = (remainder + data).split(b"\n\n")
                for event in events:
                    if event != b"data: [DONE]" and (choices := decode_chunk(event[6:]).choices):
                        texts.append(choices[0].delta.content or "")
        return "".join(texts)

    return send_request


PEERS = [
    Client("openai", ASYNC, prepare_sdk),
    Client("openai-aiohttp", ASYNC, prepare_sdk_aiohttp),
    Client("langchain", ASYNC, prepare_langchain),
    Client("litellm", ASYNC, prepare_litellm),
    Client("pydantic-ai", ASYNC, prepare_pydantic_ai),
    Client("liter-llm", ASYNC, prepare_liter_llm),
    Client(HAND_WRITTEN, ASYNC, prepare_hand_written),
    Client("openai-sync", BLOCKING, prepare_sdk_sync),
    Client("langchain-sync", BLOCKING, prepare_langchain_sync),
    Client("litellm-sync", BLOCKING, prepare_litellm_sync),
]
