"""A coroutine that runs on an executor's event loop, and whose outcome is delivered on the executor."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import msgspec

from reactive_chat.flux.runtime.event_loops import LoopScope, call_on_loop
from reactive_chat.flux.runtime.executors import Cancel, SerialExecutor


class TaskHandle[T](msgspec.Struct, eq=False):
    loop: asyncio.AbstractEventLoop
    _executor: SerialExecutor
    _on_result: Callable[[T], object]
    _on_error: Callable[[Exception], object]
    _release: Cancel
    _task: asyncio.Task[T] | None = None
    _is_cancelled: bool = False

    def start(self, coroutine: Coroutine[Any, Any, T], context: Context, must_finish: bool) -> None:
        self._task = LoopScope.get_current().create_task(coroutine, context, self._on_done, must_finish)
        if self._is_cancelled:
            self._cancel_task()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._task is None or not self._task.done():
            call_on_loop(self.loop, self._cancel_task)

    def _cancel_task(self) -> None:
        # Deferred: a task that is cancelled before its first step would skip its own clean-up.
        if self._task is not None:
            self.loop.call_soon(self._task.cancel)

    def _on_done(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            self._executor.call(self._deliver, task.exception(), task)
        elif not task.cancelling():
            error = RuntimeError("A future that the stream awaited was cancelled")
            self._executor.call(self._deliver, error, task)
        elif not self._is_cancelled:
            self._executor.shut_down()
        self._release()

    def _deliver(self, error: BaseException | None, task: asyncio.Task[T]) -> None:
        if self._is_cancelled:
            return
        if error is None:
            self._on_result(task.result())
        elif isinstance(error, Exception):
            self._on_error(error)
        else:
            self._executor.on_error(error)
