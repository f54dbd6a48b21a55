"""A cell output that is redrawn in place, on the thread that runs the cell."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from reactivex.disposable import CompositeDisposable, SerialDisposable

from reactive_chat._internal.extras import import_extra
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler

# Each redraw sends the full response for the browser to parse, so a long one is redrawn less often.
_MIN_REDRAW_SECONDS = 0.1
_CHARACTERS_PER_SECOND = 50_000


class CellOutput:
    def __init__(self, render: Callable[[], str]) -> None:
        self._render = render
        self._ipython = import_extra("IPython", "notebook")
        self._shell = self._ipython.get_ipython()
        self._is_rich = bool(self._shell) and "text/markdown" in self._shell.display_formatter.active_types
        self._handle: Any = None

    def consume_stream(self, items: Flux[None]) -> None:
        """Block until `items` terminates, and redraw after each item at a limited rate."""
        timer, is_scheduled, next_draw_time = SerialDisposable(), False, 0.0

        def redraw(*_: object) -> None:
            nonlocal is_scheduled, next_draw_time
            interval = max(_MIN_REDRAW_SECONDS, self._draw("…") / _CHARACTERS_PER_SECOND)
            is_scheduled, next_draw_time = False, monotonic() + interval

        def subscribe(observer: Any, scheduler: SubscriptionScheduler) -> CompositeDisposable:
            def on_next(_: None) -> None:
                nonlocal is_scheduled
                observer.on_next(None)  # An item counts as delivered only when it reaches the subscriber.
                if not is_scheduled:
                    is_scheduled, delay = True, max(0.0, next_draw_time - monotonic())
                    timer.disposable = scheduler.schedule_relative(delay, redraw)

            upstream = items.subscribe(on_next, observer.on_error, observer.on_completed, scheduler=scheduler)
            return CompositeDisposable(upstream, timer)

        self._draw("…")
        Flux(subscribe).count().run()

    def show_result[T](self, result: T) -> T:
        """Draw the final frame and return `result`. Outside IPython, print `result` instead."""
        if self._is_rich:
            self._draw(repr(result))
            self._suppress_display(result)
        elif not self._shell:
            print(repr(result))
        return result

    def _draw(self, summary: str) -> int:
        if not self._is_rich:
            return 0
        bundle = {"text/markdown": self._render(), "text/plain": summary}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = self._ipython.display.display(bundle, raw=True, display_id=True)
        return len(bundle["text/markdown"])

    def _suppress_display(self, result: object) -> None:
        """Prevent IPython from displaying `result` again if it is the cell's last expression."""
        formatter, events = self._shell.display_formatter.ipython_display_formatter, self._shell.events
        printers = formatter.singleton_printers
        printers[id(result)] = lambda _: None

        def remove_printer(_: object) -> None:
            printers.pop(id(result), None)
            events.unregister("post_run_cell", remove_printer)

        events.register("post_run_cell", remove_printer)
