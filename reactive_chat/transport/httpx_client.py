"""A POST through an httpx or httpx2 client, which keeps its hooks, timeouts and `User-Agent`."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Protocol

from reactive_chat.domain import errors
from reactive_chat.domain.options import Timeouts
from reactive_chat.transport.client_lease import ClientLease, get_client_lease
from reactive_chat.transport.response import (
    ERROR_BODY_SECONDS,
    StreamingResponse,
    build_connect_timeout_error,
    build_connection_error,
    build_truncation_error,
)

USER_AGENT = "reactive-chat"
READ_TIMEOUT_CODE = "client_read_timeout"
_HTTPX_DEFAULT_TIMEOUT = 5.0


class HttpClient(Protocol):
    """An `httpx.AsyncClient` or an `httpx2.AsyncClient`."""

    async def aclose(self) -> None: ...


def get_client_package(client: object) -> Any:
    """Return the module of `client`, `httpx` or `httpx2`. They have the same API, and share no class."""
    for package in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(client, package.AsyncClient):
            return package
    raise errors.ConfigurationError(f"http_client must be an httpx or httpx2 AsyncClient, got {type(client)}")


async def post_with_httpx(
    client: Any, url: str, headers: Mapping[str, str], body: bytes, connect_timeout: float | None
) -> StreamingResponse:
    package, lease, token = get_client_package(client), get_client_lease(client), object()
    if client.is_closed:
        raise errors.ConfigurationError("http_client is closed")
    request = _build_request(client, package, url, headers, body, connect_timeout)
    sender, response = _RequestSender(client, package, lease), None
    try:
        await lease.acquire(token, connect_timeout)
        response = await sender.send(request)
    finally:
        if response is None:
            lease.release(token)
    return HttpxResponse(response, package, partial(lease.release, token))


class _RequestSender:
    """Sends one request, and tells the transport's errors from those of the client's hooks."""

    def __init__(self, client: Any, package: Any, lease: ClientLease) -> None:
        self._client, self._package, self._lease = client, package, lease
        self._error_response: Any = None  # httpx discards the response if a hook raises.
        self._hook_error: Exception | None = None
        self._is_unsent = False
        hooks = client.event_hooks
        if client.auth or any(hooks.values()):  # An auth flow may send requests of its own.
            self._client = copy(client)
            self._client.event_hooks = {
                "request": [self._discard_response, partial(self._run_hooks, hooks["request"])],
                "response": [self._record_response, partial(self._run_hooks, hooks["response"])],
            }

    async def send(self, request: Any) -> Any:
        """Return the response, also if a hook raised on its error status."""
        try:
            response = await self._send_on_open_connection(request)
            self._lease.record_stream(response.extensions.get("network_stream"))
            return response
        except errors.ChatError:
            raise
        except Exception as error:
            if self._error_response is not None:
                return self._error_response
            if self._is_hook_failure(error, request):
                raise
            if isinstance(error, self._package.HTTPStatusError):  # From an auth flow or a transport.
                return self._package.Response(error.response.status_code, headers=error.response.headers)
            if (chat_error := _map_error(error, self._package, str(request.url))) is None:
                raise
        raise chat_error  # Outside `except`, so that it has no context: that error references the API key.

    async def _send_on_open_connection(self, request: Any) -> Any:
        """The pool may discard a connection that the lease has closed only after a write fails."""
        send = partial(self._client.send, request, stream=True, follow_redirects=False)
        if self._lease.has_closed_streams:
            request.extensions["trace"] = self._on_trace_event
        try:
            return await send()
        except self._package.WriteError, self._package.ReadError:  # HTTP/1.1 reads after a failed write.
            if not self._is_unsent:
                raise
        return await send()

    async def _on_trace_event(self, name: str, _details: object) -> None:
        self._is_unsent |= name.endswith(".send_request_headers.failed")

    async def _discard_response(self, _request: object) -> None:
        self._error_response = None

    async def _record_response(self, response: Any) -> None:
        self._lease.record_stream(response.extensions.get("network_stream"))
        if not response.is_success:
            self._error_response = await _copy_response(response, self._package)

    async def _run_hooks(self, hooks: list[Callable[[Any], Awaitable[object]]], argument: object) -> None:
        try:
            for hook in hooks:
                await hook(argument)
        except Exception as error:
            self._hook_error = error
            raise

    def _is_hook_failure(self, error: Exception, request: Any) -> bool:
        """A hook that reads the body also raises the transport's errors. Those name the request."""
        hook_error, self._hook_error = self._hook_error, None
        with suppress(AttributeError, RuntimeError):  # RuntimeError: an httpx error has no request.
            if error.request.url == request.url:  # type: ignore[attr-defined]
                return False
        return error is hook_error


