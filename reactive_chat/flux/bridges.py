"""The consumers behind `for`, `async for`, `run()` and `await`."""

import asyncio
from collections.abc import AsyncIterator, Generator
from functools import partial
from threading import get_ident
from typing import Any

from reactivex import Observable
from reactivex.disposable import Disposable
from reactivex.internal.exceptions import SequenceContainsNoElementsError

from reactive_chat.flux.context import CANCELLATION_SCOPE
from reactive_chat.flux.runtime import executors
from reactive_chat.flux.runtime.executors import CallerExecutor, LoopExecutor, SerialExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import NO_ITEM, BufferedSink, Envelope

END: Any = object()
_MAX_PREFETCH = 32


class IteratorBuffer[T](BufferedSink[T]):
    """A sink that its consumer drains, by calling `poll`."""

    def __init__(self, source: Observable[T], executor: SerialExecutor) -> None:
        super().__init__(NO_ITEM, SubscriptionScheduler(executor), _MAX_PREFETCH)
        self._waiter: asyncio.Future[None] | None = None
        executor.on_error = self._handle_failure
        if (scope := self.downstream.context.get(CANCELLATION_SCOPE)) is not None:
            if scope.is_disposed:
                raise asyncio.CancelledError
            scope.add(cancellation := Disposable(self._cancel))
            self.on_dispose(partial(scope.remove, cancellation))
        executor.start_subscription(self.subscribe_to, source, self.dispose)

    def _cancel(self) -> None:
        """On any thread. The consumer may be busy, so the source is disposed before the next `poll`."""
        if not self.is_closed:
            self.on_error(asyncio.CancelledError())  # type: ignore[arg-type]
            self._run_dispose_callbacks()

    def poll(self) -> Any:
        """The next item, `NO_ITEM` if none has arrived, or `END`. Raises the stream's error."""
        queue = self._queue
        while not self.is_disposed:
            is_closed = self.is_closed
            if queue:
                entry = queue.popleft()
                if type(entry) is not Envelope or (entry := self._open_envelope(entry)) is not NO_ITEM:
                    return entry
            elif is_closed:
                self.dispose()
                error, self.error = self.error, None
                if error is not None:
                    raise error
            elif not (self.demand.paused and self._resume_source()):
                return NO_ITEM
        return END

    def _resume_source(self) -> bool:
        """Return whether the source has run. Only one that waits for demand needs the executor."""
        self._increase_prefetch()
        demand, executor = self.demand, self.downstream.executor
        demand.paused = False
        if not demand.callbacks:
            return False
        if not (has_run := executor.try_run(demand.notify)):  # A helper is running a task.
            executor.post(demand.notify)
        return has_run

    def create_waiter(self) -> asyncio.Future[None]:
        """A future that is done when `poll` may have a new result."""
        if self._waiter is not None and not self._waiter.done():
            raise RuntimeError("Another task is already waiting for this iterator's next item")
        self._waiter = asyncio.Future()
        return self._waiter

    def dispose(self) -> None:
        if self.is_disposed:
            return
        executor = self.downstream.executor
        executor.on_error = executors.log_unhandled_error
        if not (isinstance(executor, CallerExecutor) and executor.try_run(super().dispose)):
            super().dispose()
        self._discard_queue()
        if self._waiter is not None:
            self._request_drain()

    def _handle_failure(self, error: Any) -> None:
        executors.log_unhandled_error(error) if self.is_closed else self.on_error(error)

    def _request_drain(self) -> None:
        if self.downstream.executor.owner_thread != get_ident():
            self.downstream.executor.call(self._request_drain)
        elif (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)


class _LastItemBuffer[T](IteratorBuffer[T]):
    """Emits only the last item, so it never pauses its source."""

    _last_item = NO_ITEM

    def on_next(self, value: T) -> None:
        if self.receipts:
            self.forward_receipts()
        self._last_item = value

    def poll(self) -> Any:
        if self.is_disposed:
            return END
        if super().poll() is NO_ITEM:
            return NO_ITEM
        if self._last_item is NO_ITEM:
            raise SequenceContainsNoElementsError
        return self._last_item


def iterate[T](source: Observable[T], buffer_class: type[IteratorBuffer[T]] = IteratorBuffer) -> Generator[T]:
    executor, buffer = CallerExecutor(), None
    try:
        buffer = buffer_class(source, executor)
        while (item := buffer.poll()) is not END:
            if item is NO_ITEM:
                executor.run_pending()
            else:
                yield item
    finally:
        if buffer is not None:
            buffer.dispose()
        executor.release()


def block_last[T](source: Observable[T]) -> T:
    item: T
    [item] = iterate(source, _LastItemBuffer)
    return item


async def await_last[T](source: Observable[T]) -> T:
    buffer = _LastItemBuffer(source, LoopExecutor(asyncio.get_running_loop()))
    try:
        while (item := buffer.poll()) is NO_ITEM:
            await buffer.create_waiter()
        return item  # type: ignore[no-any-return]
    finally:
        buffer.dispose()


class AsyncFluxIterator[T](AsyncIterator[T]):
    """Disposes its subscription right after `break`. An async generator would be finalized only later."""

    def __init__(self, source: Observable[T]) -> None:
        self._source: Observable[T] | None = source
        self._buffer: IteratorBuffer[T] | None = None

    async def __anext__(self) -> T:
        buffer = self._buffer or self._subscribe()
        item: T
        while (item := buffer.poll()) is NO_ITEM:
            waiter = buffer.create_waiter()
            try:
                await waiter
            except BaseException:
                buffer.dispose()
                raise
        if item is END:
            raise StopAsyncIteration
        return item

    def _subscribe(self) -> IteratorBuffer[T]:
        if self._source is None:
            raise StopAsyncIteration
        source, self._source = self._source, None
        self._buffer = IteratorBuffer(source, LoopExecutor(asyncio.get_running_loop()))
        return self._buffer

    async def aclose(self) -> None:
        self._source = None
        self.__del__()

    def __del__(self) -> None:
        if self._buffer is not None:
            self._buffer.dispose()
