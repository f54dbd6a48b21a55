"""Detects a library that intercepts httpx, such as respx or pytest-httpx.

They replace a method of httpx or httpcore, and have no public way to tell that they are active.
"""

import sys
from functools import lru_cache


def is_httpx_mocked() -> bool:
    """Return True if a method on httpx's request path was defined outside its own package."""
    httpx = sys.modules.get("httpx")  # A module that nobody has imported is not mocked.
    client_class = getattr(httpx, "AsyncClient", None)
    transport_class = getattr(httpx, "AsyncHTTPTransport", None)
    pool_class = getattr(sys.modules.get("httpcore"), "AsyncConnectionPool", None)
    return _has_foreign_method(
        client_class and client_class._transport_for_url,
        transport_class and transport_class.handle_async_request,
        pool_class and pool_class.handle_async_request,
    )


@lru_cache(1)
def _has_foreign_method(*methods: object) -> bool:
    # Unlike `__module__`, `functools.wraps` does not copy `__globals__`.
    modules = [getattr(method, "__globals__", {}).get("__name__", "") for method in filter(None, methods)]
    return not all(name.startswith(("httpx.", "httpx2.", "httpcore.", "httpcore2.")) for name in modules)
