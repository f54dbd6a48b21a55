"""Response builders and a request validator for OpenAI's Responses protocol."""

import json
from collections.abc import Iterator
from functools import cache

PREFIX = "openai-responses"
URL_ENDING = "/v1"
CONTENT_TYPE = "text/event-stream"
ENDS_AT = 0
SECRET = "gAAAA-encrypted-reasoning"


def encode_event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields}, ensure_ascii=False)}\n\n".encode()


ERROR_EVENT = encode_event("error", code="server_error", message="It broke", param=None)


def make_response(items, tokens=1, **fields):
    usage = {"input_tokens": 5, "output_tokens": tokens, "total_tokens": 5 + tokens}
    base = {"id": "resp-1", "object": "response", "model": "m", "status": "completed"}
    return base | {"output": items, "usage": usage} | fields


def make_message(text, id="msg_1", **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "type": "message",
        "id": id,
        "role": "assistant",
        "status": "completed",
        "content": content,
    } | fields


def make_reasoning(text="Thinking.", **fields):
    summary = [{"type": "summary_text", "text": text}]
    return {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SECRET} | fields


def make_call(id, name, arguments, number=1):
    base = {"type": "function_call", "id": f"fc_{number}", "status": "completed"}
    return base | {"call_id": id, "name": name, "arguments": json.dumps(arguments)}


def _encode_item(index, item, initial_fields, channel, fragments, **block):
    position = {"output_index": index, "item_id": item["id"], **block}
    done_fields = {"arguments" if "arguments" in item else "text": "".join(fragments)}
    return [
        encode_event("response.output_item.added", output_index=index, item=item | initial_fields),
        *[encode_event(f"response.{channel}.delta", **position, delta=fragment) for fragment in fragments],
        encode_event(f"response.{channel}.done", **position, **done_fields),
        encode_event("response.output_item.done", output_index=index, item=item),
    ]


def _encode_response(events, items, tokens):
    created = encode_event("response.created", response=make_response([], status="in_progress", usage=None))
    return [created, *events, encode_event("response.completed", response=make_response(items, tokens))]


def answer(*texts):
    item = make_message("".join(texts))
    return _encode_response(
        _encode_item(0, item, {"content": []}, "output_text", texts, content_index=0), [item], len(texts)
    )


def tool_answer(*calls):
    items = [make_reasoning(), *[make_call(*arguments, number) for number, arguments in enumerate(calls, 1)]]
    initial_fields = {"summary": [], "encrypted_content": None}
    events = _encode_item(
        0, items[0], initial_fields, "reasoning_summary_text", ["Thinking."], summary_index=0
    )
    for index, item in enumerate(items[1:], 1):
        fragments = item["arguments"][:4], item["arguments"][4:]
        events += _encode_item(index, item, {"arguments": ""}, "function_call_arguments", fragments)
    return _encode_response(events, items, len(calls))


@cache
def _get_request_type():
    from openai.types.responses.response_create_params import ResponseCreateParams
    from pydantic import TypeAdapter

    return TypeAdapter(ResponseCreateParams)


@cache
def _get_item_types():
    from typing import get_args

    from openai.types.responses import ResponseInputItemParam
    from pydantic import TypeAdapter

    return [TypeAdapter(kind) for kind in get_args(ResponseInputItemParam)]


def _expand_iterables(value):
    """Convert iterators to lists, because pydantic validates an `Iterable` lazily."""
    if isinstance(value, dict):
        return {key: _expand_iterables(item) for key, item in value.items()}
    return [_expand_iterables(item) for item in value] if isinstance(value, (list, Iterator)) else value


def _is_valid(adapter, value):
    """Validation drops unknown fields, so the result differs if there are any."""
    try:
        return _expand_iterables(adapter.validate_python(value)) == value
    except ValueError:
        return False


def check_request(request):
    body = request.json
    assert request.path.endswith("/responses") and body["model"] and body["input"]
    assert _is_valid(_get_request_type(), body | {"input": ""}), body
    pending_ids, used_ids = [], set()
    for item, next_item in zip(body["input"], [*body["input"][1:], None], strict=True):
        assert any(_is_valid(adapter, item) for adapter in _get_item_types()), item
        kind = item.get("type", "message")
        if kind == "function_call":
            assert 0 < len(item["call_id"]) <= 64 and item["call_id"] not in used_ids, item
            used_ids.add(item["call_id"])
            pending_ids.append(item["call_id"])
        elif kind == "function_call_output":
            assert item["call_id"] in pending_ids, f"a result without a call: {item}"
            pending_ids.remove(item["call_id"])
        elif kind == "reasoning":
            assert next_item and next_item.get("role", "assistant") == "assistant", (
                "nothing follows reasoning"
            )
        elif kind == "message":
            assert item["role"] == "assistant" or not pending_ids, f"calls without a result: {pending_ids}"
            blocks = item["content"]
            assert blocks and (isinstance(blocks, str) or all(b.get("text") != "" for b in blocks)), item
    assert not pending_ids, f"calls without a result: {pending_ids}"


def results(request):
    outputs = [item["output"] for item in request.json["input"] if item.get("type") == "function_call_output"]
    return [o if isinstance(o, str) else "".join(block.get("text", "") for block in o) for o in outputs]
