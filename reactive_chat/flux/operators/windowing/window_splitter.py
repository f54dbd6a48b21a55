"""Delivers each segment as a `Flux`, when it opens."""

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from reactivex import abc

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux.delivery import (
    NO_RECEIPTS,
    DeliveryCursor,
    DeliveryStage,
    Position,
    Receipts,
    pop_all,
    select_lowest,
)
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.flux import Flux, get_kind, with_kind
from reactive_chat.flux.kind import INNER_KINDS, StreamKind
from reactive_chat.flux.observer import CallbackObserver, ignore_signal
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.operators.flattening.substreams import find_inner_streams
from reactive_chat.flux.operators.windowing.barrier import SplitBarrier
from reactive_chat.flux.operators.windowing.blocking import ExitCondition, share_tasks
from reactive_chat.flux.operators.windowing.flow_control import FlowControl
from reactive_chat.flux.operators.windowing.splitter import Splitter
from reactive_chat.flux.operators.windowing.substream import Substream, SubstreamSink
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

_DISCONNECTED = (
    "This window or group is incomplete, because the stream that emitted it was disposed while it had no "
    "subscriber. Read it before you leave the loop, or select it with take() or first()"
)


def create_window_operator(policy: Callable[[WindowSplitter, Flux[Any]], None]) -> Operator[Any, Any]:
    def subscribe(source: Flux[Any], *downstream: Any) -> abc.DisposableBase:
        splitter = WindowSplitter(get_kind(source), *downstream)
        splitter.start(partial(policy, splitter, source))
        return splitter.sink

    return create_operator(subscribe, StreamKind.UNKNOWN)


class _OuterSink(BufferedSink[Substream]):
    """Delivers only once it can be disposed, so that `take(1)` does so while it handles the first window."""

    is_started = False

    def start(self, *_: object) -> None:
        self.is_started = True
        self._request_drain()

    def _request_drain(self) -> None:
        if self.is_started:
            super()._request_drain()


class _InnerKinds(set[StreamKind]):
    """Collects the kinds of the source's inner streams for the subscribers of the substreams."""

    def __init__(self, sinks: set[SubstreamSink]) -> None:
        self._sinks = sinks

    def add(self, kind: StreamKind) -> None:
        if kind not in self:
            super().add(kind)
            for sink in self._sinks.copy():
                self.copy_to(sink)

    def copy_to(self, sink: SubstreamSink) -> None:
        if self and (kinds := sink.downstream.context.get(INNER_KINDS)) is not None:
            for kind in tuple(self):
                kinds.add(kind)


