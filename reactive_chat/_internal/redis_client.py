"""The Redis client for shared rate limits and for the stores."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.errors import StoreError


def create_redis_client(url: str) -> Any:
    """Return a client for `url`, which connects on first use."""
    # A thread uses one connection at a time. redis-py's default limit of 100 fails calls under load.
    options = {"socket_timeout": 5, "socket_connect_timeout": 5, "max_connections": sys.maxsize}
    return import_extra("redis", "redis").Redis.from_url(url, **options)


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    try:
        yield
    except import_extra("redis", "redis").RedisError as error:
        raise StoreError(f"Redis store operation failed: {error}") from None
