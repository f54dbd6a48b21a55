"""Reads and writes a cached response. A failing store or an invalid entry is a miss."""

import logging
from functools import cache

import msgspec

from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, Generation, GenerationMetadata
from reactive_chat.execution.content_key import digest_parts
from reactive_chat.stores import ResponseStore

VERSION = 1
_get_fields = cache(msgspec.structs.fields)
_logger = logging.getLogger("reactive_chat")


class _Entry(msgspec.Struct):
    version: int
    stored_at: float
    response: msgspec.Raw
    checksum: str = ""

    def compute_checksum(self, key: str) -> str:
        return digest_parts(key, self.stored_at, self.response)[:16].hex()


def read_entry(store: ResponseStore, key: str, min_stored_at: float) -> ChatResponse | None:
    try:
        if (data := store.read_response(key)) is None:
            return None
        entry = msgspec.json.decode(data, type=_Entry)
        if entry.version != VERSION or entry.checksum != entry.compute_checksum(key):
            raise ValueError(f"Entry {key} is corrupt, or its version is not {VERSION}")
        return (
            msgspec.json.decode(entry.response, type=ChatResponse)
            if entry.stored_at > min_stored_at
            else None
        )
    except Exception as error:
        _logger.warning("Cannot read the response cache, so the request is sent: %s", error)
        return None


def write_entry(
    store: ResponseStore, key: str, response: ChatResponse, now: float, ttl: float | None
) -> None:
    try:
        entry = _Entry(VERSION, now, msgspec.Raw(msgspec.json.encode(_omit_defaults(response))))
        entry.checksum = entry.compute_checksum(key)
        store.write_response(key, msgspec.json.encode(entry), ttl)
    except Exception as error:
        _logger.warning("Cannot write to the response cache: %s", error)


def _omit_defaults(value: object) -> object:
    """Decoding and freezing the empty fields would be a large part of a hit's cost."""
    if isinstance(value, tuple):
        return list(map(_omit_defaults, value))
    if not isinstance(value, (ChatResponse, ChatResponseMetadata, Generation, GenerationMetadata)):
        return value
    items = ((field, getattr(value, field.name)) for field in _get_fields(type(value)))
    return {field.encode_name: _omit_defaults(item) for field, item in items if item != field.default}
