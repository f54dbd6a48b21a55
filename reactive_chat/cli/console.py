"""The command's output. Control characters are escaped on a terminal, and a pipe gets the exact text."""

import os
import sys
from contextlib import suppress
from io import TextIOWrapper

# Characters are escaped individually, so an escape sequence that spans chunks is covered too.
_CONTROL_CODES = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"]
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES} | {ord("\r"): ""}


class Console:
    def __init__(self) -> None:
        # A stream is None if the command was started with it closed.
        self._stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        self._stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
        self.is_terminal = self._stdout.isatty()
        # A status line can end the line on screen while stdout still lacks its newline.
        self._is_mid_line = self._status_needs_newline = False
        if isinstance(self._stdout, TextIOWrapper):
            self._stdout.reconfigure(errors="backslashreplace")
            if not self.is_terminal:
                self._stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")

    def write(self, text: str) -> None:
        """Write response text to stdout."""
        if self.is_terminal:
            text = text.translate(_CONTROL_ESCAPES)
        if text:
            self._is_mid_line = self._status_needs_newline = not text.endswith("\n")
            print(text, end="", file=self._stdout, flush=True)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")

    def write_status(self, text: str, end: str = "\n") -> None:
        """Write one line to stderr. Control characters are always escaped: logs reach terminals too."""
        if self.is_terminal:
            self.end_line()
        elif self._status_needs_newline and self._may_share_output():
            self._status_needs_newline = False
            print(file=self._stderr)
        print(" ".join(text.splitlines()).translate(_CONTROL_ESCAPES), end=end, file=self._stderr, flush=True)

    def write_error(self, text: str) -> None:
        self.write_status(f"reactive-chat: {text}")

    def close(self) -> None:
        """Close a stream that cannot be flushed. Otherwise Python retries at exit and prints an error."""
        for stream in (self._stdout, self._stderr):
            try:
                stream.flush()
            except OSError:
                with suppress(OSError):
                    stream.close()

    def _may_share_output(self) -> bool:
        """Whether stdout and stderr may have the same destination, as with `| tee` or `2>&1`."""
        return self._stderr.isatty() or os.path.sameopenfile(self._stdout.fileno(), self._stderr.fileno())
