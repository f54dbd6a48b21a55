"""The versioned JSON documents in a run's log: entries, commands and the final error."""

import sys
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from reactive_chat.domain.errors import ChatError, InvalidDataError, StoreError
from reactive_chat.domain.failure import Failure
from reactive_chat.domain.messages import AssistantMessage, UserMessage
from reactive_chat.domain.parts import Part
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, Generation

VERSION: Literal[1] = 1
METADATA_INTERVAL = 64
"""An entry that follows a multiple of this many entries has its metadata, so decoding can start there."""


class _Entry(Struct, omit_defaults=True, gc=False):
    """A plain delta has `text` or `parts`, and `metadata` unless it is the previous entry's."""

    version: Literal[1]
    text: str | UnsetType = UNSET
    parts: tuple[Part, ...] = ()
    metadata: ChatResponseMetadata | None = None
    chunk: ChatResponse | None = None


class Command(Struct, omit_defaults=True):
    """A request to a run's producer, or its reply to the `steer` request with the same `id`."""

    version: Literal[1]
    type: Literal["stop", "steer", "accepted", "rejected"]
    id: str = ""
    message: UserMessage | None = None


class _Error(Struct, omit_defaults=True):
    version: Literal[1]
    failure: Failure
    http: tuple[int, Any, dict[str, str] | None] | None = None
    """The arguments of a Starlette `HTTPException`, which an application raises for its client."""
    source_id: str | None = None
    """The `metadata.run_id` of the error's `partial`. A stream may merge several requests."""


def encode_document(description: str, value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidDataError(f"Cannot store {description} in the run log: {error}") from None


def decode_document[T](document: bytes, document_type: type[T]) -> T:
    try:
        return msgspec.json.decode(document, type=document_type)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StoreError(f"The run log is corrupt, or its format version is not {VERSION}: {error}") from None


class EntryCodec:
    """Encodes or decodes consecutive entries."""

    def __init__(self) -> None:
        self._metadata = ChatResponseMetadata()

    def encode(self, chunk: ChatResponse, index: int) -> bytes:
        chunk = _remove_raw(chunk) if chunk.metadata.raw is not None or chunk._reset else chunk
        metadata, previous = chunk.metadata, self._metadata
        self._metadata = metadata
        content: Any = output.content if chunk.generations and (output := chunk.generations[0].output) else ""
        if chunk != _build_delta(content, metadata):
            return encode_document("a chunk", _Entry(VERSION, chunk=chunk.to_serializable()))
        changed = None if index % METADATA_INTERVAL and metadata == previous else metadata
        text, parts = (content, ()) if isinstance(content, str) else (UNSET, content)
        return encode_document("a chunk", _Entry(VERSION, text, parts, changed))

    def decode(self, document: bytes) -> ChatResponse:
        entry = decode_document(document, _Entry)
        content = entry.parts if entry.text is UNSET else entry.text
        chunk = entry.chunk or _build_delta(content, entry.metadata or self._metadata)
        self._metadata = chunk.metadata
        return chunk


def _build_delta(content: str | tuple[Part, ...], metadata: ChatResponseMetadata) -> ChatResponse:
    return ChatResponse((Generation(AssistantMessage(content)),), metadata)


def _remove_raw(chunk: ChatResponse) -> ChatResponse:
    """A provider's event may repeat the request, with its system prompt and its tools' credentials."""
    if (reset := chunk._reset) and reset.partial:
        chunk = replace(chunk, _reset=replace(reset, partial=_remove_raw(reset.partial)))
    return replace(chunk, metadata=replace(chunk.metadata, raw=None))


def is_http_exception(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("starlette.exceptions"), "HTTPException", ()))


def encode_error(error: Any) -> bytes:
    http = (
        (error.status_code, error.detail, error.headers and dict(error.headers))
        if is_http_exception(error)
        else None
    )
    source_id = error.partial.metadata.run_id if isinstance(error, ChatError) and error.partial else None
    try:
        return encode_document("an error", _Error(VERSION, Failure.from_exception(error), http, source_id))
    except InvalidDataError as encoding_error:
        return encode_error(encoding_error)


def decode_error(document: bytes) -> tuple[Exception, str | None]:
    """Return the error and its `source_id`."""
    record = decode_document(document, _Error)
    if record.http:
        with suppress(ImportError):
            from starlette.exceptions import HTTPException

            return HTTPException(*record.http), None
    return record.failure.to_exception(), record.source_id
