"""End a stream on a signal."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from reactivex import Observable, abc
from reactivex.disposable import CompositeDisposable, Disposable, SerialDisposable

from reactive_chat._internal.validation import check_type
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.flux.delivery import DeliveryCursor, Position, select_lowest
from reactive_chat.flux.operator_stage import ScheduledInput
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.runtime.executors import LoopExecutor, VirtualTimeExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver, ChunkSource
from reactive_chat.operators._run_state import RunState
from reactive_chat.operators._stop_base import StopOperator, StoppableRun

type Signal = Observable[Any] | threading.Event | asyncio.Event

# A threading.Event has no callback. It is polled at each chunk, and at this interval in between.
POLL_SECONDS = 0.05


def stop_when(signal: Signal) -> Operator[ChatResponse, ChatResponse]:
    """Close the connection when `signal` fires, and finish each open run as `cancelled`.

    --"Hi"--"!"-----"?"--stop--empty--|
    -------------x                         signal
    --"Hi"--"!"--cancelled-empty|

    Args:
        signal: An Observable that fires at its first item, or an event that fires when it is set.

    Returns:
        An operator on chunks. Its stream fails with `InvalidDataError` at any other item.

    Raises:
        ConfigurationError: If `signal` is of another type.
    """
    check_type("signal", signal, (Observable, threading.Event, asyncio.Event), "an Observable or an Event")
    return create_operator(partial(_StopWhen, signal))


class _StopWhen(StopOperator[StoppableRun]):
    def __init__(
        self, signal: Signal, source: ChunkSource, observer: ChunkObserver, scheduler: SubscriptionScheduler
    ) -> None:
        super().__init__(observer, scheduler, StoppableRun)
        self._is_set: Callable[[], bool] = bool if isinstance(signal, Observable) else signal.is_set
        self._lock = threading.Lock()
        self._accepted_positions = WeakKeyDictionary[DeliveryCursor, Position]()
        self._is_signaled = self._has_chunks = False
        self._emitting_run: StoppableRun | None = None
        self._resources = CompositeDisposable()
        if not self.is_stopped():
            self._resources.add(self._watch_signal(signal))
        # After a signal such as `just`, which fires from the trampoline.
        self._resources.add(scheduler.schedule(lambda *_: self._subscribe(source)))

    def dispose(self) -> None:
        super().dispose()
        self._resources.dispose()

    def is_stopped(self) -> bool:
        return self._poll_signal() or super().is_stopped()

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        limit = self._accepted_positions.get(cursor, Position(0)) if self._poll_signal() else None
        return select_lowest(limit, super().get_limit(cursor))

    def when_delivered(self, callback: Callable[[], object]) -> None:
        def on_delivered() -> None:
            # The subscriber may have stopped at the last item. The barrier's owner must not start new work.
            if self._poll_signal():
                self._disconnect()
            callback()

        super().when_delivered(on_delivered)

    def _subscribe(self, source: ChunkSource) -> None:
        if not (self._is_signaled or self._is_disposed):
            self._upstream.disposable = scheduled_input = ScheduledInput(self._scheduler)
            scheduled_input.subscribe_to(source, self._on_next, self._observer.on_error, self._on_completed)

    def _watch_signal(self, signal: Signal) -> abc.DisposableBase:
        """Uses another executor, since a slow consumer may block this subscription's."""
        executor = self._scheduler.executor
        if isinstance(signal, Observable):
            on_error, sibling = partial(executor.call, self._observer.on_error), executor.create_sibling()
            return signal.subscribe(self._on_signal, on_error, scheduler=SubscriptionScheduler(sibling))
        clock = executor if isinstance(executor, VirtualTimeExecutor) else LoopExecutor(executor.loop)
        watcher = SerialDisposable()

        def poll(*_: object) -> None:
            if not (self._poll_signal() or watcher.is_disposed):
                watcher.disposable = Disposable(clock.call_later(POLL_SECONDS, poll))

        if isinstance(signal, asyncio.Event) and isinstance(executor, LoopExecutor):
            # Waiting fails for an event that belongs to another loop, which is then polled.
            watcher.disposable = Disposable(self._scheduler.spawn(signal.wait(), self._on_signal, poll))
        else:
            poll()
        return watcher

    def _poll_signal(self) -> bool:
        if self._is_set():
            self._on_signal()
        return self._is_signaled

    def _on_signal(self, _: object = None) -> None:
        """May run on any thread."""
        with self._lock:
            if self._is_signaled:
                return
            self._is_signaled = True
        if (run := self._emitting_run) and run.state is RunState.AWAITING_TOOLS:
            # If no tool runs, the terminal chunk follows immediately, and the finish reason stands.
            self._resources.add(self._scheduler.schedule_relative(0, self._stop))
        else:
            self._disconnect()
            self._scheduler.executor.call(self._stop)

    def _stop(self, *_: object) -> None:
        if not (self._is_disposed or self._emitting_run):
            unstarted = [] if self._has_chunks else self._machine.runs[-1:] or [StoppableRun()]
            self._stop_runs(self._get_open_runs() or unstarted, FinishReason.CANCELLED)

    def _accept_chunk(self, chunk: ChatResponse) -> bool:
        """Decide whether to emit `chunk`. The signal limits each source to its accepted chunks."""
        self._poll_signal()
        with self._lock:
            if self._is_signaled:  # A terminal chunk has no text, and may end a run that lost no chunk.
                return getattr(chunk, "is_terminal", False) and not self._upstream.is_disposed
            for cursor, position in self.receipts.items():
                self._accepted_positions[cursor] = position
            return True

    def _on_next(self, chunk: ChatResponse) -> None:
        if not self._accept_chunk(chunk):
            self._disconnect()  # The signal's thread may not have disposed the source yet.
        elif run := self._advance(chunk):
            self._has_chunks, self._emitting_run = True, run
            self.forward_receipts()
            self._observer.on_next(chunk)
            self._poll_signal()
            self._emitting_run = None
            if self._upstream.is_disposed:
                self._stop()

    def _on_completed(self) -> None:
        self._stop() if self._is_signaled else self._observer.on_completed()
