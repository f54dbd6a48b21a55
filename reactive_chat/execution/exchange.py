"""The interface between a run and the code that performs one of its requests."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec

from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.deadlines import Deadlines
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.runtime.event_loops import call_on_loop
from reactive_chat.flux.sink import BufferedSink

# The producer may run this many reads ahead, so that a consumer that keeps up never has to wake it.
_MAX_READS_AHEAD = 4


class Exchange(msgspec.Struct, eq=False):
    """Report deltas to `out`, call `flush` after each read, and `finish` at the end."""

    prompt: Prompt
    out: Assembler
    sink: BufferedSink[ChatResponse]
    deadlines: Deadlines
    workarounds: frozenset[str]
    filter_last_chunks: Callable[[list[ChatResponse]], list[ChatResponse]] | None = None
    is_published: bool = False
    """Whether the event listeners know that a buffered request has content."""
    _reads_ahead: int = 0
    _guard_demand: Demand | None = None
    """Exists once a guard has paused or ended the request."""

    def flush(self) -> bool:
        """Emit the new chunks. If it returns False, the consumer is behind: await `wait_for_demand`."""
        out, sink, has_demand = self.out, self.sink, True
        token_count = -(-out.count_output_tokens() // out.candidates) if out.guards else None
        if self.prompt.options.buffered:
            self._publish_content()
        elif chunks := out.take_chunks():
            self._reads_ahead = self._reads_ahead + 1 if sink.buffered_count else 0
            # The subscriber's callbacks may run inside this call, and must not count toward a timeout.
            self.deadlines.pause()
            sink.emit_all(chunks)
            self.deadlines.resume()
            has_demand = self._reads_ahead < _MAX_READS_AHEAD
        return (token_count is None or self._check_guards(token_count)) and has_demand

    def is_permitted(self, on_resume: Callable[[], object]) -> bool:
        """Whether the guards let the request continue. If not, `on_resume` is called once they do."""
        return self._guard_demand is None or self._guard_demand.has_demand(on_resume)

    def _check_guards(self, token_count: int) -> bool:
        if self.sink.is_closed or (self._guard_demand and self._guard_demand.paused):
            return False
        for guard in self.out.guards:
            try:
                pending = guard.check_output(token_count)
            except Exception as error:
                self._fail(error)
                return False
            if pending:
                self._pause()
                self.sink.on_dispose(self.sink.downstream.spawn(pending, self._resume, self._fail))
                return False
        return True

    def _pause(self) -> None:
        self._guard_demand = self._guard_demand or Demand()
        self._guard_demand.paused = True

    def _resume(self, _: None) -> None:
        if self._guard_demand and not self.sink.is_closed:
            self._guard_demand.resume()

    def _fail(self, error: Exception, *, is_complete: bool = False) -> None:
        if not (self.sink.is_closed or self.out.final_chunks):
            self._pause()
            self.out.freeze_usage(is_complete=is_complete)
            self.flush()
            self.sink.on_error(error)

    def _publish_content(self) -> None:
        """A hedge must know about the content of a buffered request, although no chunk is emitted yet."""
        if not self.is_published and self.out.has_content:
            self.is_published, scheduler = True, self.sink.downstream
            if scheduler.context.get(EVENT_LISTENERS):
                scheduler.executor.call(scheduler.context.publish_event, self.out)

    async def wait_for_demand(self) -> None:
        self.deadlines.pause()
        if self._guard_demand:
            event = asyncio.Event()
            if not self.is_permitted(partial(call_on_loop, asyncio.get_running_loop(), event.set)):
                await event.wait()
        self.sink.pause_until_drained()
        await self.sink.wait_for_demand()
        self.deadlines.resume()

    def finish(self) -> None:
        if self.out.guards and self.out.is_truncated:
            try:
                for guard in self.out.guards:
                    guard.check_truncation(self.out.reported_completion_tokens)
            except Exception as error:
                return self._fail(error, is_complete=True)
        self.out.close()
        chunks = self.out.take_chunks()
        chunks = self.filter_last_chunks(chunks) if self.filter_last_chunks else chunks
        # The terminal chunk needs no demand, so a merge puts nothing between it and the finishing chunk.
        self.sink.emit_all(chunks, is_final=bool(chunks) and chunks[-1].is_terminal)
