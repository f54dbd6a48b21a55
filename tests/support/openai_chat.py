"""Chat Completions events, for scripting a server."""

import json

from reactive_chat import chat_model

DONE = b"data: [DONE]\n\n"


def encode_sse(data):
    return b"data: " + json.dumps(data, ensure_ascii=False).encode() + b"\n\n"


def encode_event(delta=None, finish=None, index=0, **fields):
    """Encode one SSE event. A str `delta` is shorthand for `{"content": delta}`."""
    delta = {"content": delta} if isinstance(delta, str) else delta or {}
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return encode_sse({"id": "chatcmpl-1", "model": "gpt-test", "choices": [choice]} | fields)


def encode_usage(prompt=5, completion=2):
    token_counts = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    return encode_event(choices=[], usage=token_counts)


def encode_response(*texts, finish="stop"):
    """Encode the events of a complete response, with 5 prompt tokens and one completion token per text."""
    role_event = encode_event({"role": "assistant", "content": ""})
    return [
        role_event,
        *map(encode_event, texts),
        encode_event(finish=finish),
        encode_usage(5, len(texts)),
        DONE,
    ]


def create_mock_model(server, **options):
    return chat_model(
        "openai:gpt-test", base_url=f"{server.url}/v1", **({"api_key": "sk-test-key"} | options)
    )
