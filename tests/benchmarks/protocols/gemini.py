"""Google's streamGenerateContent."""

import json

from ..clients import ASYNC, BLOCKING, Client

MODEL = "gemini:x"
BASE_PATH = ""
HEADERS = {"content-type": "text/event-stream", "content-disposition": "attachment", "vary": "Origin"}


def encode_events(tokens):
    def encode_event(text, count, **finish_fields):
        response = {
            "candidates": [
                {"content": {"parts": [{"text": text}], "role": "model"}, **finish_fields, "index": 0}
            ],
            "usageMetadata": {
                "promptTokenCount": 50,
                "candidatesTokenCount": count,
                "totalTokenCount": 50 + count,
                "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 50}],
            },
            "modelVersion": "gemini-2.5-flash",
            "responseId": "k3Rw8cTyLp2Bq7MPxv9ZsA4",
        }
        return f"data: {json.dumps(response, ensure_ascii=False)}\r\n\r\n".encode()

    texts = [encode_event(token, count) for count, token in enumerate(tokens, 1)]
    return [], texts, [encode_event("", len(tokens), finishReason="STOP")]


def _create_client_and_request(base_url, chat):
    from google.genai import Client, types

    contents = [
        types.Content(
            role="user" if message["role"] == "user" else "model", parts=[types.Part(text=message["content"])]
        )
        for message in chat.messages
        if message["role"] != "system"
    ]
    functions = [
        types.FunctionDeclaration(
            name=tool["name"], description=tool["description"], parameters_json_schema=tool["parameters"]
        )
        for tool in chat.tools
    ]
    config = types.GenerateContentConfig(
        system_instruction=[message["content"] for message in chat.messages if message["role"] == "system"]
        or None,
        tools=[types.Tool(function_declarations=functions)] if functions else None,
        automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
    )
    client = Client(vertexai=False, api_key="k", http_options={"base_url": base_url})
    return client, {"model": "x", "contents": contents, "config": config}


def prepare_sdk(base_url, chat):
    client, request = _create_client_and_request(base_url, chat)

    async def send_request():
        stream = await client.aio.models.generate_content_stream(**request)
        return "".join([chunk.text or "" async for chunk in stream])

    return send_request


def prepare_sdk_sync(base_url, chat):
    client, request = _create_client_and_request(base_url, chat)
    return lambda: "".join([chunk.text or "" for chunk in client.models.generate_content_stream(**request)])


PEERS = [Client("google-genai", ASYNC, prepare_sdk), Client("google-genai-sync", BLOCKING, prepare_sdk_sync)]
