"""Answers a front end's request: parses its body, sends its history and encodes the answer as events."""

import json

from .asgi import read_text
from .models import create_our_model, create_pydantic_ai_model


def encode_body(task, chat_input):
    messages = []
    for index, message in enumerate(chat_input.messages):
        text = message["content"]
        content = {"parts": [{"type": "text", "text": text}]} if task == "ai-sdk" else {"content": text}
        messages.append({"id": f"m{index}", "role": "assistant" if index % 2 else "user"} | content)
    ag_ui_fields = {
        "threadId": "a",
        "runId": "r",
        "state": {},
        "tools": [],
        "context": [],
        "forwardedProps": {},
    }
    fields = {"id": "a", "trigger": "submit-message"} if task == "ai-sdk" else ag_ui_fields
    return json.dumps(fields | {"messages": messages}).encode()


def prepare_ours(task, base_url, chat_input):
    from reactive_chat import ChatClient, web

    client, body = ChatClient(create_our_model(base_url)), encode_body(task, chat_input)
    parse = web.parse_ai_sdk_request if task == "ai-sdk" else web.parse_ag_ui_request
    respond = web.ai_sdk_response if task == "ai-sdk" else web.ag_ui_response

    def send_request():
        request = parse(body)
        return read_text(respond(request.apply(client.prompt()).stream().chat_response(), request=request))

    return send_request


def prepare_pydantic_ai(task, base_url, chat_input):
    from pydantic_ai import Agent
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    agent, body = Agent(create_pydantic_ai_model(base_url)), encode_body(task, chat_input)
    adapter_class = VercelAIAdapter if task == "ai-sdk" else AGUIAdapter

    def send_request():
        adapter = adapter_class(agent, adapter_class.build_run_input(body))
        return read_text(adapter.streaming_response(adapter.run_stream()))

    return send_request


LIBRARIES = {
    key: {"ours-async-for": prepare_ours, "pydantic-ai": prepare_pydantic_ai} for key in ["ai-sdk", "ag-ui"]
}
