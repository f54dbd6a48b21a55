"""Delivers a stream on a widget's thread: in order, in time slices, and with backpressure."""

from functools import partial
from time import perf_counter
from typing import Any, Protocol, cast

from reactivex import Observable, abc

from reactive_chat.flux import Flux
from reactive_chat.flux.operators.base import create_operator
from reactive_chat.flux.runtime.executors import SerialExecutor, ShutdownError
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import THREAD_BOUNDARY_PREFETCH, BufferedSink
from reactive_chat.gui.host import SLICE_SECONDS, WidgetHost


class GuiOperator(Protocol):
    def __call__[T](self, source: Observable[T], /) -> Flux[T]: ...


def deliver_on(host: WidgetHost) -> GuiOperator:
    return cast(GuiOperator, create_operator(partial(_GuiSink, host)))


class _GuiSink(BufferedSink[Any]):
    """Upstream operators get an executor of their own, so a slow one cannot freeze the window."""

    def __init__(
        self,
        host: WidgetHost,
        source: Observable[Any],
        observer: abc.ObserverBase[Any],
        scheduler: SubscriptionScheduler,
    ) -> None:
        upstream_executor = SerialExecutor()
        upstream_executor.on_error = scheduler.executor.fail
        super().__init__(observer, scheduler, THREAD_BOUNDARY_PREFETCH, upstream_executor)
        self._is_slice_scheduled = False
        if host.try_attach(scheduler):
            upstream_executor.try_run(self.subscribe_to, (source,))
        else:
            scheduler.executor.on_error(ShutdownError("The window closed"))

    def _request_drain(self) -> None:
        # Never a direct call: a modal dialog may be running the event loop inside the previous callback.
        if not self._is_slice_scheduled:
            self._is_slice_scheduled = True
            self.downstream.executor.post(self._drain_slice)

    _on_downstream_demand = _request_drain

    def _drain_slice(self) -> None:
        self._is_slice_scheduled = False
        self._drain(deadline=perf_counter() + SLICE_SECONDS)
