"""Response builders and a request validator for Gemini's streamGenerateContent protocol."""

import json

PREFIX = "gemini"
URL_ENDING = ""
CONTENT_TYPE = "text/event-stream"
ENDS_AT = 0
SECRET = "c2lnbmVkLWJ5LUdlbWluaSEh"


def encode_event(*parts, usage=None, **candidate):
    data = {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}]}
    return encode_frame(data | {"responseId": "resp-1"} | ({"usageMetadata": usage} if usage else {}))


def encode_frame(data):
    return f"data: {json.dumps(data)}\r\n\r\n".encode()


ERROR_EVENT = encode_frame({"error": {"code": 500, "message": "It broke", "status": "INTERNAL"}})


def _encode_final_event(tokens):
    usage = {"promptTokenCount": 5, "candidatesTokenCount": tokens, "totalTokenCount": 5 + tokens}
    return encode_event({"text": ""}, finishReason="STOP", usage=usage)


def answer(*texts):
    return [*(encode_event({"text": text}) for text in texts), _encode_final_event(len(texts))]


def tool_answer(*calls):
    parts = [{"functionCall": {"id": id, "name": name, "args": arguments}} for id, name, arguments in calls]
    parts[0]["thoughtSignature"] = SECRET
    return [
        encode_event({"text": "Thinking.", "thought": True}),
        *map(encode_event, parts),
        _encode_final_event(len(calls)),
    ]


def _get_parts(content, key):
    return [part[key] for part in content["parts"] if key in part]


def check_request(request):
    from google.genai import types

    body = request.json
    fields = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
        "safetySettings": types.SafetySetting,
    }
    for key, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            fields[key].model_validate_json(json.dumps(item))

    assert request.path.endswith(":streamGenerateContent?alt=sse")
    pending_calls, ids, last_role = [], [], "model"
    for content in body["contents"]:
        role, parts = content["role"], content["parts"]
        assert parts and role in ("user", "model") and (role, last_role) != ("model", "model")
        assert all(part.get("text") != "" or "thoughtSignature" in part for part in parts)
        result_keys = [
            (result.get("id"), result["name"]) for result in _get_parts(content, "functionResponse")
        ]
        assert result_keys == pending_calls
        assert not result_keys or (role == "user" and len(result_keys) == len(parts))
        pending_calls = [(call.get("id"), call["name"]) for call in _get_parts(content, "functionCall")]
        if pending_calls and "gemini-2." not in request.path:
            assert next(part for part in parts if "functionCall" in part)["thoughtSignature"]
        ids += [id for id, _ in pending_calls if id]
        last_role = role
    assert not pending_calls and len(ids) == len(set(ids))


def results(request):
    responses = [
        r["response"] for content in request.json["contents"] for r in _get_parts(content, "functionResponse")
    ]
    return [response.get("output", response.get("error")) for response in responses]
