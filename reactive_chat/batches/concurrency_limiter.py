"""Slows a whole batch down after a rate limit error."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import inf
from threading import Lock, get_ident

from reactivex import abc
from reactivex.disposable import Disposable, SerialDisposable

from reactive_chat.domain.errors import RateLimitError
from reactive_chat.domain.meter import Ending, Status
from reactive_chat.flux import Flux
from reactive_chat.flux.retry import DEFAULT_RETRY_POLICY
from reactive_chat.flux.scheduler import SubscriptionScheduler

MAX_RATE_LIMIT_RETRIES = 100
RATE_LIMIT_TIMEOUT_SECONDS = 600.0


class AdaptiveConcurrencyLimiter:
    """A 429 pauses all requests and halves their concurrency. Each success raises it again."""

    def __init__(self, scheduler: SubscriptionScheduler, on_timeout: Callable[[Exception], None]) -> None:
        self._scheduler, self._on_timeout = scheduler, on_timeout
        self._limit = inf
        # A request that was sent before the latest decrease says nothing about the current limit.
        self._decrease_count = self._consecutive_decreases = 0
        self._decrease_count_by_request: dict[str, int] = {}
        self._waiting: OrderedDict[str, Callable[[Exception | None], None]] = OrderedDict()
        self._timer = SerialDisposable()
        self._paused_until: float | None = None
        self._rate_limited_since: float | None = None
        self.close_error: Exception | None = None

    def acquire(self, request_id: str, acquired_ids: set[str]) -> Flux[None] | None:
        """None if the request may start now, or else a stream that emits when it may.

        The id is added to `acquired_ids` at that moment, and must then be released. Any executor may call.
        """
        executor = self._scheduler.executor
        if executor.owner_thread == get_ident() and self._has_capacity() and not self._waiting:
            self._decrease_count_by_request[request_id] = self._decrease_count
            acquired_ids.add(request_id)
            return None

        def subscribe(observer: abc.ObserverBase[None], scheduler: SubscriptionScheduler) -> Disposable:
            ownership = Lock()  # The grant or the disposal, whichever takes it first, releases the permit.

            def on_granted(error: Exception | None) -> None:
                if error:
                    observer.on_error(error)
                elif ownership.acquire(False):
                    acquired_ids.add(request_id)
                    observer.on_next(None)

            executor.call(self._enqueue, request_id, partial(scheduler.executor.call, on_granted))
            return Disposable(
                lambda: executor.call(self.release, request_id) if ownership.acquire(False) else None
            )

        return Flux(subscribe)

    def release(self, request_id: str, ending: Ending | None = None) -> None:
        if ending and isinstance(ending.error, RateLimitError) and ending.error.retryable:
            self._slow_down(ending.error, self._decrease_count_by_request[request_id] == self._decrease_count)
        elif ending and ending.status is Status.COMPLETED:
            self._limit += 1 / self._limit
            self._rate_limited_since, self._consecutive_decreases = None, 0
        self._waiting.pop(request_id, None)
        self._decrease_count_by_request.pop(request_id, None)
        self._grant_permits()

    def close(self, error: Exception) -> None:
        """Reject every request from now on, including the waiting ones."""
        self.close_error = error
        self.dispose()
        self._grant_permits()

    def dispose(self) -> None:
        self._timer.dispose()
        self._paused_until = inf

    def _enqueue(self, request_id: str, on_granted: Callable[[Exception | None], None]) -> None:
        self._waiting[request_id] = on_granted
        self._grant_permits()

    def _slow_down(self, error: RateLimitError, is_at_current_limit: bool) -> None:
        now = self._scheduler.executor.get_time()
        backoff = DEFAULT_RETRY_POLICY.get_backoff(self._consecutive_decreases)
        until = now + (backoff if error.retry_after is None else error.retry_after)
        if self._rate_limited_since is None:
            self._rate_limited_since = now
        if until - self._rate_limited_since > RATE_LIMIT_TIMEOUT_SECONDS:
            return self._on_timeout(error)
        if error.retry_after:
            # A model does not retry after a longer wait. Its retry waits for the rest in this queue.
            error.retry_after = min(error.retry_after, DEFAULT_RETRY_POLICY.max_retry_after)
        if is_at_current_limit:
            self._decrease_count += 1
            self._consecutive_decreases += 1
            self._limit = max(1, min(self._limit, len(self._decrease_count_by_request)) / 2)
        if self._paused_until is None or until > self._paused_until:
            self._paused_until = until
            self._timer.disposable = self._scheduler.schedule_relative(until - now, self._resume)

    def _resume(self, *_: object) -> None:
        self._paused_until = None
        self._grant_permits()

    def _has_capacity(self) -> bool:
        return self._paused_until is None and len(self._decrease_count_by_request) + 1 <= self._limit

    def _grant_permits(self) -> None:
        while self._waiting and (self.close_error or self._has_capacity()):
            request_id, on_granted = self._waiting.popitem(last=False)
            self._decrease_count_by_request[request_id] = self._decrease_count
            on_granted(self.close_error)
