"""OpenAI's Responses."""

import json

from ..clients import ASYNC, BLOCKING, Client
from .openai import HEADERS, _create_unlimited_client, _get_client_settings, create_aiohttp_sdk_client

__all__ = ["BASE_PATH", "HEADERS", "MODEL", "PEERS", "encode_events"]

MODEL = "openai-responses:x"
BASE_PATH = "/v1"
_DELTA = "response.output_text.delta"


def encode_events(tokens):
    sequence_numbers = iter(range(len(tokens) + 10))

    def encode_event(kind, **fields):
        data = {"type": kind, "sequence_number": next(sequence_numbers), **fields}
        return (
            f"event: {kind}\ndata: {json.dumps(data, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()
        )

    text = "".join(tokens)
    block = {"type": "output_text", "annotations": [], "logprobs": [], "text": ""}
    item = {"id": "msg_" + "5f0c2a7d91" * 5, "type": "message", "status": "in_progress", "role": "assistant"}
    done = item | {"status": "completed", "content": [block | {"text": text}]}
    location = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    response = {"id": "resp_" + "b34e68a1c0" * 5, "object": "response", "created_at": 1760000000}
    response |= {"model": "gpt-4o-mini-2024-07-18", "status": "in_progress", "output": [], "tools": []}
    usage = {
        "input_tokens": 50,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": len(tokens),
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 50 + len(tokens),
    }
    final = response | {"status": "completed", "output": [done], "usage": usage}
    return (
        [
            encode_event("response.created", response=response),
            encode_event("response.in_progress", response=response),
            encode_event("response.output_item.added", output_index=0, item=item | {"content": []}),
            encode_event("response.content_part.added", **location, part=block),
        ],
        [
            encode_event(_DELTA, **location, delta=token, logprobs=[], obfuscation="Zk2LxW9mTn4")
            for token in tokens
        ],
        [
            encode_event("response.output_text.done", **location, text=text, logprobs=[]),
            encode_event("response.content_part.done", **location, part=done["content"][0]),
            encode_event("response.output_item.done", output_index=0, item=done),
            encode_event("response.completed", response=final),
        ],
    )


def _build_request(chat):
    tools = (
        {"tools": [{"type": "function", "strict": False, **tool} for tool in chat.tools]}
        if chat.tools
        else {}
    )
    return {"model": "x", "input": chat.messages, "stream": True, "store": False, **tools}


def _prepare_async_request(client, request):
    async def send_request():
        return "".join(
            [event.delta async for event in await client.responses.create(**request) if event.type == _DELTA]
        )

    return send_request


def prepare_sdk(base_url, chat):
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    client = AsyncOpenAI(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultAsyncHttpxClient)
    )
    return _prepare_async_request(client, _build_request(chat))


def prepare_sdk_aiohttp(base_url, chat):
    return _prepare_async_request(create_aiohttp_sdk_client(base_url), _build_request(chat))


def prepare_sdk_sync(base_url, chat):
    from openai import DefaultHttpxClient, OpenAI

    client = OpenAI(
        **_get_client_settings(base_url), http_client=_create_unlimited_client(DefaultHttpxClient)
    )
    request = _build_request(chat)
    return lambda: "".join(
        [event.delta for event in client.responses.create(**request) if event.type == _DELTA]
    )


PEERS = [
    Client("openai", ASYNC, prepare_sdk),
    Client("openai-aiohttp", ASYNC, prepare_sdk_aiohttp),
    Client("openai-sync", BLOCKING, prepare_sdk_sync),
]
