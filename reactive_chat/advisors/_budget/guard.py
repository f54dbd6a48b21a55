"""Keeps a request's reservation in step with its output, and waits when other requests hold the balance."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from reactive_chat.advisors._budget.config import BudgetConfig
from reactive_chat.advisors._budget.entry import LedgerEntry
from reactive_chat.domain.errors import StoreError
from reactive_chat.domain.meter import Attempt
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.output_guard import OutputGuard
from reactive_chat.execution.passthrough_assembler import PassthroughAssembler
from reactive_chat.flux.runtime.executors import Cancel, SerialExecutor
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.flux.scheduler import SubscriptionScheduler

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.01, 0.5
_STALL_SECONDS = 0.5
# A provider's count for an answer that reached `max_tokens` may be slightly lower.
_MIN_LIMIT_RATIO = 0.9
# The sent requests of each process, because a forked child must not trim its parent's reservations.
_guards: dict[BudgetGuard, int] = {}


def reserve(
    config: BudgetConfig, entry: LedgerEntry, try_reserve: Callable[[], bool]
) -> Coroutine[Any, Any, None] | None:
    """Return None if `try_reserve` succeeded at once, or else a coroutine that repeats it until it does."""
    return None if not config.store.is_blocking and try_reserve() else _poll(config, entry, try_reserve)


async def _poll(config: BudgetConfig, entry: LedgerEntry, try_reserve: Callable[[], bool]) -> None:
    timeout, delay = config.expires_after + entry.lease_seconds, _MIN_POLL_SECONDS
    deadline = time.monotonic() + timeout
    while not await config.store.run_async(try_reserve):
        if time.monotonic() > deadline:
            raise config.build_exceeded_error(f"After {timeout:g} seconds, other requests still reserve")
        # The subscriber of a stalled request may be waiting for this one, as in a nested call.
        for guard, pid in _guards.copy().items():
            if pid == os.getpid() and guard.entry.shares_account(entry) and guard.check_stalled():
                await config.store.run_async(guard.trim)
        await asyncio.sleep(delay * random.random())
        delay = min(delay * 2, _MAX_POLL_SECONDS)


class BudgetGuard(OutputGuard):
    """Follows one admitted request until `close`."""

    def __init__(self, config: BudgetConfig, entry: LedgerEntry) -> None:
        self.entry, self._config = entry, config
        self._out: Assembler | None = None
        self._token_count = self._observed_count = 0
        self._observed_at: float | None = None
        self._is_ping_pending = self._runs_tools = False
        self._cancel_heartbeat: Cancel | None = None
        if config.store.is_blocking:
            self._schedule_heartbeat()

    def start(self, attempt: Attempt, out: Assembler, scheduler: SubscriptionScheduler) -> None:
        self._max_tokens, self._scheduler, self._out = attempt.prompt.options.max_tokens, scheduler, out
        _guards[self] = os.getpid()

    def close(self) -> None:
        _guards.pop(self, None)
        self._out = None
        if self._cancel_heartbeat:
            self._cancel_heartbeat()

    def check_output(self, token_count: int) -> Coroutine[Any, Any, None] | None:
        if token_count <= self.entry.reserved_tokens:
            self._token_count = token_count
            return None
        # The count is an estimate, so the provider's limit takes precedence unless it is evidently ignored.
        limit = self._max_tokens or 0
        self._token_count = count = min(token_count, limit) if token_count <= 2 * limit else token_count
        if count <= self.entry.reserved_tokens:
            return None
        return reserve(self._config, self.entry, partial(self.entry.try_grow, count))

    def check_truncation(self, completion_tokens: int | None) -> None:
        limit = self.entry.balance_limit
        if limit and limit == self._max_tokens and (completion_tokens or limit) >= limit * _MIN_LIMIT_RATIO:
            raise self._config.build_exceeded_error(f"The answer was cut at {limit} tokens by")

    def handle_tool_call(self) -> None:
        """The request of a custom model stays open during its tools, whose requests may need the balance."""
        self._runs_tools = isinstance(self._out, PassthroughAssembler)

    def check_stalled(self) -> bool:
        """Whether its subscriber or tool has blocked the request since a call `_STALL_SECONDS` ago."""
        if not (self._out and self.entry.is_live):
            return False
        now = time.monotonic()
        is_blocked = self._is_ping_pending or self._runs_tools or self._scheduler.demand.paused
        if not is_blocked or self._observed_at is None or self._observed_count != self._token_count:
            self._observed_at, self._observed_count = now, self._token_count
        if not self._is_ping_pending:
            self._is_ping_pending = True
            self._scheduler.executor.post(setattr, self, "_is_ping_pending", False)
        return now - self._observed_at >= _STALL_SECONDS

    def trim(self) -> None:
        reported = (out := self._out) and out.reported_completion_tokens
        self.entry.trim(max(self._token_count, reported or 0))

    def _schedule_heartbeat(self) -> None:
        # Not on the subscriber's executor, which may be blocked.
        send = partial(thread_pool.run, self._send_heartbeat)
        self._cancel_heartbeat = SerialExecutor().call_later(self.entry.lease_seconds / 3, send)

    def _send_heartbeat(self) -> None:
        if not self.entry.is_closed:
            self._schedule_heartbeat()
            with suppress(StoreError):  # The next heartbeat may succeed.
                self.trim() if self.check_stalled() else self.entry.renew_lease(self._token_count)