class WindowSplitter(Splitter[Substream]):
    """The source stays subscribed while the outer stream or any open substream is."""

    sink: _OuterSink

    def __init__(self, kind: StreamKind, observer: Any, downstream: SubscriptionScheduler) -> None:
        callbacks = CallbackObserver(self._emit, observer.on_error, self._complete_outer)
        super().__init__(_OuterSink(callbacks, downstream), Demand())
        self.kind = kind
        self.flow_control = FlowControl(self)
        self.update_demand = self.flow_control.update_demand  # type: ignore[method-assign]
        self.lock = RLock()  # Reentrant, since garbage collection can release a substream at any point.
        self.unread_count = 0
        """The items in substreams that await their first subscriber, and are open or not yet emitted."""
        self.subscribers: set[SubstreamSink] = set()
        self._inner_kinds = _InnerKinds(self.subscribers)
        if kind is StreamKind.INNER:
            self._source_scheduler = self._source_scheduler.with_value(INNER_KINDS, self._inner_kinds)
        self.subscribed: set[Substream] = set()
        self.unclaimed: set[Substream] = set()
        """The open substreams that the consumer holds, and has not subscribed to yet."""
        self.is_abandoned = False
        """Whether the source was disposed before it ended."""
        self.split_barriers: set[SplitBarrier] = set()
        self.limits = WeakKeyDictionary[DeliveryCursor, Position | None]()
        """Where a removed subscriber has cut each source, unless another has received a later item."""
        self._observer = observer
        self._error: Exception | None = None
        self._last_removed_stage: DeliveryStage = self.sink  # After `take`, it may still hold items.
        self._deferred: dict[Substream, None] = {}  # Empty, and opened while the outer stream was backlogged.
        self._is_emitting = self._awaits_unclaimed = self._is_prefetch_disabled = False
        self._exit_condition = ExitCondition.install(self.executor)
        self.sink.on_dispose(self._on_outer_disposed)

    def start(self, subscribe: Callable[[], None]) -> None:
        self.sink.downstream.schedule(self.sink.start)
        self.update_demand()
        subscribe()

    def create_flux(self, subscribe: Any) -> Flux[Any]:
        return with_kind(Flux(subscribe), self.kind)

    def open_segment(self, substream: Substream | None = None) -> Substream:
        substream = substream or Substream(self, self.create_flux)
        self.segments[substream] = self.active_demand = None
        if self.sink.is_closed:
            substream.discard()
        elif self._deferred or self.is_backlogged():
            self._deferred[substream] = None
        else:
            self.sink.on_next(substream)
        return substream

    def close_segment(self, segment: Substream, error: Exception | None = None) -> None:
        del self.segments[segment]
        self.active_demand = None
        self._deferred.pop(segment, None)
        segment.close(error)
        if self.sink.is_disposed:
            self._disconnect_if_unused()

    def append_item(self, item: object) -> None:
        if self._deferred:
            self._emit_deferred()
        receipts = self.take_receipts() if self.receipts else NO_RECEIPTS
        for substream in self.segments:
            substream.append(item, receipts)

    def stop_opening(self) -> None:
        self._emit_deferred()
        self.sink.on_completed()

    def report_demand(self) -> None:
        self.call(self._emit_deferred)

    def add_subscriber(self, sink: SubstreamSink, is_open: bool) -> None:
        self.subscribers.add(sink)
        self._inner_kinds.copy_to(sink)
        self._delay_error(sink)
        if not is_open:
            return self.call(ignore_signal)  # The unread count has changed.
        share_tasks(self.executor, sink)
        self.call(self._connect_subscriber, sink)
        for stream in find_inner_streams(self.sink.downstream.context, sink.downstream.context):
            stream.owner.exempt_inner(stream)

    def remove_subscriber(self, sink: SubstreamSink) -> None:
        for stream in find_inner_streams(self.sink.downstream.context, sink.downstream.context):
            stream.owner.track_later_buffers(sink)
        for cursor in self.limits.copy() if self.limits else ():
            self.limits[cursor] = sink.get_own_limit(cursor) or self.limits[cursor]
        self._last_removed_stage = sink.downstream_stage
        self.subscribers.discard(sink)
        self._disconnect_if_unused()
        if not self.is_terminated:
            sink.report_demand()

    def release_substream(self, substream: Substream) -> None:
        was_unclaimed = substream in self.unclaimed
        substream.discard()
        if was_unclaimed:
            self._disconnect_if_unused()
            self.call(ignore_signal)

    def add_receipts(self, receipts: Receipts) -> None:
        for cursor in receipts:
            self.limits.setdefault(cursor, None)
        super().add_receipts(receipts)

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        limits = [sink.get_own_limit(cursor) for sink in self.subscribers.copy()]
        return select_lowest(*limits, self.limits.get(cursor), super().get_limit(cursor))

    def forward_receipts(self, withheld_length: int = 0) -> None:
        """Receipts without an item must follow the queued items, so they go to the slowest subscriber."""
        if self.receipts:
            sinks = [sink for sink in self.subscribers.copy() if not sink.is_closed]
            slowest = max(sinks, key=lambda sink: sink.buffered_count, default=self.sink)
            slowest.add_receipts(self.take_receipts(withheld_length))

    def terminate(self, error: Exception | None = None) -> None:
        self._error = error
        for sink in self.subscribers.copy():
            self._delay_error(sink)
        self.forward_receipts()
        super().terminate(error)

    def disable_prefetch(self) -> None:
        self._is_prefetch_disabled = True
        for sink in (self.sink, *self.subscribers.copy()):
            sink.disable_prefetch()

    def is_subscriber_disposed(self) -> bool:
        return all(stage.is_subscriber_disposed() for stage in self._get_consumer_stages())

    def disconnect(self) -> None:
        self._exit_condition.remove_exemption(self._is_idle)
        super().disconnect()

    def _delay_error(self, sink: SubstreamSink) -> None:
        if self._error is not None:
            for stream in find_inner_streams(self.sink.downstream.context, sink.downstream.context):
                stream.owner.delay_error(self._error, sink, self.sink)

    def _connect_subscriber(self, sink: SubstreamSink) -> None:
        if self._is_prefetch_disabled:
            sink.disable_prefetch()
        for barrier in self.split_barriers:
            barrier.add_consumer(sink)
        self.flow_control.reset_subscriber(sink)

    def _emit_deferred(self) -> None:
        deferred, self._deferred, self.active_demand = self._deferred, {}, None
        for substream in deferred:
            self.sink.on_next(substream)

    def _emit(self, substream: Substream) -> None:
        self._is_emitting = True
        self._observer.on_next(substream.emit())
        self._is_emitting = False

    def _complete_outer(self) -> None:
        self._is_emitting = True
        self._observer.on_completed()

    def _on_outer_disposed(self) -> None:
        if self.is_terminated:
            return
        # `take` and `first` dispose as they pass on a window that is yet to be read. `break` abandons it.
        if self._is_emitting:
            self._awaits_unclaimed = True
            self._exit_condition.add_exemption(self._is_idle)
        self._disconnect_if_unused()
        self.call(self._discard_unemitted)

    def _is_idle(self) -> bool:
        """Whether the source is paused for a subscriber that may never come."""
        return bool(self.unclaimed) and not self.subscribed

    def _discard_unemitted(self) -> None:
        for substream in self.segments:
            if not substream.is_emitted:
                substream.discard()

    def _disconnect_if_unused(self) -> None:
        is_used = self.subscribed or (self._awaits_unclaimed and self.unclaimed)
        if self.sink.is_disposed and not (is_used or self.is_disconnected or self.is_terminated):
            self.is_abandoned = True
            self.disconnect()
            self.call(self.terminate, ConfigurationError(_DISCONNECTED))

    def _send_barrier(self, barrier: Callable[[], None]) -> None:
        self.forward_receipts()
        self.split_barriers.add(split_barrier := SplitBarrier(self, barrier))
        for sink in (*self.subscribers.copy(), self.sink):
            split_barrier.add_consumer(sink)

    def _get_consumer_stages(self) -> list[DeliveryStage]:
        return [self.sink, self._last_removed_stage, *self.subscribers.copy()]

    def _send_final_barrier(self, barrier: Callable[[], None]) -> None:
        """The source has ended, so this one can wait for every consumer."""
        stages = self._get_consumer_stages()
        steps: list[Callable[[], None]] = [*[ignore_signal] * (len(stages) - 1), barrier]
        for stage in stages:
            stage.when_delivered(lambda: next(pop_all(steps))())
