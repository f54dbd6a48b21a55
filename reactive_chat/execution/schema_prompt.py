"""Moves the output schema into the prompt, for a model that cannot enforce it."""

import re
from collections.abc import Mapping
from itertools import starmap

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.errors import BadRequestError, ChatError
from reactive_chat.domain.messages import SystemMessage
from reactive_chat.domain.prompt import Prompt

_JSON_INSTRUCTION = "Give your final answer as JSON only, with no other text. It must fit this JSON schema:\n"
_PLACEHOLDERS = {"string": '"..."', "array": "[...]", "object": "{...}"}
_SCHEMA_ERROR_PATTERN = compile_lazily(
    r"schema|grammar|structured.output|json.mode|(response|output|text).?format|output.?config", re.IGNORECASE
)


def move_schema_to_prompt(prompt: Prompt) -> Prompt:
    messages, schema = prompt.messages, prompt.options.output_schema or {}
    text = _JSON_INSTRUCTION + msgspec.json.encode(schema).decode()
    if fields := schema.get("properties"):  # Without a template, small models echo the schema.
        text += f"\nFill in this form: {{{', '.join(starmap(_format_field, fields.items()))}}}"
    if isinstance(messages[0], SystemMessage):  # Many chat templates allow only one system message.
        text, messages = f"{messages[0].text}\n\n{text}", messages[1:]
    return Prompt([SystemMessage(text), *messages], replace(prompt.options, output_schema=None))


def _format_field(name: str, field: object) -> str:
    json_type = field.get("type") if isinstance(field, Mapping) else None
    return f"{msgspec.json.encode(name).decode()}: {_PLACEHOLDERS.get(str(json_type), '...')}"


def is_schema_rejection(error: ChatError) -> bool:
    """Check `error`, since schema support and complexity limits are known only once a request fails."""
    return type(error) is BadRequestError and bool(_SCHEMA_ERROR_PATTERN.search(error.message))
