"""Reads the prompt from the command line and stdin."""

import sys
from io import TextIOWrapper

from reactive_chat.domain.errors import InvalidDataError

MAX_INPUT_CHARACTERS = 32_000_000


def read_prompt(argument: str) -> str:
    """Join `argument` and the text piped to stdin with a blank line."""
    texts = [text for text in (validate_text(argument, "PROMPT"), _read_stdin()) if text.strip()]
    if not texts:
        raise InvalidDataError("The prompt is empty. Pass a PROMPT argument, or pipe text to stdin")
    return "\n\n".join(texts)


def validate_text(text: str, source: str) -> str:
    """Reject lone surrogates, which represent undecodable bytes and cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidDataError(f"{source} is not valid {sys.getfilesystemencoding().upper()}") from None
    return text


def _read_stdin() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        text = sys.stdin.read(MAX_INPUT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InvalidDataError("The piped input is not valid UTF-8") from None
    if "\0" in text:  # Binary data and UTF-16 can be valid UTF-8.
        raise InvalidDataError("The piped input contains a NUL byte. Expected UTF-8, not binary or UTF-16")
    if len(text) > MAX_INPUT_CHARACTERS:
        raise InvalidDataError(f"The piped input exceeds the limit of {MAX_INPUT_CHARACTERS:,} characters")
    return text.rstrip("\n")
