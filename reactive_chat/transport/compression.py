"""Decompression of response bodies, with a checksum and a limit that stops decompression bombs."""

import asyncio
import zlib

from reactive_chat.domain.errors import MalformedStreamError, TruncatedStreamError
from reactive_chat.transport.response import StreamingResponse

MAX_COMPRESSION_RATIO = 200
_UNCHECKED_BYTES = 8 * 1024 * 1024
_MAX_READ_BYTES = 64 * 1024
_TRAILER_SECONDS = 5.0
_PADDING = b"\0\r\n"  # Some servers append these to the compressed data.
_NO_CHECKSUM = "The compressed stream was truncated before its checksum"


class DecompressedResponse(StreamingResponse):
    """Some servers compress the body despite `accept-encoding: identity`."""

    def __init__(self, source: StreamingResponse) -> None:
        self.status, self.headers, self._source = source.status, source.headers, source
        self._encoding = source.headers["content-encoding"].lower()
        self._decompressor: zlib._Decompress | None = None
        self._input = b""
        self._input_size = self._output_size = 0
        self._is_output_pending = False

    async def read(self) -> bytes:
        while await self._read_input():
            if data := self._decompress():
                return data
        if self._decompressor and not self._decompressor.eof:
            raise TruncatedStreamError(_NO_CHECKSUM)
        return b""

    async def verify_checksum(self) -> None:
        try:
            async with asyncio.timeout(_TRAILER_SECONDS):
                while self._decompressor and not self._decompressor.eof:
                    if not await self._read_input():
                        raise TruncatedStreamError(_NO_CHECKSUM)
                    self._decompress()
        except TimeoutError:
            raise TruncatedStreamError(_NO_CHECKSUM) from None

    async def close(self) -> None:
        await self._source.close()

    async def _read_input(self) -> bool:
        """Return False if the body has ended and all of it was decompressed."""
        if self._encoding not in ("gzip", "deflate"):
            raise MalformedStreamError(f"Unsupported response content-encoding {self._encoding!r}")
        await asyncio.sleep(0)  # Yield to other streams and to the timeout timer.
        if not (self._input or self._is_output_pending):
            self._input = await self._source.read()
            self._input_size += len(self._input)
        return bool(self._input) or self._is_output_pending

    def _decompress(self) -> bytes:
        if self._decompressor and self._decompressor.eof:
            self._input = self._input.lstrip(_PADDING)
            if not self._input:
                return b""
        if self._decompressor is None or self._decompressor.eof:  # A gzip body may have several members.
            # Some servers omit the zlib header, whose first byte ends with the method number 8.
            deflate_bits = zlib.MAX_WBITS if self._input[0] & 0x0F == 8 else -zlib.MAX_WBITS
            bits = zlib.MAX_WBITS | 16 if self._encoding == "gzip" else deflate_bits
            self._decompressor = zlib.decompressobj(bits)
        decompressor = self._decompressor
        try:
            data = decompressor.decompress(self._input, _MAX_READ_BYTES)
        except zlib.error as error:
            raise MalformedStreamError(f"Cannot decompress the response: {error}") from None
        self._input = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        self._is_output_pending = len(data) == _MAX_READ_BYTES and not decompressor.eof
        self._output_size += len(data)
        if self._output_size > max(_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * self._input_size):
            message = f"The response exceeds the compression ratio limit of {MAX_COMPRESSION_RATIO}"
            raise MalformedStreamError(message)
        return data
