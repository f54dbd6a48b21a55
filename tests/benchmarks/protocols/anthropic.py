"""Anthropic's Messages."""

from ..clients import ASYNC, BLOCKING, Client
from .openai import _create_unlimited_client, _get_client_settings

MODEL = "anthropic:x"
BASE_PATH = ""
HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "anthropic-ratelimit-requests-limit": "4000",
    "anthropic-ratelimit-requests-remaining": "3999",
    "anthropic-ratelimit-requests-reset": "2026-01-01T00:00:01Z",
    "anthropic-ratelimit-tokens-limit": "2400000",
    "anthropic-ratelimit-tokens-remaining": "2399000",
    "anthropic-ratelimit-tokens-reset": "2026-01-01T00:00:01Z",
    "request-id": "req_011CTk4vZq8mWn2Lx7RbYd3F",
}


def encode_events(tokens):
    from tests.support.protocols.anthropic import answer

    events = answer(*tokens)
    return events[:2], events[2:-3], events[-3:]


def _build_request(chat):
    messages = [message for message in chat.messages if message["role"] != "system"]
    request = {"model": "x", "max_tokens": 32_000, "messages": messages, "stream": True}
    if system := [
        {"type": "text", "text": message["content"]}
        for message in chat.messages
        if message["role"] == "system"
    ]:
        request["system"] = system
    if chat.tools:
        request["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in chat.tools
        ]
    return request


def _prepare_async_request(base_url, chat, http_client_type):
    from anthropic import AsyncAnthropic

    client = AsyncAnthropic(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(http_client_type)
    )
    request = _build_request(chat)

    async def send_request():
        stream = await client.messages.create(**request)
        return "".join([event.delta.text async for event in stream if event.type == "content_block_delta"])

    return send_request


def prepare_sdk(base_url, chat):
    from anthropic import DefaultAsyncHttpxClient

    return _prepare_async_request(base_url, chat, DefaultAsyncHttpxClient)


def prepare_sdk_aiohttp(base_url, chat):
    from anthropic import DefaultAioHttpClient

    return _prepare_async_request(base_url, chat, DefaultAioHttpClient)


def prepare_sdk_sync(base_url, chat):
    from anthropic import Anthropic, DefaultHttpxClient

    create = Anthropic(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultHttpxClient)
    ).messages.create
    request = _build_request(chat)
    return lambda: "".join(
        [event.delta.text for event in create(**request) if event.type == "content_block_delta"]
    )


PEERS = [
    Client("anthropic", ASYNC, prepare_sdk),
    Client("anthropic-aiohttp", ASYNC, prepare_sdk_aiohttp),
    Client("anthropic-sync", BLOCKING, prepare_sdk_sync),
]
