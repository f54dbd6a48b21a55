"""DashScope's native generation."""

from ..clients import ASYNC, BLOCKING, Client

MODEL = "dashscope:x"
BASE_PATH = "/api/v1"
HEADERS = {"content-type": "text/event-stream;charset=UTF-8"}


def encode_events(tokens):
    from tests.support.protocols import dashscope as wire

    def encode_event(output, count):
        return wire.event(output, count, prompt_tokens_details={"cached_tokens": 0})

    texts = [encode_event(wire.choice(token), count) for count, token in enumerate(tokens, 1)]
    return [], texts, [encode_event(wire.choice(finish="stop"), len(tokens))]


def _build_request(chat):
    tools = [{"type": "function", "function": tool} for tool in chat.tools]
    return {"model": "x", "messages": chat.messages, "stream": True, "tools": tools or None}


def _get_create_method(client_type, http_client_type, base_url):
    import httpx

    http_client = http_client_type(limits=httpx.Limits(max_connections=None), timeout=600)
    client = client_type(api_key="k", base_url=base_url, protocol="native", http_client=http_client)
    return client.chat.completions.create


def prepare_sdk(base_url, chat):
    import httpx
    from dashscope import AsyncClient

    create, request = _get_create_method(AsyncClient, httpx.AsyncClient, base_url), _build_request(chat)

    async def send_request():
        return "".join([chunk.delta.content or "" async for chunk in await create(**request)])

    return send_request


def prepare_sdk_sync(base_url, chat):
    import httpx
    from dashscope import Client as SdkClient

    create, request = _get_create_method(SdkClient, httpx.Client, base_url), _build_request(chat)
    return lambda: "".join([chunk.delta.content or "" for chunk in create(**request)])


def _build_legacy_request(base_url, chat):
    settings = {"api_key": "k", "base_address": base_url}
    return _build_request(chat) | settings | {"result_format": "message", "incremental_output": True}


def prepare_generation(base_url, chat):
    """Use the SDK's legacy interface, which runs on aiohttp."""
    from dashscope import AioGeneration

    request = _build_legacy_request(base_url, chat)

    async def send_request():
        return "".join(
            [
                response.output.choices[0].message.content
                async for response in await AioGeneration.call(**request)
            ]
        )

    return send_request


def prepare_generation_sync(base_url, chat):
    from dashscope import Generation

    request = _build_legacy_request(base_url, chat)
    return lambda: "".join(
        [response.output.choices[0].message.content for response in Generation.call(**request)]
    )


PEERS = [
    Client("dashscope", ASYNC, prepare_sdk),
    Client("dashscope-generation", ASYNC, prepare_generation),
    Client("dashscope-sync", BLOCKING, prepare_sdk_sync),
    Client("dashscope-generation-sync", BLOCKING, prepare_generation_sync),
]
