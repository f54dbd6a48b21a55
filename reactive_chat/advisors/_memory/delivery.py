"""The part of a run that its subscriber received, as messages to store."""

from collections.abc import Sequence

from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.flux.delivery import Position
from reactive_chat.operators._masked_calls import mark_masked_calls


class LastRunAggregator:
    """Aggregates prefixes of one list of chunks. A longer prefix costs only its new chunks."""

    def __init__(self) -> None:
        self._aggregator, self._count = ResponseAggregator(), 0
        self._run_id: str | None = None

    def aggregate(self, chunks: Sequence[ChatResponse]) -> ChatResponse:
        """Aggregate only the last run in `chunks`, since an inner advisor may have made several."""
        run_id = next((chunk.metadata.run_id for chunk in reversed(chunks) if chunk.metadata.run_id), None)
        if run_id != self._run_id or len(chunks) < self._count:
            self._aggregator, self._count, self._run_id = ResponseAggregator(), 0, run_id
        for chunk in chunks[self._count :]:
            if chunk.metadata.run_id in (run_id, None):
                self._aggregator.add(mark_masked_calls(chunk))
            self._count += 1
        return self._aggregator.build()


def build_delivered_messages(
    aggregator: LastRunAggregator,
    chunks: Sequence[ChatResponse],
    position: Position | None,
    tool_request_id: str | None,
) -> tuple[list[Message], FinishReason | None]:
    """Return the messages, and the finish reason if the last request was delivered whole.

    `position` is None if all was delivered. The tool round of `tool_request_id` always counts.
    """
    count, text_offset = position or Position(len(chunks))
    if tool_request_id:
        ids = [chunk.metadata.request_id for chunk in chunks[count:]]
        if tool_request_id in ids:
            count, text_offset = len(chunks) - ids[::-1].index(tool_request_id), 0
    response = aggregator.aggregate(chunks[:count])
    messages: list[Message] = list(response.messages)
    reason = response.result.metadata.finish_reason if response.result and not text_offset else None
    if not messages or not isinstance(answer := messages[-1], AssistantMessage):
        return messages, reason
    is_finished = reason is not FinishReason.CANCELLED if reason else position is None
    if is_finished and answer.content:
        return messages, reason
    # Only the text is kept, since providers reject partial reasoning or a partial server-side call.
    text = answer.text[: text_offset or None]
    return [*messages[:-1], AssistantMessage(text)] if text else messages[:-1], reason


def merge_steering(
    delivered: Sequence[Message], stored: Sequence[Sequence[Message]]
) -> tuple[list[Message], list[Message]]:
    """Replace each delivered steering message with its `stored` form. Also return those not delivered."""
    forms = iter(stored)
    merged = [m for message in delivered for m in (next(forms, ()) if message.role == "user" else [message])]
    return merged, [message for form in forms for message in form]
