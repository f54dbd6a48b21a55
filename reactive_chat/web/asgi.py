"""The ASGI response. sse-starlette sends heartbeats, and detects client disconnects."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from math import inf
from typing import Any

import anyio
from reactivex import Observable
from sse_starlette import EventSourceResponse
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from reactive_chat._internal.validation import check_type
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux import Flux
from reactive_chat.flux.flux import get_kind
from reactive_chat.flux.kind import StreamKind
from reactive_chat.web.encoding import Encoder
from reactive_chat.web.event_buffer import EventBuffer
from reactive_chat.web.event_ids import EVENT_ID_PATTERN, LAST_ID, EventIds
from reactive_chat.web.failures import SHUTDOWN, Failure, describe_failure

_NO_BUFFERING_HEADERS = {"cache-control": "no-store, no-transform", "x-accel-buffering": "no"}
# A reconnecting EventSource sends this id as Last-Event-ID, and receives a 204. It only uses GET.
_RECONNECT_ID = "id: 1\n\n"
_RECONNECT_DELAY = "retry: 500\n\n"
_INVALID_EVENT_ID = Failure(400, "refused", "Last-Event-ID: expected an id that this stream has sent")


@dataclass(eq=False, repr=False)
class FluxResponse(Response):
    """Delays the status line until the first event or error, which determines it."""

    _flux: Observable[Any]
    _create_encoder: Callable[[], Encoder]
    _error_message: Callable[[Exception], str | None] | None
    _first_chunk_wait: float
    _heartbeat: float
    _extra_headers: Mapping[str, str] | None

    def __post_init__(self) -> None:
        check_type("flux", self._flux, Observable, "an Observable, such as .stream().chat_response()")
        for name, value in ("first_chunk_wait", self._first_chunk_wait), ("heartbeat", self._heartbeat):
            if not (isinstance(value, (int, float)) and value >= 0):
                raise ConfigurationError(f"{name!r} must be a non-negative number of seconds, got {value!r}")
        self.status_code, self.background = 200, None
        headers = {name.lower(): value for name, value in (self._extra_headers or {}).items()}
        self.init_headers(_NO_BUFFERING_HEADERS | headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        flux, encoder = Flux.wrap(self._flux), self._create_encoder()
        is_logged, last_id = get_kind(flux) is StreamKind.LOGGED, Headers(scope=scope).get("last-event-id")
        is_resumable = is_logged and encoder.allows_ids
        response: Response | None
        if last_id == LAST_ID or (last_id is not None and not is_resumable):
            response = Response(status_code=204)  # Stops an EventSource from reconnecting.
        elif last_id and not EVENT_ID_PATTERN.fullmatch(last_id):
            response = _INVALID_EVENT_ID.build_response()
        elif scope.get("method") == "HEAD":
            response = Response(media_type="text/event-stream" if encoder.is_streamed else "application/json")
        else:
            if is_resumable:
                opening = _RECONNECT_DELAY
            else:
                opening = _RECONNECT_ID if encoder.allows_ids or scope.get("method") == "GET" else ""
            opening += encoder.encode_start()
            with closing(EventBuffer(flux, encoder, EventIds(last_id) if is_resumable else None)) as buffer:
                has_streamed = await self._send_stream(buffer, encoder, opening, scope, receive, send)
                response = None if has_streamed else self._build_json_response(buffer, encoder)
        if response is not None:
            response.raw_headers += self.raw_headers
            with suppress(OSError):  # Some servers raise it after the client has disconnected.
                await response(scope, receive, send)
        if self.background is not None:
            await self.background()

    async def _send_stream(
        self, buffer: EventBuffer, encoder: Encoder, opening: str, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """False if nothing was sent, because the response is JSON or an error."""
        has_started, shutdown = False, anyio.Event()

        # The wait is inside sse-starlette's first send, where a disconnect cancels it.
        async def send_when_ready(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = await self._should_stream(buffer, encoder)
            # A client without event ids would take a complete response for a complete answer.
            is_aborted = buffer.needs_reconnect and not encoder.allows_ids and "body" in message
            if has_started and not is_aborted:
                await send(message)

        async def watch_shutdown() -> None:
            await shutdown.wait()
            buffer.stop_if_remote()

        async def generate_body() -> AsyncIterator[bytes]:
            has_ended = False
            if not has_started:
                return
            if opening:
                yield opening.encode()
            while not has_ended:
                await buffer.wait()
                is_last, text = buffer.is_done, buffer.take_text()
                if is_last and buffer.error is not None and not buffer.needs_reconnect:
                    failure = describe_failure(buffer.error, self._error_message)
                    text += buffer.label_end(encoder.encode_error(failure.to_dict()))
                # Not yielded: sse-starlette's path to `send` costs as much as decoding the chunk.
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                has_ended = is_last

        # The buffer ends with an error when the server's grace period does.
        options: dict[str, Any] = {"ping": self._heartbeat, "sep": "\n", "shutdown_grace_period": inf}
        events = EventSourceResponse(generate_body(), self.status_code, shutdown_event=shutdown, **options)
        events.raw_headers = [(b"content-type", b"text/event-stream; charset=utf-8"), *self.raw_headers]
        watcher = asyncio.create_task(watch_shutdown())
        try:
            await events(scope, receive, send_when_ready)
        finally:
            watcher.cancel()
        return has_started

    async def _should_stream(self, buffer: EventBuffer, encoder: Encoder) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._first_chunk_wait if encoder.is_streamed else None):
                await buffer.wait()
        return encoder.is_streamed and (buffer.has_output or buffer.error is None or buffer.needs_reconnect)

    def _build_json_response(self, buffer: EventBuffer, encoder: Encoder) -> Response:
        if buffer.is_done and buffer.error is None and not encoder.is_streamed:
            return Response(buffer.take_text(), self.status_code, media_type="application/json")
        failure = SHUTDOWN if buffer.error is None else describe_failure(buffer.error, self._error_message)
        return failure.build_response(encoder.has_text_errors)
