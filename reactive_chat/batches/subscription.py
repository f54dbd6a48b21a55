"""One subscription to a batch: when rows start, and when their results are emitted."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
from reactivex import Observable, abc
from reactivex.disposable import Disposable

from reactive_chat.batches.checkpoint import Checkpoint
from reactive_chat.batches.concurrency_limiter import AdaptiveConcurrencyLimiter
from reactive_chat.batches.failure_policy import ConsecutiveFailureCounter, is_fatal
from reactive_chat.batches.input_reader import END, count_items, create_reader, is_missing
from reactive_chat.batches.progress import create_progress_bar
from reactive_chat.batches.results import BatchResult
from reactive_chat.batches.row import Row, create_row_scheduler
from reactive_chat.batches.row_keys import RowKeys
from reactive_chat.batches.row_meter import Charge
from reactive_chat.batches.row_store import RowStore
from reactive_chat.domain.errors import ChatError, InvalidDataError
from reactive_chat.domain.price_list import PriceList
from reactive_chat.flux.observer import CallbackObserver
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

MAX_UNDELIVERED_ROWS = 1024
GRACE_SECONDS = 10.0
_ROWS_PER_TASK = 256


class BatchConfig(msgspec.Struct, frozen=True):
    items: Any
    fn: Callable[[Any], Observable[Any]]
    concurrency: int
    ordered: bool
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None
    max_failures: int | None
    prices: PriceList = msgspec.field(default_factory=lambda: PriceList(None))
    find_stop_error: Callable[[BatchResult], Exception | None] = lambda _: None
    """Returns an error if the consumer cannot use a result, which stops the batch."""


class BatchSubscription(abc.DisposableBase):
    """`undelivered` holds each result, by row index, from the end of its row until it is emitted."""

    def __init__(
        self,
        config: BatchConfig,
        undelivered: dict[int, BatchResult],
        observer: abc.ObserverBase[BatchResult],
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._config, self._undelivered = config, undelivered
        self._observer, self._scheduler = observer, scheduler
        consumer = CallbackObserver(self._deliver, observer.on_error, observer.on_completed)
        self._sink = BufferedSink(consumer, scheduler)
        self._sink.disable_prefetch()
        self._running: dict[int, Row] = {}
        self._failure_counter = ConsecutiveFailureCounter()
        self._read_count = self._started_count = self._next_ordered_index = 0
        self._error: Exception | None = None
        self._is_input_ended = self._is_reading = False
        self._is_advancing = True  # An Observable may end while it is being subscribed to.
        self._limiter = AdaptiveConcurrencyLimiter(scheduler, self._stop)
        with ExitStack() as stack:
            # First, so that a hot source loses no item while the checkpoint loads.
            self._reader = create_reader(config.items, scheduler, self._on_item, self._end_input)
            stack.callback(self._reader.close)
            item_count, open_store, self._checkpoint_lock = count_items(config.items), None, Disposable()
            if config.checkpoint is not None:
                checkpoint = Checkpoint(config.checkpoint)
                self._checkpoint_lock = Disposable(checkpoint.close)
                stack.callback(self._checkpoint_lock.dispose)
                open_store = partial(RowStore, checkpoint, RowKeys(), item_count)
            self._progress_bar = create_progress_bar(config.progress, item_count)
            if self._progress_bar:
                stack.callback(self._progress_bar.close)
            stack.callback(scheduler.executor.register_pending_work())
            self._resources = stack.pop_all()
        row_scheduler = create_row_scheduler(scheduler)
        self._create_row = partial(Row, config.fn, row_scheduler, self._limiter, open_store, config.prices)
        self._is_advancing = False
        self._yield_executor()

    def dispose(self) -> None:
        self._sink.dispose()
        self._checkpoint_lock.dispose()  # Not on the executor, so that the caller can resume at once.
        self._scheduler.executor.call(self._release_resources)

    def _release_resources(self) -> None:
        self._limiter.dispose()
        self._cancel_running_rows()
        self._resources.close()

    def _cancel_running_rows(self) -> None:
        while self._running:
            self._running.popitem()[1].dispose()

    def _yield_executor(self) -> None:
        """Rows that end synchronously would otherwise keep timers and disposal from running."""

        def resume() -> None:
            self._is_yielding = False
            self._advance()

        self._is_yielding = True
        self._scheduler.executor.call_later(0, resume)

    def _deliver(self, result: BatchResult) -> None:
        self._observer.on_next(result)
        del self._undelivered[result.index]
        self._advance()

    def _advance(self) -> None:
        if self._is_advancing:
            return
        self._is_advancing = True
        while self._has_capacity():
            self._is_reading = True
            self._reader.request_item()
        self._is_advancing = False
        if self._is_input_ended and not (self._running or self._sink.is_closed):
            self._is_advancing = True  # Never reset: delivering the remaining results must not reenter.
            if self._config.ordered:  # Results that follow a cancelled row.
                indexes = sorted(index for index in self._undelivered if index >= self._next_ordered_index)
                self._sink.emit_all([self._undelivered[index] for index in indexes])
            self._release_resources()
            self._sink.on_error(self._error) if self._error else self._sink.on_completed()

    def _has_capacity(self) -> bool:
        concurrency = self._config.concurrency
        return (
            not (self._is_input_ended or self._is_reading or self._is_yielding or self._sink.is_disposed)
            and len(self._running) < concurrency
            and self._sink.buffered_count < concurrency
            and len(self._undelivered) < max(MAX_UNDELIVERED_ROWS, 4 * concurrency)
        )

    def _on_item(self, item: Any) -> None:
        if self._is_input_ended or self._sink.is_disposed:
            return
        if item is END:
            return self._end_input()
        index, self._read_count, self._is_reading = self._read_count, self._read_count + 1, False
        if self._read_count % _ROWS_PER_TASK == 0:
            self._yield_executor()
        if is_missing(item):
            error = InvalidDataError(f"Row {index} has a missing value")
            self._add_result(BatchResult(index, item, error=error))
        else:
            sequence_number, self._started_count = self._started_count, self._started_count + 1
            on_result = partial(self._on_row_result, sequence_number)
            row = self._running[sequence_number] = self._create_row(index, item, on_result)
            row.start()
        self._advance()

    def _on_row_result(
        self, sequence_number: int, result: BatchResult, spent: list[Charge], save_error: Exception | None
    ) -> None:
        self._add_result(result, spent)
        self._running.pop(sequence_number, None)
        stop_error = save_error or self._config.find_stop_error(result)
        if stop_error := stop_error or self._record_failure(sequence_number, result.error):
            self._stop(stop_error)
        self._advance()

    def _record_failure(self, sequence_number: int, error: Exception | None) -> Exception | None:
        """Count a row's `error`, if any, and return the error with which the batch must stop."""
        if error is None or is_fatal(error):
            return error
        limit, counter = self._config.max_failures, self._failure_counter
        if not limit or counter.add(sequence_number, self._running, self._started_count) < limit:
            return None
        failure = ChatError(f"The batch stopped after {limit} consecutive failures. The last was {error!r}")
        failure.__cause__ = error
        return failure

    def _add_result(self, result: BatchResult, spent: Iterable[Charge] = ()) -> None:
        self._undelivered[result.index] = result
        if self._progress_bar:
            self._progress_bar.add(result, spent)
        ready = [] if self._config.ordered else [result]
        while self._config.ordered and self._next_ordered_index in self._undelivered:
            ready.append(self._undelivered[self._next_ordered_index])
            self._next_ordered_index += 1
        self._sink.emit_all(ready)

    def _end_input(self, error: Exception | None = None) -> None:
        self._is_input_ended, self._error = True, self._error or error
        self._advance()

    def _stop(self, error: Exception) -> None:
        """Start no more requests. Running ones are already paid for, so they get a grace period."""
        if self._limiter.close_error or self._sink.is_disposed:
            return

        def on_grace_period_end() -> None:
            self._cancel_running_rows()
            self._advance()

        self._is_input_ended, self._error = True, self._error or error
        self._resources.callback(self._scheduler.executor.call_later(GRACE_SECONDS, on_grace_period_end))
        self._limiter.close(error)
        self._advance()
