"""The consumer behind `subscribe`: it awaits async callbacks in order, and reports each error once."""

from collections.abc import Callable
from functools import partial
from operator import call
from types import CoroutineType
from typing import Any

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux.observer import CallbackObserver, ignore_signal
from reactive_chat.flux.runtime.executors import SerialExecutor, ShutdownError, log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

_ASYNC_ON_GUI_THREAD = "A callback after on_qt or on_tk cannot be async, since it would leave the GUI thread"
_CALLING_OBSERVER: CallbackObserver[Any] = CallbackObserver(call, ignore_signal, ignore_signal)


class Subscriber(BufferedSink[Any]):
    """Calls plain callbacks directly. After the first async one, each signal is queued as a call to make."""

    def __init__(self, executor: SerialExecutor, on_next: Any, on_error: Any, on_completed: Any) -> None:
        super().__init__(_CALLING_OBSERVER, SubscriptionScheduler(executor))
        self._on_next = on_next or ignore_signal
        self._on_error = on_error or log_unhandled_error
        self._on_completed = on_completed or ignore_signal
        self._is_async = False
        executor.on_error = self._handle_failure

    def on_next(self, value: Any) -> None:
        self._signal(self._on_next, value)

    def on_error(self, error: Exception) -> None:
        self.take_receipts()
        self._signal(self._terminate, partial(self._on_error, error))

    def on_completed(self) -> None:
        self._signal(self._terminate, self._on_completed)

    def when_delivered(self, callback: Callable[[], object]) -> None:
        if self._is_async:
            return super().when_delivered(callback)
        if not self.is_disposed:
            self.forward_receipts()
        callback()

    def dispose(self) -> None:
        super().dispose()
        self.downstream.executor.on_error = log_unhandled_error

    def _signal(self, callback: Callable[[Any], object], argument: Any) -> None:
        if self._is_async:
            super().on_next(partial(self._invoke, callback, argument))
        elif not self.is_disposed:
            if self.receipts:
                self.forward_receipts()
            self._invoke(callback, argument)

    def _invoke(self, callback: Callable[[Any], object], argument: Any) -> None:
        try:
            result = callback(argument)
        except Exception as error:
            return self._handle_failure(error)
        if type(result) is CoroutineType:
            scheduler = self.downstream
            if scheduler.executor.is_gui_thread:
                result.close()
                return self._handle_failure(ConfigurationError(_ASYNC_ON_GUI_THREAD))
            self._is_async = scheduler.demand.paused = True
            self.demand.paused = not self.is_disposed
            scheduler.demand.has_demand(self._on_downstream_demand)
            scheduler.spawn(result, lambda _: scheduler.demand.resume(), self._handle_failure)

    def _terminate(self, callback: Callable[[], object]) -> object:
        self.dispose()
        return callback()

    def _handle_failure(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not (self.is_disposed or isinstance(error, ShutdownError)):
            self._invoke(self._terminate, partial(self._on_error, error))
        else:
            self.dispose()
            log_unhandled_error(error)
