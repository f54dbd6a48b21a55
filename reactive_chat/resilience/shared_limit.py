"""Rate and concurrency limits that processes share through Redis."""

import asyncio
import os
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from random import uniform
from threading import Lock, Thread
from time import monotonic, sleep

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.ids import generate_id
from reactive_chat._internal.redis_client import create_redis_client, translate_redis_errors
from reactive_chat.domain.errors import StoreError
from reactive_chat.flux.runtime.event_loops import call_on_loop
from reactive_chat.flux.runtime.executors import SerialExecutor
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.resilience.limiter import WINDOW_SECONDS, Limiter, PermitRequest

LEASE_SECONDS = 30.0
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.2
_WINDOW = int(WINDOW_SECONDS)
_NO_LIMIT = 2**53

# All times are the server's, so clock skew between clients has no effect.
_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"
_LEASE_SCRIPT = f"""{_NOW}
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
if ARGV[2] == '0' then return 1 end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[3])
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_RENEW_SCRIPT = f"""{_NOW}
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], ARGV[i]) end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""
_PAUSE_SCRIPT = (
    "if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], 1, 'PX', ARGV[1]) end"
)


class Lease(msgspec.Struct, frozen=True):
    """The tokens that one request has reserved, and the time of the reservation."""

    id: str
    tokens: int
    start_time: float


class SharedLimit:
    """The requests of a process wait in a FIFO queue, and only its head polls Redis."""

    def __init__(self, url: str, key: str, rpm: int | None, tpm: int | None, concurrency: int | None) -> None:
        self._rpm, self._tpm, self._concurrency = rpm, tpm, concurrency
        self._leases_key, self._pause_key = f"{key}:leases", f"{key}:hold"
        self._redis = create_redis_client(url)
        self._windows = import_extra("limits.storage", "redis").RedisStorage(
            "redis://", connection_pool=self._redis.connection_pool, key_prefix=key
        )
        self._queue = Limiter(generate_id("queue"), None, None, 1)
        self._failure: StoreError | None = None
        self._lock = Lock()
        self._leases: set[str] = set()
        self._is_renewing = False

    async def acquire(self, tokens: int) -> Lease:
        loop, is_first, old_failure = asyncio.get_running_loop(), asyncio.Event(), self._failure
        permit = PermitRequest(0, SerialExecutor(), lambda: call_on_loop(loop, is_first.set))
        try:
            if not self._queue.acquire(permit):
                await is_first.wait()
            if self._failure is not old_failure:  # Fail fast, instead of one timeout per queued request.
                raise StoreError(str(self._failure))
            interval = _FIRST_POLL_SECONDS
            while (lease := await self._try_acquire(tokens)) is None:
                await asyncio.sleep(interval * uniform(0.5, 1))
                interval = min(interval * 1.5, _MAX_POLL_SECONDS)
            return lease
        finally:
            self._queue.release(permit, None)

    async def release(self, lease: Lease, tokens: int, pause_seconds: float) -> None:
        future = thread_pool.submit(self._settle, lease, tokens, pause_seconds)
        await asyncio.shield(asyncio.wrap_future(future))

    async def _try_acquire(self, tokens: int) -> Lease | None:
        def release_unused(done: Future[Lease | None]) -> None:
            if not done.exception() and (lease := done.result()):
                thread_pool.submit(self._settle, lease, None)

        future = thread_pool.submit(self._reserve, tokens)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            future.add_done_callback(release_unused)
            raise
        except StoreError as error:
            self._failure = error
            raise

    def _reserve(self, tokens: int) -> Lease | None:
        """Reserve against all limits or none. A request larger than the limit needs an empty window."""
        lease_id, tokens = generate_id("lease"), min(tokens, self._tpm or 0)
        keys, try_add = (self._leases_key, self._pause_key), self._windows.acquire_sliding_window_entry
        with translate_redis_errors():
            arguments = _to_milliseconds(LEASE_SECONDS), self._concurrency or 0, lease_id
            if not self._redis.eval(_LEASE_SCRIPT, 2, *keys, *arguments):
                return None
            if not self._rpm or try_add("requests", self._rpm, _WINDOW, 1):
                start_time = monotonic()
                if not self._tpm or try_add("tokens", self._tpm, _WINDOW, tokens):
                    self._start_renewing(lease_id)
                    return Lease(lease_id, tokens, start_time)
                if self._rpm:
                    self._adjust_count("requests", -1, start_time)
            self._redis.zrem(self._leases_key, lease_id)
        return None

    def _settle(self, lease: Lease, tokens: int | None, pause_seconds: float = 0) -> None:
        """`tokens` is None if nothing was sent."""
        with self._lock:
            self._leases.discard(lease.id)
        with translate_redis_errors():
            if pause_seconds > 0:
                self._redis.eval(_PAUSE_SCRIPT, 1, self._pause_key, _to_milliseconds(pause_seconds))
            if self._tpm:
                self._adjust_count("tokens", (tokens or 0) - lease.tokens, lease.start_time)
            if self._rpm and tokens is None:
                self._adjust_count("requests", -1, lease.start_time)
            if self._concurrency:
                self._redis.zrem(self._leases_key, lease.id)

    def _adjust_count(self, window: str, amount: int, start_time: float) -> None:
        if amount < 0:
            # An earlier window's count decays by itself, so a refund in this one would subtract it twice.
            *_, count, expires_in = self._windows.get_sliding_window(window, _WINDOW)
            is_current = monotonic() - start_time < 2 * _WINDOW - expires_in + 1
            amount = max(amount, -count) if is_current else 0
        if amount:
            self._windows.acquire_sliding_window_entry(window, _NO_LIMIT, _WINDOW, amount)

    def _start_renewing(self, lease_id: str) -> None:
        if self._concurrency:
            with self._lock:
                self._leases.add(lease_id)
                was_renewing, self._is_renewing = self._is_renewing, True
            if not was_renewing:  # Outside the lock, since under gevent `start` switches to another greenlet.
                Thread(target=self._renew_leases, name="reactive_chat-leases", daemon=True).start()

    def _renew_leases(self) -> None:
        """Runs on a dedicated thread, so that a busy event loop does not let the leases expire."""
        while True:
            sleep(LEASE_SECONDS / 4)
            with self._lock:
                leases = list(self._leases)
                if not leases:
                    self._is_renewing = False
                    return
            with suppress(StoreError), translate_redis_errors():
                self._redis.eval(_RENEW_SCRIPT, 1, self._leases_key, _to_milliseconds(LEASE_SECONDS), *leases)


type Settings = tuple[str, str, int | None, int | None, int | None]


def get_shared_limit(settings: Settings) -> SharedLimit:
    """All copies of a model in one process share one queue and one connection pool."""
    return _get_process_limit(os.getpid(), settings)


@cache
def _get_process_limit(pid: int, settings: Settings) -> SharedLimit:
    return SharedLimit(*settings)


def _to_milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)
