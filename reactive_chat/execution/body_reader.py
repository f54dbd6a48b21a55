"""Reads a response's body into its parser, under the subscriber's demand."""

import msgspec

from reactive_chat.domain.errors import TruncatedStreamError
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.response_parser import ResponseParser
from reactive_chat.transport.response import StreamingResponse

# The events of a whole 256 KiB read would grow and shrink the heap. Its page faults cost 5% of a burst's CPU.
_SLICE_BYTES = 16 * 1024


class BodyReader(msgspec.Struct):
    """Not a closure, which would take 0.6 KiB more for each open stream."""

    parser: ResponseParser
    exchange: Exchange

    async def read(self, response: StreamingResponse) -> None:
        """Read until the provider's final event, or the end of the body."""
        try:
            while not (await response.read_chunks(self._on_data) or self.exchange.out.ended):
                await self.exchange.wait_for_demand()
        except TruncatedStreamError as error:
            self.parser.close(error)
        else:
            self.parser.close(None)
        await response.verify_checksum()

    def _on_data(self, data: bytes) -> bool:
        parser, exchange, out = self.parser, self.exchange, self.exchange.out
        is_large = len(data) > _SLICE_BYTES
        if not (self._decode_slices(data) if is_large else parser.decode(parser.framer.feed(data))):
            return not out.ended
        exchange.deadlines.record_event(out.has_content)
        return not out.ended and exchange.flush()

    def _decode_slices(self, data: bytes) -> bool:
        parser, has_event = self.parser, False
        for start in range(0, len(data), _SLICE_BYTES):
            has_event |= parser.decode(parser.framer.feed(data[start : start + _SLICE_BYTES]))
            if self.exchange.out.ended:
                break
        return has_event
