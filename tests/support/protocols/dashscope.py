"""Response builders and a request validator for DashScope's native protocol."""

import inspect
import json

PREFIX = "dashscope"
URL_ENDING = "/api/v1"
CONTENT_TYPE = "text/event-stream;charset=UTF-8"
ENDS_AT = 0
SECRET = None
ERROR_EVENT = (
    b"id:9\nevent:error\n:HTTP_STATUS/500\n"
    b'data:{"code":"InternalError","message":"It broke","request_id":"resp-1"}\n\n'
)


def event(output, tokens=1, **usage):
    usage = {"total_tokens": 5 + tokens, "output_tokens": tokens, "input_tokens": 5} | usage
    data = {"output": output, "usage": usage, "request_id": "resp-1"}
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return f"id:{tokens}\nevent:result\n:HTTP_STATUS/200\ndata:{text}\n\n".encode()


def choice(content="", finish="null", index=0, **fields):
    message = {"content": content, "role": "assistant", **fields}
    return {"choices": [{"message": message, "index": index, "finish_reason": finish}]}


def answer(*texts):
    events = [event(choice(text), count) for count, text in enumerate(texts, 1)]
    return [*events, event(choice(finish="stop"), len(texts))]


def tool_answer(*calls):
    outputs = [choice(reasoning_content="Thinking.")]
    for index, (call_id, name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        for fragment_id, function in (
            (call_id, {"name": name, "arguments": text[:1]}),
            ("", {"arguments": text[1:]}),
        ):
            call = {"index": index, "id": fragment_id, "type": "function", "function": function}
            outputs.append(choice(tool_calls=[call]))
    outputs.append(choice(finish="tool_calls"))
    return [event(output, count) for count, output in enumerate(outputs, 1)]


def check_request(request):
    from dashscope.protocols.native import NativeProtocol
    from dashscope.types.messages import normalize_messages

    body, protocol = request.json, NativeProtocol()
    assert request.path in (URL_ENDING + protocol.PATH, URL_ENDING + protocol.MULTIMODAL_PATH)
    assert request.headers["x-dashscope-sse"] == "enable"
    parameters = body["parameters"].keys() - {"result_format", "incremental_output"}
    assert parameters <= inspect.signature(protocol.build_chat_request).parameters.keys()
    assert body.keys() == {"model", "input", "parameters"} and body["input"].keys() == {"messages"}

    messages, used_ids, pending_ids = body["input"]["messages"], set(), []
    for message, typed in zip(messages, normalize_messages(messages), strict=True):
        assert not typed.model_extra and typed.role in ("system", "user", "assistant", "tool")
        if typed.role == "tool":
            assert typed.tool_call_id == pending_ids.pop(0)
            continue
        assert not pending_ids, "a call has no result"
        assert message["content"] or typed.tool_calls
        assert isinstance(message["content"], str) or all(all(b.values()) for b in message["content"])
        for call in typed.tool_calls or ():
            assert call.id and call.id not in used_ids and call.function.name and not call.model_extra
            json.loads(call.function.arguments)
            used_ids.add(call.id)
            pending_ids.append(call.id)
    assert not pending_ids, "a call has no result"


def results(request):
    contents = [m["content"] for m in request.json["input"]["messages"] if m["role"] == "tool"]
    return [c if isinstance(c, str) else "".join(block.get("text", "") for block in c) for c in contents]
