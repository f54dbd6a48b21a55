"""Encodes a conversation as the `system` and `messages` of a Messages request."""

from collections.abc import Iterable, Sequence
from functools import partial

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import Message, ToolMessage
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Text, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.dict_state import find_claude_blocks
from reactive_chat.providers.history_rules import HistoryRules, StateClass
from reactive_chat.providers.history_system import split_system
from reactive_chat.providers.tool_encoding import parse_arguments
from reactive_chat.providers.wire import Json, JsonMapping, Wire

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def _classify_state(block: JsonMapping) -> StateClass:
    block_type = block.get("type", "text")
    if block_type.endswith("_tool_use"):
        return "server_call", block.get("id", "")
    if "tool_use_id" in block:
        return "server_result", block["tool_use_id"]
    return "metadata" if block_type == "text" else "reasoning" if "thinking" in block_type else "content", ""


_RULES = HistoryRules(
    call_id="[a-zA-Z0-9_-]+",
    separator="",
    media_roles=("tool",),
    strict_reply=True,
    classify_state=_classify_state,
    adopt_state=find_claude_blocks,
)


def encode_messages(wire: Wire, prompt: Prompt) -> Json:
    """Return the request fields `messages`, and `system` and `container` if they apply."""
    system, turns = split_system(wire, prompt, _RULES, partial(_encode_turns, wire))
    fields: Json = {"messages": turns}
    if system:
        fields["system"] = [{"type": "text", "text": text} for text in system]
    if container_id := _find_container_id(wire, prompt.messages):
        fields["container"] = container_id
    return fields


def _encode_turns(wire: Wire, messages: Iterable[Message]) -> list[Json]:
    """Tool results and the user message that follows them are one turn."""
    turns: list[Json] = []
    results: list[Json] = []
    for message in messages:
        if type(message) is ToolMessage:
            if not results:
                turns.append({"role": "user", "content": results})
            results.append(_encode_result(wire, message))
        elif results and message.role == "user":
            results += _encode_parts(wire, message)
        else:
            content = text if isinstance(text := message.content, str) else _encode_parts(wire, message)
            turns.append({"role": message.role, "content": content})
            results = []
    return turns


def _find_container_id(wire: Wire, messages: Sequence[Message]) -> str | None:
    """Return the id of the code execution container that the last assistant message paused in."""
    parts = next((m.parts for m in reversed(messages) if m.role == "assistant"), ())
    # A container that more content follows belongs to a pause that was continued.
    state = wire.own(next((part for part in reversed(parts) if not isinstance(part, ToolCall)), None))
    return state["container"] if state and "type" not in state else None


def _encode_result(wire: Wire, message: ToolMessage) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id}
    if message.is_error:  # An error result requires content.
        block |= {"is_error": True, "content": "Error"}
    if content := _encode_parts(wire, message):
        block["content"] = content
    return block


def _encode_parts(wire: Wire, message: Message) -> list[Json]:
    if type(text := message.content) is str:
        return [{"type": "text", "text": text}] if text else []
    return [block for part in message.parts if (block := _encode_part(wire, part))]


def _encode_part(wire: Wire, part: Part) -> Json | None:
    if type(part) is Media:
        return _encode_media(wire, part)
    if type(part) is ProviderState:
        return dict(part.data) if "type" in part.data else None
    state = wire.own(getattr(part, "state", None)) or {}
    if type(part) is ToolCall:
        block = {"type": "tool_use", "id": part.id, "name": part.name, "input": parse_arguments(part)}
        return {**state, **block} if state else block
    if type(part) is Text:
        return {**state, "type": "text", "text": part.text}
    # Claude rejects unsigned thinking. Other models that use this protocol never sign it.
    is_accepted = state.get("signature") or (state and "claude" not in wire.target.model)
    if isinstance(part, Reasoning) and is_accepted:
        return {"signature": "", **state, "thinking": part.text}
    return None


def _encode_media(wire: Wire, media: Media) -> Json:
    mime_type = media.mime_type.partition(";")[0].strip().lower()
    source = {"type": "base64", "media_type": mime_type, "data": media.base64}
    if media.url:
        if not media.url.lower().startswith(("http://", "https://")):
            raise wire.refuse_media("a media URL whose scheme is not http or https")
        source = {"type": "url", "url": media.url}
    if mime_type in _IMAGE_TYPES or (media.url and mime_type == "image/*"):
        return {"type": "image", "source": source}
    if mime_type.startswith("text/") and media.data is not None:
        try:
            source = {"type": "text", "media_type": "text/plain", "data": media.data.decode("utf-8-sig")}
        except UnicodeDecodeError:
            raise wire.refuse_media(f"{mime_type!r} media that is not valid UTF-8") from None
    elif mime_type != "application/pdf":
        raise wire.refuse_media(f"media type {mime_type!r}; use JPEG, PNG, GIF, WebP, PDF, or text as bytes")
    return {"type": "document", "source": source} | ({"title": media.name} if media.name else {})
