"""Response factories. The stream is subscribed when the server sends the response, not on creation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from reactivex import Observable

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.response import ChatResponse
from reactive_chat.web.chat_completions import CompletionChunkEncoder, CompletionEncoder
from reactive_chat.web.events import EventEncoder

if TYPE_CHECKING:
    from starlette.responses import Response

    from reactive_chat.runs import RunEvent

type AnswerStream = Observable[ChatResponse] | Observable[str] | Observable[RunEvent]


def sse_response(
    flux: Observable[Any],
    *,
    reasoning: bool = False,
    tool_names: bool = False,
    tool_calls: bool = False,
    tool_results: bool = False,
    attachments: bool = False,
    error_message: Callable[[Exception], str | None] | None = None,
    first_chunk_wait: float = 2.0,
    heartbeat: float = 15.0,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Create a response that sends a stream as named server-sent events.

    Args:
        flux: A stream of chunks, strings, `RunEvent`s or JSON-serializable items. On an attached run,
            events have ids, and the response continues after the request's `Last-Event-ID`.
        reasoning: Whether to send the model's reasoning.
        tool_names: Whether to send tool call and result events without arguments or result text.
        tool_calls: Whether to send tool calls with their arguments.
        tool_results: Whether to send tool results with their text, and the output of streaming tools.
        attachments: Whether to send `metadata.attached`.
        error_message: Maps an exception to the message for the client. None selects the default message.
        first_chunk_wait: Seconds to delay the headers. An error in that time, before any event, becomes
            an HTTP error status. A later error is sent as an event.
        heartbeat: Seconds between keep-alive comments.
        headers: Additional response headers.

    Returns:
        A Starlette response, which subscribes to `flux` when the server sends it.

    Raises:
        ConfigurationError: `flux` is not an observable, or a duration is not a non-negative number.
    """
    create_encoder = partial(EventEncoder, reasoning, tool_names, tool_calls, tool_results, attachments)
    return import_response_class()(flux, create_encoder, error_message, first_chunk_wait, heartbeat, headers)


def chat_completions_response(
    flux: AnswerStream,
    *,
    stream: bool | None = True,
    model: str | None = None,
    include_usage: bool = False,
    reasoning: bool = False,
    tool_calls: bool = False,
    error_message: Callable[[Exception], str | None] | None = None,
    first_chunk_wait: float = 2.0,
    heartbeat: float = 15.0,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Create a response in the OpenAI Chat Completions format.

    Args:
        flux: A stream of chunks, strings or `RunEvent`s.
        stream: Whether to send server-sent events. False or None sends a single JSON object.
        model: The model name to report. Defaults to the name in the chunks' metadata.
        include_usage: Whether a streaming response ends with a usage chunk.
        reasoning: Whether to send the model's reasoning, as `reasoning_content`.
        tool_calls: Whether to send the tool calls that have no result when the run ends.
        error_message: Maps an exception to the message for the client. None selects the default message.
        first_chunk_wait: Seconds to delay the headers. An error in that time, before any event, becomes
            an HTTP error status. A later error is sent as an event.
        heartbeat: Seconds between keep-alive comments.
        headers: Additional response headers.

    Returns:
        A Starlette response, which subscribes to `flux` when the server sends it.

    Raises:
        ConfigurationError: `flux` is not an observable, or a duration is not a non-negative number.
    """
    encoder_class = CompletionChunkEncoder if stream else CompletionEncoder
    create_encoder = partial(encoder_class, model, include_usage, reasoning, tool_calls)
    return import_response_class()(flux, create_encoder, error_message, first_chunk_wait, heartbeat, headers)


def handle_error(request: object, error: Exception) -> Response:
    """Answer an error that a handler has raised, with the status and body that a response would use.

    Register it as `FastAPI(exception_handlers={ChatError: handle_error})`.

    Args:
        request: The HTTP request, which is not used.
        error: The error, such as the `RunConflictError` of `RunManager.start`.
    """
    from reactive_chat.web.failures import describe_failure

    return describe_failure(error, None).build_response()


def handle_ai_sdk_error(request: object, error: Exception) -> Response:
    """Like `handle_error(request, error)`, but the body is only the message, which `useChat` shows.

    Register it for `ChatError` and for Starlette's `HTTPException`, which the request parsers raise.
    """
    from reactive_chat.web.failures import describe_failure

    return describe_failure(error, None).build_response(is_text=True)


def import_response_class() -> Callable[..., Response]:
    import_extra("sse_starlette", "web")
    from reactive_chat.web.asgi import FluxResponse

    return FluxResponse
