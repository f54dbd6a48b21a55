"""AWS event streams. A frame has a prelude (two sizes and their CRC), headers, a payload and a CRC."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import lru_cache
from struct import Struct
from zlib import crc32

import msgspec

from reactive_chat.domain.errors import MalformedStreamError, TruncatedStreamError
from reactive_chat.transport.framing.base import ErrorEvent, Unframed, check_size

_read_prelude = Struct(">III").unpack_from
_read_crc = Struct(">I").unpack_from
_PRELUDE_SIZE, _CRC_SIZE = 12, 4
_MAX_HEADER_BYTES = 128 * 1024
# Value size by header type. Byte arrays and strings are length-prefixed, so they have no entry.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
# The first byte of a text body is at least this. That of a frame within the size limit is lower.
_TAB = 9


class _EventsThenError(list[bytes]):
    """Yields the valid events and then raises, because the server may never send another byte."""

    def __init__(self, events: list[bytes], error: MalformedStreamError) -> None:
        super().__init__(events)
        self._error = error

    def __iter__(self) -> Iterator[bytes]:
        yield from super().__iter__()
        raise self._error


class EventStreamFramer:
    """Emits each event as the JSON object `{event_type: payload}`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._required_size = _PRELUDE_SIZE
        self._is_stream = self._is_text = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._buffer:
            self._buffer += data
            if self._is_text or len(self._buffer) < self._required_size:
                check_size(len(self._buffer))
                return []
            data = bytes(self._buffer)
            self._buffer.clear()
        events: list[bytes] = []
        try:
            self._buffer += data[self._parse_frames(data, events) :]
        except MalformedStreamError as error:
            return _EventsThenError(events, error)
        return events

    def _parse_frames(self, data: bytes, events: list[bytes]) -> int:
        """Append the complete frames to `events`, and return the offset of the remaining bytes."""
        start, size = 0, len(data)
        self._required_size = _PRELUDE_SIZE
        while size - start >= _PRELUDE_SIZE:
            frame_size, header_size, prelude_crc = _read_prelude(data, start)
            if crc32(data[start : start + 8]) != prelude_crc:
                self._is_text = not self._is_stream and data[0] >= _TAB
                if self._is_text:
                    break
                raise MalformedStreamError("An event's prelude has an invalid checksum")
            self._is_stream = True
            check_size(frame_size)
            payload_offset, crc_offset = start + _PRELUDE_SIZE + header_size, start + frame_size - _CRC_SIZE
            if payload_offset > crc_offset or header_size > _MAX_HEADER_BYTES:
                raise MalformedStreamError(f"{header_size} bytes of headers exceed the event or 128 KiB")
            if start + frame_size > size:
                self._required_size = frame_size
                break
            if crc32(data[start:crc_offset]) != _read_crc(data, crc_offset)[0]:
                raise MalformedStreamError("An event has an invalid checksum")
            headers, payload = data[start + _PRELUDE_SIZE : payload_offset], data[payload_offset:crc_offset]
            prefix = _encode_prefix(headers)
            event = b"%b%b}" % (prefix, payload or b"{}") if prefix else _encode_error(headers, payload)
            events.append(event)
            start += frame_size
        return start

    def close(self) -> list[bytes]:
        if not self._buffer:
            return []
        if self._is_stream or self._buffer[0] < _TAB:
            raise TruncatedStreamError("The stream was truncated inside an event")
        return [Unframed(self._buffer.removeprefix(BOM_UTF8).strip())]


@lru_cache(32)
def _encode_prefix(raw_headers: bytes) -> bytes | None:
    """Return the JSON before the payload, or None for an error. Cached, as header blocks repeat."""
    headers = _read_headers(raw_headers)
    if headers.get(b":message-type") in ("exception", "error"):
        return None
    return b"{%b:" % msgspec.json.encode(headers.get(b":event-type", ""))


def _encode_error(raw_headers: bytes, payload: bytes) -> ErrorEvent:
    headers = _read_headers(raw_headers)
    error_type = headers.get(b":exception-type") or headers.get(b":error-code")
    details = {"message": headers.get(b":error-message"), "error": payload.decode(errors="replace")}
    return ErrorEvent(msgspec.json.encode({"__type": error_type, **details}))


def _read_headers(raw: bytes) -> dict[bytes, str]:
    headers, offset = {}, 0
    while offset < len(raw):
        type_offset = offset + 1 + raw[offset]
        if type_offset >= len(raw) or raw[type_offset] > max(_VALUE_SIZES):
            break
        name, offset = raw[offset + 1 : type_offset], type_offset + 1
        if (size := _VALUE_SIZES.get(raw[type_offset])) is None:
            size, offset = int.from_bytes(raw[offset : offset + 2]), offset + 2
            headers[name] = raw[offset : offset + size].decode(errors="replace")
        offset += size
    if offset != len(raw):
        raise MalformedStreamError("An event's headers are malformed")
    return headers
