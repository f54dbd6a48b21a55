"""The schema of a DashScope event."""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from reactive_chat.providers.narrowing import NON_EMPTY_TEXT, narrow_struct
from reactive_chat.providers.wire import Json

ABSENT = Raw()


class Message(msgspec.Struct, gc=False):
    content: str | list[Json | str | None] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json | None] | None = None
    annotations: list[Any] | None = None
    extra: Json | None = None


class Choice(msgspec.Struct, gc=False):
    message: Message | None = None
    finish_reason: str | None = None
    index: int | None = None
    logprobs: Json | None = None


class Output(msgspec.Struct, gc=False):
    choices: list[Choice | None] | None = None
    # Alternatives to `choices`: the legacy text format, and a research model's message.
    text: str | None = None
    message: Message | None = None
    finish_reason: str | None = None
    fininshed_reason: str | None = None  # Research models misspell the field.
    search_info: Raw = ABSENT
    tool_info: Raw = ABSENT


class GenerationEvent(msgspec.Struct, gc=False):
    output: Output | None = None
    usage: Raw = ABSENT
    code: str | int | None = None
    message: str | None = None


_TextChoice = narrow_struct(
    Choice,
    message=narrow_struct(Message, content=NON_EMPTY_TEXT, reasoning_content=(Literal[""] | None, None)),
    finish_reason=(Literal["null"] | None, None),
    index=(int, 0),
)
_TextOutput = narrow_struct(Output, choices=tuple[_TextChoice])  # type: ignore[valid-type]

decode_event = msgspec.json.Decoder(GenerationEvent, strict=False).decode
decode_text_event = msgspec.json.Decoder(narrow_struct(GenerationEvent, output=_TextOutput, usage=Raw)).decode
