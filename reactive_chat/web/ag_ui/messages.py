"""Messages as AG-UI's."""

from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Text
from reactive_chat.stores.history.records import Turn, TurnStatus
from reactive_chat.web.conversation import get_message_id
from reactive_chat.web.message_encoder import STEERING_SUFFIX, Visibility

type Json = dict[str, Any]


def encode_turns(turns: Sequence[Turn], visibility: Visibility) -> Iterator[Json]:
    """The last message of each turn has the turn's status."""
    for turn in turns:
        question_id, encoded = get_message_id(turn.id), list[Json]()
        for index, message in enumerate(turn.messages):
            suffix = STEERING_SUFFIX if message.role == "user" else ""
            encoded += encode_message(
                f"{question_id}-{index}{suffix}" if index else question_id, message, visibility
            )
        for last in encoded[-1:]:
            last["metadata"] = last.get("metadata", {}) | {"status": turn.status or TurnStatus.COMPLETED}
        yield from encoded


def encode_message(id: str, message: Message, visibility: Visibility) -> Iterator[Json]:
    if isinstance(message, ToolMessage):
        text = message.text if visibility.tool_results else ""
        error = (text or "The tool failed.") if message.is_error else None
        yield dump_model(
            core.ToolMessage(id=id, tool_call_id=message.tool_call_id, content=text, error=error)
        )
    elif isinstance(message, AssistantMessage):
        if message.reasoning and visibility.reasoning:
            yield dump_model(core.ReasoningMessage(id=f"{id}-reasoning", content=message.reasoning))
        calls = [
            core.ToolCall(id=call.id, function=core.FunctionCall(name=call.name, arguments=call.arguments))
            for call in message.tool_calls
        ]
        text = message.text + (message.refusal or "")
        metadata = {"media": list(map(encode_media, message.media))} if message.media else None
        if text or calls or metadata:
            yield dump_model(
                core.AssistantMessage(
                    id=id, content=text or None, tool_calls=calls or None, metadata=metadata
                )
            )
    elif message.media:
        parts = [part for part in message.parts if isinstance(part, (Text, Media))]
        content = [
            encode_media(p) if isinstance(p, Media) else {"type": "text", "text": p.text} for p in parts
        ]
        yield {"id": id, "role": "user", "content": content}
    else:
        yield {"id": id, "role": "user", "content": message.text}


def encode_media(media: Media) -> Json:
    kind = media.mime_type.partition("/")[0]
    source = {"type": "url" if media.url else "data", "value": media.url or media.base64}
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": source | {"mimeType": media.mime_type},
    }


def dump_model(model: Any) -> Json:
    data: Json = model.model_dump(by_alias=True)
    return data
