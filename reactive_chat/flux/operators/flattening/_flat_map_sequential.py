"""Concurrent inner streams, emitted in the order of their items."""

from collections.abc import Callable
from functools import partial
from typing import Any

from reactivex import Observable

from reactive_chat._internal.compat.rxpy import run_on_idle_trampoline
from reactive_chat._internal.validation import check_count, check_type
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.flux import Flux
from reactive_chat.flux.input_group import INPUT_GROUPS
from reactive_chat.flux.observer import CallbackObserver
from reactive_chat.flux.operators.base import Operator
from reactive_chat.flux.operators.flattening._flattener import Flattener, InnerSubscription, get_first_key
from reactive_chat.flux.operators.flattening.inner_type import Inner
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

_PREFETCH_COUNT = 256


def flat_map_sequential[A, B](
    mapper: Callable[[A], Inner[B]], concurrency: int | None = None
) -> Operator[A, B]:
    """Subscribe to inner streams as `flat_map` does, but emit their items in the order of the source.

    The oldest inner stream is emitted as it arrives. Each later one is paused after 256 buffered items, and
    counts as open until they are emitted. Its tools wait while it has buffered items. An error in any of
    them ends the stream at once, but that of a source of windows or groups follows their items.

    -a-b-------------|
    ----a1---a2b1b2--|    b ran during a

    Args:
        mapper: A function of one item that returns an inner stream, as for `flat_map`.
        concurrency: The maximum number of open inner streams, as for `flat_map`.

    Returns:
        An operator from items to inner items, in order. Its result has the kind of the inner streams.

    Raises:
        ConfigurationError: If `mapper` is not callable, or `concurrency` is less than 1.
    """
    check_type("mapper", mapper, Callable, "callable")
    check_count("concurrency", concurrency, 1, allow_none=True)
    return _SequentialFlattener.create_operator(lambda item, _: mapper(item), concurrency)


class _GatedSink(BufferedSink[Any]):
    """It has no demand, and so only buffers, until it is opened."""

    def __init__(self, inner: InnerSubscription, scheduler: SubscriptionScheduler) -> None:
        observer = CallbackObserver(inner.on_next, inner.on_error, inner.on_completed)
        super().__init__(observer, SubscriptionScheduler(scheduler.executor, Demand(), scheduler.context))
        self.downstream.demand.paused = True
        self._open_scheduler, self._prefetch = scheduler, _PREFETCH_COUNT - 1
        self._inner = inner

    @property
    def is_open(self) -> bool:
        return self.downstream is self._open_scheduler

    def on_error(self, error: Exception) -> None:
        if is_source_error := error is self._inner.owner.substream_error:
            self._inner.owner.delay_error(error, self)
        if self.is_open:
            super().on_error(error)
        elif is_source_error:  # `open` drains it, so the error also follows the older inner streams.
            self.error, self.is_closed = error, True
        else:
            self._inner.on_error(error)

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if self.buffered_count or self.is_open:
            return super().when_delivered(callback)
        # No item is withheld, so a tool need not wait for the older inner streams.
        self.forward_receipts()
        self.downstream_stage.when_delivered(callback)

    def open(self) -> None:
        self.downstream, self._prefetch = self._open_scheduler, 0
        self._request_drain()


class _SequentialFlattener(Flattener):
    """An inner stream that starts as the oldest emits directly. Any other emits through a `_GatedSink`."""

    is_sequential = True
    orders_iterables = False  # A buffered iterable must not delay the start of later inner streams.

    def _subscribe_on_trampoline(
        self, inner: InnerSubscription, stream: Observable[Any], scheduler: SubscriptionScheduler
    ) -> None:
        # A source that the inner streams share must not pause the oldest one for a later one.
        scheduler.context = scheduler.context.append(INPUT_GROUPS, (self, inner.index))
        subscribe = partial(super()._subscribe_on_trampoline, inner, stream, scheduler)
        # A synchronous stream then ends before the source's next item, whose stream needs no buffer either.
        run_on_idle_trampoline(subscribe) if self._can_emit_now() else subscribe()

    def _subscribe_inner(
        self, inner: InnerSubscription, stream: Observable[Any], scheduler: SubscriptionScheduler
    ) -> None:
        if len(self._active) == 1:
            super()._subscribe_inner(inner, stream, scheduler)
        elif not self._is_terminated:
            inner.subscription = sink = _GatedSink(inner, scheduler)
            sink.subscribe_to(Flux.wrap(stream))
            if self._is_disposed:
                inner.dispose()
            self._advance()  # The older streams may have ended meanwhile, on another thread.

    def _take_step(self) -> bool:
        needs_item = super()._take_step()
        oldest = get_first_key(self._active)
        if oldest and isinstance(sink := oldest.subscription, _GatedSink) and not sink.is_open:
            sink.open()
        return needs_item
