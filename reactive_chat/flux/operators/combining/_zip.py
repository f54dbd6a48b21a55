"""Tuples of the items that have the same index in several streams."""

import builtins
from collections import deque
from collections.abc import Sequence
from typing import Any, overload

from reactivex import Observable, abc

from reactive_chat.flux.delivery import DeliveryStage
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.flux import Flux
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.operators.combining._queueing import InputQueue, QueueingOperator
from reactive_chat.flux.operators.flattening._inner import to_observable
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.source_activity import SOURCE_ACTIVITIES, SourceActivity

MAX_PREFETCH = 128
# An error waits this long for each tuple: at least a second of reading, whatever the subscriber's speed.
MAX_STALLED_TIME_SLICES = 200


@overload
def zip[T, A](first: Observable[A], /) -> Operator[T, tuple[T, A]]: ...
@overload
def zip[T, A, B](first: Observable[A], second: Observable[B], /) -> Operator[T, tuple[T, A, B]]: ...
@overload
def zip[T, A, B, C](
    first: Observable[A], second: Observable[B], third: Observable[C], /
) -> Operator[T, tuple[T, A, B, C]]: ...
@overload
def zip(*others: Observable[Any]) -> Operator[Any, tuple[Any, ...]]: ...
def zip(*others: Observable[Any]) -> Operator[Any, Any]:
    """Emit a tuple of each stream's next item, until one stream has no more.

    A stream is paused when it is 128 items ahead.

    --a--b--c------|
    ----1-----2-|
    ----a1----b2|

    Args:
        *others: The streams whose items follow the source's item in each tuple.

    Returns:
        An operator from items to tuples.

    Raises:
        ConfigurationError: If one of `others` is not a stream.
    """
    streams = [Flux.wrap(to_observable(other)) for other in others]

    def subscribe(source: Observable[Any], *downstream: Any) -> abc.DisposableBase:
        return _Zip(*downstream).subscribe_to([source, *streams])

    return create_operator(subscribe, StreamKind.UNKNOWN)


class _Zip(QueueingOperator):
    def subscribe_to(self, sources: Sequence[Observable[Any]]) -> abc.DisposableBase:
        self._queues = [InputQueue(self, 1).items for _ in sources]
        executor = self.sink.downstream.executor
        self._activities = [
            SourceActivity(executor, self._on_source_idle, self._on_time_slice) for _ in sources
        ]
        self._stalled_slice_count = 0
        for queue, source in builtins.zip(self.inputs, sources, strict=True):
            queue.sibling_items = [items for items in self._queues if items is not queue.items]
            queue.subscribe_to(source)
        return self.sink

    def create_scheduler(self, index: int, demand: Demand, stage: DeliveryStage) -> SubscriptionScheduler:
        scheduler = super().create_scheduler(index, demand, stage)
        scheduler.context = scheduler.context.append(SOURCE_ACTIVITIES, self._activities[index])
        return scheduler

    def has_pending_results(self) -> bool:
        """A failed input's queued items wait for the inputs that are about to emit."""
        return self._stalled_slice_count < MAX_STALLED_TIME_SLICES and all(
            queue.items or (activity.active_sources and not queue.has_failed)
            for queue, activity in builtins.zip(self.inputs, self._activities, strict=True)
        )

    def advance(self, is_failing: bool) -> None:
        queues, sink, demand = self._queues, self.sink, self.sink.demand
        while (all(queues) or (is_failing and self._read_missing_items())) and not sink.is_closed:
            if demand.paused and not (is_failing or demand.has_demand(self.request_advance)):
                return
            self._stalled_slice_count = 0
            self.emit(tuple(map(deque.popleft, queues)))
        if is_failing:
            return
        for queue in self.inputs:
            if queue.is_completed and not queue.items:
                return self.complete()
        if demand.paused and not demand.has_demand(self.request_advance):
            return
        for queue in self.inputs:
            if queue.demand.paused and not queue.items:
                # The prefetch count grows gradually, so that a short stream barely runs ahead.
                queue.max_size = 1 if queue.is_prefetch_disabled else min(queue.max_size * 2, MAX_PREFETCH)
                queue.demand.resume()

    def _on_source_idle(self) -> None:
        if self.error is not None:
            self.request_advance()

    def _on_time_slice(self) -> None:
        """An infinite iterable never becomes idle if a filter drops all of its items."""
        if self.error is not None:
            self._stalled_slice_count += 1
            self.request_advance()

    def _read_missing_items(self) -> bool:
        """Resume the empty inputs that queued items await, and return whether a tuple is ready."""
        for queue in self.inputs:
            if any(self._queues) and not queue.items:
                queue.demand.resume()
        return all(self._queues)
