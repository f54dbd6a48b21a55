"""A source that reads an iterable on demand."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from math import inf
from operator import length_hint
from time import perf_counter
from typing import Any, Self

import msgspec
from reactivex import Observable, abc

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux.flux import Flux
from reactive_chat.flux.runtime.executors import VirtualTimeExecutor, log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.source_activity import SOURCE_ACTIVITIES

# The seconds after which the executor's other tasks, and its event loop, get to run.
_TIME_SLICE = 0.005
# A `subscribe` from plain code emits on its caller's thread for this long, and then returns.
_BLOCKING_TIME_SLICE = 1.0
_MAX_BATCH_SIZE = 64
_SEQUENCE_TYPES = tuple, list, range


def from_iterable[T](iterable: Iterable[T]) -> Flux[T]:
    if type(iterable) in _SEQUENCE_TYPES:
        return Flux(_SequenceSource(iterable))
    if isinstance(iterable, Observable):  # Iterating it would block the executor, or never end.
        return Flux.wrap(iterable)
    if not is_iterable(iterable):
        raise ConfigurationError(f"iterable must be an iterable, got {type(iterable).__name__}")
    claim = create_claim(iterable)
    return Flux(lambda *downstream: IterableSubscription(iter(claim()), False, *downstream).start())


def is_iterable(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def find_sequence(stream: object) -> Iterable[Any] | None:
    """The tuple, list or range that `stream` emits, if that is all it does."""
    source = getattr(stream, "_on_subscribe", None)
    return source.items if type(source) is _SequenceSource else None


def create_claim[T](iterable: T) -> Callable[[], T]:
    """A function that returns `iterable`, but a generator only once: it would appear to be empty later."""
    if not isinstance(iterable, (Generator, AsyncGenerator)):
        return lambda: iterable
    unclaimed: list[T] = [iterable]

    def claim() -> T:
        try:
            return unclaimed.pop()
        except IndexError:
            raise ConfigurationError(
                "A stream of a generator supports only one subscription. "
                "Create the generator inside Flux.defer to subscribe again"
            ) from None

    return claim


class _SequenceSource(msgspec.Struct):
    items: Iterable[Any]

    def __call__(self, observer: Any, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
        return IterableSubscription(iter(self.items), True, observer, scheduler).start()


class IterableSubscription(abc.DisposableBase):
    """It reads an item only when it can emit it, and so needs no queue."""

    def __init__(
        self, iterator: Iterator[Any], is_sequence: bool, observer: Any, scheduler: SubscriptionScheduler
    ) -> None:
        self._iterator, self._is_sequence = iterator, is_sequence
        self._observer, self._scheduler = observer, scheduler
        self._is_disposed = self._is_emitting = False
        executor = scheduler.executor
        if isinstance(executor, VirtualTimeExecutor):
            self._deadline = inf
        else:
            is_blocking = executor.rollback is not None and executor.is_detached
            self._deadline = perf_counter() + (_BLOCKING_TIME_SLICE if is_blocking else _TIME_SLICE)

    def start(self) -> Self:
        # On the trampoline, so that `take` can dispose this subscription while it emits.
        self._scheduler.schedule(self.emit)
        return self

    def dispose(self) -> None:
        self._is_disposed = True
        if isinstance(self._iterator, Generator):  # It may be running on another thread.
            self._scheduler.executor.call(self._close)

    def _close(self) -> None:
        if not self._is_emitting and isinstance(self._iterator, Generator):
            try:
                self._iterator.close()
            except Exception as error:
                log_unhandled_error(error)

    def _on_demand(self) -> None:
        self._scheduler.executor.dispatch(self.emit)

    def _start_time_slice(self, release: Callable[[], None]) -> None:
        self._deadline = perf_counter() + _TIME_SLICE
        try:
            self.start()
        finally:
            release()

    def emit(self, *_: object) -> None:
        """Emit until there is no demand, or the time slice ends."""
        activities, will_continue = self._scheduler.context.get(SOURCE_ACTIVITIES), False
        for activity in activities:
            activity.add_source(self, self._scheduler.executor)
        try:
            will_continue = self._run_time_slice()
        finally:
            for activity in activities:
                activity.end_time_slice(self, will_continue)

    def _run_time_slice(self) -> bool:
        """Return whether another call of `emit` is queued."""
        self._is_emitting = True
        try:
            is_exhausted = self._emit_items()
        finally:
            self._is_emitting = False
            if self._is_disposed:
                self._close()
        if self._is_disposed:
            return False
        if is_exhausted or (self._is_sequence and not length_hint(self._iterator)):
            self._observer.on_completed()
            return False
        if perf_counter() > self._deadline:
            executor = self._scheduler.executor
            executor.post(self._start_time_slice, executor.register_pending_work())
            return True
        if has_demand := self._scheduler.demand.has_demand(self._on_demand):
            self._scheduler.schedule(self.emit)
        return has_demand

    def _emit_items(self) -> bool:
        """Return whether the iterator has ended. A stored exception would keep the callers' frames alive."""
        iterator, on_next, demand = self._iterator, self._observer.on_next, self._scheduler.demand
        batch_size = 1  # The clock costs as much as an item, so fast items are emitted in growing batches.
        while True:
            for _ in range(batch_size):
                if demand.paused or self._is_disposed:
                    return False
                try:
                    item = next(iterator)
                except StopIteration:
                    return True
                except Exception as error:
                    self._is_disposed = True
                    self._observer.on_error(error)
                    return True
                on_next(item)
            if perf_counter() > self._deadline:
                return False
            batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)
