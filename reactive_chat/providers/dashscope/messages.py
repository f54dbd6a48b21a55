"""Encodes a conversation as DashScope's `input.messages`."""

from collections.abc import Sequence

from msgspec.structs import replace

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Reasoning, Text
from reactive_chat.providers.dict_state import adopt_reasoning_text
from reactive_chat.providers.history_rules import HistoryRules
from reactive_chat.providers.tool_encoding import get_error_prefix
from reactive_chat.providers.wire import Json, Wire

HISTORY_RULES = HistoryRules(adopt_state=adopt_reasoning_text)


def build_messages(wire: Wire, messages: Sequence[Message], multimodal: bool) -> list[Json]:
    encoded = []
    for message in messages:
        if type(message) is ToolMessage and (prefix := get_error_prefix(message)):
            message = replace(message, content=[prefix + message.text, *message.media])
        content = _encode_parts(wire, message) if multimodal else message.text
        entry = {"role": message.role, "content": content}
        if type(message) is ToolMessage:
            entry["tool_call_id"] = message.tool_call_id
            if message.name:
                entry["name"] = message.name
        elif type(message) is AssistantMessage and not isinstance(message.content, str):
            entry |= _encode_assistant(wire, message)
        encoded.append(entry)
    return encoded


def _encode_parts(wire: Wire, message: Message) -> list[dict[str, str]]:
    blocks = []
    for part in message.parts:
        if isinstance(part, Text):
            blocks.append({"text": part.text})
        elif isinstance(part, Media):
            kind = part.mime_type.partition("/")[0]
            if kind not in ("image", "audio", "video"):
                raise wire.refuse_media(f"media type {part.mime_type!r}; use an image, audio or video type")
            blocks.append({kind: part.as_url})
    return blocks


def _encode_assistant(wire: Wire, message: AssistantMessage) -> Json:
    fields: Json = {}
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": call.arguments}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    if texts := [p.text for p in message.parts if isinstance(p, Reasoning) and wire.own(p.state) is not None]:
        fields["reasoning_content"] = "".join(texts)
    return fields
