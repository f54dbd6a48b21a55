"""Messages as the AI SDK's `UIMessage`s. A turn is a user message and one assistant message."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Reasoning, Refusal, Text, ToolCall
from reactive_chat.domain.response import ChatResponse, Generation
from reactive_chat.domain.tool_rounds import is_approval_call
from reactive_chat.stores.history.records import Turn, TurnStatus
from reactive_chat.tools.approval import DENIAL
from reactive_chat.web.conversation import get_message_id, get_pending_calls
from reactive_chat.web.message_encoder import NO_RESULT, Visibility, describe_sources
from reactive_chat.web.request import get_approval_id

type Json = dict[str, Any]


def get_answer_id(question_id: str) -> str:
    return f"{question_id}-answer"


def get_answer_messages(turn: Turn) -> Sequence[Message]:
    return turn.messages[1:] if turn.messages and turn.messages[0].role == "user" else turn.messages


def encode_turns(turns: Sequence[Turn], visibility: Visibility) -> Iterator[Json]:
    for turn in turns:
        question_id, answer = get_message_id(turn.id), get_answer_messages(turn)
        if len(answer) < len(turn.messages):
            yield {"id": question_id, "role": "user", "parts": encode_content(turn.messages[0])}
        pending = get_pending_calls(turns) if turn is turns[-1] else ()
        metadata = {"status": turn.status or TurnStatus.COMPLETED}
        parts = _encode_answer(answer, pending, visibility)
        yield {"id": get_answer_id(question_id), "role": "assistant", "parts": parts, "metadata": metadata}


def _encode_answer(
    messages: Sequence[Message], pending: Sequence[ToolCall], visibility: Visibility
) -> list[Json]:
    parts: list[Json] = []
    tool_parts: dict[str, Json] = {}
    for index, message in enumerate(messages):
        if isinstance(message, ToolMessage):
            tool_parts.get(message.tool_call_id, {}).update(encode_result(message, visibility))
        elif isinstance(message, AssistantMessage):
            step = list(_encode_step(message, visibility))
            tool_parts = {part["toolCallId"]: part for part in step if "toolCallId" in part}
            parts += step
        else:
            parts.append({"type": "steering-message", "id": str(index), "parts": encode_content(message)})
    for call in pending:
        approval = {"state": "approval-requested", "approval": {"id": get_approval_id(call)}}
        tool_parts[call.id].update(approval if is_approval_call(call) else {"state": "input-available"})
    for part in parts:
        if "toolCallId" in part and "state" not in part:
            part.update(state="output-error", errorText=NO_RESULT)
    return parts


def _encode_step(message: AssistantMessage, visibility: Visibility) -> Iterator[Json]:
    yield {"type": "step-start"}
    for part in message.parts:
        match part:
            case ToolCall():
                yield {"type": f"tool-{part.name}", "toolCallId": part.id, "input": decode_input(part)}
            case Media():
                yield encode_file(part)
            case Text() | Refusal() if part.text:
                yield {"type": "text", "text": part.text, "state": "done"}
            case Reasoning() if part.text and visibility.reasoning:
                yield {"type": "reasoning", "text": part.text, "state": "done"}
    yield from map(encode_source, describe_sources(ChatResponse((Generation(message),)).citations))


def encode_result(result: ToolMessage, visibility: Visibility) -> Json:
    """The fields of a finished tool part."""
    if not result.is_error:
        return {
            "state": "output-available",
            "output": decode_json(result.text) if visibility.tool_results else None,
        }
    if result.text.startswith(DENIAL):
        return {"state": "output-denied", "approval": {"id": result.tool_call_id, "approved": False}}
    return {
        "state": "output-error",
        "errorText": result.text if visibility.tool_results else "The tool failed.",
    }


def encode_content(message: Message) -> list[Json]:
    parts = [part for part in message.parts if isinstance(part, (Text, Media))]
    return [encode_file(p) if isinstance(p, Media) else {"type": "text", "text": p.text} for p in parts]


def encode_file(media: Media) -> Json:
    name = {"filename": media.name} if media.name else {}
    return {"type": "file", "mediaType": media.mime_type, "url": media.as_url} | name


def encode_source(source: dict[str, str]) -> Json:
    if "url" in source:
        return {"type": "source-url", "sourceId": source["url"]} | source
    return {"type": "source-document", "sourceId": source["title"], "mediaType": "text/plain"} | source


def decode_input(call: ToolCall) -> Any:
    """Some models send `null` for no arguments."""
    return {} if call.arguments.strip() in ("", "null") else decode_json(call.arguments)


def decode_json(text: str) -> Any:
    """Return the object or array that `text` encodes, or else `text`."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any] | list[Any])
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return text
