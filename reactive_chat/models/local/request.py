"""Encodes a prompt as a worker's request."""

import json
from collections.abc import Mapping
from typing import Any

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import thaw
from reactive_chat.domain.json_schema import Schema, normalize_schema, transform_schema
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prefix import has_prefix
from reactive_chat.domain.prompt import Prompt
from reactive_chat.execution.schema_prompt import move_schema_to_prompt
from reactive_chat.models.request_model import UNFORCED_TOOL_CHOICES
from reactive_chat.providers.history import Normalizer
from reactive_chat.providers.history_rules import HistoryRules

SAMPLING_OPTIONS = frozenset({"temperature", "top_p", "top_k", "seed", "max_tokens"})
# With flexible whitespace, a small model can generate it until `max_tokens`.
_GRAMMAR_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


def validate_prompt(prompt: Prompt) -> None:
    options = prompt.options
    if (options.top_k or 0) < 0:
        raise ConfigurationError(f"Option 'top_k' must be at least 0, got {options.top_k}")
    if (options.top_p or 0) > 1:
        raise ConfigurationError(f"Option 'top_p' must be at most 1, got {options.top_p}")
    if any(message.media for message in prompt.messages):
        raise ConfigurationError("A local model supports text only, but the prompt contains media")


def encode_request(prompt: Prompt, supports_tools: bool) -> dict[str, Any]:
    options = prompt.options
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": thaw(tool.parameters)}
        for tool in (options.tools or () if options.tool_choice != "none" else ())
    ]
    if tools and not supports_tools:
        raise ConfigurationError("Option 'tools' is not supported: the model's chat template has no tools")
    # A grammar does not tell the model what the fields mean, so the schema is also in the prompt.
    described = prompt if options.output_schema is None else move_schema_to_prompt(prompt)
    history = Normalizer(described, "local", HistoryRules(tools_as_text=not supports_tools)).normalize()
    messages = [_encode_message(message) for message in history]
    return {
        "prefix": messages.pop()["content"] if has_prefix(prompt) else "",
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "grammar": _build_grammar(options, tools),
        "options": {name: value for name, value in options.given().items() if name in SAMPLING_OPTIONS},
        "raw": options.raw,
    }


def _encode_message(message: Message) -> dict[str, Any]:
    encoded: dict[str, Any] = {"role": message.role, "content": message.text}
    if isinstance(message, ToolMessage):
        encoded |= {"tool_call_id": message.tool_call_id, "name": message.name}
    elif isinstance(message, AssistantMessage) and message.tool_calls:
        encoded["tool_calls"] = [
            {"id": c.id, "type": c.type, "function": {"name": c.name, "arguments": json.loads(c.arguments)}}
            for c in message.tool_calls
        ]
    return encoded


def _build_grammar(options: ChatOptions, tools: list[dict[str, Any]]) -> str | None:
    """Return a grammar in the Lark syntax of llguidance, for a forced tool call or for the output."""
    if options.tool_choice not in UNFORCED_TOOL_CHOICES:
        rules = [
            json.dumps(f'{{"name": {json.dumps(tool["name"])}, "arguments": ')
            + f' {_build_json_rule(tool["parameters"])} "}}"'
            for tool in tools
            if options.tool_choice in ("required", tool["name"])
        ]
        if not rules:
            raise ConfigurationError(
                f"Option 'tool_choice' is {options.tool_choice!r}, but no tool matches it"
            )
        return f"start: {' | '.join(rules)}"
    if options.output_schema is not None and tools:
        raise ConfigurationError(
            "A local model cannot enforce 'output_schema' with tools. Use output_mode='auto'"
        )
    return None if options.output_schema is None else f"start: {_build_json_rule(options.output_schema)}"


def _build_json_rule(schema: Mapping[str, Any]) -> str:
    root = normalize_schema(schema)
    has_intersection = False

    def close_object(node: Schema) -> Schema:
        """Otherwise a small model invents keys until `max_tokens`."""
        nonlocal has_intersection
        if "allOf" in node or ("properties" in node and node.keys() & {"anyOf", "oneOf", "$ref"}):
            has_intersection = True  # Closed objects would exclude each other's keys.
        is_complete = "properties" in node and node["properties"].keys() >= {*node.get("required", ())}
        return {"additionalProperties": False} | node if is_complete else node

    closed = transform_schema(root, close_object)
    return f"%json {json.dumps((root if has_intersection else closed) | {'x-guidance': _GRAMMAR_OPTIONS})}"
