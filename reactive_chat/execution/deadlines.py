"""A request's timeouts, enforced by one timer that is not rescheduled on each read."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from reactive_chat.domain.errors import ChatTimeoutError
from reactive_chat.domain.options import Timeouts

# After a stall, the event loop runs timers before it reads pending data, so expiry is checked twice.
_RECHECK_SECONDS = 0.01


class Deadlines:
    """A context manager that raises `ChatTimeoutError` when a timeout expires. Its clock can be paused."""

    def __init__(self, timeouts: Timeouts, seconds_used: float) -> None:
        self.timeouts = timeouts
        self._prior_seconds = seconds_used
        self.start(monotonic)
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._paused_at: float | None = None
        self._last_event: float | None = None
        self.expired: str | None = None

    def start(self, clock: Callable[[], float]) -> None:
        """Restart the count. A caller with its own clock polls `get_next_timeout` instead of using `with`."""
        self._clock, self._start_time = clock, clock()

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self.start(monotonic)
        self._check_deadlines()

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        task, self._task, self._timer = self._task, None, None
        if self.expired and task and task.uncancel() == 0 and error_type is asyncio.CancelledError:
            raise self.build_error(self.expired) from None

    def build_error(self, name: str) -> ChatTimeoutError:
        message = f"The {name} timeout of {getattr(self.timeouts, name):g} s expired"
        return ChatTimeoutError(message, retryable=name != "total")

    def record_event(self, has_content: bool) -> None:
        """Record the arrival of an event other than a keep-alive."""
        if has_content or self.timeouts.first_content is None:
            is_first = self._last_event is None
            self._last_event = self._prior_seconds + (self._clock() - self._start_time)
            if is_first and self.timeouts.first_content is not None:
                self._check_deadlines()

    def pause(self) -> None:
        self._paused_at = self._clock()

    def resume(self) -> None:
        self._start_time += self._clock() - (self._paused_at or 0)
        self._paused_at = None

    def get_elapsed(self) -> float:
        """Return the seconds since the first attempt, excluding pauses."""
        return self._prior_seconds + ((self._paused_at or self._clock()) - self._start_time)

    def get_next_timeout(self) -> tuple[float, str]:
        """Return the seconds until the next timeout expires, and its name."""
        timeouts, last_event = self.timeouts, self._last_event
        if last_event is None and timeouts.first_content is not None:
            next_event = self._prior_seconds + timeouts.first_content, "first_content"
        else:
            next_event = (last_event or self._prior_seconds) + (timeouts.idle or inf), "idle"
        deadline, name = min(next_event, (timeouts.total or inf, "total"))
        return deadline - self.get_elapsed(), name

    def _check_deadlines(self, is_recheck: bool = False) -> None:
        remaining, name = self.get_next_timeout()
        if self._timer:
            self._timer.cancel()
        if self._task is None or remaining == inf:
            return
        if remaining <= 0 and is_recheck and self._paused_at is None:
            self.expired = name
            self._task.cancel()
        else:
            delay = max(remaining, _RECHECK_SECONDS)
            self._timer = self._task.get_loop().call_later(delay, self._check_deadlines, remaining <= 0)
