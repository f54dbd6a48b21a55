"""The httpx client that replaces the aiohttp pool while a library mocks httpx."""

import ssl
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx
from yarl import URL

from reactive_chat.domain.errors import ConfigurationError


def create_httpx_client(proxy: URL | None, tls_context: ssl.SSLContext) -> httpx.AsyncClient:
    create_client = partial(
        httpx.AsyncClient,
        verify=tls_context,
        trust_env=False,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        limits=httpx.Limits(max_connections=None),
    )
    try:
        return create_client(proxy=str(proxy) if proxy else None)
    except ImportError, ValueError:  # A SOCKS proxy that httpx cannot use. A mocked request needs none.
        return create_client(event_hooks={"request": [_forbid_connection]})


async def _forbid_connection(request: httpx.Request) -> None:
    async def raise_error(*_: object) -> None:
        raise ConfigurationError(
            "A request that passes through an httpx mock supports only a SOCKS5 proxy, and needs httpx[socks]"
        )

    request.extensions["trace"] = raise_error  # The first event precedes the connection.
