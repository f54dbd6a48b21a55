"""A POST through the event loop's own aiohttp session.

Through httpx's request and response objects, a request costs 65% more CPU and a paced chunk 45% more.
"""

import ssl
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import aiohttp
from multidict import istr
from yarl import URL

from reactive_chat._internal.compat.aiohttp_reader import DirectBodyReader, read_buffered
from reactive_chat._internal.compat.tls_buffer import share_tls_buffer
from reactive_chat._internal.extras import import_extra
from reactive_chat.flux.runtime.event_loops import LoopScope
from reactive_chat.transport.response import (
    StreamingResponse,
    build_connect_timeout_error,
    build_connection_error,
    build_truncation_error,
)

_POOL_SETTINGS: dict[str, Any] = {"limit": 0, "keepalive_timeout": 15}
# aiohttp raises RuntimeError on a closed connection.
_CONNECTION_ERRORS = OSError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, RuntimeError
_get_timeout = lru_cache(16)(aiohttp.ClientTimeout)
# aiohttp copies a name that is a plain str, and keeps that copy for as long as the response is open.
_get_header_name = lru_cache(256)(istr)


class _CompactResponse(aiohttp.ClientResponse):
    """Stores its attributes inline, which saves 0.9 KiB for each open stream.

    CPython reserves a class's 30 inline slots for the attributes that its own methods assign. The base class
    has more than that, and so each of its instances needs a dict as well.
    """


async def post_with_aiohttp(
    url: URL,
    headers: Mapping[str, str],
    body: bytes,
    connect_timeout: float | None,
    proxy: URL | None,
    tls_context: ssl.SSLContext,
) -> StreamingResponse:
    socks_proxy = proxy if proxy and proxy.scheme.startswith("socks") else None
    session = LoopScope.get_current().get_resource(
        (aiohttp.ClientSession, socks_proxy),
        lambda: _create_session(socks_proxy),
        aiohttp.ClientSession.close,
    )
    try:
        response = await session.post(
            url,
            headers={_get_header_name(name): value for name, value in headers.items()},
            data=body,
            allow_redirects=False,
            auto_decompress=False,
            timeout=_get_timeout(connect=connect_timeout),
            ssl=tls_context,
            proxy=None if socks_proxy else proxy,
        )
        return AiohttpResponse(response)
    except aiohttp.ServerTimeoutError:
        chat_error = build_connect_timeout_error(str(url))
    except Exception as error:
        # The errors of a SOCKS handshake have no common base class.
        if not (socks_proxy or isinstance(error, _CONNECTION_ERRORS)):
            raise
        chat_error = build_connection_error(str(url), error)
    raise chat_error  # Outside `except`, so that it has no context: that error references the API key.


def _create_session(socks_proxy: URL | None) -> aiohttp.ClientSession:
    if socks_proxy:
        socks = import_extra("aiohttp_socks", "socks")
        connector = socks.ProxyConnector(
            socks_proxy.host,
            socks_proxy.port or 1080,
            socks.ProxyType.SOCKS5 if "5" in socks_proxy.scheme else socks.ProxyType.SOCKS4,
            socks_proxy.user,
            socks_proxy.password,
            rdns=socks_proxy.scheme != "socks4",
            **_POOL_SETTINGS,
        )
    else:
        connector = aiohttp.TCPConnector(**_POOL_SETTINGS)
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), response_class=_CompactResponse
    )


def _read_available(reader: aiohttp.StreamReader) -> bytes:
    return read_buffered(reader) if reader.is_eof() else reader.read_nowait()


class AiohttpResponse(StreamingResponse):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        super().__init__(response.status, response.raw_headers)
        self._response, self._reader = response, response.content
        if response.connection:
            share_tls_buffer(response.connection.transport)

    def is_body_complete(self) -> bool:
        return self._reader.is_eof()

    async def read(self) -> bytes:
        try:
            return await self._reader.readany()
        except _CONNECTION_ERRORS as error:
            if data := read_buffered(self._reader):
                return data
            raise build_truncation_error(error) from None

    async def read_chunks(self, on_data: Callable[[bytes], bool]) -> bool:
        """Drain aiohttp's buffer, then call `on_data` directly from its parser, without waking a task."""
        reader, connection = self._reader, self._response.connection
        while not reader.exception() and (data := _read_available(reader)):
            if not on_data(data):
                return False
        if reader.is_eof() or reader.exception() or not (connection and connection.transport):
            return await super().read_chunks(on_data)
        direct_reader = DirectBodyReader(reader, connection.protocol, connection.transport, on_data)
        try:
            await direct_reader.stopped
        except _CONNECTION_ERRORS:
            pass  # `read` returns the bytes received before the error, and then raises it.
        finally:
            direct_reader.detach()
        if direct_reader.error:
            raise direct_reader.error
        return direct_reader.is_reading and await super().read_chunks(on_data)

    async def close(self) -> None:
        self._response.release()
