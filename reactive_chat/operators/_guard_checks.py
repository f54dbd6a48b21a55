"""Runs the checks of `guard_output`, with bounded concurrency and a timeout."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from inspect import isawaitable

import msgspec

from reactive_chat.flux.runtime.executors import Cancel
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sync_functions import is_async_function

type CheckFunction = Callable[[str], bool] | Callable[[str], Awaitable[bool]]


class Check(msgspec.Struct, eq=False):
    sentence: str
    on_done: Callable[[Check], None]
    deadline: float = 0.0
    is_done: bool = False
    cause: str | None = None
    """Why the sentence is blocked. The subscriber sees it, so it never quotes the sentence."""


class CheckRunner:
    """Call its methods on the scheduler's executor, except for `dispose`."""

    def __init__(
        self,
        function: CheckFunction,
        concurrency: int,
        timeout: float | None,
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._function, self._concurrency, self._timeout = function, concurrency, timeout
        self._is_async = is_async_function(function)
        self._scheduler = scheduler
        self._waiting: deque[Check] = deque()
        self._running: dict[Check, list[Cancel]] = {}
        self._cancel_timer: Cancel | None = None
        self._timer_loop: asyncio.AbstractEventLoop | None = None  # None while no timer is pending.
        self._is_disposed = False

    def add(self, check: Check) -> None:
        self._waiting.append(check)

    def start_checks(self) -> None:
        while self._waiting and len(self._running) < self._concurrency and not self._is_disposed:
            if not (check := self._waiting.popleft()).is_done:
                self._start(check)
        if self._is_disposed:  # A disposal on another thread may have missed a check that was starting.
            self.dispose()

    def cancel(self, check: Check) -> None:
        check.is_done = True
        for cancel in self._running.pop(check, ()):
            cancel()

    def dispose(self) -> None:
        self._is_disposed = True
        for check in self._running.copy():
            self.cancel(check)
        if cancel_timer := self._cancel_timer:
            cancel_timer()

    def _start(self, check: Check) -> None:
        scheduler, cancellations = self._scheduler, self._running.setdefault(check, [])
        on_result, on_error = partial(self._on_result, check), partial(self._on_error, check)
        cancellations.append(scheduler.spawn(self._call_function(check.sentence), on_result, on_error))
        if self._timeout is not None:  # Not `asyncio.timeout`, which a check could suppress.
            check.deadline = scheduler.executor.get_time() + self._timeout
            if self._timer_loop is not scheduler.executor.loop:  # A loop that closes drops its timers.
                self._start_timer(check, self._timeout)

    def _start_timer(self, check: Check, seconds: float) -> None:
        """Checks reach their deadlines in the order of `_running`, so one timer serves them all."""
        self._timer_loop = self._scheduler.executor.loop
        self._cancel_timer = self._scheduler.executor.call_later(seconds, partial(self._on_timer, check))
        if self._is_disposed:
            self.dispose()

    def _on_timer(self, check: Check) -> None:
        self._cancel_timer = self._timer_loop = None
        if oldest := next((other for other in self._running.copy() if other is not check), None):
            self._start_timer(oldest, max(oldest.deadline - self._scheduler.executor.get_time(), 0))
        self._fail(check, f"The check timed out after {self._timeout:g} seconds")

    async def _call_function(self, sentence: str) -> object:
        result: object
        if self._is_async:
            result = self._function(sentence)
        else:
            future = thread_pool.submit(copy_context().run, self._function, sentence)
            result = await asyncio.wrap_future(future)
        while isawaitable(result):
            result = await result
        return result

    def _on_result(self, check: Check, result: object) -> None:
        type_name = type(result).__name__
        if type_name == "bool":  # By name, so as to accept NumPy's, as from `score < 0.5`.
            return self._finish(check, None if result else "The check returned False")
        return self._fail(check, f"The check must return a bool, got {type_name}")

    def _on_error(self, check: Check, error: Exception) -> None:
        self._fail(check, f"The check raised {type(error).__name__}", error)

    def _fail(self, check: Check, cause: str, error: Exception | None = None) -> None:
        if not check.is_done:
            logging.getLogger("reactive_chat").error("guard_output blocked a run: %s", cause, exc_info=error)
            self._finish(check, cause)

    def _finish(self, check: Check, cause: str | None) -> None:
        if not check.is_done:
            check.cause = cause
            self.cancel(check)
            check.on_done(check)
