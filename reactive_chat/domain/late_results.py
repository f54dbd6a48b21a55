"""Orders a run in which a `return_direct` tool streamed its answer before it had a result."""

from collections.abc import Sequence
from typing import Any

from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage

INTERRUPTED_MESSAGE = "This call was interrupted. It may have taken effect."


def order_late_results[M: Message](messages: Sequence[M], is_finished: bool) -> list[M | ToolMessage]:
    """Move each result ahead of the answer that it follows.

    If the run `is_finished`, a call that was stopped during its answer gets an error result.
    """
    ordered: list[M | ToolMessage] = []
    for message in messages:
        if isinstance(message, ToolMessage) and ordered and _is_answer(ordered[-1]):
            ordered.insert(-1, message)
            _sort_last_results(ordered, is_stopped=False)
        else:
            ordered.append(message)
    if is_finished and _is_answer(ordered[-1]):
        _sort_last_results(ordered, is_stopped=True)
    return ordered


def _sort_last_results(messages: list[Any], is_stopped: bool) -> None:
    """Sort the results before the last message by their calls. If `is_stopped`, add the missing ones."""
    start = len(messages) - 1
    while start and isinstance(messages[start - 1], ToolMessage):
        start -= 1
    calls = getattr(messages[start - 1], "tool_calls", ()) if start else ()
    results, positions = messages[start:-1], {call.id: position for position, call in enumerate(calls)}
    answered_ids = {result.tool_call_id for result in results}
    for call in calls if is_stopped else ():
        if call.id not in answered_ids:
            results.append(ToolMessage(INTERRUPTED_MESSAGE, call.id, call.name, is_error=True))
    messages[start:-1] = sorted(results, key=lambda r: positions.get(r.tool_call_id, len(positions)))


def _is_answer(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and bool(
        message.text and not (message.tool_calls or message.tool_call_deltas)
    )
