"""Valid request bodies of each front-end protocol, which the fuzzer mutates."""

_IMAGE_URL = "data:image/png;base64,cG5n"
_CALL_PART = {"type": "tool-locate", "toolCallId": "c1", "input": {"a": 1}}
_AI_SDK_QUESTION = {
    "id": "q1",
    "role": "user",
    "parts": [
        {"type": "text", "text": "Hi"},
        {"type": "file", "mediaType": "image/png", "filename": "a.png", "url": _IMAGE_URL},
        {"type": "file", "mediaType": "image/png", "url": "https://cdn.example/a.png"},
    ],
}
_AI_SDK_PARTS = [
    {"type": "steering-message", "parts": [{"type": "text", "text": "Shorter"}]},
    _CALL_PART | {"state": "output-available", "output": {"city": "Oslo"}},
    _CALL_PART | {"state": "output-error", "errorText": "Failed"},
    _CALL_PART | {"state": "approval-responded", "approval": {"id": "r:c1", "approved": True}},
]
_AG_UI_IMAGE = {"type": "image", "source": {"type": "data", "value": "cG5n", "mimeType": "image/png"}}
_AG_UI_CALL = {"id": "c1", "function": {"name": "locate", "arguments": "{}"}}
_AG_UI_MESSAGES = [
    {"id": "q1", "role": "user", "content": [{"type": "text", "text": "Hi"}, _AG_UI_IMAGE]},
    {"id": "a1", "role": "assistant", "content": "Searching", "toolCalls": [_AG_UI_CALL]},
    {"id": "t1", "role": "tool", "toolCallId": "c1", "content": "Oslo"},
    {"id": "q2", "role": "user", "content": "Thanks"},
    {"id": "q3", "role": "user", "content": "Again"},
]
_AG_UI_INPUT = {"threadId": "chat", "runId": "run", "messages": _AG_UI_MESSAGES}

REQUEST_SEEDS = {
    "ai_sdk_request": [
        {"id": "chat", "message": _AI_SDK_QUESTION, "trigger": "regenerate-message", "messageId": "q1"},
        *(
            {"id": "chat", "messages": [_AI_SDK_QUESTION, {"id": "a1", "role": "assistant", "parts": [part]}]}
            for part in _AI_SDK_PARTS
        ),
    ],
    "ag_ui_request": [
        _AG_UI_INPUT,
        _AG_UI_INPUT | {"messages": _AG_UI_MESSAGES[:3]},
        _AG_UI_INPUT | {"tools": [{"name": "paint", "description": "", "parameters": {"type": "object"}}]},
        _AG_UI_INPUT
        | {"resume": [{"interruptId": "r:c1", "status": "resolved", "payload": {"approved": True}}]},
    ],
}
