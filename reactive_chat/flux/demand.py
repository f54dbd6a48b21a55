"""Pause-based backpressure."""

from collections import OrderedDict
from collections.abc import Callable


class Demand:
    """Whether a consumer accepts more items. The consumer sets `paused`, and calls `resume`."""

    __slots__ = ("callbacks", "paused")

    def __init__(self) -> None:
        self.paused = False
        self.callbacks: OrderedDict[Callable[[], object], None] = OrderedDict()

    def has_demand(self, on_resume: Callable[[], object]) -> bool:
        """Return True, or else False and call `on_resume` once when demand returns. Thread-safe."""
        if not self.paused:
            return True
        self.callbacks[on_resume] = None
        self.notify()  # Another thread may have resumed since the check.
        return False

    def resume(self) -> None:
        self.paused = False
        if self.callbacks:
            self.notify()

    def notify(self) -> None:
        """Call the waiting callbacks, for as long as there is demand."""
        while self.callbacks and not self.paused:
            try:
                callback, _ = self.callbacks.popitem(last=False)
            except KeyError:  # Another thread took the last one.
                return
            callback()
