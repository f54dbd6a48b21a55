"""Where a subscription's work runs: one task at a time, in order, with the subscriber's contextvars."""

import inspect
import logging
import sys
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from threading import Lock, get_ident
from time import monotonic
from typing import Any

from reactivex import abc
from reactivex.scheduler import VirtualTimeScheduler
from reactivex.scheduler.eventloop import AsyncIOScheduler

from reactive_chat._internal.compat.gevent_patches import adapt_to_gevent
from reactive_chat._internal.compat.rxpy import get_scheduler_loop, is_trampoline_idle, run_on_idle_trampoline
from reactive_chat.domain.errors import ShutdownError as ShutdownError
from reactive_chat.flux.runtime import event_loops
from reactive_chat.flux.runtime.event_loops import background_loops, call_on_loop, get_running_loop
from reactive_chat.flux.runtime.rollback import Rollback
from reactive_chat.flux.runtime.server_shutdown import delay_server_shutdown
from reactive_chat.flux.runtime.shutdown import pending_work
from reactive_chat.flux.runtime.thread_pool import thread_pool

type Cancel = Callable[[], None]


def log_unhandled_error(error: BaseException) -> None:
    if not isinstance(error, ShutdownError):
        logging.getLogger("reactive_chat").error("Unhandled error in a stream: %s", error, exc_info=error)


def _return_true() -> bool:
    return True


def _do_nothing() -> None:
    pass


