"""The schema of a Chat Completions event."""

from typing import Any

import msgspec

from reactive_chat.providers.narrowing import NON_EMPTY_TEXT, narrow_struct
from reactive_chat.providers.openai_chat.calls import Call, Function
from reactive_chat.providers.wire import Json


class Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Call | None] | None = None
    refusal: str | None = None
    reasoning_details: list[Json | None] | None = None
    reasoning_text: Any = None
    function_call: Function | None = None
    annotations: list[Any] | None = None
    images: list[Json | None] | None = None
    # Opaque state that must be sent back under the same key.
    reasoning_opaque: Any = None
    encrypted_content: Any = None
    extra_content: Any = None
    reasoning_signature: Any = None
    thinking_blocks: list[Json | None] | None = None
    reasoning_items: list[Json | None] | None = None
    provider_specific_fields: Json | None = None


class Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: Delta | None = None
    logprobs: Any = None
    finish_reason: str | None = None
    message: Delta | None = None
    error: Any = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice | None] | None = None
    usage: Json | None = None
    error: Any = None
    citations: Any = None
    web_search: Any = None


_TextChoice = narrow_struct(Choice, index=(int, 0), delta=narrow_struct(Delta, content=NON_EMPTY_TEXT))

decode_event = msgspec.json.Decoder(Chunk, strict=False).decode
decode_text_event = msgspec.json.Decoder(narrow_struct(Chunk, choices=tuple[_TextChoice])).decode  # type: ignore[valid-type]
