"""The part of history normalization that moves content which a role cannot contain to other messages."""

from typing import Any

from msgspec.structs import replace

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import Part, Text, ToolCall
from reactive_chat.providers.history_parts import classify_part, trim_reply
from reactive_chat.providers.history_roles import merge_messages
from reactive_chat.providers.history_rules import HistoryRules


def move_media(messages: list[Message], rules: HistoryRules) -> list[Message]:
    """Move the media that a reply and its results cannot contain to a user message after them."""
    output: list[Message] = []
    attachments: list[Any] = []
    for message in messages:
        if attachments and type(message) is not ToolMessage:
            output.append(UserMessage(attachments))
            attachments = []
        if type(message.content) is str or message.role in rules.media_roles or not (media := message.media):
            output.append(message)
        elif type(message) is AssistantMessage:
            if content := _remove_attachments(message, attachments, rules):
                output.append(replace(message, content=content))
        elif type(message) is ToolMessage and not rules.tools_as_text:
            attachments += [f"Attached to the result of call {message.tool_call_id}:", *media]
            output.append(replace(message, content=message.text or "See the attachment."))
        else:
            output.append(message)
    return [*output, UserMessage(attachments)] if attachments else output


def _remove_attachments(reply: Message, attachments: list[Any], rules: HistoryRules) -> tuple[Part, ...]:
    """Return the parts of `reply`, without the media that the provider did not generate."""
    parts: list[Part] = []
    for part in reply.parts:
        if type(part) is not Media or (parts and classify_part(parts[-1], rules) == "media_source"):
            parts.append(part)
        else:
            attachments += [part] if attachments else ["Attached to your reply:", part]
    return trim_reply(parts, rules)


def convert_tools_to_text(message: Message, rules: HistoryRules) -> Message:
    """Return `message` with its calls as text, or as user text if it is a result."""
    if type(message) is ToolMessage:
        label = f"[{'Error' if message.is_error else 'Result'} of call {message.tool_call_id}]"
        return merge_messages([UserMessage(label), UserMessage(message.content or "(no output)")], rules)
    if type(message.content) is str:
        return message
    parts: list[Part] = []
    for part in message.parts:
        if type(part) is ToolCall:
            part = Text(f"{rules.separator if parts else ''}[Call {part.id}: {part.name}({part.arguments})]")
        parts.append(part)
    return replace(message, content=parts)
