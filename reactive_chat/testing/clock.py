"""Virtual time that advances at the rate of real time while real I/O is pending."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from queue import Empty, SimpleQueue
from threading import Lock, Thread, get_ident
from time import monotonic

from reactive_chat.flux.runtime.executors import Cancel, VirtualTimeExecutor

_POLL_SECONDS = 0.002


class Clock:
    """Tasks run only in `run_until`, on the thread that calls it."""

    def __init__(self) -> None:
        self.now = 0.0
        self.thread_id: int | None = None
        self.ready_tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._timers: list[tuple[float, int, list[Callable[[], object]]]] = []
        self._timer_ids = count()
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Event()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """An event loop dedicated to one stream, so that every task on it belongs to that stream."""
        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                run_loop = partial(asyncio.run, self._closing.wait(), loop_factory=lambda: loop)
                Thread(target=run_loop, name="reactive_chat-verify", daemon=True).start()
            return self._loop

    def call_later(self, seconds: float, task: Callable[[], object]) -> Cancel:
        slot = [task]
        with self._lock:
            heappush(self._timers, (round(self.now + seconds, 9), next(self._timer_ids), slot))
        return slot.clear

    def run_until(self, is_done: Callable[[], object], limit: float, timeout: float) -> bool:
        """Run tasks until `is_done()` or the virtual time `limit`. Return False if `timeout` expires."""
        self.thread_id, deadline = get_ident(), monotonic() + timeout
        try:
            while not is_done():
                if monotonic() > deadline:
                    return False
                if not self._run_step(round(limit, 9)):
                    break
            return True
        finally:
            self.thread_id = None

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._closing.set)

    def is_idle(self) -> bool:
        is_busy = self._loop and asyncio.run_coroutine_threadsafe(_has_stream_tasks(), self._loop).result()
        return not is_busy and self.ready_tasks.empty()

    def _run_step(self, limit: float) -> bool:
        if not self.ready_tasks.empty():
            self.ready_tasks.get()()
            return True
        start_time, is_idle = monotonic(), self.is_idle()
        with self._lock:
            while self._timers and not self._timers[0][2]:
                heappop(self._timers)
            due = self._timers[0][0] if self._timers else inf
            tasks = heappop(self._timers)[2][:] if due <= self.now else []
        if tasks:
            tasks[0]()
        elif self.now >= limit:
            return False
        elif is_idle and min(due, limit) < inf:
            self.now = min(due, limit)
        else:
            task = None
            with suppress(Empty):
                task = self.ready_tasks.get(timeout=_POLL_SECONDS)
            self.now = min(self.now + monotonic() - start_time, due, limit)
            if task:
                task()
        return True


class ClockExecutor(VirtualTimeExecutor):
    _clock: Clock  # type: ignore[assignment]

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._clock.loop

    def get_datetime(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now, UTC)

    def get_time(self) -> float:
        return self._clock.now

    def call_later(self, seconds: float, task: Callable[[], object]) -> Cancel:
        return self._clock.call_later(seconds, lambda: self.call(task))

    def _can_run_inline(self) -> bool:
        return self._clock.thread_id == get_ident()

    def schedule_drain(self) -> None:
        self._clock.ready_tasks.put(self.drain)


async def _has_stream_tasks() -> bool:
    """Whether the loop has a task other than this one and the one that waits for `close`."""
    # A task that has just ended delivers its outcome one iteration later.
    for _ in range(3):
        if len(asyncio.all_tasks()) > 2:
            return True
        await asyncio.sleep(0)
    return False
