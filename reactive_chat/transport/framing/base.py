"""Shared parts of the framers, which turn bytes split at arbitrary offsets into events."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from io import BytesIO
from typing import Protocol

from reactive_chat.domain.errors import MalformedStreamError

MAX_EVENT_BYTES = 64 * 1024 * 1024
_CR = ord("\r")


class ErrorEvent(bytes):
    """An event that the framing itself marks as an error."""


class Unframed(bytes):
    """A complete body that is not an event stream, such as a plain JSON response or a proxy's HTML page."""


class Framer(Protocol):
    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that `data` completes."""

    def close(self) -> list[bytes]:
        """Return the events that the end of the body completes."""


def check_size(size: int) -> None:
    if size > MAX_EVENT_BYTES:
        raise MalformedStreamError(f"An event exceeds the size limit of {MAX_EVENT_BYTES >> 20} MiB")


class LineFramer:
    """Splits at LF, CRLF and CR only. `str.splitlines` would also split at U+2028 and U+0085."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._after_cr = False
        self._is_first_line = self._depends_on_state = True

    def _split_lines(self, data: bytes) -> Iterable[bytes]:
        """Return the lines that `data` completes, each with a final LF."""
        if self._depends_on_state or _CR in data or not data.endswith(b"\n"):
            data = self._take_complete_lines(data)
        return BytesIO(data)  # It finds line ends four times as fast as `bytes.splitlines`.

    def _take_complete_lines(self, data: bytes) -> bytes:
        if data:
            data = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
        if _CR in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        lines = data[:end]
        if lines and self._partial_line:
            check_size(len(self._partial_line) + lines.index(b"\n"))
            lines = b"".join((self._partial_line, lines))
            self._partial_line.clear()
        if lines and self._is_first_line:
            self._is_first_line, lines = False, lines.removeprefix(BOM_UTF8)
        if end < len(data):
            self._partial_line += data[end:]
            check_size(len(self._partial_line))
        self._depends_on_state = self._is_first_line or self._after_cr or bool(self._partial_line)
        return lines
