"""A POST with a streamed response, through the caller's httpx client or the event loop's aiohttp pool."""

import os
import ssl
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from importlib import import_module
from urllib.request import getproxies

from yarl import URL

from reactive_chat._internal.compat.httpx_mocks import is_httpx_mocked
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux.runtime.event_loops import LoopScope
from reactive_chat.transport.aiohttp_pool import post_with_aiohttp
from reactive_chat.transport.compression import DecompressedResponse
from reactive_chat.transport.httpx_client import HttpClient, post_with_httpx
from reactive_chat.transport.proxies import select_proxy
from reactive_chat.transport.response import StreamingResponse

type _Route = tuple[URL, URL | None, ssl.SSLContext]


async def post(
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    connect_timeout: float | None,
    client: HttpClient | None = None,
) -> StreamingResponse:
    """Send the request. Redirects are not followed, because they would send the API key to another host."""
    if client is None:
        scope = LoopScope.get_current()
        parsed_url, proxy, tls_context = scope.get_resource(_create_router, _create_router)(url)
        if is_httpx_mocked():  # A mock of httpx does not see aiohttp, so the request would reach the server.
            from reactive_chat.transport.httpx_fallback import create_httpx_client

            factory = partial(create_httpx_client, proxy, tls_context)
            client = scope.get_resource((proxy, tls_context), factory, lambda client: client.aclose())
    if client is None:
        response = await post_with_aiohttp(parsed_url, headers, body, connect_timeout, proxy, tls_context)
    else:
        response = await post_with_httpx(client, url, headers, body, connect_timeout)
    is_compressed = response.headers.get("content-encoding", "identity").lower() != "identity"
    return DecompressedResponse(response) if is_compressed else response


def _create_router() -> Callable[[str], _Route]:
    """Read the environment, and return a function that gives a URL's parsed form, proxy and TLS context."""
    settings, ca_paths = getproxies(), (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    @lru_cache(256)
    def resolve_route(url: str) -> _Route:
        parsed_url = URL(url, encoded=True)
        proxy = select_proxy(parsed_url, settings)
        uses_tls = "https" in (parsed_url.scheme, proxy and proxy.scheme)
        return parsed_url, proxy, _load_tls_context(uses_tls, *ca_paths)

    return resolve_route


@cache
def _load_tls_context(uses_tls: bool, ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    # Loading the CA certificates takes longer than a request to a local server, so plain HTTP skips it.
    if not uses_tls:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_directory and not ca_file:
            return ssl.create_default_context(capath=ca_directory)
        return ssl.create_default_context(cafile=ca_file or import_module("certifi").where())
    except OSError as error:
        raise ConfigurationError(f"Cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
