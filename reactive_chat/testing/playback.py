"""Performs a request from a script, on the executor's timers, so that it works in real and virtual time."""

from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.passthrough_assembler import PassthroughAssembler, report_chunk

ScriptEvent = ChatResponse | float
"""A chunk, or a delay in seconds. A script fails by raising."""


class Playback:
    def __init__(self, exchange: Exchange, events: Iterator[ScriptEvent]) -> None:
        self._exchange, self._events = exchange, events
        self._started_calls: set[tuple[int, str]] = set()
        # Only scripted delays count against the timeouts, so a slow consumer never causes one.
        self._elapsed_seconds = 0.0
        exchange.deadlines.start(lambda: self._elapsed_seconds)
        self._call_later = exchange.sink.downstream.executor.call_later
        exchange.out.billable = True
        # Deferred, since a stream that emits during `subscribe` cannot be disposed yet.
        self._cancel_timer = self._call_later(0, self._play)
        exchange.sink.on_dispose(lambda: self._cancel_timer())

    def _play(self) -> None:
        exchange, sink = self._exchange, self._exchange.sink
        demand = sink.downstream.demand
        while not sink.is_disposed and exchange.is_permitted(self._play) and demand.has_demand(self._play):
            try:
                event = next(self._events, None)
                if isinstance(event, ChatResponse):
                    self._report_chunk(event)
            except Exception as error:
                exchange.out.billable = exchange.out.has_content
                return sink.on_error(error)
            if event is None:
                exchange.finish()
                return sink.on_completed()
            if isinstance(event, ChatResponse):
                exchange.flush()
            elif event > 0:
                return self._delay(event)

    def _report_chunk(self, chunk: ChatResponse) -> None:
        out = self._exchange.out
        if chunk.metadata.raw is not None:
            if self._exchange.prompt.options.raw:
                out.set_raw_event(chunk.metadata.raw)
            chunk = replace(chunk, metadata=replace(chunk.metadata, raw=None))
        if isinstance(out, PassthroughAssembler):
            out.forward_chunk(chunk)
        else:
            report_chunk(chunk, out, self._started_calls)
        self._exchange.deadlines.record_event(out.has_content)

    def _delay(self, seconds: float) -> None:
        deadlines, sink = self._exchange.deadlines, self._exchange.sink
        remaining, name = deadlines.get_next_timeout()
        self._elapsed_seconds += min(seconds, remaining)
        if seconds > remaining:
            self._cancel_timer = self._call_later(
                max(remaining, 0), lambda: sink.on_error(deadlines.build_error(name))
            )
        elif seconds < inf:
            self._cancel_timer = self._call_later(seconds, self._play)
