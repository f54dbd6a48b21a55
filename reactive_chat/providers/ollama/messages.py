"""Encodes a conversation as the `messages` of an /api/chat request."""

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Reasoning
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.dict_state import adopt_reasoning_text
from reactive_chat.providers.history_cache import encode_history
from reactive_chat.providers.history_rules import HistoryRules
from reactive_chat.providers.tool_encoding import get_result_text, parse_arguments
from reactive_chat.providers.wire import Json, Wire

_RULES = HistoryRules(adopt_state=adopt_reasoning_text)


def encode_messages(wire: Wire, prompt: Prompt) -> list[Json]:
    return encode_history(wire, prompt, _RULES, lambda messages: [_encode_message(wire, m) for m in messages])


def _encode_message(wire: Wire, message: Message) -> Json:
    content = message.content
    encoded: Json = {"role": message.role, "content": content if isinstance(content, str) else message.text}
    if type(message) is ToolMessage:
        encoded |= {"tool_name": message.name, "tool_call_id": message.tool_call_id}
        encoded["content"] = get_result_text(message)
    if isinstance(content, str):
        return encoded
    if media := message.media:
        encoded["images"] = [_encode_image(wire, item) for item in media]
    if isinstance(message, AssistantMessage):
        # Normalization has removed the state from other providers' reasoning.
        if thinking := "".join([p.text for p in message.parts if isinstance(p, Reasoning) and p.state]):
            encoded["thinking"] = thinking
        for index, call in enumerate(message.tool_calls):
            function = {"index": index, "name": call.name, "arguments": parse_arguments(call)}
            encoded.setdefault("tool_calls", []).append({"id": call.id, "function": function})
    return encoded


def _encode_image(wire: Wire, media: Media) -> str:
    if not media.mime_type.startswith("image/"):
        raise wire.refuse_media(f"media type {media.mime_type!r}; use an image type")
    if media.data is None:
        raise wire.refuse_media("an image URL; pass bytes or a file path")
    return media.base64
