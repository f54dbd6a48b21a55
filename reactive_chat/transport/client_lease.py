"""Lets event loops take turns with one httpx client.

httpx reuses a pooled connection on any loop, although it works only on the loop that opened it. Elsewhere
the request is sent, and reading the response fails.
"""

import asyncio
import os
import socket
from contextlib import suppress
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from reactive_chat.domain.errors import ConfigurationError

_POLL_SECONDS = 0.005
_CLIENT_IN_USE = (
    "http_client has a request in progress on another event loop, and the connect timeout expired while "
    "waiting for it. Use one client for each event loop, and one for blocking calls"
)


class ClientLease:
    """The loop that uses a client, its requests in progress, and the connections that they have used."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tokens: set[object] = set()
        self._streams = WeakSet[Any]()
        self._is_exclusive = True  # Until a response shows that the transport has no connections.
        self.has_closed_streams = False
        self._process_id = os.getpid()

    async def acquire(self, token: object, timeout: float | None) -> None:
        """Wait until no other loop has a request in progress, and close that loop's connections."""
        if self._process_id != os.getpid():
            if self._streams:  # Closing them here would also close them for the parent.
                raise ConfigurationError(
                    "http_client has connections of the parent process. Create it after the fork"
                )
            self._process_id, self._loop = os.getpid(), None
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        while (stale_streams := self._try_acquire(token, loop)) is None:
            if timeout is not None and loop.time() - start_time > timeout:
                raise ConfigurationError(_CLIENT_IN_USE)
            await asyncio.sleep(_POLL_SECONDS)
        for stream in stale_streams:
            self.has_closed_streams = True
            # The pool discards an HTTP/1.1 connection whose socket is readable.
            with suppress(OSError, ValueError, AttributeError), stream.get_extra_info("socket").dup() as copy:
                copy.shutdown(socket.SHUT_RDWR)
        for stream in stale_streams:
            with suppress(OSError, RuntimeError):  # On a closed loop, only the first `aclose` raises.
                await stream.aclose()

    def record_stream(self, stream: object) -> None:
        """Record a response's `network_stream`. A transport that has none, such as a mock, needs no turns."""
        if stream is not None:
            self._streams.add(stream)
        self._is_exclusive = bool(self._streams)

    def release(self, token: object) -> None:
        self._tokens.discard(token)

    def _try_acquire(self, token: object, loop: asyncio.AbstractEventLoop) -> list[Any] | None:
        """Return the previous loop's streams, or None if that loop still uses the client."""
        stale_streams = []
        with self._lock:
            if self._loop is not loop:
                if self._is_exclusive and self._tokens and self._loop and not self._loop.is_closed():
                    return None
                stale_streams = list(self._streams)
                self._loop, self._tokens, self._streams = loop, set(), WeakSet()
            self._tokens.add(token)
        return stale_streams


_leases = WeakKeyDictionary[object, ClientLease]()


def get_client_lease(client: object) -> ClientLease:
    return _leases.get(client) or _leases.setdefault(client, ClientLease())
