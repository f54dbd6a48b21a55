"""Tells an operator whether a synchronous source upstream of it has more to emit right now."""

from collections.abc import Callable

from reactive_chat.flux.context import ContextKey
from reactive_chat.flux.runtime.executors import SerialExecutor


class SourceActivity:
    """The sources on `executor` that are emitting, or that continue in a later time slice."""

    def __init__(
        self, executor: SerialExecutor, on_idle: Callable[[], object], on_time_slice: Callable[[], object]
    ) -> None:
        self.active_sources: set[object] = set()
        self._executor, self._on_idle, self._on_time_slice = executor, on_idle, on_time_slice

    def add_source(self, source: object, executor: SerialExecutor) -> None:
        if executor is self._executor:  # On another one, it may block indefinitely.
            self.active_sources.add(source)

    def end_time_slice(self, source: object, will_continue: bool) -> None:
        if source not in self.active_sources:
            return
        if will_continue:
            self._on_time_slice()
        else:
            self.active_sources.remove(source)
            self._on_idle()


SOURCE_ACTIVITIES = ContextKey[tuple[SourceActivity, ...]]("source_activities", ())
