"""Server-sent events, as the HTML standard defines them, and the deviations of real servers."""

from typing import Any

from reactive_chat.transport.framing.base import ErrorEvent, LineFramer, Unframed, check_size

# Other event names are redundant with the event's data.
_SPECIAL_EVENT_NAMES = {b"error": b"error", b"ping": b"ping"}
_SPACE = ord(" ")


class SseFramer(LineFramer):
    """Emits each event's data, and also JSON outside any field, which some servers use for errors."""

    def __init__(self) -> None:
        super().__init__()
        self._data: bytes | bytearray | None = None
        self._unframed = bytearray()
        self._event_name: bytes | None = None
        self._is_stream = False
        # False while the event is at most one data line, with no special name and no unframed text before it.
        self._is_irregular = False

    def feed(self, data: bytes) -> list[bytes]:
        events: list[bytes] = []
        value: Any = self._data
        for line in self._split_lines(data):
            if line == b"\n":
                if self._is_irregular:
                    self._end_irregular_event(value, events)
                elif value:
                    events.append(value)
                value = None
            elif value is None and line.startswith(b"data:"):
                value = line[6:-1] if line[5] == _SPACE else line[5:-1]
            elif line.startswith(b"event:"):
                self._event_name = _SPECIAL_EVENT_NAMES.get(line[6:].strip())
                if self._event_name:
                    self._is_irregular = True
            elif not line.startswith((b":", b"id:")):
                value, self._is_irregular = self._parse_field(line[:-1], value), True
        self._data = value
        if events:
            self._is_stream = True
        return events

    def _end_irregular_event(self, value: bytes | bytearray | None, events: list[bytes]) -> None:
        name, is_stream = self._event_name, self._is_stream or events
        if value:
            if is_stream or not self._unframed[:64].lstrip().startswith(b"<"):
                events += self._flush_unframed()
                if name != b"ping":
                    events.append(ErrorEvent(value) if name == b"error" else bytes(value))
        elif name == b"error":
            events.append(ErrorEvent())
        elif is_stream and self._unframed[-3:].rstrip().endswith(b"}"):
            events += self._flush_unframed()
        self._event_name, self._is_irregular = None, bool(self._unframed)

    def _parse_field(self, line: bytes, data: bytes | bytearray | None) -> bytes | bytearray | None:
        name, _, value = line.partition(b":")
        if name == b"data" or name == b"error":  # llama.cpp has sent an `error` field.
            self._event_name = b"error" if name == b"error" else self._event_name
            value = value.removeprefix(b" ")
            if data is None:
                return value
            data = data if isinstance(data, bytearray) else bytearray(data)
            data += b"\n" + value
            check_size(len(data))
        elif name not in (b"event", b"id", b"retry"):
            self._unframed += line + b"\n"
            check_size(len(self._unframed))
        return data

    def _flush_unframed(self) -> list[bytes]:
        unframed = bytes(self._unframed).strip()
        self._unframed.clear()
        return [unframed] if unframed.startswith(b"{") else []

    def close(self) -> list[bytes]:
        events = self.feed(b"\n\n\n")
        if self._is_stream:
            return events + self._flush_unframed()
        return [Unframed(self._unframed.strip())] if self._unframed.strip() else []
