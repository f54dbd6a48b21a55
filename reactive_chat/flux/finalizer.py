"""Runs a callback, plain or async, exactly once when a subscription ends."""

from collections.abc import Callable
from threading import Lock
from types import CoroutineType
from typing import Any

from reactivex import abc
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.flux.observer import Observer, ignore_signal
from reactive_chat.flux.runtime.executors import log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler

type FinalCallback = Callable[[Exception | None, bool], object]


class Finalizer(abc.DisposableBase):
    """Delays the terminal signal until `callback(error, is_disposed)` has finished.

    The callback finishes even if the subscriber disposes or its task is cancelled.
    """

    def __init__(
        self, observer: Observer[Any], scheduler: SubscriptionScheduler, callback: FinalCallback
    ) -> None:
        self.upstream = SingleAssignmentDisposable()
        self._observer, self._scheduler, self._callback = observer, scheduler, callback
        self._first_end = Lock()
        self._is_disposed = False

    def terminate(self, error: Exception | None = None) -> None:
        if self._first_end.acquire(False):
            self._run_callback(error, False)

    def dispose(self) -> None:
        self._is_disposed = True
        is_first = self._first_end.acquire(False)
        try:
            self.upstream.dispose()
        finally:
            if is_first:
                release = self._scheduler.executor.register_pending_work()
                self._scheduler.executor.call(self._run_callback, None, True)
                release()

    def _run_callback(self, error: Exception | None, is_disposed: bool) -> None:
        def forward_signal(_: object = None) -> None:
            if not self._is_disposed:
                self._observer.on_completed() if error is None else self._observer.on_error(error)

        def on_failure(failure: Exception) -> None:
            if self._is_disposed or error is not None:
                log_unhandled_error(failure)
                forward_signal()
            else:
                self._observer.on_error(failure)

        # The callback's owner references this object. Dropping it avoids a reference cycle per request.
        callback, self._callback = self._callback, ignore_signal
        try:
            result = callback(error, is_disposed)
        except Exception as failure:
            return on_failure(failure)
        if type(result) is CoroutineType:
            self._scheduler.spawn(result, forward_signal, on_failure, must_finish=True)
        else:
            forward_signal()
