"""Response builders and a request validator for Ollama's native /api/chat protocol."""

import json

from ollama._types import ChatRequest, Message, Options

PREFIX = "ollama"
URL_ENDING = ""
CONTENT_TYPE = "application/x-ndjson"
ENDS_AT = 0
SECRET = None
ERROR_EVENT = b'{"error":"It broke"}\n'


def encode_line(content="", fields=None, **message):
    message = {"role": "assistant", "content": content, **message}
    data = {"model": "m", "created_at": "2025-01-01T00:00:00Z", "message": message, "done": False}
    return json.dumps(data | (fields or {}), ensure_ascii=False).encode() + b"\n"


def encode_done(tokens=1, **fields):
    summary = {"done": True, "done_reason": "stop", "prompt_eval_count": 5, "eval_count": tokens}
    return encode_line(fields=summary | fields)


def answer(*texts):
    return [*map(encode_line, texts), encode_done(len(texts))]


def tool_answer(*calls):
    lines = [
        encode_line(
            tool_calls=[{"id": id, "function": {"index": index, "name": name, "arguments": arguments}}]
        )
        for index, (id, name, arguments) in enumerate(calls)
    ]
    return [encode_line(thinking="Thinking."), *lines, encode_done(len(calls))]


def check_request(request):
    """Validate `request`. Fields of the server's api/types.go that the SDK omits are allowed explicitly."""
    body = request.json
    assert request.path == "/api/chat"
    ChatRequest.model_validate(body, strict=False)
    assert body.keys() <= {*ChatRequest.model_fields, "truncate", "shift"}
    assert body.get("options", {}).keys() <= Options.model_fields.keys()
    Options.model_validate(body.get("options", {}))
    used_ids, pending_calls = set(), []
    for message in body["messages"]:
        Message.model_validate(
            message | {"images": [{"value": image} for image in message.get("images", ())]}
        )
        assert message.keys() <= {*Message.model_fields, "tool_call_id"}
        if message["role"] == "tool":
            assert (message["tool_call_id"], message["tool_name"]) == pending_calls.pop(0)
            continue
        assert message["role"] in ("system", "user", "assistant") and not pending_calls
        for call in message.get("tool_calls", ()):
            assert call.keys() == {"id", "function"} and call["id"] not in used_ids
            assert call["function"].keys() == {"index", "name", "arguments"}
            used_ids.add(call["id"])
            pending_calls.append((call["id"], call["function"]["name"]))
    assert not pending_calls


def results(request):
    return [message["content"] for message in request.json["messages"] if message["role"] == "tool"]
