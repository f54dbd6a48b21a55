"""The state of one subscription to any operator that merges inner streams."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from threading import Lock, RLock
from types import CoroutineType
from typing import Any

import reactivex
from reactivex import Observable, abc
from reactivex.scheduler import CurrentThreadScheduler

from reactive_chat._internal.compat.rxpy_sources import find_constant_items
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage, Receipts, pop_all
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.kind import INNER_KINDS, StreamKind
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.operators.flattening._from_iterable import IterableSubscription, find_sequence
from reactive_chat.flux.operators.flattening._inner import is_plain_iterable, to_observable
from reactive_chat.flux.operators.flattening.substreams import FLATTENERS, INNER_STREAMS
from reactive_chat.flux.piping import allow_coroutines
from reactive_chat.flux.runtime.executors import Cancel
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.flux.source_queue import SourceQueue

DEFAULT_CONCURRENCY = 256
_STALL_SECONDS = 60
_STALL_WARNING = (
    f"None of {DEFAULT_CONCURRENCY} inner streams has ended for {_STALL_SECONDS} s, and the default "
    "concurrency admits no more. If they never end, pass a higher concurrency to flat_map"
)

_get_trampoline = CurrentThreadScheduler.singleton

type Mapper = Callable[[Any, int], Any]
"""A function of an item and its index, which returns an inner stream."""


def get_first_key[K](mapping: dict[K, None]) -> K | None:
    """Another thread may change `mapping` meanwhile."""
    while True:
        try:
            return next(iter(mapping), None)
        except RuntimeError:
            continue


class InnerSubscription:
    """One item of the source, from its arrival until its inner stream ends."""

    __slots__ = ("coroutine", "index", "is_delivered", "item", "owner", "receipts", "subscription")

    def __init__(self, owner: Flattener, item: Any, index: int, receipts: Receipts) -> None:
        self.owner, self.item, self.index, self.receipts = owner, item, index, receipts
        self.is_delivered = False
        self.coroutine: CoroutineType[Any, Any, Any] | None = None
        self.subscription: abc.DisposableBase | None = None

    def on_next(self, value: Any) -> None:
        owner = self.owner
        with owner.emit_lock:
            if self.is_delivered:
                return owner.emit(value)
            self._forward_receipts()
            owner.emit(value)
        owner.release_barriers(self)

    def on_error(self, error: Exception) -> None:
        self.owner.fail_inner(self, error)

    def on_completed(self) -> None:
        if self.receipts:
            with self.owner.emit_lock:
                self._forward_receipts()
        self.dispose()  # Now, so that its resources are free before the next inner stream starts.
        self.owner.remove_inner(self)

    def dispose(self) -> None:
        if (subscription := self.subscription) is not None:
            self.subscription = None
            subscription.dispose()

    def _forward_receipts(self) -> None:
        self.is_delivered = True
        if receipts := self.receipts:
            self.receipts = {}
            self.owner.downstream_stage.add_receipts(receipts)


class Flattener(DeliveryStage, abc.DisposableBase):
    """Subscribes to an inner stream for each item, and pauses the source at `concurrency` of them.

    Inner streams get the subscriber's own demand and delivery stage, so no inner item is queued here.
    As in RxPY, a signal stays on its thread: a blocking mapper after `observe_on` must not move to an
    event loop. `emit_lock` serializes the output, and only the thread that holds `_step_lock` takes a step.
    """

    has_source_kind = False
    is_sequential = False
    """Whether inner items are emitted in the order of the source, whenever they arrive."""
    delays_source_error = False
    """Whether an error of the source follows the items of the open inner streams."""
    orders_iterables = True
    """Whether an iterable ends before the next inner stream starts. Pauses would interleave them."""

    def __init__(
        self, mapper: Mapper, concurrency: int | None, observer: Any, scheduler: SubscriptionScheduler
    ) -> None:
        super().__init__(scheduler.delivery_stage)
        self.emit: Callable[[Any], None] = observer.on_next
        self.emit_lock, self._step_lock = RLock(), Lock()
        self._mapper, self._observer, self._scheduler = mapper, observer, scheduler
        self._concurrency, self._has_default_bound = concurrency or DEFAULT_CONCURRENCY, concurrency is None
        # One for all inner streams, so that RxPY's synchronous sources obey demand and keep their order.
        self._source_queue = SourceQueue(scheduler)
        self._source_demand = Demand()
        self._source_demand.paused = scheduler.demand.paused
        self._source: abc.DisposableBase | None = None
        self._waiting: deque[InnerSubscription] = deque()  # Grows only if the source cannot be paused.
        self._active: dict[InnerSubscription, None] = {}
        self._exempt: set[InnerSubscription] = set()
        self._undelivered: dict[int, None] = {}  # The indexes of the items that barriers wait for.
        self._barriers: list[tuple[int, Receipts, Callable[[], object]]] = []
        self._iterable: InnerSubscription | None = None
        self._input_count = self._started_count = 0
        self._error: Exception | None = None
        self.substream_error: Exception | None = None
        self._draining_sinks: set[BufferedSink[Any]] = set()
        self._cancel_stall_check: Cancel | None = None
        self._has_backlog = self._needs_step = self._is_source_done = False
        self._is_terminated = self._is_disposed = False

    @classmethod
    def create_operator(cls, mapper: Mapper, concurrency: int | None) -> Operator[Any, Any]:
        operator: Operator[Any, Any] = create_operator(
            lambda source, *downstream: cls(mapper, concurrency, *downstream).subscribe_to(source),
            None if cls.has_source_kind else StreamKind.INNER,
        )
        return operator if cls.has_source_kind else lambda source: operator(allow_coroutines(source))

    def subscribe_to(self, source: Observable[Any]) -> abc.DisposableBase:
        scheduler = self._scheduler
        context = scheduler.context.put(DELIVERY_STAGE, self).append(FLATTENERS, self)
        if not self.has_source_kind:
            context = context.put(INNER_KINDS, None)
        upstream = SubscriptionScheduler(scheduler.executor, self._source_demand, context)
        self._source = source.subscribe(
            self.on_next, self._on_terminal, self._on_terminal, scheduler=upstream
        )
        self._advance()
        return self

    def on_next(self, item: Any) -> None:
        self._enqueue(item, self.take_receipts())

    def when_delivered(self, callback: Callable[[], object]) -> None:
        """An item counts as delivered with the first item of its inner stream, which may never end."""
        if self._is_terminated:
            return super().when_delivered(callback)
        self._barriers.append((self._input_count, self.take_receipts(), callback))
        self._advance()

    def dispose(self) -> None:
        self._is_terminated = self._is_disposed = True
        if self._source is not None:
            self._source.dispose()
        for inner in self._active.copy():
            inner.dispose()
        if self._cancel_stall_check:
            self._cancel_stall_check()
        self._waiting, self._active, self._exempt = deque(), {}, set()
        for _, _, callback in pop_all(self._barriers):
            super().when_delivered(callback)
        if self._source_demand.paused:  # A source that RxPY shares with other subscribers may still use it.
            self._scheduler.executor.call(self._source_demand.resume)

    def terminate(self, error: Exception | None = None) -> None:
        try:
            with self.emit_lock:
                if not self._is_terminated:
                    self._is_terminated = True
                    self._observer.on_completed() if error is None else self._observer.on_error(error)
        finally:
            self.dispose()

    def release_barriers(self, inner: InnerSubscription) -> None:
        self._undelivered.pop(inner.index, None)
        if self._barriers:
            self._advance()

    def remove_inner(self, inner: InnerSubscription) -> None:
        self._undelivered.pop(inner.index, None)
        self._exempt.discard(inner)
        self._active.pop(inner, None)
        if self._iterable is inner:
            self._iterable = None
        self._advance()

    def fail_inner(self, inner: InnerSubscription, error: Exception) -> None:
        if error is not self.substream_error:
            return self.terminate(error)
        self._error = error
        inner.dispose()
        self.remove_inner(inner)

    def exempt_inner(self, inner: InnerSubscription) -> None:
        self._undelivered.pop(inner.index, None)
        if self._has_default_bound and inner in self._active:
            self._exempt.add(inner)
        self._advance()

    def delay_error(self, error: Exception, *sinks: BufferedSink[Any]) -> None:
        """The source of the substreams has failed. Emit `error` after the items that `sinks` have queued."""
        self.substream_error = error
        self._track_sinks(sinks)

    def track_later_buffers(self, sink: BufferedSink[Any]) -> None:
        """`sink` has ended, but a later buffer, such as that of `observe_on`, may still hold its items."""
        stage = sink.downstream_stage
        while stage is not self.downstream_stage and stage is not DELIVERY_STAGE.default:
            if isinstance(stage, BufferedSink) and stage.is_closed and not stage.is_disposed:
                self._track_sinks([stage])
            stage = stage.downstream_stage

    def _track_sinks(self, sinks: Iterable[BufferedSink[Any]]) -> None:
        added = set(sinks) - self._draining_sinks
        self._draining_sinks.update(added)
        for sink in added:
            sink.on_dispose(partial(self._untrack_sink, sink))

    def _untrack_sink(self, sink: BufferedSink[Any]) -> None:
        self.track_later_buffers(sink)
        self._draining_sinks.discard(sink)
        self._advance()

    def _enqueue(self, item: Any, receipts: Receipts) -> None:
        if self._is_terminated:
            return
        index = self._input_count
        self._input_count += 1
        self._undelivered[index] = None
        self._waiting.append(InnerSubscription(self, item, index, receipts))
        if self._step_lock.locked():  # The item waits for the next step, which resumes the source.
            self._source_demand.paused = True
        self._advance()

    def _on_terminal(self, error: Exception | None = None) -> None:
        self._error, self._is_source_done = self._error if error is None else error, True
        self._advance()

    def _on_downstream_demand(self) -> None:
        self._scheduler.executor.dispatch(self._advance)

    def _advance(self) -> None:
        """Take a step, or have the step that is in progress, on any thread, repeated."""
        self._needs_step = True
        needs_item = False
        while self._needs_step and self._step_lock.acquire(False):
            try:
                self._needs_step = False
                needs_item = self._take_step()
            finally:
                self._step_lock.release()
        if self._is_disposed:
            self.dispose()  # An inner stream or a barrier may have been added meanwhile.
        elif needs_item and self._source_demand.paused:
            self._source_demand.resume()

    def _take_step(self) -> bool:
        """Return whether the source should emit."""
        is_source_done, waiting, demand = self._is_source_done, self._waiting, self._scheduler.demand
        is_failing = self._error is not None and not (self.delays_source_error or self._draining_sinks)
        while waiting and self._has_capacity():
            # A new item starts even without demand, since its inner stream may be hot.
            if self._has_backlog and not (is_failing or demand.has_demand(self._on_downstream_demand)):
                break
            self._start_inner(waiting.popleft())
        self._has_backlog = bool(waiting) and (self._has_backlog or not self._has_capacity())
        if self._barriers:
            self._forward_barriers()
        if self._is_terminated:
            return False
        if is_source_done and not (waiting or self._active):
            if self._error is None:
                self.forward_receipts()
            self.terminate(self._error)
        elif is_failing and self._iterable is None:
            # Scheduled as a source, so that it does not overtake a `just` that has been subscribed to.
            fail = partial(self.terminate, self._error)
            reactivex.empty().subscribe(on_completed=fail, scheduler=self._source_queue.scheduler)
        elif self._has_capacity():
            if not waiting and demand.has_demand(self._on_downstream_demand):
                return True
        elif self._has_default_bound and not (self._iterable or self._cancel_stall_check):
            self._schedule_stall_check()
        self._source_demand.paused = True
        return False

    def _has_capacity(self) -> bool:
        is_blocked = self._iterable or self._is_terminated
        return not is_blocked and len(self._active) - len(self._exempt) < self._concurrency

    def _start_inner(self, inner: InnerSubscription) -> None:
        item, inner.item = inner.item, None
        try:
            result = self._mapper(item, inner.index)
            stream = to_observable(result)
        except Exception as error:
            return self.terminate(error)
        if type(result) is CoroutineType:
            inner.coroutine = result
        sequence = find_sequence(stream)
        if self.orders_iterables and (sequence is not None or is_plain_iterable(result)):
            self._iterable = inner
        self._started_count += 1
        self._active[inner] = None
        if self._can_emit_now():
            if type(stream) is Observable and (self.is_sequential or self._concurrency == 1):
                sequence = find_constant_items(stream)  # Elsewhere, `_source_queue` must order its items.
            if sequence is not None:  # It needs no trampoline.
                emitter = IterableSubscription(iter(sequence), True, inner, self._scheduler)
                inner.subscription = emitter
                return None if self._is_terminated else emitter.emit()
        scheduler = self._scheduler.with_appended(INNER_STREAMS, inner)
        if type(stream) is Observable:
            scheduler.source_queue = self._source_queue
        self._subscribe_on_trampoline(inner, stream, scheduler)

    def _can_emit_now(self) -> bool:
        """Whether the new inner stream can be disposed already, and would overtake no other."""
        return len(self._active) == 1 and self._source is not None

    def _subscribe_on_trampoline(
        self, inner: InnerSubscription, stream: Observable[Any], scheduler: SubscriptionScheduler
    ) -> None:
        trampoline = _get_trampoline()
        if trampoline.schedule_required():  # So that it does not emit before it can be disposed.
            trampoline.schedule(lambda *_: self._subscribe_inner(inner, stream, scheduler))
        else:
            self._subscribe_inner(inner, stream, scheduler)

    def _subscribe_inner(
        self, inner: InnerSubscription, stream: Observable[Any], scheduler: SubscriptionScheduler
    ) -> None:
        if not self._is_terminated:
            callbacks = inner.on_next, inner.on_error, inner.on_completed
            inner.subscription = stream.subscribe(*callbacks, scheduler=scheduler)
            if self._is_disposed:
                inner.dispose()
        elif inner.coroutine:  # Otherwise Python warns that it was never awaited.
            inner.coroutine.close()

    def _forward_barriers(self) -> None:
        barriers, index = self._barriers.copy(), get_first_key(self._undelivered)
        due_count = sum(index is None or count <= index for count, _, _ in barriers)
        for _, receipts, callback in pop_all(self._barriers, due_count):
            if receipts:
                self.downstream_stage.add_receipts(receipts)
            super().when_delivered(callback)

    def _schedule_stall_check(self) -> None:
        """Slow inner streams cannot be told from endless ones, so this is not an error."""
        started_count = self._started_count

        def check_progress() -> None:
            has_input = self._waiting or not self._is_source_done
            if started_count != self._started_count or self._has_capacity():
                self._cancel_stall_check = None
                self._advance()
            elif has_input and not (self._scheduler.demand.paused or self._is_terminated):
                logging.getLogger("reactive_chat").warning(_STALL_WARNING)

        self._cancel_stall_check = self._scheduler.executor.call_later(_STALL_SECONDS, check_progress)