class SerialExecutor:
    """A task queue that the thread pool drains. Subclasses drain it on other threads."""

    is_gui_thread = False
    clock: object = None
    """The scheduler of virtual time, or None for real time."""

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        adapt_to_gevent()
        self.owner_thread: int | None = None
        """The thread that is running a task now."""
        self.on_error: Callable[[BaseException], None] = log_unhandled_error
        """Receives the exceptions that tasks raise."""
        self.is_required_at_exit: Callable[[], bool] = _return_true
        self.deferred_actions: list[Callable[[], object]] | None = None
        """Set while the running task is subscribing."""
        self.rollback: Rollback | None = None
        """Set during `start_subscription`, and kept if that was interrupted."""
        self._loop = loop
        self._context = copy_context()
        self._tasks: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._lock = Lock()
        self._is_drain_scheduled = False

    @property
    def loop(self) -> AbstractEventLoop:
        """The event loop for this subscription's I/O."""
        if self._loop is None or self._loop.is_closed():
            self._loop = event_loops.get_background_loop()
        return self._loop

    @property
    def is_detached(self) -> bool:
        """True if no caller waits for this subscription, so that the process's exit must."""
        return True

    def create_sibling(self) -> SerialExecutor:
        """An executor of the same kind, for work that may outlive this subscription."""
        return SerialExecutor()

    def get_datetime(self) -> datetime:
        return datetime.now(UTC)

    def get_time(self) -> float:
        """Monotonic seconds."""
        return monotonic()

    def call_later(self, seconds: float, task: Callable[[], object]) -> Cancel:
        loop = self.loop
        timers: list[TimerHandle] = []
        call_on_loop(loop, lambda: timers.append(loop.call_later(seconds, self.call, task)))
        return lambda: call_on_loop(loop, lambda: timers and timers[0].cancel())  # type: ignore[func-returns-value]

    def call(self, task: Callable[..., object], *args: Any) -> None:
        """Run `task` now if this thread may and that keeps the order. Otherwise queue it."""
        if self.owner_thread == get_ident():
            task(*args)
        elif self._tasks or not self._can_run_inline() or not self.try_run(task, args):
            self.post(task, *args)

    def dispatch(self, task: Callable[[], object]) -> None:
        """Run `task` now if called from one of this executor's tasks. Otherwise queue it."""
        task() if self.owner_thread == get_ident() else self.post(task)

    def post(self, task: Callable[..., object], *args: Any) -> None:
        """Queue `task`."""
        self._tasks.append((task, args))
        # The lock's holder checks the queue after releasing the lock.
        if not self._lock.locked():
            self._request_drain()

    def try_run(self, task: Callable[..., object], args: tuple[Any, ...] = ()) -> bool:
        """Run `task` on this thread, or return False if another task is running."""
        if not self._lock.acquire(False):
            return False
        try:
            self.run(task, args)
        finally:
            self._lock.release()
            if self._tasks:
                self._request_drain()
        return True

    def start_subscription(self, subscribe: Callable[[Any], object], source: object, dispose: Cancel) -> None:
        """Run `subscribe(source)` as the first task. If it is interrupted, end all that it has started."""
        rollback = self.rollback = Rollback()
        try:
            self.try_run(subscribe, (source,))
            self.rollback = None
        except BaseException:
            for token, (cancel, _) in pending_work.copy().items():
                if cancel == self.shut_down:  # Its owner may be only partly constructed.
                    pending_work.pop(token, None)
            dispose()
            rollback.run()
            self.schedule_drain()  # The interrupt may have cut short an earlier call.
            raise

    def run(self, task: Callable[..., object], args: tuple[Any, ...] = ()) -> None:
        """Run `task` without taking the lock. The caller must be the only thread that can run tasks."""
        self.owner_thread = get_ident()
        try:
            if is_trampoline_idle():  # Nearly always. Forwarding `args` would double the cost of a task.
                self._context.run(task, *args)
            else:
                run_on_idle_trampoline(self._context.run, task, *args)
        except Exception as error:
            run_on_idle_trampoline(self._context.run, self.on_error, error)
        finally:
            self.owner_thread = None

    def fail(self, error: BaseException) -> None:
        """End the subscription with `error`, from any thread."""
        self.call(lambda: self.on_error(error))

    def shut_down(self) -> None:
        self.fail(ShutdownError("The stream's event loop shut down"))

    def register_pending_work(self, *, always: bool = False) -> Cancel:
        """Delay the process's exit until the returned function is called."""
        if not (always or self.is_detached):
            return _do_nothing
        token = object()
        pending_work[token] = self.shut_down, _return_true if always else self.is_required_at_exit

        def release() -> None:
            if self.is_detached:
                # Queued, since the running task may still register the next piece of work.
                self.post(pending_work.pop, token, None)
            else:
                pending_work.pop(token, None)

        return delay_server_shutdown(release) if always else release

    def register_answer(self, release: Cancel = _do_nothing) -> Cancel:
        """Give this subscription a web server's grace period, until the returned function is called."""
        return delay_server_shutdown(release, self.shut_down)

    def drain(self) -> None:
        """Run the queued tasks on this thread, unless another task is running."""
        self._is_drain_scheduled = False
        self.try_run(self._run_queued_tasks)

    def schedule_drain(self) -> None:
        """Arrange for a call of `drain` on this executor's thread."""
        event_loops.defer_wakeup(lambda: thread_pool.run(self._drain_in_worker))

    def _run_queued_tasks(self) -> None:
        started_count = 0
        try:
            for task, args in self._tasks.copy():
                started_count += 1
                task(*args)
        finally:
            del self._tasks[:started_count]

    def _request_drain(self) -> None:
        if not self._is_drain_scheduled:
            self._is_drain_scheduled = True
            self.schedule_drain()

    def _can_run_inline(self) -> bool:
        # A callback may block, which would stall an event loop.
        return get_running_loop() is None

    def _drain_in_worker(self, *_: object) -> None:
        try:
            self.drain()
        except BaseException as error:  # Such as SystemExit, which must end its stream and not the worker.
            self.try_run(self.on_error, (error,))


class LoopExecutor(SerialExecutor):
    """Runs tasks and I/O on the subscriber's event loop."""

    @property
    def is_detached(self) -> bool:
        return self.loop in background_loops

    def create_sibling(self) -> SerialExecutor:
        return LoopExecutor(self._loop)

    def schedule_drain(self) -> None:
        loop = self.loop
        if get_running_loop() is loop:
            loop.call_soon(_DrainCallback(self))
        else:
            with suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(_DrainCallback(self))

    def _can_run_inline(self) -> bool:
        return get_running_loop() is self._loop


