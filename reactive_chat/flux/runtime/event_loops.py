"""The background event loop, and the tasks and resources that are closed with a loop."""

import asyncio
import selectors
from asyncio import AbstractEventLoop
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from threading import Event, Lock, Thread, get_ident
from time import monotonic
from typing import Any

from reactive_chat._internal.compat.gevent_patches import (
    adapt_loop_to_gevent,
    adapt_to_gevent,
    register_patch_hook,
)
from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.flux.runtime.thread_pool import thread_pool

type _DoneCallback = Callable[[asyncio.Task[Any]], object]
# The function that wakes a thread, and the task that requested it.
type _Wakeup = tuple[Callable[[], object], asyncio.Task[Any] | None]

# A loop that has work polls and wakes other threads only this often, since each poll hands over the GIL.
# The last read of an answer, the end of its task and that task's callback then share one wakeup.
_BUSY_POLL_SECONDS = 0.001

background_loops: list[AbstractEventLoop] = []
_inherited_loops: set[AbstractEventLoop] = set()
_scopes: dict[AbstractEventLoop, LoopScope] = {}
_lock = Lock()


def get_running_loop() -> AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


# For each background loop's thread, the wakeups that wait for that loop to become idle.
_wakeups: dict[int, list[_Wakeup]] = {}


def defer_wakeup(wakeup: Callable[[], object]) -> None:
    """Wake another thread: once the calling background loop is idle, or else immediately."""
    if (wakeups := _wakeups.get(get_ident())) is not None:
        wakeups.append((wakeup, asyncio.current_task()))
    else:
        wakeup()


def flush_wakeups() -> None:
    """Run the deferred wakeups before blocking a background loop."""
    if wakeups := _wakeups.get(get_ident()):
        _run_wakeups(wakeups)


def _run_wakeups(wakeups: list[_Wakeup]) -> None:
    due_wakeups, wakeups[:] = wakeups.copy(), ()
    for wakeup, _ in due_wakeups:
        wakeup()


def _has_unfinished_task(wakeups: list[_Wakeup]) -> bool:
    """A task that emits an item and then awaits `sleep(0)` may block in its next step."""
    return any(task and not task.done() for _, task in wakeups)


def _create_background_loop() -> AbstractEventLoop:
    # Defined on use, because gevent replaces `DefaultSelector`.
    class WakingSelector(selectors.DefaultSelector):
        """Wakes other threads just before the loop waits. Earlier, they would contend with it for the GIL."""

        next_poll_time = 0.0

        def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
            if timeout == 0 and monotonic() < self.next_poll_time and not _has_unfinished_task(wakeups):
                return []
            if wakeups:
                _run_wakeups(wakeups)
            events = super().select(timeout)
            # A greenlet survives a fork, and must not read the parent's sockets.
            if loop in _inherited_loops:
                self.close()
                Event().wait()
            self.next_poll_time = monotonic() + _BUSY_POLL_SECONDS
            return events

    loop = asyncio.SelectorEventLoop(WakingSelector())
    wakeups: list[_Wakeup] = []
    loop.set_default_executor(thread_pool)
    adapt_loop_to_gevent(loop)
    Thread(target=_run_forever, args=[loop, wakeups], name="reactive_chat-io", daemon=True).start()
    return loop


def get_background_loop() -> AbstractEventLoop:
    """The loop that does I/O for other threads. Code on a background loop gets a different one."""
    adapt_to_gevent()
    current = get_running_loop()
    depth = background_loops.index(current) + 1 if current in background_loops else 0
    if depth == len(background_loops):
        with _lock:
            if depth == len(background_loops):
                background_loops.append(_create_background_loop())
    return background_loops[depth]


def _run_forever(loop: AbstractEventLoop, wakeups: list[_Wakeup]) -> None:
    _wakeups[get_ident()] = wakeups
    while True:
        # One async callback's sys.exit() must not stop every other stream.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def call_on_loop(loop: AbstractEventLoop, action: Callable[[], object]) -> None:
    """Run `action` on `loop`, from any thread. Does nothing if the loop is closed."""
    if get_running_loop() is loop:
        action()
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(action)


class _UncancellableTask(asyncio.Task[Any]):
    def cancel(self, msg: Any = None) -> bool:
        return False


class LoopScope:
    """Owns one loop's tasks and resources, and closes them when that loop shuts down."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._tasks: dict[asyncio.Task[Any], _DoneCallback] = {}
        self._resources: dict[object, tuple[Any, Callable[[Any], Awaitable[object]] | None]] = {}
        # A started async generator is the only shutdown hook that asyncio offers.
        self._finalizer = self._wait_for_shutdown()
        with suppress(StopIteration):
            self._finalizer.asend(None).send(None)

    @staticmethod
    def get_current() -> LoopScope:
        loop = asyncio.get_running_loop()
        if loop not in _scopes:
            for closed in [other for other in list(_scopes) if other.is_closed()]:
                _scopes[closed].close_now()
            _scopes[loop] = LoopScope(loop)
        return _scopes[loop]

    def get_resource[T](
        self, key: object, factory: Callable[[], T], close: Callable[[T], Awaitable[object]] | None = None
    ) -> T:
        if key not in self._resources:
            self._resources[key] = factory(), close
        resource: T = self._resources[key][0]
        return resource

    def create_task[T](
        self, coroutine: Coroutine[Any, Any, T], context: Context, on_done: _DoneCallback, must_finish: bool
    ) -> asyncio.Task[T]:
        task_class = _UncancellableTask if must_finish else asyncio.Task
        task = task_class(coroutine, loop=self._loop, context=context)
        self._tasks[task] = on_done
        task.add_done_callback(self._on_task_done, context=context)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task)(task)

    async def _wait_for_shutdown(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            while self._tasks and not self._loop.is_closed():
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(list(self._tasks))
            _scopes.pop(self._loop, None)
            for resource, close in self._resources.values():
                if close:
                    await close(resource)

    def close_now(self) -> None:
        """Close the scope of a loop that will not shut down itself: a background or an abandoned one."""

        async def close() -> None:
            await self._finalizer.aclose()

        with suppress(RuntimeError, TimeoutError, StopIteration):
            if self._loop.is_closed():
                close().send(None)
            elif self._loop in background_loops:
                asyncio.run_coroutine_threadsafe(close(), self._loop).result(timeout=5)
            elif not self._loop.is_running():
                self._loop.run_until_complete(close())


def close_all_scopes() -> None:
    for scope in list(_scopes.values()):
        scope.close_now()


def _reset_background_loops() -> None:
    global _lock
    background_loops.clear()
    _wakeups.clear()
    _lock = Lock()


def _reset_after_fork() -> None:
    if background_loops or _scopes:
        import ctypes

        # The inherited sockets and selectors are shared with the parent, which hangs if they are
        # closed here. An extra reference keeps even the interpreter's exit from doing so.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([*background_loops, *_scopes.values()]))
    _inherited_loops.update(background_loops)
    _scopes.clear()
    _reset_background_loops()


register_fork_hooks(after_in_child=_reset_after_fork)
register_patch_hook(_reset_background_loops)
