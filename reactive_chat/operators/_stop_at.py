"""End a stream at a string."""

from collections import defaultdict
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from reactive_chat._internal.incremental_matcher import IncrementalMatcher
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.parts import Part, Text
from reactive_chat.domain.response import (
    DELTA_METADATA,
    ChatResponse,
    FinishReason,
    Generation,
    GenerationMetadata,
)
from reactive_chat.flux.delivery import DeliveryCursor, Position, pop_all, select_lowest
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver, ChunkSource
from reactive_chat.operators._run_state import RunState
from reactive_chat.operators._stop_base import StopOperator, StoppableRun

_NO_TEXT = Text("")


def stop_at(*strings: str) -> Operator[ChatResponse, ChatResponse]:
    """End each candidate's text before the first of `strings`, with the finish reason `stop`.

    The connection closes once every candidate of every open run has stopped.

    --"Hi E"--"ND!"--"?"--stop--empty--|
    --"Hi "---stop-empty|                   stop_at("END")

    Args:
        *strings: The stop strings. The matched string is not emitted.

    Returns:
        An operator on chunks. Its stream fails with `InvalidDataError` at any other item.

    Raises:
        ConfigurationError: If no string is given, or one is empty.
    """
    if not strings or not all(isinstance(string, str) and string for string in strings):
        raise ConfigurationError(f"stop_at needs one or more strings, none of them empty, got {strings!r}")
    return create_operator(partial(_StopAt, strings))


class _Truncator:
    """Truncates one candidate."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self._matcher = IncrementalMatcher(strings)
        self.has_stopped = False
        self.withheld_length = 0

    def truncate(self, generation: Generation) -> Generation:
        output, metadata = generation.output, generation.metadata
        if output is None:
            return generation
        is_last, original = bool(metadata.finish_reason), output.content
        is_plain = isinstance(original, str)
        content = self.feed(output.text, is_last) if is_plain else self._feed_parts(output.parts, is_last)
        if self.has_stopped:
            stop_metadata = GenerationMetadata(FinishReason.STOP, extras=metadata.extras)
            metadata = stop_metadata if is_last else DELTA_METADATA
        elif content == original:
            return generation
        return Generation(AssistantMessage(content, output.properties), metadata, generation.index)

    def feed(self, delta: str, is_last: bool) -> str:
        text = ""
        if not self.has_stopped:
            segments = self._matcher.flush(delta) if is_last else self._matcher.feed(delta)
            text, self.has_stopped = segments[0], len(segments) > 1
        self.withheld_length += len(delta) - len(text)
        return text

    def _feed_parts(self, parts: tuple[Part, ...], is_last: bool) -> tuple[Part, ...]:
        """A match cannot span a signature or a part that is not text, so those flush the matcher."""
        kept: list[Part] = []
        for part in parts:
            if isinstance(part, Text):
                text = self.feed(part.text, part.state is not None)
                kept.append(Text(text, None if self.has_stopped else part.state))
            else:
                kept.append(Text(self.feed("", True)))
                kept += () if self.has_stopped else (part,)
        kept.append(Text(self.feed("", is_last)))
        return tuple([part for part in kept if part != _NO_TEXT])


class _TruncatedRun(StoppableRun):
    def __init__(self, operator: _StopAt) -> None:
        super().__init__()
        self._operator = operator
        self.truncators = defaultdict[int, _Truncator](operator.create_truncator)
        self.limited_cursors: list[DeliveryCursor] = []
        self.is_closed = False
        """The run's terminal chunk was emitted early, so its remaining chunks are dropped."""

    @property
    def stopped_indexes(self) -> set[int]:
        return {index for index, truncator in self.truncators.items() if truncator.has_stopped}

    @property
    def has_stopped(self) -> bool:
        stopped = self.stopped_indexes
        return bool(stopped) and all(reason or i in stopped for i, reason in self.finish_reasons.items())

    def begin_request(self) -> None:
        super().begin_request()
        self.truncators.clear()
        self.is_closed &= self.request_id is not None

    def discard_request(self) -> None:
        self.truncators.clear()
        for cursor in pop_all(self.limited_cursors):
            del self._operator.limits[cursor]

    def end_request(self, is_interrupted: bool) -> None:
        for index, truncator in self.truncators.items():
            if text := truncator.feed("", True):
                generation = Generation(AssistantMessage(text), index=index)
                self._operator.emit(ChatResponse((generation,), replace(self.metadata, usage=None, raw=None)))

    def build_closing_chunks(self, reason: FinishReason) -> list[ChatResponse]:
        return super().build_closing_chunks(reason) if self.stopped_indexes and not self.is_closed else []


