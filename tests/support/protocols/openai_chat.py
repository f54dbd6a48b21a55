"""Response builders and a request validator for the Chat Completions protocol."""

import json
from collections.abc import Iterator
from functools import cache

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import TypeAdapter

from tests.support.openai_chat import DONE, encode_event, encode_sse, encode_usage

PREFIX = "openai"
URL_ENDING = "/v1"
CONTENT_TYPE = "text/event-stream"
ENDS_AT = 2
SECRET = "c2VjcmV0LWNoYXQ"
ERROR_EVENT = encode_sse({"error": {"message": "It broke", "type": "server_error"}})


def _encode_response(deltas, finish, tokens):
    events = [
        *map(encode_event, [{"role": "assistant", "content": ""}, *deltas]),
        encode_event(finish=finish),
    ]
    return [
        item.replace(b'"chatcmpl-1"', b'"resp-1"', 1) for item in [*events, encode_usage(5, tokens), DONE]
    ]


def answer(*texts):
    return _encode_response(texts, "stop", len(texts))


def tool_answer(*calls):
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "text": "Thinking.", "signature": SECRET}]}]
    for index, (id, name, arguments) in enumerate(calls):
        start = {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        continuation = {"index": index, "function": {"arguments": json.dumps(arguments)}}
        deltas += [{"tool_calls": [start]}, {"tool_calls": [continuation]}]
    return _encode_response(deltas, "tool_calls", len(calls))


@cache
def _get_request_type():
    return TypeAdapter(CompletionCreateParamsStreaming)


def _expand_iterables(data):
    """Convert iterators to lists, because pydantic validates the SDK's `Iterable` fields lazily."""
    if isinstance(data, dict):
        return {key: _expand_iterables(item) for key, item in data.items()}
    return [_expand_iterables(item) for item in data] if isinstance(data, (list, Iterator)) else data


def check_request(request):
    assert request.path.endswith("/chat/completions")
    body = request.json
    for message in body["messages"]:
        # A gateway extension, which is sent back only to the server that produced it.
        if message["role"] == "assistant":
            message.pop("reasoning_details", None)
    # Validation drops unknown fields, so they cause an inequality.
    assert _expand_iterables(_get_request_type().validate_python(body)) == body
    used_ids, pending_ids = set(), []
    for message in body["messages"]:
        if message["role"] == "tool":
            assert pending_ids and message["tool_call_id"] == pending_ids.pop(0)
            continue
        assert not pending_ids, "calls without results"
        content = message["content"]
        assert content or (content is None and message.get("tool_calls"))
        assert not isinstance(content, list) or all(part.get("text") != "" for part in content)
        for call in message.get("tool_calls", ()):
            assert 0 < len(call["id"]) <= 40 and call["id"] not in used_ids
            used_ids.add(call["id"])
            pending_ids.append(call["id"])
    assert not pending_ids, "calls without results"


def results(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "tool"]
