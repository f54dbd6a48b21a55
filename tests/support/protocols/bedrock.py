"""Response builders and a request validator for Bedrock's ConverseStream protocol."""

import json
import re
import struct
from functools import cache
from zlib import crc32

PREFIX = "bedrock"
URL_ENDING = ""
CONTENT_TYPE = "application/vnd.amazon.eventstream"
ENDS_AT = 1
SECRET = "c2lnbmVkLWJ5LWJlZHJvY2s="


def encode_prelude(total_size, header_size):
    sizes = struct.pack(">II", total_size, header_size)
    return sizes + struct.pack(">I", crc32(sizes))


def encode_frame(headers, payload=b"", raw_headers=b""):
    for name, value in headers.items():
        raw_headers += (
            struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        )
    start = encode_prelude(16 + len(raw_headers) + len(payload), len(raw_headers)) + raw_headers + payload
    return start + struct.pack(">I", crc32(start))


def event(kind, **payload):
    headers = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    return encode_frame(headers, json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode())


def encode_exception(kind, message="It broke"):
    headers = {":exception-type": kind, ":content-type": "application/json", ":message-type": "exception"}
    return encode_frame(headers, json.dumps({"message": message}).encode())


ERROR_EVENT = encode_exception("internalServerException")
START = event("messageStart", role="assistant")


def encode_block(index, *deltas, start=None):
    return [
        *([event("contentBlockStart", contentBlockIndex=index, start=start)] if start else []),
        *(event("contentBlockDelta", contentBlockIndex=index, delta=delta) for delta in deltas),
        event("contentBlockStop", contentBlockIndex=index),
    ]


def ending(reason="end_turn", tokens=1, **usage):
    usage = {"inputTokens": 5, "outputTokens": tokens, "totalTokens": 5 + tokens} | usage
    return [event("messageStop", stopReason=reason), event("metadata", usage=usage, metrics={"latencyMs": 9})]


def answer(*texts):
    return [START, *encode_block(0, *({"text": text} for text in texts)), *ending(tokens=len(texts))]


def tool_answer(*calls):
    thinking = {"reasoningContent": {"text": "Thinking."}}, {"reasoningContent": {"signature": SECRET}}
    events = [START, *encode_block(0, *thinking)]
    for index, (id, name, arguments) in enumerate(calls, 1):
        text = json.dumps(arguments)
        deltas = ({"toolUse": {"input": fragment}} for fragment in (text[:3], text[3:]))
        events += encode_block(index, *deltas, start={"toolUse": {"toolUseId": id, "name": name}})
    return events + ending("tool_use", len(calls))


@cache
def _get_request_shape():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime").operation_model("ConverseStream").input_shape


def _get_client_blocks(message, kind):
    return [block[kind] for block in message["content"] if kind in block and "type" not in block[kind]]


def check_request(request):
    from botocore.validate import validate_parameters

    body = request.json
    assert re.fullmatch("/model/[^/:]+/converse-stream", request.path)
    validate_parameters(body | {"modelId": "m"}, _get_request_shape())
    pending_ids, used_ids = [], set()
    for index, message in enumerate(body["messages"]):
        blocks = message["content"]
        assert message["role"] == ("user", "assistant")[index % 2]
        assert blocks and all(block["text"].strip() for block in blocks if "text" in block)
        assert [result["toolUseId"] for result in _get_client_blocks(message, "toolResult")] == pending_ids
        assert all("toolResult" in block for block in blocks[: len(pending_ids)])
        pending_ids = [call["toolUseId"] for call in _get_client_blocks(message, "toolUse")]
        for id in pending_ids:
            assert re.fullmatch("[a-zA-Z0-9_.:-]{1,64}", id) and id not in used_ids
            used_ids.add(id)
    assert not pending_ids
    assert "toolConfig" in body or not used_ids


def results(request):
    return [
        "".join(block.get("text", "") for block in result["content"])
        for message in request.json["messages"]
        for result in _get_client_blocks(message, "toolResult")
    ]
