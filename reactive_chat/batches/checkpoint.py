"""The checkpoint file: a header line, then one line of JSON for each stored step of a row."""

import os
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from io import BytesIO
from threading import Lock
from typing import Annotated, BinaryIO

import msgspec

from reactive_chat.batches.masking import MaskedRun
from reactive_chat.domain.errors import InvalidDataError, StoreError
from reactive_chat.execution.dry_run import get_dry_run

_FORMAT, _VERSION = "reactive_chat.checkpoint", 2
_MAX_HEADER_BYTES = 1024


class Line(msgspec.Struct, frozen=True, omit_defaults=True):
    """A step of the row whose key is `row`, or a line of version 1, whose `row` is an index."""

    row: str | Annotated[int, msgspec.Meta(ge=0)]
    key: str = ""
    run: MaskedRun | None = None
    alias: str | None = None
    """The key that the step has if earlier steps are replayed with their secrets masked."""
    value: str | None = None
    """A digest of the row's value, to detect that a masked replay has changed it."""
    turn_id: str | None = None
    runs: dict[str, list[MaskedRun]] = {}
    """In version 1, all of the row's runs, by key."""


class _Header(msgspec.Struct):
    format: str
    version: int


_HEADER = msgspec.json.encode(_Header(_FORMAT, _VERSION)) + b"\n"


class Checkpoint:
    """It locks the file until it is closed, and keeps only the lines' offsets in memory.

    In a dry run it takes no lock, and discards writes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from filelock import lock_descriptor  # Importing it takes longer than importing this package.

        self.path = os.path.abspath(os.path.expanduser(path))
        self.legacy_keys: set[str] = set()
        self.legacy_row_count = 0
        self._offsets: dict[str | int, list[int]] = defaultdict(list)
        self._lock, self._user_count = Lock(), 1
        self._is_read_only = get_dry_run() is not None
        self._file = _open_file(self.path, self._is_read_only)
        try:
            if not (self._is_read_only or lock_descriptor(self._file.fileno(), blocking=False)):
                raise StoreError(
                    f"The checkpoint {self.path} is in use by another batch, in this or another process. "
                    "Wait until that batch and its must_finish tools have ended, or choose another path"
                )
            self._load()
        except BaseException:
            self._file.close()
            raise

    def read(self, row: str | int) -> list[tuple[int, Line]]:
        """The offset and content of each line that `row` had when the file was opened. Call it once."""
        lines = []
        for offset in self._offsets.pop(row, ()):
            self._file.seek(offset)
            if line := _try_decode(self._file.readline(), Line):
                lines.append((offset, line))
        return lines

    def write(self, lines: Sequence[Line], erased_offsets: Sequence[int]) -> list[int]:
        """Append `lines`, overwrite those at `erased_offsets` with spaces, and return the new offsets."""
        if self._is_read_only:
            return [0] * len(lines)
        # Opened for each write, since a tool's thread may finish after the batch has closed the file.
        encoded = [msgspec.json.encode(line) + b"\n" for line in lines]
        with self._lock, open(self.path, "ab", opener=_open_existing) as file:
            file.write(b"".join(encoded))
            file.flush()
            offsets = [file.tell()]
        for text in reversed(encoded):
            offsets.append(offsets[-1] - len(text))
        for offset in erased_offsets:
            with open(self.path, "r+b") as file:
                file.seek(offset)
                length = len(file.readline().rstrip(b"\r\n"))
                file.seek(offset)
                file.write(b" " * length)
        return offsets[:0:-1]

    def keep_locked(self) -> closing[Checkpoint]:
        """The file stays locked until the returned context ends, even if the batch closes it."""
        with self._lock:
            self._user_count += 1
        return closing(self)

    def close(self) -> None:
        from filelock import unlock_descriptor

        with self._lock:
            self._user_count -= 1
            if not self._user_count and not self._file.closed:
                with self._file:  # Closing alone would not unlock it while a forked child is alive.
                    if not self._is_read_only:
                        unlock_descriptor(self._file.fileno())

    def _load(self) -> None:
        file = self._file
        header = text = file.readline(_MAX_HEADER_BYTES)
        if text != _HEADER and _HEADER.startswith(text):  # A new file, or a truncated header.
            return self._write_at(0, _HEADER)
        version, offset = self._check_header(header), len(header)
        for line_number, text in enumerate(file, 2):
            if (line := _try_decode(text, Line)) and (line.key or isinstance(line.row, int)):
                self._offsets[line.row].append(offset)
                if isinstance(line.row, int):
                    self.legacy_keys.update(line.runs)
                    self.legacy_row_count = max(self.legacy_row_count, line.row + 1)
            elif not text.endswith(b"\n"):  # An interrupted write left a partial line.
                if not self._is_read_only:
                    file.truncate(offset)
                text = b"\n"
                break
            elif text.strip():
                location = f"Line {line_number} of the checkpoint {self.path}"
                raise InvalidDataError(f"{location} is corrupt. Delete the line to run its step again")
            offset += len(text)
        if not text.endswith(b"\n"):
            self._write_at(offset, b"\n")
        if version < _VERSION:  # Its lines are migrated as their rows run, since a key needs the item.
            self._write_at(0, re.sub(rb'("version"\s*:\s*)1', rb"\g<1>%d" % _VERSION, header))
        return None

    def _write_at(self, offset: int, data: bytes) -> None:
        if not self._is_read_only:
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()

    def _check_header(self, text: bytes) -> int:
        header = _try_decode(text.removeprefix(BOM_UTF8), _Header)
        if header is None or header.format != _FORMAT:
            raise InvalidDataError(
                f"{self.path} is not a checkpoint: its first line is not a UTF-8 checkpoint header. "
                "The file is unchanged. Choose another path"
            )
        if not 1 <= header.version <= _VERSION:
            raise InvalidDataError(f"{self.path} has format version {header.version}; expected 1 or 2")
        return header.version


def _open_file(path: str, is_read_only: bool) -> BinaryIO:
    if is_read_only:
        return open(path, "rb") if os.path.exists(path) else BytesIO()
    return open(path, "r+b", opener=_open_or_create)


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT)


def _try_decode[T](text: bytes, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError, ValueError, RecursionError:
        return None