class _StopAt(StopOperator[_TruncatedRun]):
    def __init__(
        self,
        strings: tuple[str, ...],
        source: ChunkSource,
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> None:
        super().__init__(observer, scheduler, lambda: _TruncatedRun(self))
        self.create_truncator, self.emit = partial(_Truncator, strings), observer.on_next
        self.limits = WeakKeyDictionary[DeliveryCursor, Position]()
        self._has_match = False
        callbacks = self._on_next, self._on_terminal, self._on_terminal
        self._upstream.disposable = source.subscribe(*callbacks, scheduler=self._scheduler)

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        return select_lowest(self.limits.get(cursor), super().get_limit(cursor))

    def _on_next(self, chunk: ChatResponse) -> None:
        if self._upstream.is_disposed or not (run := self._advance(chunk)):
            return
        if not run.is_closed:
            self._handle_empty_chunk(run, chunk) if chunk.is_terminal else self._handle_chunk(run, chunk)
        if self._has_match:
            runs = self._get_open_runs()
            if all(run.is_closed or run.has_stopped for run in runs):
                self._has_match = False
                if runs:
                    self._stop_runs(runs, FinishReason.STOP)

    def _handle_empty_chunk(self, run: _TruncatedRun, chunk: ChatResponse) -> None:
        run.end_request(is_interrupted=False)
        closing_chunks = [chunk]
        if run.stopped_indexes and not all(run.finish_reasons.values()):
            run.state = RunState.STREAMING  # The source sent no finishing chunk, so one is added.
            closing_chunks = run.build_closing_chunks(FinishReason.STOP)
        for closing_chunk in closing_chunks:
            self.emit(closing_chunk)
        run.is_closed = bool(run.stopped_indexes)

    def _handle_chunk(self, run: _TruncatedRun, chunk: ChatResponse) -> None:
        generations, has_match, metadata = [], False, chunk.metadata
        for generation in chunk.generations:
            truncator = run.truncators[generation.index]
            generations.append(truncator.truncate(generation))
            has_match |= truncator.has_stopped
        self._has_match |= has_match
        if self.receipts:
            self._forward_receipts(run)
        if len(generations) == 1 and generations[0] is chunk.generations[0]:
            self.emit(chunk)
        elif chunk.tool_results or metadata.usage or metadata.raw or any(map(_has_data, generations)):
            self.emit(replace(chunk, generations=generations, messages=() if has_match else chunk.messages))
        if self._has_match and run.is_request_finished and run.stopped_indexes:
            # The request ended before its connection could be closed. No tool round may follow.
            run.is_closed = True
            self.emit(ChatResponse((), metadata))

    def _forward_receipts(self, run: _TruncatedRun) -> None:
        truncator = run.truncators.get(0)
        receipts = self.take_receipts(truncator.withheld_length if truncator else 0)
        if truncator and truncator.has_stopped:
            for cursor, position in receipts.items():
                if cursor not in self.limits:
                    self.limits[cursor] = position
                    run.limited_cursors.append(cursor)
        self.downstream_stage.add_receipts(receipts)

    def _on_terminal(self, error: Exception | None = None) -> None:
        self._machine.end_requests(is_interrupted=error is not None)
        self._observer.on_error(error) if error else self._stop_runs(self._get_open_runs(), FinishReason.STOP)


def _has_data(generation: Generation) -> bool:
    output, has_metadata = generation.output, generation.metadata != DELTA_METADATA
    return not output or has_metadata or bool(output.content or output.properties)
