"""A summary is a field of the record of the last turn that it covers.

So it needs no store method of its own, and is deleted with that turn. `Turn` has no such field, so an edit
of the turn discards it.
"""

from typing import Literal

import msgspec

from reactive_chat.stores.history.records import decode_turn, encode_turn


class _Summary(msgspec.Struct):
    version: Literal[1]
    text: str


class _SummarizedRecord(msgspec.Struct):
    summary: _Summary | None = None


def decode_summary(record: bytes) -> str:
    """Return "" if there is none, and for a corrupt summary or another version: it can be recomputed."""
    try:
        summary = msgspec.json.decode(record, type=_SummarizedRecord).summary
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return ""
    return summary.text if summary else ""


def add_summary(record: bytes, text: str) -> bytes:
    fields = msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "summary": _Summary(1, text)})


def remove_summary(record: bytes) -> bytes:
    return encode_turn(decode_turn(record))
