"""Fewer, larger updates."""

from collections.abc import Callable
from typing import Any

from reactivex import Observable, abc
from reactivex.disposable import SerialDisposable

from reactive_chat._internal.validation import check_seconds
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux import Flux
from reactive_chat.flux.delivery import NO_RECEIPTS
from reactive_chat.flux.operator_stage import OperatorStage
from reactive_chat.flux.operators.base import create_operator
from reactive_chat.operators._run_state import Run, RunState, RunStateMachine

# A burst is flushed every so many items, so that a slow consumer can pause it.
MAX_BUFFERED_ITEMS = 1024


def coalesce[Item: str | ChatResponse](seconds: float) -> Callable[[Observable[Item]], Flux[Item]]:
    """Join the text, or each run's chunks, that arrive within `seconds`. The first text is not delayed.

    Closing chunks, resets, tool events and results, steering messages and `raw` chunks pass unchanged, after
    their run's buffered chunks.

    --a-b-c-----d-e-stop-empty-|
    --a-----bc------de-stop-empty-|

    Args:
        seconds: The length of the window.

    Returns:
        An operator on text deltas or chunks. Its stream fails with `InvalidDataError` at any other item.

    Raises:
        ConfigurationError: If `seconds` is negative or not a number.
    """
    check_seconds("seconds", seconds)

    def subscribe(source: Observable[Item], *downstream: Any) -> abc.DisposableBase:
        return _Coalesce(seconds, *downstream).subscribe_to(source)

    return create_operator(subscribe)


class _CoalescedRun(Run):
    def __init__(self) -> None:
        super().__init__()
        self.indexes_with_text: set[int] = set()

    def discard_request(self) -> None:
        self.indexes_with_text.clear()


class _Coalesce(OperatorStage):
    def __init__(self, seconds: float, *downstream: Any) -> None:
        super().__init__(None, *downstream)
        self._seconds, self._timer = seconds, SerialDisposable()
        self._is_window_open = self._has_emitted_text = False
        self._buffered_count, self._buffered_receipts = 0, NO_RECEIPTS
        self._texts: list[str] = []
        self._aggregators: dict[Run, ResponseAggregator] = {}
        self._machine = RunStateMachine(_CoalescedRun)
        self.sink.on_dispose(self._timer.dispose)

    def on_next(self, item: object) -> None:
        if isinstance(item, ChatResponse):
            self._add_chunk(item)
        elif isinstance(item, str):
            self._texts.append(item)
        else:
            error = InvalidDataError(f"coalesce takes text or chunks, got {type(item).__name__}")
            return self.on_terminal(error)
        if self.receipts:
            self._buffered_receipts = {**self._buffered_receipts, **self.take_receipts()}
        self._buffered_count += 1
        if not self._is_window_open or self._buffered_count >= MAX_BUFFERED_ITEMS:
            self._open_window()
        elif self._texts and not self._has_emitted_text:
            self._flush()

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if self.sink.is_disposed:
            return super().when_delivered(callback)
        self.sink.downstream.executor.call(self._flush_before_barrier, callback)

    def _flush_before_barrier(self, callback: Callable[[], object]) -> None:
        self._flush()
        super().when_delivered(callback)

    def on_terminal(self, error: Exception | None = None) -> None:
        self._flush()
        super().on_terminal(error)

    def _add_chunk(self, chunk: ChatResponse) -> None:
        run, metadata = self._machine.advance(chunk), chunk.metadata
        has_envelope_data: object = chunk.tool_results or chunk.messages or metadata.raw is not None
        has_envelope_data = has_envelope_data or chunk._tool_events or chunk._steering
        is_unbuffered = has_envelope_data or not chunk.generations or run.state is RunState.RESET
        for generation in chunk.generations:
            if generation.metadata.finish_reason or generation.output is None:
                is_unbuffered = True
            elif generation.index not in run.indexes_with_text and generation.output.text:
                run.indexes_with_text.add(generation.index)
                is_unbuffered = True
        aggregator = self._aggregators.get(run)
        if aggregator and (is_unbuffered or aggregator.metadata.request_id != metadata.request_id):
            self._flush_run(run)
        if is_unbuffered:
            self.sink.add_receipts(self.take_receipts())
            self.sink.on_next(chunk)
        else:
            (self._aggregators.get(run) or self._aggregators.setdefault(run, ResponseAggregator())).add(chunk)

    def _emit_buffered(self, item: object) -> None:
        self.sink.add_receipts(self._buffered_receipts)
        self._buffered_receipts = NO_RECEIPTS
        self.sink.on_next(item)

    def _flush_run(self, run: Run) -> None:
        if aggregator := self._aggregators.pop(run, None):  # A downstream callback may have flushed it.
            joined = aggregator.build_request()
            for generation in joined.generations:
                self._emit_buffered(ChatResponse((generation,), joined.metadata))

    def _flush(self) -> None:
        text, self._texts, self._buffered_count = "".join(self._texts), [], 0
        if text:
            self._has_emitted_text = True
            self._emit_buffered(text)
        for run in list(self._aggregators):
            self._flush_run(run)

    def _open_window(self) -> None:
        self._is_window_open = True
        self._timer.disposable = self.sink.downstream.schedule_relative(self._seconds, self._close_window)
        self._flush()

    def _close_window(self, *_: object) -> None:
        if self._timer.is_disposed or not (self._texts or self._aggregators):
            self._is_window_open = False
        elif self.sink.demand.has_demand(self._close_window):
            self._open_window()
