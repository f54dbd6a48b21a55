"""Access to the private state of aiohttp's `StreamReader`.

The public API wakes a task for each socket read. Compared with `DirectBodyReader`, that costs 18% more CPU
per paced chunk and 29% more per chunk of a burst.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import aiohttp


def read_buffered(reader: aiohttp.StreamReader) -> bytes:
    """Return the unread bytes of a body that has ended or failed.

    The public methods lose them after an error, and otherwise resume the parser once for each HTTP chunk.
    """
    if reader.at_eof():  # The reader of an empty body has no buffer.
        return b""
    data = b"".join(reader._buffer)
    reader._buffer.clear()
    return data


class _DirectStreamReader(aiohttp.StreamReader):
    """Has no flow control and no HTTP chunk offsets, because it is emptied after each socket read."""

    __slots__ = ()
    # `tuple` serves as a no-op that is implemented in C.
    begin_http_chunk_receiving = end_http_chunk_receiving = staticmethod(tuple)  # type: ignore[assignment]

    def feed_data(self, data: bytes, size: int = 0) -> Any:
        self._buffer.append(data)


class DirectBodyReader:
    """Calls `on_data` from the protocol's `data_received`, until `detach`. `reader` must be empty.

    `stopped` completes when the body ends or fails, or when `on_data` returns False or raises.
    """

    def __init__(self, reader: Any, protocol: Any, transport: Any, on_data: Callable[[bytes], bool]) -> None:
        self._reader, self._protocol, self._transport, self._on_data = reader, protocol, transport, on_data
        self._parse = protocol.data_received
        self.is_reading = True
        self.error: Exception | None = None
        self.stopped = reader._eof_waiter = asyncio.get_running_loop().create_future()
        reader.__class__, reader._buffer, reader._http_chunk_splits = _DirectStreamReader, [], None
        protocol.data_received = self._data_received
        transport.set_protocol(protocol)  # uvloop caches `data_received` here.

    def _data_received(self, data: bytes) -> None:
        if self.stopped.done():
            self._restore_reader()
            self._parse(data)
            return
        self._parse(data)
        if buffer := self._reader._buffer:
            data = b"".join(buffer)
            buffer.clear()
            try:
                self.is_reading = self._on_data(data)
            except Exception as error:
                self.is_reading, self.error = False, error
            if not self.is_reading and not self.stopped.done():
                self.stopped.set_result(None)

    def _restore_reader(self) -> None:
        reader = self._reader
        if type(reader) is _DirectStreamReader:
            reader.__class__ = aiohttp.StreamReader  # type: ignore[assignment]
            # With None for the offsets, aiohttp would reject the end of an HTTP chunk that has begun.
            reader._buffer, reader._http_chunk_splits = deque(reader._buffer), deque()

    def detach(self) -> None:
        self._restore_reader()
        self._reader._eof_waiter = None
        # The connection may be back in the pool, with another request's reader attached.
        if self._protocol.__dict__.get("data_received") == self._data_received:
            del self._protocol.data_received
            if not self._transport.is_closing():
                self._transport.set_protocol(self._protocol)
