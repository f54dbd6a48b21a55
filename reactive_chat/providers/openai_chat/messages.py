"""Encodes a conversation as the `messages` of a Chat Completions request."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from reactive_chat.domain.frozen import merge_deep
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Text, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.history_cache import encode_history
from reactive_chat.providers.history_rules import HistoryRules
from reactive_chat.providers.history_workarounds import apply_workarounds
from reactive_chat.providers.openai_chat.history_rules import build_rules
from reactive_chat.providers.tool_encoding import get_custom_input, get_result_text
from reactive_chat.providers.wire import Json, Wire

_AUDIO_FORMATS = {"wav": "wav", "x-wav": "wav", "wave": "wav", "mpeg": "mp3", "mp3": "mp3"}
_CALL_STATE_KEYS = "extra_content", "provider_specific_fields", "thought_signature"
_BLOCK_KEYS = "reasoning_details", "thinking_blocks", "reasoning_items"


def encode_messages(wire: Wire, prompt: Prompt, workarounds: frozenset[str]) -> list[Json]:
    rules = apply_workarounds(build_rules(wire.target), workarounds, prompt.options)
    settings = workarounds, rules.tools_as_text
    return encode_history(wire, prompt, rules, partial(_encode_turns, wire, rules), settings)


def _encode_turns(wire: Wire, rules: HistoryRules, messages: Sequence[Message]) -> list[Json]:
    encoded: list[Json] = []
    for message in messages:
        entry: Json
        if type(message) is ToolMessage:
            text = get_result_text(message)
            encoded.append({"role": "tool", "content": text, "tool_call_id": message.tool_call_id})
            continue
        role, content = message.role, message.content
        if type(content) is str:
            entry = {"role": role, "content": content}
        elif type(message) is AssistantMessage:
            entry = _encode_assistant(wire, message, content)
        else:
            has_parts = role == "user" or not rules.alternates  # Templates expect a string.
            entry = {"role": role, "content": _encode_content(wire, content) if has_parts else message.text}
        if message.name and role in rules.named_roles:
            entry["name"] = re.sub(r"[\s<|\\/>]", "_", message.name)[:64]
        encoded.append(entry)
    return encoded


def _encode_assistant(wire: Wire, message: AssistantMessage, parts: Any) -> Json:
    text = "".join([part.text for part in parts if type(part) is Text])
    encoded: Json = {"role": "assistant", "content": text}
    for part in parts:
        if type(part) is ToolCall:
            encoded["content"] = encoded["content"] or None
            encoded.setdefault("tool_calls", []).append(_encode_call(wire, part))
        elif state := wire.own(getattr(part, "state", part)):
            # Send reasoning back in the field that it was received in.
            blocks = state.get("content_blocks")
            if (field := state.get("reasoning_field")) == "content" or blocks:
                blocks = blocks or [_make_part("thinking", [_make_part("text", message.reasoning)])]
                encoded["content"] = [*blocks, _make_part("text", text)] if text else [*blocks]
            if field and field != "content":
                encoded[field] = message.reasoning
            if echo := state.get("echo"):
                encoded = merge_deep(encoded, echo, _BLOCK_KEYS)
    return encoded


def _encode_call(wire: Wire, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    if call.state is None or not (state := wire.own(call.state)):
        return {"id": call.id, "type": "function", "function": function}
    encoded: Json = {"id": call.id} | {key: state[key] for key in _CALL_STATE_KEYS if key in state}
    if (text := get_custom_input(call, state)) is None:
        return encoded | _make_part("function", function)
    return encoded | _make_part("custom", {"name": call.name, "input": text})


def _encode_content(wire: Wire, parts: Any) -> list[Json]:
    return [_make_part("text", p.text) if isinstance(p, Text) else _encode_media(wire, p) for p in parts]


def _encode_media(wire: Wire, media: Media) -> Json:
    kind, _, subtype = media.mime_type.partition(";")[0].lower().partition("/")
    if kind == "image":
        return _make_part("image_url", {"url": media.as_url})
    kind = "pdf" if subtype == "pdf" else kind
    part_format = wire.target.vendor.quirks.get(kind) if kind in ("pdf", "audio") else None
    if part_format in ("file", "input_audio") and media.url:
        raise wire.refuse_media(f"{media.mime_type!r} media by URL; pass bytes or a file path")
    match part_format:
        case "file" | "file_or_url":
            return _make_part("file", {"filename": media.name or "document.pdf", "file_data": media.as_url})
        case "document_url":
            return _make_part("document_url", media.as_url)
        case "input_audio" if subtype in _AUDIO_FORMATS:
            return _make_part("input_audio", {"data": media.base64, "format": _AUDIO_FORMATS[subtype]})
        case "input_audio_url":
            audio = {"data": media.as_url, "format": _AUDIO_FORMATS.get(subtype, subtype)}
            return _make_part("input_audio", audio)
        case "bare":
            return _make_part("input_audio", media.url or media.base64)
        case "audio_url":
            return _make_part("audio_url", {"url": media.as_url})
    raise wire.refuse_media(f"media type {media.mime_type!r}")


def _make_part(kind: str, value: Any) -> Json:
    return {"type": kind, kind: value}
