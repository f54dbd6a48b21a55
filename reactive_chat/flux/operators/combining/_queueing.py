"""The base of operators that hold items until another input, or a timer, releases them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from reactivex import Observable, abc
from reactivex.disposable import CompositeDisposable

from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage, Receipts, pop_all
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.input_group import INPUT_GROUPS
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink


class QueueingOperator(ABC):
    """One subscription. Its inputs are filled on any thread, and `advance` reads them on the executor."""

    def __init__(self, observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> None:
        self.sink = BufferedSink(observer, scheduler)
        self.inputs: list[InputQueue] = []
        self.subscriptions = CompositeDisposable()
        self.request_advance: Callable[[], None] = partial(scheduler.executor.call, self._drain)
        self.error: Exception | None = None
        self.delayed_error: Exception | None = None
        """A source's error that replaces completion, and so follows the queued items."""
        self.emitted_count = 0
        self.is_tracked = False
        """Whether an input has had a receipt or a barrier, or has disabled prefetching."""
        self.is_released = self._is_draining = self._has_changed = False
        self._emit_directly, self._downstream_demand = observer.on_next, scheduler.demand
        self._token = object()
        self.sink.on_dispose(self._dispose_inputs)

    @abstractmethod
    def advance(self, is_failing: bool) -> None:
        """Emit what is ready, and resume inputs. If `is_failing`, emit also without demand."""

    def has_pending_results(self) -> bool:
        """Whether an input's error must wait for a later call of `advance`."""
        return False

    def create_scheduler(self, index: int, demand: Demand, stage: DeliveryStage) -> SubscriptionScheduler:
        downstream = self.sink.downstream
        context = downstream.context.put(DELIVERY_STAGE, stage).append(INPUT_GROUPS, (self._token, index))
        return SubscriptionScheduler(downstream.executor, demand, context)

    def emit(self, item: object) -> None:
        """Emit the result for the next item of each input."""
        self.emitted_count += 1
        if self.is_tracked:
            self.forward_item_receipts()
        elif not (self._downstream_demand.paused or self.sink.demand.paused):
            self._emit_directly(item)  # The sink is empty, and would pass it on at once.
            return self.sink.pause_until_drained() if self._downstream_demand.paused else None
        self.sink.on_next(item)

    def forward_item_receipts(self) -> None:
        for queue in self.inputs:
            if receipts := queue.receipts_by_index.pop(self.emitted_count - 1, None):
                self.sink.add_receipts(receipts)

    def complete(self) -> None:
        if self.delayed_error is not None:
            return self.sink.on_error(self.delayed_error)
        for queue in self.inputs:
            if queue.is_completed and queue.received_count == self.emitted_count:
                queue.forward_receipts()
        return self.sink.on_completed()

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
        self.request_advance()

    def _drain(self) -> None:
        self._has_changed = True
        if self._is_draining:
            return
        self._is_draining, sink = True, self.sink
        while self._has_changed and not sink.is_closed:
            self._has_changed, error = False, self.error
            self.advance(error is not None)
            if self.is_tracked:
                for queue in self.inputs:
                    queue.release_due_barriers()
            if error is not None and not self.has_pending_results():
                sink.on_error(error)
        if sink.is_closed:
            self._dispose_inputs()
            self.clear()
        self._is_draining = False

    def clear(self) -> None:
        """Release the references to items, on the executor."""
        self.error = self.delayed_error = None
        for queue in self.inputs:
            queue.items.clear()
            queue.demand.resume()  # A source that RxPY shares with other subscribers may still use it.

    def _dispose_inputs(self) -> None:
        if not self.subscriptions.is_disposed:
            self.subscriptions.dispose()
            # Only now, so that the owner of a barrier is already disposed when it is called back.
            self.is_released = True
            for queue in self.inputs:
                queue.release_all_barriers()
            self.request_advance()


class InputQueue(DeliveryStage):
    """One source's items, receipts and barriers.

    It pauses the source on the emitting thread, so that `max_size` holds while the executor is blocked.
    """

    def __init__(self, operator: QueueingOperator, max_size: int) -> None:
        super().__init__(operator.sink)
        self.items: deque[Any] = deque()
        self.sibling_items: list[deque[Any]] = []
        """Other inputs' queues. While one is empty, a new item cannot be emitted."""
        self.barriers: list[tuple[int, Receipts, Callable[[], object]]] = []
        """Each with the number of items before it."""
        self.demand, self.max_size = Demand(), max_size
        self.received_count = 0
        self.is_completed = self.has_failed = self.is_prefetch_disabled = False
        self._operator, self._request_advance = operator, operator.request_advance
        self.receipts_by_index: dict[int, Receipts] = {}
        operator.inputs.append(self)

    def subscribe_to(
        self,
        source: Observable[Any],
        on_next: Any = None,
        on_completed: Any = None,
        *,
        delay_error: bool = False,
    ) -> None:
        operator = self._operator
        scheduler = operator.create_scheduler(operator.inputs.index(self), self.demand, self)
        on_error = self._delay_error if delay_error else self._fail
        callbacks = on_next or self.on_next, on_error, on_completed or self.on_completed
        operator.subscriptions.add(source.subscribe(*callbacks, scheduler=scheduler))

    def on_next(self, item: object) -> None:
        if self.receipts:
            self._operator.is_tracked = True
            self.receipts_by_index[self.received_count] = self.take_receipts()
        self.received_count += 1
        self.items.append(item)
        if len(self.items) >= self.max_size:
            self.demand.paused = True
        elif not all(self.sibling_items):
            return
        self._request_advance()

    def on_completed(self) -> None:
        self.is_completed = True
        self._request_advance()

    def _fail(self, error: Exception) -> None:
        self.has_failed = True
        self._operator.fail(error)

    def _delay_error(self, error: Exception) -> None:
        self._operator.delayed_error = error
        self.on_completed()

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if self._operator.sink.is_closed:
            return super().when_delivered(callback)
        self._operator.is_tracked = True
        self.barriers.append((self.received_count, self.take_receipts(), callback))
        self.release_all_barriers() if self._operator.is_released else self._request_advance()

    def disable_prefetch(self) -> None:
        self.is_prefetch_disabled = self._operator.is_tracked = True
        super().disable_prefetch()

    def release_due_barriers(self) -> None:
        if not self.barriers:
            return
        due_count = sum(count <= self._operator.emitted_count for count, _, _ in self.barriers.copy())
        for _, receipts, callback in pop_all(self.barriers, due_count):
            self.downstream_stage.add_receipts(receipts)
            super().when_delivered(callback)

    def release_all_barriers(self) -> None:
        for _, _, callback in pop_all(self.barriers):
            super().when_delivered(callback)
