"""The recording file format: JSON Lines, with one run per line."""

from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec

from reactive_chat.domain.errors import ConfigurationError, InvalidDataError
from reactive_chat.domain.failure import Failure
from reactive_chat.domain.messages import Message
from reactive_chat.domain.meter import Status
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse

FORMAT, VERSION = "reactive_chat.recording", 1
_write_lock = Lock()
_valid_sizes: dict[Path, int] = {}
"""The size that a checked file has if only this process has appended to it since."""


class Request(msgspec.Struct, frozen=True):
    """The lookup key of a run. Headers are omitted and `extra_body` is hashed, as both may hold secrets."""

    messages: tuple[Message, ...]
    options: dict[str, Any]

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> Request:
        options = prompt.options.on_the_wire()
        options.pop("extra_headers", None)
        if "extra_body" in options:
            options["extra_body"] = f"sha256:{sha256(_encode_sorted(options['extra_body'])).hexdigest()}"
        return cls(tuple(prompt.messages), msgspec.json.decode(_encode_sorted(options)))

    def compute_key(self) -> bytes:
        # Some JSON formatters rewrite 1.0 as 1, which must not change the key.
        data = msgspec.json.Decoder(float_hook=_parse_number).decode(_encode_sorted(self))
        # Neither must the default tool_choice, or the text of a tool's error message.
        if data["options"].get("tool_choice") == "auto":
            del data["options"]["tool_choice"]
        data["messages"] = [m | {"content": ""} if m.get("is_error") else m for m in data["messages"]]
        return _encode_sorted(data)


def _encode_sorted(data: object) -> bytes:
    return msgspec.json.encode(data, order="sorted")


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


class _Header(msgspec.Struct, frozen=True):
    format: str
    version: int


class Run(_Header, frozen=True, forbid_unknown_fields=True):
    """One recorded subscription. Times are in seconds since it started."""

    provider: str
    model: str
    request: Request
    chunks: tuple[tuple[float, ChatResponse], ...]
    status: Status
    seconds: float
    failure: Failure | None

    def __post_init__(self) -> None:
        if (self.status is Status.ERROR) != (self.failure is not None):
            raise ValueError("'failure' must be set if and only if 'status' is 'error'")


def append_run(path: Path, run: Run) -> None:
    # One unbuffered write in append mode, so that lines from other processes cannot interleave.
    line = msgspec.json.encode(run) + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with _write_lock, path.open("a+b", buffering=0) as file:
        if file.tell():
            file.seek(-1, 2)
            if file.read(1) != b"\n":
                line = b"\n" + line
        if file.write(line) != len(line):
            raise OSError(f"Only part of the run could be written to {path}")
        if path in _valid_sizes:
            _valid_sizes[path] += len(line)


def check_recording(path: Path) -> None:
    """Raise `InvalidDataError` if `path` exists and is not a recording."""
    with _write_lock:
        size = path.stat().st_size if path.exists() else None
        if size is not None and size != _valid_sizes.get(path):
            read_runs(path)
        _valid_sizes[path] = size or 0


def read_runs(path: Path) -> list[Run]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise ConfigurationError(f"Cannot read the recording {path}: {error.strerror}") from None
    return [_decode_run(line, f"{path}, line {row}") for row, line in enumerate(lines, 1) if line.strip()]


def _decode_run(line: bytes, location: str) -> Run:
    try:
        header = msgspec.json.decode(line, type=_Header)
        if header.format != FORMAT:
            raise ValueError(f"'format' must be {FORMAT!r}, got {header.format!r}")
        if header.version != VERSION:
            raise ValueError(f"'version' must be {VERSION}, got {header.version}")
        return msgspec.json.decode(line, type=Run)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidDataError(f"{location} is not a valid JSON Lines recording entry: {error}") from None
