"""One upstream subscription, shared by several subscribers that each have their own executor."""

from collections.abc import Callable
from math import inf
from typing import Any

from reactivex import abc
from reactivex.disposable import SingleAssignmentDisposable
from reactivex.scheduler import CurrentThreadScheduler
from reactivex.subject import ReplaySubject

from reactive_chat._internal.compat.rxpy_replay import keeps_all_items, observe_replay_subject
from reactive_chat.flux.context import EMPTY_CONTEXT, EVENT_LISTENERS, SubscriptionContext
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryCursor, DeliveryStage, Position, Receipts
from reactive_chat.flux.input_group import waits_for_sibling
from reactive_chat.flux.retraction import RETRACTION_CHECKS
from reactive_chat.flux.runtime.executors import SerialExecutor, create_executor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import THREAD_BOUNDARY_PREFETCH, BufferedSink

_TRAMPOLINES = (CurrentThreadScheduler, SubscriptionScheduler)


class MulticastRun:
    """A subject and its subscribers. A subject cannot be reused after a terminal signal."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.sinks: list[BufferedSink[Any]] = []
        self.connection: MulticastConnection | None = None
        self.has_history = isinstance(subject, ReplaySubject)
        self.error: Exception | None = None
        self.subscriber_count = 0
        """The subscribers through `ref_count` or `auto_connect`."""
        self.is_terminated = self.is_aborted = False
        """Set before any subscriber is told. A run is aborted if its executor fails, and not its source."""

    @property
    def observer_count(self) -> int:
        return len(getattr(self.subject, "observers", ()))

    def add_subscriber(self, observer: Any, scheduler: SubscriptionScheduler) -> BufferedSink[Any]:
        def remove_subscriber() -> None:
            self.sinks.remove(sink)
            if connection := self.connection:
                connection.remove_subscriber(sink)

        def terminate() -> None:
            # A subject is stopped before it stores its error, and meanwhile reports completion.
            error = self.error or getattr(self.subject, "exception", None)
            sink.on_completed() if error is None else sink.on_error(error)

        def start_delivery(*_: object) -> None:
            if sink.buffered_count:
                sink.pause_until_drained()
            if is_direct and self.subject.is_stopped:
                terminate()
            elif connection := self.connection:
                connection.add_subscriber(sink)

        sink = BufferedSink(observer, scheduler, THREAD_BOUNDARY_PREFETCH)
        self.sinks.append(sink)
        sink.on_dispose(remove_subscriber)
        if is_direct := self.has_history and isinstance(self.subject.scheduler, _TRAMPOLINES):
            sink.on_dispose(observe_replay_subject(self.subject, sink, sink.preload))
        else:
            sink.subscribe_to(self.subject, None, terminate)
        if is_direct or self.connection:
            scheduler.schedule(start_delivery)  # On the trampoline, once the subscription can be disposed.
        return sink

    def create_connection(self, scheduler: abc.SchedulerBase | None) -> MulticastConnection:
        is_ours = type(scheduler) is SubscriptionScheduler
        executor = scheduler.executor.create_sibling() if is_ours else create_executor(scheduler)  # type: ignore[union-attr]
        context = next((sink.downstream.context for sink in self.sinks[:]), EMPTY_CONTEXT)
        # If the subject keeps every item, waiting for a slow subscriber would save no memory.
        max_lag = inf if self.has_history and keeps_all_items(self.subject) else THREAD_BOUNDARY_PREFETCH
        self.connection = MulticastConnection(self.sinks, executor, context, max_lag)
        return self.connection


class MulticastConnection(DeliveryStage, abc.DisposableBase):
    """Follows the fastest subscriber's demand, until the slowest one is `max_lag` items behind.

    An item counts as delivered when any subscriber has received it.
    """

    def __init__(
        self,
        sinks: list[BufferedSink[Any]],
        executor: SerialExecutor,
        context: SubscriptionContext,
        max_lag: float,
    ) -> None:
        self._is_prefetch_disabled = False
        self._barriers: dict[Callable[[], None], bool] = {}
        self._sinks, self._max_lag = sinks, max_lag
        self._final_sinks: list[BufferedSink[Any]] = []  # After `take`, their later stages may hold items.
        self._last_removed: list[BufferedSink[Any]] = []
        self._upstream = SingleAssignmentDisposable()
        context = context.put(DELIVERY_STAGE, self).put(EVENT_LISTENERS, (self._publish_event,))
        context = context.put(RETRACTION_CHECKS, ())  # Those of the first subscriber do not bind the others.
        self._scheduler = SubscriptionScheduler(executor, context=context)
        # An iterator that is never read again would keep the source paused, and so block exit forever.
        executor.is_required_at_exit = lambda: all(sink.downstream.executor.is_detached for sink in sinks[:])

    def connect(self, source: abc.ObservableBase[Any], run: MulticastRun, scheduler: object) -> None:
        """Within a subscription, the source is paused until all its branches, as in `zip`, have joined."""
        subject = run.subject

        def on_next(item: object) -> None:
            subject.on_next(item)
            for sink in self._sinks:
                if sink.demand.paused:
                    return self._scheduler.executor.dispatch(self._update_demand)

        def on_terminal(error: Exception | None = None) -> None:
            run.error, run.is_terminated = error, True
            subject.on_completed() if error is None else subject.on_error(error)

        def on_failure(error: BaseException) -> None:
            self.dispose()
            if not run.is_terminated:
                run.is_aborted = True
                failure = RuntimeError(f"The shared source failed: {error!r}")
                failure.__cause__ = error
                on_terminal(failure)

        def subscribe() -> None:
            callbacks = on_next, on_terminal, on_terminal
            self._upstream.disposable = source.subscribe(*callbacks, scheduler=self._scheduler)

        def run_task(task: Callable[[], None]) -> None:
            if not self._scheduler.executor.try_run(task):  # Another subscriber has just joined.
                self._scheduler.executor.post(task)

        self._scheduler.executor.on_error = on_failure
        self._scheduler.demand.paused = type(scheduler) is SubscriptionScheduler
        run_task(subscribe)
        if type(scheduler) is SubscriptionScheduler:
            scheduler.schedule(lambda *_: run_task(self._update_demand))

    def add_subscriber(self, sink: BufferedSink[Any]) -> None:
        """A late subscriber can also release a barrier, which the others may be stalling."""
        if self._is_prefetch_disabled:
            sink.disable_prefetch()
        for barrier in self._barriers.copy():
            sink.when_delivered(barrier)
        self.request_demand_update()

    def remove_subscriber(self, sink: BufferedSink[Any]) -> None:
        """A stop operator may unsubscribe before the source ends or is disposed, and its limit must hold."""
        if self._is_prefetch_disabled:  # Otherwise no source tracks delivery, and the sink can be freed.
            self._last_removed = [sink]
        self.request_demand_update()

    def request_demand_update(self) -> None:
        # While the source runs, its items update the demand. A running task may be about to pause it.
        if self._scheduler.executor.owner_thread is not None or self._scheduler.demand.paused:
            self._scheduler.executor.dispatch(self._update_demand)

    def _update_demand(self) -> None:
        sinks = self._sinks[:]
        paused = [sink for sink in sinks if not sink.demand.has_demand(self.request_demand_update)]
        is_full = any(
            sink.buffered_count >= self._max_lag and not waits_for_sibling(sink, sinks) for sink in paused
        )
        if is_full or (paused and len(paused) == len(sinks)):
            self._scheduler.demand.paused = True
        else:
            self._scheduler.demand.resume()

    def _publish_event(self, event: object) -> None:
        for sink in self._sinks[:]:
            sink.enqueue_event(event)

    def add_receipts(self, receipts: Receipts) -> None:
        for sink in self._sinks[:]:
            sink.add_receipts(receipts)

    def when_delivered(self, callback: Callable[[], object]) -> None:
        def release_barrier() -> None:
            if self._barriers.pop(release_barrier, False):
                callback()

        self._barriers[release_barrier] = True
        for sink in (sinks := self._sinks[:] or self._final_sinks):
            sink.when_delivered(release_barrier)
        if not sinks:
            release_barrier()

    def disable_prefetch(self) -> None:
        self._is_prefetch_disabled = True
        for sink in self._sinks[:]:
            sink.disable_prefetch()

    def is_stopped(self) -> bool:
        return bool(sinks := self._sinks[:]) and all(sink.is_stopped() for sink in sinks)

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        limits = [sink.get_limit(cursor) for sink in self._get_last_sinks()]
        return None if None in limits else max(filter(None, limits), default=None)

    def is_subscriber_disposed(self) -> bool:
        return all(sink.is_subscriber_disposed() for sink in self._sinks[:] or self._final_sinks)

    def dispose(self) -> None:
        self._final_sinks = self._get_last_sinks()
        self._upstream.dispose()

    def _get_last_sinks(self) -> list[BufferedSink[Any]]:
        return self._sinks[:] or self._final_sinks or self._last_removed
