"""Response builders and a request validator for Anthropic's Messages protocol."""

import json
import re
from functools import cache

PREFIX = "anthropic"
URL_ENDING = ""
CONTENT_TYPE = "text/event-stream"
ENDS_AT = 1
SECRET = "anthropic-signature-4711"


def encode_event(type, **fields):
    data = json.dumps({"type": type, **fields}, ensure_ascii=False, separators=(",", ":"))
    return f"event: {type}\ndata: {data}\n\n".encode()


ERROR_EVENT = encode_event("error", error={"type": "api_error", "message": "It broke"})


def encode_block(index, start, *deltas):
    return [
        encode_event("content_block_start", index=index, content_block=start),
        *(encode_event("content_block_delta", index=index, delta=delta) for delta in deltas),
        encode_event("content_block_stop", index=index),
    ]


def encode_message(events, stop_reason="end_turn", output_tokens=1, **delta_fields):
    start = {"id": "resp-1", "type": "message", "role": "assistant", "model": "m", "content": []}
    return [
        encode_event("message_start", message=start | {"usage": {"input_tokens": 5, "output_tokens": 1}}),
        *events,
        encode_event(
            "message_delta",
            delta={"stop_reason": stop_reason, **delta_fields},
            usage={"output_tokens": output_tokens},
        ),
        encode_event("message_stop"),
    ]


def answer(*texts):
    deltas = [{"type": "text_delta", "text": text} for text in texts]
    return encode_message(encode_block(0, {"type": "text", "text": ""}, *deltas), output_tokens=len(texts))


def tool_answer(*calls):
    events = encode_block(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Thinking."},
        {"type": "signature_delta", "signature": SECRET},
    )
    for index, (id, name, arguments) in enumerate(calls, 1):
        text = json.dumps(arguments)
        deltas = [
            {"type": "input_json_delta", "partial_json": fragment} for fragment in ("", text[:3], text[3:])
        ]
        events += encode_block(index, {"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas)
    return encode_message(events, "tool_use", len(calls))


@cache
def _get_request_type():
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from pydantic import TypeAdapter

    return TypeAdapter(MessageCreateParamsStreaming)


def _expand_iterables(value):
    """Convert iterables to lists, because pydantic validates an `Iterable` lazily."""
    if hasattr(value, "model_fields_set"):  # A request may also contain response blocks.
        value = {key: getattr(value, key) for key in value.model_fields_set & set(type(value).model_fields)}
    if isinstance(value, dict):
        return {key: _expand_iterables(item) for key, item in value.items()}
    return (
        [_expand_iterables(item) for item in value]
        if hasattr(value, "__iter__") and type(value) is not str
        else value
    )


def get_blocks(turn):
    content = turn["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_request(request):
    assert request.path.endswith("/v1/messages") and request.headers["anthropic-version"] == "2023-06-01"
    # Only older models accept these fields, and the SDK's types no longer include them.
    body = {key: item for key, item in request.json.items() if key not in ("temperature", "top_p", "top_k")}
    # Validation drops unknown fields, so they cause an inequality.
    assert _expand_iterables(_get_request_type().validate_python(body)) == body
    assert body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0)
    assert all(part["text"].strip() for part in body.get("system", ()))

    role, pending_ids, used_ids = None, [], set()
    for turn in body["messages"]:
        assert turn["role"] != role and turn["content"]
        role, blocks = turn["role"], get_blocks(turn)
        result_ids = [part["tool_use_id"] for part in blocks if part["type"] == "tool_result"]
        assert result_ids == pending_ids == [part.get("tool_use_id") for part in blocks[: len(pending_ids)]]
        pending_ids = [part["id"] for part in blocks if part["type"] == "tool_use"]
        for id in pending_ids:
            assert re.fullmatch("[a-zA-Z0-9_-]+", id) and id not in used_ids
            used_ids.add(id)
        assert all(part["text"].strip() for part in blocks if part["type"] == "text")
        assert all(part["signature"] for part in blocks if part["type"] == "thinking")
    assert role and not pending_ids


def results(request):
    blocks = [part for turn in request.json["messages"] for part in get_blocks(turn)]
    contents = [part.get("content", "") for part in blocks if part["type"] == "tool_result"]
    return [c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents]
