"""Observers that connect one stage of a subscription to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from reactivex import abc
from reactivex.disposable import Disposable

from reactive_chat.flux.runtime.executors import SerialExecutor


class CallbackObserver[T](msgspec.Struct):
    """Three callbacks as an observer, with no extra call for each item."""

    on_next: Callable[[T], None]
    on_error: Callable[[Exception], None]
    on_completed: Callable[[], None]


class ItemObserver[T](abc.ObserverBase[T]):
    """Passes items to `on_next`, and terminal signals to `downstream`."""

    __slots__ = ("_downstream", "on_next")
    on_next: Any

    def __init__(self, on_next: Callable[[T], None], downstream: abc.ObserverBase[Any]) -> None:
        self.on_next, self._downstream = on_next, downstream

    def on_error(self, error: Exception) -> None:
        self._downstream.on_error(error)

    def on_completed(self) -> None:
        self._downstream.on_completed()


type Observer[T] = abc.ObserverBase[T] | CallbackObserver[T]


def schedule_observer(observer: Any, executor: SerialExecutor) -> Any:
    """An observer that any thread may call, and that calls `observer` on `executor`."""
    callbacks = observer.on_next, observer.on_error, observer.on_completed
    return CallbackObserver(*[partial(executor.call, callback) for callback in callbacks])


def ignore_signal(*_: object) -> None:
    pass


def _raise_error(error: Exception) -> None:
    raise error


class AutoDetachObserver[T](abc.ObserverBase[T], abc.DisposableBase):
    """Forwards signals until the stream terminates or is disposed, and then disposes the source once.

    RxPY's equivalent allocates two locks and three closures for each subscription.
    """

    __slots__ = ("_is_disposed", "_on_completed", "_on_error", "_on_next", "_upstream", "is_stopped")

    def __init__(self, on_next: Any, on_error: Any, on_completed: Any) -> None:
        self._on_next = on_next or ignore_signal
        self._on_error = on_error or _raise_error
        self._on_completed = on_completed or ignore_signal
        self.is_stopped = self._is_disposed = False
        # A list, because `pop` is atomic: only one of two threads gets the subscription.
        self._upstream: list[abc.DisposableBase] = []

    def attach(self, subscribe: Callable[[Any, Any], Any], scheduler: abc.SchedulerBase) -> None:
        try:
            upstream = subscribe(self, scheduler)
        except Exception as error:
            if self.is_stopped:
                raise
            return self.on_error(error)
        self._upstream.append(upstream if hasattr(upstream, "dispose") else Disposable(upstream))
        if self._is_disposed:
            self.dispose()

    def on_next(self, value: T) -> None:
        if not self.is_stopped:
            self._on_next(value)

    def on_error(self, error: Exception) -> None:
        self._terminate(self._on_error, error)

    def on_completed(self) -> None:
        self._terminate(self._on_completed)

    def _terminate(self, callback: Callable[..., object], *args: Exception) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            try:
                callback(*args)
            finally:
                self.dispose()

    def dispose(self) -> None:
        self.is_stopped = self._is_disposed = True
        if self._upstream:
            try:
                upstream = self._upstream.pop()
            except IndexError:
                return
            upstream.dispose()
