"""Ollama's native /api/chat."""

import json

from ..clients import ASYNC, BLOCKING, Client

MODEL = "ollama:x"
BASE_PATH = ""
HEADERS = {"content-type": "application/x-ndjson"}


def encode_events(tokens):
    def encode_line(content, **fields):
        message = {"role": "assistant", "content": content}
        data = {
            "model": "qwen3:4b",
            "created_at": "2026-08-17T15:57:12.772341Z",
            "message": message,
            **fields,
        }
        return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"

    summary = {
        "done_reason": "stop",
        "total_duration": 1471383958,
        "load_duration": 64202792,
        "prompt_eval_count": 50,
        "prompt_eval_duration": 591535833,
        "eval_count": len(tokens),
        "eval_duration": 717143165,
    }
    return [], [encode_line(token, done=False) for token in tokens], [encode_line("", done=True, **summary)]


def _create_client(client_type, base_url):
    import httpx

    return client_type(base_url, limits=httpx.Limits(keepalive_expiry=60))


def _build_request(chat):
    tools = [{"type": "function", "function": tool} for tool in chat.tools]
    return {"model": "x", "messages": chat.messages, "tools": tools, "stream": True}


def prepare_sdk(base_url, chat):
    from ollama import AsyncClient

    client, request = _create_client(AsyncClient, base_url), _build_request(chat)

    async def send_request():
        return "".join([chunk.message.content async for chunk in await client.chat(**request)])

    return send_request


def prepare_sdk_sync(base_url, chat):
    import ollama

    client, request = _create_client(ollama.Client, base_url), _build_request(chat)
    return lambda: "".join([chunk.message.content for chunk in client.chat(**request)])


PEERS = [Client("ollama", ASYNC, prepare_sdk), Client("ollama-sync", BLOCKING, prepare_sdk_sync)]
