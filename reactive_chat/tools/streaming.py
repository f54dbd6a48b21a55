"""Reads the generator or Observable that a tool returns, and reduces its items to the tool's result."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from contextvars import copy_context
from inspect import isawaitable
from threading import Lock
from typing import Any

from reactivex import Observable

from reactive_chat.domain.reset import build_reset_error
from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.tool_events import ToolProgress
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.operators._reduce import StreamReducer
from reactive_chat.tools.channel import ToolChannel
from reactive_chat.tools.threads import abandoned_threads, run_in_thread

type ToolStream = Observable[Any] | Generator[Any] | AsyncGenerator[Any]

STREAM_TYPES = Observable, Generator, AsyncGenerator


async def await_result(result: Any) -> Any:
    """A `Flux` is awaitable too, but that would give only its last item."""
    return await result if isawaitable(result) and not isinstance(result, Observable) else result


async def read_stream(stream: ToolStream, channel: ToolChannel | None) -> object:
    """Emit each item to `channel`, and return the stream's value. Cancellation closes `stream`."""
    reader = _StreamReader(channel)
    if not isinstance(stream, Generator):
        await reader.read_async(stream)
    elif (returned := await reader.read_in_threads(stream)) is not None:
        return returned
    value = reader.reducer.build()
    return value.text if isinstance(value, ChatResponse) else value


class _StreamReader:
    def __init__(self, channel: ToolChannel | None) -> None:
        self.reducer, self._channel, self._has_emitted_text = StreamReducer(), channel, False

    async def read_async(self, stream: Observable[Any] | AsyncGenerator[Any]) -> None:
        source: Any = aiter(self.reducer.track(stream)) if isinstance(stream, Observable) else stream
        async with aclosing(source) as items:
            async for item in items:
                self._handle_item(item)
                if self._channel:
                    await self._channel.wait_for_demand()

    async def read_in_threads(self, generator: Generator[Any, None, object]) -> object:
        """Return what `generator` returns. It holds a worker thread only while there is demand."""
        variables, lock, channel = copy_context(), Lock(), self._channel
        returned, is_closed = list[object](), False

        def read_while_demanded() -> object:
            with lock:
                while not is_closed:
                    try:
                        item = variables.run(next, generator)
                    except StopIteration as stop:
                        returned.append(stop.value)
                        break
                    if not is_closed:
                        self._handle_item(item)
                    if channel and not channel.has_demand:
                        break
            return generator  # A checkpoint stores an abandoned thread's result, unless that is a stream.

        def close_generator() -> None:
            with lock:  # An abandoned step may still be running.
                variables.run(generator.close)

        try:
            while await run_in_thread(read_while_demanded) and not returned:
                if channel:
                    await channel.wait_for_demand()
        except BaseException:
            is_closed = True
            if lock.locked() or getattr(generator, "gi_suspended", True):
                abandoned_threads.get([]).append(thread_pool.submit(close_generator))
            raise
        return returned[0]

    def _handle_item(self, item: Any) -> None:
        if not isinstance(item, ToolProgress):
            self.reducer.add(item)
        if (channel := self._channel) is None:
            return
        if self._has_emitted_text and getattr(item, "is_reset", None) is True:
            raise build_reset_error(item)
        channel.emit_item(item)
        if channel.is_answer_streamed and (text := self.reducer.take_text()):
            self._has_emitted_text = True
            channel.emit(text)
