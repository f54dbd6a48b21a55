"""The benchmark's client interface, and a client for each of reactive_chat's consumption modes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

ASYNC, BLOCKING = "async", "blocking"
HAND_WRITTEN = "hand-written"
MAX_THREADS = 100


class Client(NamedTuple):
    """`prepare(base_url, chat)` returns `send_request()`, which streams one answer and returns its text.

    Only `send_request` is timed. An async client is prepared inside the running loop, and it is awaited.
    """

    name: str
    kind: str
    prepare: Callable

    @property
    def is_ours(self):
        return self.name.startswith("ours-")

    @property
    def is_peer(self):
        """Whether ratios compare with this client. The hand-written loop is a lower bound, not a library."""
        return not self.is_ours and self.name != HAND_WRITTEN

    def can_run(self, load):
        return self.kind == ASYNC or load.streams <= MAX_THREADS


def get_clients(protocol):
    our_clients = [
        Client(f"ours-{name}", kind, partial(_prepare_ours, protocol.MODEL, read))
        for name, kind, read in [
            ("async-for", ASYNC, _read_async_for),
            ("async-subscribe", ASYNC, _read_async_subscribe),
            ("acall", ASYNC, _read_acall),
            ("client", ASYNC, _read_chat_client),
            ("dicts", ASYNC, _read_from_dicts),
            ("for", BLOCKING, _read_blocking_for),
            ("subscribe", BLOCKING, _read_blocking_subscribe),
            ("call", BLOCKING, _read_call),
        ]
    ]
    return {client.name: client for client in our_clients + protocol.PEERS}


def _prepare_ours(spec, read, base_url, chat):
    from reactive_chat import ToolSpec, chat_model, operators

    model = chat_model(spec, base_url=base_url, api_key="k")
    messages = chat.messages if read is _read_from_dicts else [*_convert_messages(chat.messages)]
    tools = [ToolSpec(tool["name"], tool["description"], tool["parameters"]) for tool in chat.tools]
    options = {"tools": tools} if tools else {}

    if read is _read_chat_client:  # The startup load of the other modes must not include its import.
        from reactive_chat import ChatClient

        advisors = [lambda request, next: next(request.with_context(user="ada"))] * 2
        return partial(read, partial(ChatClient(model, advisors=advisors, **options).prompt, messages))

    class Request:
        call = staticmethod(partial(model.call, messages, **options))
        acall = staticmethod(partial(model.acall, messages, **options))

        def stream_text(self):
            return model.stream(messages, **options).pipe(operators.skip_empty(), operators.extract_text())

    return partial(read, Request())


def _convert_messages(messages):
    """Yield the messages in the form in which a tool loop produces them."""
    from reactive_chat import AssistantMessage, SystemMessage, ToolCall, ToolMessage, UserMessage

    types = {"system": SystemMessage, "user": UserMessage, "assistant": AssistantMessage}
    tool_names = {}
    for message in messages:
        content = message["content"]
        if calls := [ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ())]:
            tool_names = {call.id: call.name for call in calls}
            yield AssistantMessage([content, *calls] if content else calls)
        elif call_id := message.get("tool_call_id"):
            yield ToolMessage(content, call_id, tool_names[call_id])
        else:
            yield types[message["role"]](content)


async def _read_async_for(request):
    return "".join([text async for text in request.stream_text()])


def _read_from_dicts(request):
    """Each request parses its message dicts into new objects, so no encoded message is reused."""
    return _read_async_for(request)


async def _read_async_subscribe(request):
    import asyncio

    return await _subscribe_into(request, asyncio.Future())


async def _read_acall(request):
    return (await request.acall()).text


async def _read_chat_client(create_request):
    return "".join([text async for text in create_request().stream().content()])


def _read_blocking_for(request):
    return "".join(request.stream_text())


def _read_blocking_subscribe(request):
    from concurrent.futures import Future

    return _subscribe_into(request, Future()).result()


def _read_call(request):
    return request.call().text


def _subscribe_into(request, future):
    texts = []
    request.stream_text().subscribe(
        texts.append, future.set_exception, lambda: future.set_result("".join(texts))
    )
    return future
