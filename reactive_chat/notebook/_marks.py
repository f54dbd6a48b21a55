"""The data that a timeline records: each signal's kind, timestamp and label."""

from collections.abc import Iterable
from enum import StrEnum
from reprlib import repr as short_repr

from msgspec import Struct

from reactive_chat.batches import BatchResult
from reactive_chat.domain.meter import Ending, Status
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.usage import Usage
from reactive_chat.resilience.comparison import Labelled

_MAX_LABEL_LENGTH = 120
_MAX_MARKS = 8192
_DOWNSAMPLE_BUCKETS = 512


class Kind(StrEnum):
    TEXT = "text"
    REASONING = "reasoning"
    VALUE = "other item"
    TOOL_CALL = "tool call"
    TOOL_RESULT = "tool result"
    USAGE = "usage"
    RESET = "reset"
    FINISH = "finish"
    EMPTY = "empty terminal chunk"
    COMPLETED = "completed"
    DISPOSED = "disposed"
    ERROR = "error"


class Mark(Struct, frozen=True):
    """One signal, or `count` signals of one kind that were merged by downsampling."""

    timestamp: float
    kind: Kind
    label: str = ""
    count: int = 1


class Stage(Struct):
    """One subscription to a tap. Rows are sorted by the order in which their taps were created."""

    name: str
    index: int
    start: float
    marks: list[Mark] = []
    end: Mark | None = None

    def add(self, timestamp: float, item: object) -> None:
        kind, label = describe_item(item)
        self.marks.append(Mark(timestamp, kind, label[:_MAX_LABEL_LENGTH]))
        if len(self.marks) > _MAX_MARKS:
            self.marks = downsample_marks(self.marks, (timestamp - self.start) / _DOWNSAMPLE_BUCKETS)


class Request(Struct):
    """One request to a model. `end` is None while it is in progress."""

    start: float
    retries: int
    first_content: float | None = None
    end: Mark | None = None


class RequestRow(Struct):
    """The sequential requests of one run to one model."""

    name: str
    run_id: str
    requests: list[Request]


def downsample_marks(marks: Iterable[Mark], bucket_seconds: float) -> list[Mark]:
    """Merge `marks` so that each interval of `bucket_seconds` has at most one mark of each kind."""
    buckets: dict[tuple[Kind, float], Mark] = {}
    for mark in marks:
        key = mark.kind, bucket_seconds and mark.timestamp // bucket_seconds
        if first := buckets.get(key):
            label = join_labels(mark.kind, [first.label, mark.label])
            mark = Mark(first.timestamp, mark.kind, label, first.count + mark.count)
        buckets[key] = mark
    return list(buckets.values())


def join_labels(kind: Kind, labels: list[str]) -> str:
    """Combine the labels of adjacent marks of one `kind`."""
    labels = [label for label in labels if label]
    if kind in (Kind.USAGE, Kind.EMPTY):  # Usage is cumulative, so the last value is the total.
        labels = labels[-1:]
    elif kind is Kind.TOOL_CALL:  # Each fragment of a call may repeat its name.
        labels = list(dict.fromkeys(labels))
    return ("" if kind in (Kind.TEXT, Kind.REASONING) else ", ").join(labels)[:_MAX_LABEL_LENGTH]


def describe_item(item: object) -> tuple[Kind, str]:
    match item:
        case FinishReason():
            return Kind.FINISH, item.value
        case str():
            return Kind.TEXT, item
        case Usage():
            return Kind.USAGE, _format_tokens(item)
        case ChatResponse():
            return _describe_chunk(item)
        case Labelled(error=Exception() as error) | BatchResult(error=Exception() as error):
            return Kind.ERROR, type(error).__name__
        case Labelled():
            return describe_item(item.chunk)
        case BatchResult():
            return Kind.VALUE, f"#{item.index}"
    return Kind.VALUE, short_repr(item)


def describe_ending(ending: Ending) -> tuple[Kind, str]:
    kind, cause = Kind.COMPLETED, ""
    if ending.status is Status.ERROR:
        kind, cause = Kind.ERROR, type(ending.error).__name__
    elif ending.status is Status.CANCELLED:
        kind, cause = Kind.DISPOSED, "out-raced" if ending.outraced else "stopped"
    return kind, _format_caption(cause, _format_tokens(ending.usage))


def _format_tokens(usage: Usage | None) -> str:
    return f"{'~' * usage.estimated}{usage.total_tokens:,} tokens" if usage and usage.total_tokens else ""


def _format_caption(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def _describe_chunk(chunk: ChatResponse) -> tuple[Kind, str]:
    result, usage = chunk.result, chunk.metadata.usage
    if result is None or result.output is None:
        return Kind.EMPTY, "empty"
    output = result.output
    if chunk.is_reset:
        return Kind.RESET, _format_caption("reset", _format_tokens(usage))
    if reason := result.metadata.finish_reason:
        return Kind.FINISH, _format_caption(reason.value, _format_tokens(usage))
    if chunk.tool_results:
        return Kind.TOOL_RESULT, ", ".join(message.text for message in chunk.tool_results)
    if chunk.tool_events:
        return Kind.VALUE, ", ".join(f"{event.name}: {short_repr(event.data)}" for event in chunk.tool_events)
    if chunk.steering_messages:
        return Kind.VALUE, ", ".join(f"user: {message.text}" for message in chunk.steering_messages)
    if calls := output.tool_calls or output.tool_call_deltas:
        return Kind.TOOL_CALL, ", ".join(f"{call.name}()" for call in calls if call.name)
    if text := output.text or output.refusal:
        return Kind.TEXT, text
    if output.reasoning:
        return Kind.REASONING, output.reasoning
    return (Kind.USAGE, _format_tokens(usage)) if usage else (Kind.VALUE, "")