class _DrainCallback:
    """A loop that closes drops its callbacks. The executor then drains on the background loop instead."""

    def __init__(self, executor: LoopExecutor) -> None:
        self._executor: LoopExecutor | None = executor

    def __call__(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.drain()

    def __del__(self) -> None:
        if self._executor and not sys.is_finalizing():
            self._executor.schedule_drain()


class CallerExecutor(SerialExecutor):
    """Runs tasks on the thread that is blocked waiting for the stream."""

    def __init__(self) -> None:
        super().__init__(event_loops.get_background_loop())
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_released = False
        self._helpers: dict[SerialExecutor, bool] = {}  # True while a call of `_drain_in_helper` is queued.

    @property
    def is_detached(self) -> bool:
        return self._is_released

    def add_helper(self, helper: SerialExecutor) -> None:
        """Let `helper` run tasks too. The body of the caller's loop may be blocked on its subscription."""
        self._helpers[helper] = False
        if self._tasks:
            self.schedule_drain()

    def remove_helper(self, helper: SerialExecutor) -> None:
        self._helpers.pop(helper, None)

    def run_pending(self) -> None:
        """Wait briefly for tasks, and run them."""
        event_loops.flush_wakeups()
        try:
            # Python handles a Ctrl-C that arrives just as a wait begins only after that wait ends.
            self._wakeups.get(timeout=0.5)
        except Empty:
            return
        self.drain()

    def release(self) -> None:
        """The caller has returned, so the thread pool runs any further tasks."""
        self._is_released, self._is_drain_scheduled = True, False
        if self._tasks:
            self._request_drain()

    def schedule_drain(self) -> None:
        if self._is_released:
            super().schedule_drain()
        else:
            event_loops.defer_wakeup(self._wake_caller)
            if self._helpers:
                self._notify_helpers()

    def _wake_caller(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _notify_helpers(self) -> None:
        for helper, is_queued in self._helpers.copy().items():
            if not is_queued:
                self._helpers[helper] = True
                helper.post(self._drain_in_helper, helper)

    def _drain_in_helper(self, helper: SerialExecutor) -> None:
        if helper in self._helpers:
            self._helpers[helper] = False
        self.drain()
        self._wake_caller()  # A task may have emitted an item for it.

    def _can_run_inline(self) -> bool:
        return self._is_released and super()._can_run_inline()


class SchedulerExecutor(SerialExecutor):
    """Runs tasks on an RxPY scheduler."""

    def __init__(self, scheduler: abc.SchedulerBase) -> None:
        super().__init__()
        self._scheduler = scheduler

    def schedule_drain(self) -> None:
        with suppress(RuntimeError):  # The scheduler's pool or loop has shut down.
            self._scheduler.schedule(self._drain_in_worker)

    def _can_run_inline(self) -> bool:
        return False


class VirtualTimeExecutor(SerialExecutor):
    """Takes its clock and timers from a test's scheduler."""

    def __init__(self, clock: VirtualTimeScheduler) -> None:
        super().__init__()
        self.clock = self._clock = clock

    @property
    def is_detached(self) -> bool:
        return False

    def create_sibling(self) -> SerialExecutor:
        return type(self)(self._clock)

    def get_datetime(self) -> datetime:
        return self._clock.now

    def get_time(self) -> float:
        return self._clock.now.timestamp()

    def call_later(self, seconds: float, task: Callable[[], object]) -> Cancel:
        return self._clock.schedule_relative(seconds, lambda *_: self.call(task)).dispose

    def dispatch(self, task: Callable[[], object]) -> None:
        self.call(task)  # On the thread pool, the task would run outside virtual time.

    def _can_run_inline(self) -> bool:
        return get_running_loop() not in background_loops


def create_executor(scheduler: abc.SchedulerBase | None) -> SerialExecutor:
    """The executor for a `subscribe` that is called now, on this thread."""
    if isinstance(scheduler, VirtualTimeScheduler):
        return VirtualTimeExecutor(scheduler)
    if isinstance(scheduler, AsyncIOScheduler):
        return LoopExecutor(get_scheduler_loop(scheduler))
    if scheduler is None and (loop := get_running_loop()) and not _is_in_notebook_cell():
        return LoopExecutor(loop)
    return SerialExecutor()


def _is_in_notebook_cell() -> bool:
    """A cell runs inside the kernel's loop but is synchronous code, so it may block waiting for a stream."""
    frame = inspect.currentframe() if "ipykernel" in sys.modules else None
    while frame and not frame.f_code.co_flags & inspect.CO_COROUTINE:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(("IPython.", "ipykernel."))
