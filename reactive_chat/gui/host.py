"""Runs subscriptions on a widget's thread, and disposes them with the widget."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from reactive_chat._internal.compat.stdlib import register_early_exit_hook
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux.runtime.executors import LoopExecutor, SerialExecutor, ShutdownError
from reactive_chat.flux.scheduler import SubscriptionScheduler

# How long streams may keep the toolkit from drawing and reading input: half a frame.
SLICE_SECONDS = 0.008

type Task = Callable[[], None]

_hosts: WeakSet[WidgetHost] = WeakSet()


class WidgetHost:
    """`post_task` may be called from any thread, and makes the toolkit call its argument soon."""

    def __init__(self, post_task: Callable[[Task], None]) -> None:
        self.is_destroyed = False
        self.post_task = post_task
        self._schedulers: WeakSet[SubscriptionScheduler] = WeakSet()
        self._lock = threading.RLock()
        _hosts.add(self)

    def try_attach(self, scheduler: SubscriptionScheduler) -> bool:
        """Move a subscription, including its timers, to the GUI thread. False if the widget is destroyed."""
        executor = scheduler.executor
        # An asyncio loop on this thread, such as qasync's, needs no move.
        is_on_gui_thread = executor.is_gui_thread or (type(executor) is LoopExecutor and _is_gui_thread())
        if not is_on_gui_thread and type(executor) is not SerialExecutor:
            raise ConfigurationError(
                "A stream for a widget needs subscribe(), from plain code. "
                "It cannot be iterated, waited for, or run on another thread's event loop"
            )
        with self._lock:
            if self.is_destroyed:
                return False
            self._schedulers.add(scheduler)
            if not is_on_gui_thread:
                # In place, since the operators downstream hold this executor and may have set timers on it.
                executor.host, executor.__class__ = self, _GuiExecutor  # type: ignore[attr-defined]
        return True

    def close(self, *_: object) -> None:
        """Dispose every subscription. A window that is shown again may start new ones."""
        with self._lock:
            executors = [scheduler.executor for scheduler in self._schedulers]
            self._schedulers.clear()
        for executor in executors:
            executor.on_error(ShutdownError("The window closed"))
            executor.drain()
            if isinstance(executor, _GuiExecutor):
                # Clean-up that ends later, such as an async `on_end`, cannot rely on the toolkit's loop.
                executor.__class__ = SerialExecutor  # type: ignore[assignment]
                executor.schedule_drain()

    def destroy(self, *_: object) -> None:
        self.is_destroyed = True
        self.close()


class _GuiExecutor(SerialExecutor):
    is_gui_thread = True
    host: WidgetHost

    def run(self, task: Callable[..., object], args: tuple[Any, ...] = ()) -> None:
        if _is_gui_thread():
            super().run(task, args)
        elif task != self._run_queued_tasks:  # A worker took this task before the move.
            self._tasks.insert(0, (task, args))

    def _can_run_inline(self) -> bool:
        return _is_gui_thread()

    def schedule_drain(self) -> None:
        self.host.post_task(self.drain)


def get_host(widget: Any, create_host: Callable[[Any], WidgetHost]) -> WidgetHost:
    """The widget's host. Only its creation calls the toolkit, so any thread may look it up."""
    host: WidgetHost | None = vars(widget).get("_reactive_chat_host")
    if host is None:
        if not _is_gui_thread():
            raise ConfigurationError(
                "The first on_qt or on_tk for a widget must be called on the main thread. "
                "Create the operator there; any thread may then use it"
            )
        host = widget._reactive_chat_host = create_host(widget)
    return host


def _is_gui_thread() -> bool:
    # The only thread on which macOS lets either toolkit run.
    return threading.get_ident() == threading.main_thread().ident


def _destroy_all() -> None:
    for host in list(_hosts):
        host.destroy()


# Runs before exit starts to wait for requests in flight: with no event loop, these would never end.
register_early_exit_hook(_destroy_all)
