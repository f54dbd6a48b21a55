"""Carries the items of one running tool call to its round."""

import asyncio
from contextvars import ContextVar, copy_context
from time import perf_counter

from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_events import ToolEvent, ToolProgress
from reactive_chat.flux.sink import BufferedSink

# Exit waits for a `must_finish` tool, which therefore cannot wait forever for an abandoned iterator.
MAX_MUST_FINISH_PAUSE = 5.0
_YIELD_SECONDS = 0.001


class ToolChannel:
    """`sink` gets each event, and each text delta as a str."""

    def __init__(self, call: ToolCall, sink: BufferedSink[ToolEvent | str], must_finish: bool) -> None:
        self._call, self._sink, self._must_finish = call, sink, must_finish
        self._variables = copy_context()
        self.is_answer_streamed = self._ignores_demand = False
        self._yield_time = 0.0
        self.deadline = asyncio.Timeout(None)
        self.event_logs: list[list[ToolEvent]] = []
        """One for each step that a checkpoint stores."""

    def emit_item(self, item: object) -> None:
        is_progress = isinstance(item, ToolProgress)
        data = item.data if isinstance(item, ToolProgress) else item
        self.emit(ToolEvent(self._call.id, self._call.name, data, is_progress))

    def emit(self, output: ToolEvent | str) -> None:
        """Thread-safe. The subscriber's callbacks may run inline, and must not inherit from the tool."""
        if isinstance(output, ToolEvent):
            for log in self.event_logs:
                log.append(output.to_serializable())
        self._variables.copy().run(self._sink.on_next, output)

    @property
    def has_demand(self) -> bool:
        return self._ignores_demand or self._sink.has_demand

    async def wait_for_demand(self) -> None:
        """The wait extends `deadline`, so that a slow subscriber cannot cause a timeout."""
        if self.has_demand:
            if perf_counter() > self._yield_time:  # A tool that never awaits must not starve its loop.
                await asyncio.sleep(0)
                self._yield_time = perf_counter() + _YIELD_SECONDS
            return None
        deadline, loop = self.deadline, asyncio.get_running_loop()
        expiry, start_time = None if deadline.expired() else deadline.when(), loop.time()
        if expiry is not None:
            deadline.reschedule(None)
        try:
            async with asyncio.timeout(MAX_MUST_FINISH_PAUSE if self._must_finish else None):
                await self._sink.wait_for_demand()
        except asyncio.CancelledError, TimeoutError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if not self._must_finish:
                await asyncio.Future()  # The sink is disposed, so the call's cancellation is due.
            self._ignores_demand = True
        return None if expiry is None else deadline.reschedule(expiry + loop.time() - start_time)


active_channel: ContextVar[ToolChannel] = ContextVar("active_channel")
"""The channel of the call that an interceptor is asked for."""
