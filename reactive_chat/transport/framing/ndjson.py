"""Newline-delimited JSON."""

from reactive_chat.transport.framing.base import LineFramer, Unframed, check_size


class NdjsonFramer(LineFramer):
    """Emits each line. The body is `Unframed` unless its first complete line is a JSON object or null."""

    def __init__(self) -> None:
        super().__init__()
        self._unframed_body = bytearray()
        self._is_stream = False

    def feed(self, data: bytes) -> list[bytes]:
        lines = list(filter(None, map(bytes.strip, self._split_lines(data))))
        if self._is_stream or not lines:
            return lines
        first = lines[0]
        if not self._unframed_body and (
            first == b"null" or (first.startswith(b"{") and first.endswith(b"}"))
        ):
            self._is_stream = True
            return lines
        self._unframed_body += b"\n".join(lines) + b"\n"
        check_size(len(self._unframed_body))
        return []

    def close(self) -> list[bytes]:
        was_stream, last_lines = self._is_stream, self.feed(b"\n\n")
        if was_stream:
            return last_lines
        body = b"".join([self._unframed_body, *last_lines]).strip()
        return [Unframed(body)] if body else []
