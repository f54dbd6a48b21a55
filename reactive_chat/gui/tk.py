"""Tk integration. The GUI thread polls, since calls from other threads block, or fail outside `mainloop`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.gui.delivery import GuiOperator, deliver_on
from reactive_chat.gui.host import SLICE_SECONDS, Task, WidgetHost, get_host

if TYPE_CHECKING:
    from tkinter import Misc

_MAX_POLL_INTERVAL_MS = 32

# Never cleared: Tcl aborts the process if a worker thread deallocates an interpreter.
_pollers: dict[object, _Poller] = {}


def on_tk(widget: Misc) -> GuiOperator:
    """Create an operator that delivers a stream on the Tk GUI thread, for the lifetime of `widget`.

    Args:
        widget: A tkinter widget. The subscription is disposed when it is destroyed.

    Returns:
        An operator for `pipe`. All downstream operators and callbacks run on the GUI thread.

    Raises:
        ConfigurationError: `widget` is not a tkinter widget.
    """
    if not hasattr(widget, "winfo_exists"):
        raise ConfigurationError(f"'widget' must be a tkinter widget, not a {type(widget).__name__}")
    return deliver_on(get_host(widget, _create_host))


def _create_host(widget: Misc) -> WidgetHost:
    from tkinter import TclError

    interpreter = widget.tk
    try:
        if interpreter not in _pollers:
            _pollers[interpreter] = _Poller(widget.nametowidget("."))
        host = WidgetHost(_pollers[interpreter].tasks.append)
        _add_destroy_callback(widget, host.destroy)
    except TclError:  # The widget is already destroyed.
        host = WidgetHost(lambda _: None)
        host.destroy()
    return host


def _add_destroy_callback(widget: Misc, callback: Callable[..., None]) -> None:
    # Unlike a <Destroy> binding, a trace cannot be replaced by the application's own.
    widget.tk.call("trace", "add", "command", str(widget), "delete", widget.register(callback))


class _Poller:
    """Runs the queued tasks of all widgets of one Tcl interpreter."""

    def __init__(self, root: Misc) -> None:
        self.tasks: deque[Task] = deque()
        self._tcl, self._timer, self._is_stopped = root.tk, "", False
        _add_destroy_callback(root, self._stop)
        self._command = root.register(self._poll)
        self._schedule_poll(1)

    def _stop(self, *_: object) -> None:
        self._is_stopped = True
        self._tcl.call("after", "cancel", self._timer)
        self.tasks.clear()

    def _schedule_poll(self, interval_ms: int) -> None:
        if not self._is_stopped:
            self._interval_ms = interval_ms
            self._tcl.call("after", "cancel", self._timer)
            self._timer = self._tcl.call("after", interval_ms, self._command)

    def _poll(self) -> None:
        # Schedule first, so that other streams continue while a callback shows a modal dialog.
        self._schedule_poll(min(2 * self._interval_ms, _MAX_POLL_INTERVAL_MS))
        deadline = perf_counter() + SLICE_SECONDS
        while self.tasks and perf_counter() < deadline:
            self.tasks.popleft()()
            # Not 0, because Tk redraws only when no timer is due.
            self._schedule_poll(1)
