"""Qt integration. Other threads only emit a queued signal, which Qt documents as thread-safe."""

import sys
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.gui.delivery import GuiOperator, deliver_on
from reactive_chat.gui.host import Task, WidgetHost, get_host

# Each binding's core module, and its name for a signal.
_BINDINGS = {"PySide6.QtCore": "Signal", "PyQt6.QtCore": "pyqtSignal"}


def on_qt(widget: object) -> GuiOperator:
    """Create an operator that delivers a stream on the Qt GUI thread, for the lifetime of `widget`.

    Args:
        widget: A PySide6 or PyQt6 widget. The subscription is disposed when it is closed or destroyed. For
            any other `QObject`, it is disposed when the object is destroyed or the application quits.

    Returns:
        An operator for `pipe`. All downstream operators and callbacks run on the GUI thread.

    Raises:
        ConfigurationError: `widget` is not a `QObject`, or no `QApplication` exists.
    """
    for name in _BINDINGS:
        if name in sys.modules and isinstance(widget, sys.modules[name].QObject):
            return deliver_on(get_host(widget, partial(_create_host, name)))
    raise ConfigurationError(f"'widget' must be a PySide6 or PyQt6 widget, not a {type(widget).__name__}")


def _create_host(binding: str, widget: Any) -> WidgetHost:
    application = sys.modules[binding].QCoreApplication.instance()
    if application is None:
        raise ConfigurationError("on_qt requires a QApplication instance. Create one first")
    host = WidgetHost(_get_dispatcher(binding, application))
    try:
        widget.destroyed.connect(host.destroy)
    except RuntimeError:  # The C++ object is already deleted.
        host.destroy()
        return host
    application.aboutToQuit.connect(host.close)
    if widget.isWidgetType():
        _get_close_filter(binding)(widget, host)
    return host


@cache
def _get_dispatcher(binding: str, application: object) -> Callable[[Task], None]:
    """All widgets share one dispatcher, so that no thread emits on an object that is being destroyed."""
    core: Any = sys.modules[binding]

    class Dispatcher(core.QObject):  # type: ignore[misc]
        task_posted = getattr(core, _BINDINGS[binding])()

        def run_task(self) -> None:
            # One task per signal: Qt handles input and painting before signals emitted in the meantime.
            tasks.popleft()()

    def post_task(task: Task) -> None:
        tasks.append(task)
        dispatcher.task_posted.emit()

    tasks: deque[Task] = deque()
    dispatcher = Dispatcher()
    dispatcher.task_posted.connect(dispatcher.run_task, core.Qt.ConnectionType.QueuedConnection)
    return post_task


@cache
def _get_close_filter(binding: str) -> Any:
    core: Any = sys.modules[binding]
    event_types = core.QEvent.Type

    class CloseEventFilter(core.QObject):  # type: ignore[misc]
        """Qt has no close signal. Closing sends a close event, which can be ignored, then a hide event."""

        def __init__(self, widget: Any, host: WidgetHost) -> None:
            super().__init__(widget)
            self._host = host
            self._pending_closes = 0
            self._install_on_ancestors()

        def _install_on_ancestors(self) -> None:
            widget = self.parent()
            widget.installEventFilter(self)
            while not widget.isWindow():
                widget = widget.parentWidget()
                widget.installEventFilter(self)
            if widget.inherits("QDialog"):  # Its buttons and Escape send no close event.
                widget.finished.connect(self._on_dialog_finished)

        def eventFilter(self, watched: Any, event: Any) -> bool:
            event_type = event.type()
            if event_type == event_types.ParentChange:
                self._install_on_ancestors()
            elif event_type == event_types.Close and watched.isHidden():
                self._close_if_ancestor(watched)
            elif event_type == event_types.Close:
                # A deferred delete runs after this event is handled, even if a confirmation dialog opens.
                self._pending_closes += 1
                marker = core.QObject(self)
                marker.destroyed.connect(self._on_close_handled)
                marker.deleteLater()
            elif event_type == event_types.Hide and self._pending_closes and not event.spontaneous():
                self._close_if_ancestor(watched)
            return False

        def _on_dialog_finished(self, _result: int) -> None:
            self._close_if_ancestor(self.sender())

        def _close_if_ancestor(self, watched: Any) -> None:
            # A reparented widget, such as a dock, still receives events from its previous window.
            if watched is self.parent() or watched.isAncestorOf(self.parent()):
                self._host.close()

        def _on_close_handled(self) -> None:
            self._pending_closes -= 1

    return CloseEventFilter