def _build_request(
    client: Any,
    package: Any,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    connect_timeout: float | None,
) -> Any:
    timeouts = client.timeout.as_dict()
    if client.timeout == package.Timeout(_HTTPX_DEFAULT_TIMEOUT):  # Not set, and too short for a model.
        timeouts = package.Timeout(None, connect=connect_timeout).as_dict()
    elif connect_timeout != Timeouts().connect:
        timeouts["connect"] = connect_timeout
    user_agent = client.headers.get("user-agent", USER_AGENT)
    if headers["user-agent"] == USER_AGENT and not user_agent.startswith("python-httpx"):
        headers = {**headers, "user-agent": user_agent}
    return client.build_request(
        "POST", url, headers=headers, content=body, timeout=package.Timeout(**timeouts)
    )


async def _copy_response(response: Any, package: Any) -> Any:
    """Buffer an error's body, so that both `response` and the returned copy can be read."""
    if response.is_stream_consumed:
        return response
    source = package.Response(response.status_code, stream=response.stream)
    reader = HttpxResponse(source, package, lambda: None)
    response.stream = package.ByteStream(await reader.read_remainder(ERROR_BODY_SECONDS))
    await reader.close()
    return package.Response(response.status_code, headers=response.headers, stream=response.stream)


def _map_error(error: Exception, package: Any, url: str) -> errors.ChatError | None:
    """Return None for an error that is not the transport's, such as an auth flow's own."""
    if isinstance(error, package.ReadTimeout):
        return _build_read_timeout_error()
    if isinstance(error, package.WriteTimeout | package.PoolTimeout):
        return errors.ChatTimeoutError(f"A timeout of http_client expired: {type(error).__name__}")
    if isinstance(error, package.TimeoutException):
        return build_connect_timeout_error(url)
    if isinstance(error, package.DecodingError):
        return errors.MalformedStreamError(f"Cannot decompress the response: {error}")
    if isinstance(error, package.HTTPError | OSError):
        return build_connection_error(url, error)
    if isinstance(error, RuntimeError) and "event loop" in str(error).lower():
        # The caller's own request opened the connection. Ours may have been sent on it.
        message = "http_client has a connection from another event loop. Use one client for each event loop"
        return errors.ChatConnectionError(message, retryable=False)
    return None


def _build_read_timeout_error() -> errors.ChatError:
    return errors.ChatTimeoutError("The read timeout of http_client expired", code=READ_TIMEOUT_CODE)


class HttpxResponse(StreamingResponse):
    def __init__(self, response: Any, package: Any, on_close: Callable[[], object]) -> None:
        super().__init__(response.status_code, response.headers.raw)
        self._response, self._package, self._on_close = response, package, on_close
        self._chunks: AsyncGenerator[bytes]
        if response.is_stream_consumed:  # A hook has read the body, and httpx has decompressed it.
            self.headers.pop("content-encoding", None)
            self._chunks = response.aiter_bytes()
        else:
            self._chunks = response.aiter_raw()

    async def read(self) -> bytes:
        try:
            return await anext(self._chunks, b"")
        except self._package.ReadTimeout:
            chat_error = _build_read_timeout_error()
        except (self._package.HTTPError, OSError, RuntimeError) as error:
            chat_error = build_truncation_error(error)
        raise chat_error

    async def close(self) -> None:
        try:
            await self._chunks.aclose()
            await self._response.aclose()
        finally:
            self._on_close()
