"""The queue and drain loop between every producer and its consumer."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from time import perf_counter
from typing import Any, Self

import msgspec
from reactivex import Observable, abc

from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.delivery import DELIVERY_STAGE, NO_RECEIPTS, DeliveryStage, Receipts, pop_all
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.flux_sink import FluxSink
from reactive_chat.flux.observer import Observer, ignore_signal
from reactive_chat.flux.runtime.event_loops import call_on_loop
from reactive_chat.flux.runtime.executors import SerialExecutor, log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler

NO_ITEM: Any = object()
THREAD_BOUNDARY_PREFETCH = 256
# A sink prefetches only after this many items, so that a short stream never runs ahead of its consumer.
_PREFETCH_THRESHOLD = 32


class Envelope(msgspec.Struct):
    """A queue entry that is an item with receipts, or else the position of the next action."""

    item: Any = NO_ITEM
    receipts: Receipts = NO_RECEIPTS
    has_action: bool = False


class BufferedSink[T](DeliveryStage, FluxSink[T], abc.DisposableBase):
    """Queues a producer's items, and delivers them on the downstream executor whenever there is demand.

    `demand` is what the producer obeys. It is paused when more than the prefetch count is queued, and
    resumed when the queue is empty and the consumer is ready.
    """

    def __init__(
        self,
        observer: Observer[T],
        downstream: SubscriptionScheduler,
        max_prefetch: int = 0,
        upstream_executor: SerialExecutor | None = None,
    ) -> None:
        super().__init__(downstream.delivery_stage)
        self.downstream = downstream
        self.demand = Demand()
        self.error: Any = None
        self.is_closed = self.is_disposed = False
        self._observer = observer
        self._upstream_executor = upstream_executor or downstream.executor
        self._queue: deque[Any] = deque()
        self._max_prefetch = max_prefetch
        self._prefetch = self._resume_count = 0
        self._is_draining = self._is_last_unconditional = self._is_released = False
        self._actions: list[Callable[[], object]] = []
        self._dispose_callbacks: list[Callable[[], object]] = []

    @property
    def scheduler(self) -> SubscriptionScheduler:
        context = self.downstream.context.put(DELIVERY_STAGE, self)
        if self._upstream_executor is not self.downstream.executor:
            context = context.put(EVENT_LISTENERS, (self.enqueue_event,))
        return SubscriptionScheduler(self._upstream_executor, self.demand, context)

    @property
    def has_demand(self) -> bool:
        return not (self.demand.paused or self.is_disposed)

    @property
    def buffered_count(self) -> int:
        """The number of queued entries."""
        return len(self._queue)

    def on_next(self, value: T) -> None:
        if not self.is_closed:
            self._queue.append(Envelope(value, self.take_receipts()) if self.receipts else value)
            if len(self._queue) > self._prefetch:
                self.demand.paused = True
            self._request_drain()

    def on_error(self, error: Exception) -> None:
        if not self.is_closed:
            self.error, self.receipts = error, NO_RECEIPTS
            self.on_completed()

    def on_completed(self) -> None:
        if not self.is_closed:
            self._enqueue_receipts()
            self.is_closed = True
            self._request_drain()

    def on_demand(self, callback: Callable[[], object]) -> None:
        if not self.is_disposed and self.demand.has_demand(partial(self.on_demand, callback)):
            # On the trampoline, since the callback may call this method again.
            self.downstream.schedule(lambda *_: ignore_signal(callback()))

    async def wait_for_demand(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        has_demand = self.is_disposed or self.demand.has_demand(partial(call_on_loop, loop, event.set))
        await (asyncio.sleep(0) if has_demand else event.wait())  # A producer's loop must not starve others.
        if self.is_disposed:
            raise asyncio.CancelledError

    def on_dispose(self, callback: Callable[[], object]) -> None:
        self._dispose_callbacks.append(callback)
        if self.is_disposed:
            self._run_dispose_callbacks()

    def subscribe_to(self, source: Observable[Any], on_next: Any = None, on_completed: Any = None) -> Self:
        on_next = partial(self.call_handler, on_next) if on_next else self.on_next
        on_completed = partial(self.call_handler, on_completed) if on_completed else self.on_completed
        subscription = source.subscribe(on_next, self.on_error, on_completed, scheduler=self.scheduler)
        self.on_dispose(subscription.dispose)
        return self

    def call_handler(self, handler: Callable[..., Any], *args: object) -> Any:
        """Call user code. An exception ends the stream."""
        try:
            return None if self.is_closed else handler(*args)
        except Exception as error:
            if self._is_draining:  # It came from downstream.
                raise
            return self.on_error(error)

    def emit_all(self, items: Iterable[T], *, is_final: bool = False) -> None:
        """Emit a batch, without pausing `demand`. If `is_final`, the last item needs no demand."""
        if self.receipts:
            self._enqueue_receipts()
        self._queue.extend(items)
        self._is_last_unconditional = is_final
        self.downstream.executor.call(self._drain)

    def preload(self, items: Iterable[T]) -> None:
        """Queue items without delivering any, as under a lock. Call `pause_until_drained` afterwards."""
        self._queue.extend(items)

    def pause_until_drained(self) -> None:
        self.demand.paused = True
        self._request_drain()

    def run_producer(self, producer: Coroutine[Any, Any, object]) -> None:
        """Run `producer` as a task, and end as it ends. Disposal cancels it."""
        self.on_dispose(self.downstream.spawn(producer, self._on_producer_result, self.on_error))

    def detach_producer(self) -> None:
        """Let the producer finish even if the consumer disposes."""
        self._dispose_callbacks.clear()

    def enqueue_event(self, event: object) -> None:
        """Publish `event` downstream, in order with the items."""
        if self.downstream.context.get(EVENT_LISTENERS):
            self._enqueue_action(partial(self.downstream.context.publish_event, event))

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if not self.is_closed:
            self._enqueue_receipts()
        self._enqueue_action(partial(self.downstream_stage.when_delivered, callback))

    def disable_prefetch(self) -> None:
        self._prefetch = self._max_prefetch = 0
        super().disable_prefetch()

    def is_subscriber_disposed(self) -> bool:
        is_last = self.downstream_stage is DELIVERY_STAGE.default
        return self.is_disposed if is_last else super().is_subscriber_disposed()

    def dispose(self) -> None:
        if self.is_disposed:
            return
        self.is_disposed = self.is_closed = True
        if self._dispose_callbacks:
            self._run_dispose_callbacks()
        # Only now, so that the owner of a barrier is already disposed when it is called back.
        self._is_released = True
        if self._actions:
            self._run_actions()
        if self.demand.paused:  # A source that RxPY shares with other subscribers may still use this demand.
            self._upstream_executor.call(self.demand.resume)

    def _on_producer_result(self, _: object) -> None:
        self.on_completed()

    def _run_dispose_callbacks(self) -> None:
        for callback in pop_all(self._dispose_callbacks):
            try:
                callback()
            except Exception as error:
                log_unhandled_error(error)

    def _enqueue_receipts(self) -> None:
        """For receipts without an item: an operator upstream, such as `filter`, has consumed it."""
        if self.receipts:
            self._queue.append(Envelope(receipts=self.take_receipts()))

    def _enqueue_action(self, action: Callable[[], object]) -> None:
        """Unlike an item, an action is not dropped on disposal."""
        self._actions.append(action)
        if self._is_released:
            self._run_actions()
        elif not self.is_disposed:
            self._queue.append(Envelope(has_action=True))
            self._request_drain()

    def _run_actions(self, count: int = -1) -> None:
        for action in pop_all(self._actions, count):
            action()

    def _request_drain(self) -> None:
        self.downstream.executor.call(self._drain)

    def _on_downstream_demand(self) -> None:
        self.downstream.executor.dispatch(self._drain)

    def _drain(self, deadline: float | None = None) -> None:
        if self._is_draining:
            return
        self._is_draining = True
        queue, demand, on_next = self._queue, self.downstream.demand, self._observer.on_next
        while queue and not self.is_disposed:
            if (demand.paused and not (self._is_last_unconditional and len(queue) == 1)) or (
                deadline and perf_counter() > deadline
            ):
                self._is_draining = False
                return self._request_drain() if demand.has_demand(self._on_downstream_demand) else None
            entry = queue.popleft()
            if type(entry) is not Envelope or (entry := self._open_envelope(entry)) is not NO_ITEM:
                on_next(entry)
        self._is_draining = False
        # Read before the queue is checked again: another thread emits its last items, and then closes.
        is_closed = self.is_closed
        if self.is_disposed:
            self._discard_queue()
        elif queue:
            self._request_drain()
        elif is_closed:
            error, self.error, self._is_draining = self.error, None, True
            self._observer.on_completed() if error is None else self._observer.on_error(error)
            self.dispose()
        elif self.demand.paused:
            self._upstream_executor.dispatch(self._resume_upstream)

    def _discard_queue(self) -> None:
        if self._queue:  # Replaced and not cleared, since another thread may be taking an entry.
            self._queue = deque()

    def _open_envelope(self, envelope: Envelope) -> Any:
        if envelope.receipts:
            self.downstream_stage.add_receipts(envelope.receipts)
        if envelope.has_action:
            self._run_actions(1)
        return envelope.item

    def _resume_upstream(self) -> None:
        # The conditions are checked here because this may run later, on the upstream executor.
        if not self._queue and self.downstream.demand.has_demand(self._on_downstream_demand):
            self._increase_prefetch()
            self.demand.resume()

    def _increase_prefetch(self) -> None:
        self._resume_count += 1
        if self._resume_count > _PREFETCH_THRESHOLD and self._prefetch < self._max_prefetch:
            self._prefetch += 1
