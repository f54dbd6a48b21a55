"""Support for operators that have timers or tasks, and so must handle their input on the executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from reactivex import Observable, abc
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage, Receipts
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink


class ScheduledInput(DeliveryStage, abc.DisposableBase):
    """Moves items, receipts, barriers and events to the executor in order, as after `observe_on`."""

    def __init__(self, scheduler: SubscriptionScheduler) -> None:
        super().__init__(scheduler.delivery_stage)
        self._scheduler, self._call = scheduler, scheduler.executor.call
        self._upstream = SingleAssignmentDisposable()

    def subscribe_to(self, source: Observable[Any], *handlers: Callable[..., object]) -> None:
        callbacks = [partial(self._call, handler) for handler in handlers]
        context = self._scheduler.context.put(DELIVERY_STAGE, self)
        if context.get(EVENT_LISTENERS):
            context = context.put(EVENT_LISTENERS, (partial(self._call, context.publish_event),))
        upstream = self._scheduler.with_context(context)
        self._upstream.disposable = source.subscribe(*callbacks, scheduler=upstream)

    def add_receipts(self, receipts: Receipts) -> None:
        self._call(self.downstream_stage.add_receipts, receipts)

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if self._upstream.is_disposed:  # The executor may be blocked, and no item follows.
            super().when_delivered(callback)
        else:
            self._call(super().when_delivered, callback)

    def dispose(self) -> None:
        self._upstream.dispose()


class OperatorStage(DeliveryStage, ABC):
    """The base of an operator that buffers items. It emits through `sink`."""

    def __init__(
        self, demand: Demand | None, observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler
    ) -> None:
        """`demand` is what the source obeys. None stands for the sink's."""
        self.sink = BufferedSink(observer, scheduler)
        super().__init__(self.sink)
        demand, context = demand or self.sink.demand, scheduler.context.put(DELIVERY_STAGE, self)
        self.input = ScheduledInput(SubscriptionScheduler(scheduler.executor, demand, context))
        self.sink.on_dispose(self.input.dispose)

    def subscribe_to(self, source: Observable[Any]) -> abc.DisposableBase:
        self.input.subscribe_to(source, self.on_next, self.on_terminal, self.on_terminal)
        return self.sink

    @abstractmethod
    def on_next(self, item: Any) -> None: ...

    def on_terminal(self, error: Exception | None = None) -> None:
        self.sink.on_completed() if error is None else self.sink.on_error(error)
