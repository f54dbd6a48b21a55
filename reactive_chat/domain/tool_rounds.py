"""How the tool calls in a list of messages relate to their results."""

from collections.abc import Sequence
from hashlib import sha256

from msgspec.structs import replace

from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import ToolCall

MANUAL_BINDING_PREFIX = "manual:"
"""Marks a call that is pending because of `run=False`, so no user is asked to approve it."""


def find_unanswered_calls(messages: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Return the calls of the last assistant message that have no result."""
    answered_ids = set()
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return tuple([call for call in message.tool_calls if call.id not in answered_ids])
        if isinstance(message, ToolMessage):
            answered_ids.add(message.tool_call_id)
    return ()


def find_pending_calls(messages: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Return the unanswered calls, for the application. Each `binding` also records the arguments.

    So a later change, which is the approver's edit, can be told from an earlier one, which is a mask.
    """
    return tuple(
        replace(call, binding=f"{call.binding}/{hash_arguments(call)}") if call.binding else call
        for call in find_unanswered_calls(messages)
    )


def split_binding(call: ToolCall) -> tuple[str, str]:
    """Return the id of the request that made `call`, and the hash of its arguments. Either may be empty."""
    request_id, _, arguments_hash = (call.binding or "").partition("/")
    return request_id.removeprefix(MANUAL_BINDING_PREFIX), arguments_hash


def is_approval_call(call: ToolCall) -> bool:
    """Whether `call` is for a tool with `needs_approval`, and so awaits a decision if it has no result."""
    return bool(call.binding and not call.binding.startswith(MANUAL_BINDING_PREFIX))


def hash_arguments(call: ToolCall) -> str:
    return sha256(call.arguments.encode(errors="replace")).hexdigest()[:16]


def apply_decided_results(messages: Sequence[Message]) -> list[Message]:
    """Complete the rounds that an approval resumed.

    Their results move ahead of a user message that came with the approval, and their calls get the edited
    arguments.
    """
    ordered: list[Message] = []
    round_index = result_index = 0
    for message in messages:
        if isinstance(message, ToolMessage) and result_index:
            ordered.insert(result_index, message)
            result_index += 1
            if message.edited_arguments:
                ordered[round_index] = _replace_arguments(ordered[round_index], message)
            continue
        if isinstance(message, AssistantMessage):
            round_index = len(ordered)
            result_index = 0 if type(message.content) is str else round_index + 1
        ordered.append(message)
    return ordered


def _replace_arguments(message: Message, result: ToolMessage) -> Message:
    parts = [
        replace(part, arguments=result.edited_arguments)
        if isinstance(part, ToolCall) and part.id == result.tool_call_id
        else part
        for part in message.parts
    ]
    return replace(message, content=parts)
