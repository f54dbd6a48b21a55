"""Prevents deadlock when a stream's consumer calls the same concurrency-limited model.

A stream holds its permit until it terminates. If its consumer only pauses it, it is prefetched to its end,
which releases the permit. If its consumer blocks its executor, the waiting request fails instead.
"""

import os
from threading import RLock, get_ident
from weakref import WeakValueDictionary

import msgspec
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.meter import Attempt, Ending, Meter
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import METERS
from reactive_chat.flux import Flux
from reactive_chat.flux.observer import CallbackObserver
from reactive_chat.flux.runtime.executors import SerialExecutor, VirtualTimeExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.operators._base import ChunkObserver, ChunkSource

TICK_SECONDS = 0.5
# Idle ticks before a deadlock is assumed: few if the waiter itself blocks the holder's thread, else many.
_SAME_THREAD_TICKS, _OTHER_THREAD_TICKS = 3, 240
_detectors: WeakValueDictionary[tuple[int, ConcurrencyLimit], _DeadlockDetector] = WeakValueDictionary()


class ConcurrencyLimit(msgspec.Struct, frozen=True):
    """If it is shared, other processes may hold all but one of its permits."""

    name: str
    permit_count: int
    is_shared: bool = False

    def prevent_deadlock(self, source: ChunkSource) -> Flux[ChatResponse]:
        return Flux(lambda observer, scheduler: _LimitedStream(self, source, observer, scheduler).sink)


class _DeadlockDetector:
    """The streams of one process that hold or await a limit's permits, oldest first."""

    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._permit_count = limit.permit_count
        self._guaranteed_count = 1 if limit.is_shared else limit.permit_count
        self._streams: dict[_LimitedStream, None] = {}
        self._lock = RLock()
        self._is_ticking = False

    @property
    def is_contended(self) -> bool:
        return len(self._streams) > self._guaranteed_count

    def add(self, stream: _LimitedStream) -> None:
        with self._lock:
            self._streams[stream] = None
            holders = list(self._streams)[:-1] if len(self._streams) == self._guaranteed_count + 1 else []
            if holders and not self._is_ticking and not isinstance(stream.executor, VirtualTimeExecutor):
                self._is_ticking = True
                SerialExecutor().call_later(TICK_SECONDS, self._tick)
        for holder in holders:
            if holder.demand.paused:
                holder.executor.call(holder.demand.resume)

    def remove(self, stream: _LimitedStream) -> None:
        with self._lock:
            self._streams.pop(stream, None)

    def _tick(self) -> None:
        with self._lock:
            streams, self._is_ticking = list(self._streams), self.is_contended
            if not self._is_ticking:
                return
        SerialExecutor().call_later(TICK_SECONDS, self._tick)
        blocked_threads: set[int] = set()
        long_idle_count = idle_count = 0
        for stream in streams:
            if (ticks := stream.count_idle_tick()) >= _SAME_THREAD_TICKS:
                blocked_threads.add(stream.executor.owner_thread or stream.thread)
                idle_count += 1
                long_idle_count += ticks >= _OTHER_THREAD_TICKS
            elif not stream.request_count:
                is_nested = stream.thread in blocked_threads and not stream.executor.is_detached
                threshold = self._guaranteed_count if is_nested else self._permit_count
                if long_idle_count >= threshold or (is_nested and idle_count >= self._permit_count):
                    stream.executor.post(stream.fail_if_waiting, self._permit_count)


class _LimitedStream(Meter):
    def __init__(
        self,
        limit: ConcurrencyLimit,
        source: ChunkSource,
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> None:
        self.executor, self.thread, self.request_count = scheduler.executor, get_ident(), 0
        self._detector = _detectors.setdefault((os.getpid(), limit), _DeadlockDetector(limit))
        self._observer, self._idle_ticks = observer, 0
        consumer = CallbackObserver(self._deliver, observer.on_error, observer.on_completed)
        self.sink = BufferedSink(consumer, scheduler)
        context = self.sink.scheduler.context.append(METERS, self)
        upstream = SubscriptionScheduler(self.executor, context=context)
        self.demand, self._upstream = upstream.demand, SingleAssignmentDisposable()
        self.sink.on_dispose(self._release)
        self._detector.add(self)
        callbacks = self._on_next, self._on_terminal, self._on_terminal
        self._upstream.disposable = source.subscribe(*callbacks, scheduler=upstream)

    def before(self, attempt: Attempt) -> None:
        self.request_count += 1

    def after(self, attempt: Attempt, ending: Ending) -> None:
        self.request_count -= 1

    def count_idle_tick(self) -> int:
        """The number of ticks since the executor last delivered a chunk or ran a task."""
        self._idle_ticks = ticks = self._idle_ticks + 1
        if ticks == 1:
            self.executor.post(setattr, self, "_idle_ticks", 0)
        return ticks

    def fail_if_waiting(self, permit_count: int) -> None:
        if not self.request_count and not self._upstream.is_disposed:
            message = (
                f"Deadlock: rate_limited(concurrency={permit_count}) has no free permit, and a stream "
                "that holds one is not being read, as when its loop body or callback makes a blocking call "
                "to the same model. Call after the stream ends, await the call, or raise 'concurrency'"
            )
            self._on_terminal(ConfigurationError(message))

    def _on_next(self, chunk: ChatResponse) -> None:
        self.sink.emit_all((chunk,), is_final=chunk.is_terminal)
        self._update_demand()

    def _update_demand(self) -> None:
        if not (self._detector.is_contended or self.sink.downstream.demand.has_demand(self._update_demand)):
            self.demand.paused = True
            if not self._detector.is_contended:  # Another thread may have added a stream meanwhile.
                return
        self.demand.resume()

    def _deliver(self, chunk: ChatResponse) -> None:
        self._idle_ticks, self.thread = 0, get_ident()
        self._observer.on_next(chunk)

    def _release(self) -> None:
        self._detector.remove(self)
        self._upstream.dispose()

    def _on_terminal(self, error: Exception | None = None) -> None:
        self._release()
        self.sink.on_completed() if error is None else self.sink.on_error(error)
