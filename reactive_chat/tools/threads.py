"""Runs a tool's code in a worker thread, or in a task that survives event loop shutdown."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any

from reactive_chat.flux.runtime.thread_pool import thread_pool

# A thread cannot be cancelled. The threads of cancelled calls that had started are appended to this list.
abandoned_threads: ContextVar[list[Future[Any]]] = ContextVar("abandoned_threads")


async def run_in_thread[T](function: Callable[[], T]) -> T:
    def call_function() -> T:
        try:
            return function()
        except StopIteration as error:  # An asyncio future rejects StopIteration, and would never complete.
            raise RuntimeError("The tool raised StopIteration") from error

    future = thread_pool.submit(copy_context().run, call_function)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if not future.cancel():  # Also if it has just finished, since its result was not delivered.
            abandoned_threads.get([]).append(future)
        raise


async def wait_for_threads(threads: list[Future[Any]], timeout: float) -> bool:
    """Return whether all `threads` finished within `timeout` seconds."""
    if futures := [asyncio.wrap_future(thread) for thread in threads if not thread.done()]:
        try:
            await asyncio.wait(futures, timeout=timeout)
        finally:
            for future in futures:
                if not future.cancel():
                    future.exception()  # Mark it as retrieved: the call was already reported as timed out.
    return all(thread.done() for thread in threads)


class _ShutdownShieldedTask(asyncio.Task[Any]):
    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels remaining tasks while the loop is stopped. Timeouts cancel while it runs.
        return self.get_loop().is_running() and super().cancel(msg)


async def run_until_finished[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` in its own task, because timeouts cannot fire in a task that ignores cancellation."""
    result: T = await _ShutdownShieldedTask(coroutine)
    return result
