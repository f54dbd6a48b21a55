"""A queue that grants permits within per-minute limits and a concurrency limit."""

from collections import OrderedDict
from collections.abc import Callable
from math import inf
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.flux.runtime.executors import Cancel, SerialExecutor

WINDOW_SECONDS = 60.0
_limiters: WeakValueDictionary[str, Limiter] = WeakValueDictionary()
_unpickled: dict[str, Limiter] = {}


class PermitRequest(msgspec.Struct, frozen=True, eq=False):
    """`clock` is the executor that supplies the time and the timers."""

    tokens: int
    clock: SerialExecutor
    on_granted: Callable[[], object]
    key: object = msgspec.field(default_factory=object)


class _SlidingWindow:
    """The amounts that were recorded in the last minute, oldest first."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._entries: OrderedDict[object, tuple[float, int]] = OrderedDict()
        self._total = 0

    def add(self, key: object, amount: int, now: float) -> None:
        if self._limit and amount > 0:
            self._entries[key] = now + WINDOW_SECONDS, amount
            self._total += amount

    def reduce(self, key: object, amount: int) -> None:
        if key in self._entries:
            expiry_time, recorded = self._entries[key]
            self._entries[key] = expiry_time, min(amount, recorded)
            self._total -= max(recorded - amount, 0)

    def get_ready_time(self, amount: int, now: float) -> float:
        """`now` if `amount` fits, else the time to check again. An oversized amount needs an empty window."""
        while self._limit and self._entries:
            expiry_time, recorded = next(iter(self._entries.values()))
            if expiry_time > now:
                return expiry_time if self._total and self._total + amount > self._limit else now
            self._entries.popitem(last=False)
            self._total -= recorded
        return now


class Limiter:
    """A FIFO queue with a sliding window, shared by all threads and loops."""

    def __init__(self, name: str, rpm: int | None, tpm: int | None, concurrency: int | None) -> None:
        self._settings = name, rpm, tpm, concurrency
        self._requests, self._tokens = _SlidingWindow(rpm), _SlidingWindow(tpm)
        self._concurrency = concurrency or inf
        self._paused_until = -inf
        self._reset_queue()
        _limiters[name] = self

    def _reset_queue(self) -> None:
        self._lock = RLock()
        self._queue: OrderedDict[PermitRequest, None] = OrderedDict()
        self._running: set[PermitRequest] = set()
        self._timer_deadline: float | None = None
        self._cancel_timer: Cancel | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_limiter, self._settings

    def acquire(self, permit: PermitRequest) -> bool:
        """True if granted now. Otherwise `on_granted` is called later, and must not block."""
        with self._lock:
            self._queue[permit] = None
        return self._grant_permits(permit)

    def release(self, permit: PermitRequest, tokens: int | None, pause_seconds: float | None = None) -> None:
        """`tokens` is the actual usage, or None if nothing was sent. `pause_seconds` delays every request."""
        with self._lock:
            now = permit.clock.get_time()
            self._queue.pop(permit, None)
            self._running.discard(permit)
            self._tokens.reduce(permit.key, tokens or 0)
            if tokens is None:
                self._requests.reduce(permit.key, 0)
            else:
                # The excess counts from now: a long request's own entry may have expired.
                self._tokens.add(object(), tokens - permit.tokens, now)
            if pause_seconds:
                self._paused_until = max(self._paused_until, now + pause_seconds)
        self._grant_permits()

    def _grant_permits(self, new_permit: PermitRequest | None = None) -> bool:
        granted = []
        with self._lock:
            while self._queue and len(self._running) < self._concurrency:
                permit = next(iter(self._queue))
                now = permit.clock.get_time()
                request_time = self._requests.get_ready_time(1, now)
                token_time = self._tokens.get_ready_time(permit.tokens, now)
                if (ready_time := max(self._paused_until, request_time, token_time)) > now:
                    self._start_timer(ready_time, permit.clock)
                    break
                self._queue.pop(permit, None)
                self._running.add(permit)
                # Keyed by `key`, since an entry outlives its request and must not reference the subscriber.
                self._requests.add(permit.key, 1, now)
                self._tokens.add(permit.key, permit.tokens, now)
                granted.append(permit)
            else:
                self._stop_timer()
        for permit in granted:
            if permit is not new_permit:
                permit.on_granted()
        return new_permit in granted

    def _start_timer(self, deadline: float, clock: SerialExecutor) -> None:
        def on_timer() -> None:
            with self._lock:
                self._stop_timer()
            self._grant_permits()

        if deadline != self._timer_deadline:
            self._stop_timer()
            self._timer_deadline = deadline
            self._cancel_timer = clock.call_later(max(deadline - clock.get_time(), 1e-3), on_timer)

    def _stop_timer(self) -> None:
        if self._cancel_timer:
            self._cancel_timer()
        self._timer_deadline = self._cancel_timer = None


def _get_limiter(name: str, *limits: Any) -> Limiter:
    """All unpickled copies in a process share one limiter, which persists between a worker's tasks."""
    return _limiters.get(name) or _unpickled.setdefault(name, Limiter(name, *limits))


def _reset_after_fork() -> None:
    """The parent's requests never end in a forked child, and its timers never fire."""
    for limiter in list(_limiters.values()):
        limiter._reset_queue()


register_fork_hooks(after_in_child=_reset_after_fork)
