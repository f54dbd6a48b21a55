"""The meter that reserves a budget's amount before each request, and settles it afterwards."""

import asyncio
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from reactive_chat.advisors._budget.config import BudgetConfig
from reactive_chat.advisors._budget.entry import LedgerEntry
from reactive_chat.advisors._budget.guard import BudgetGuard, reserve
from reactive_chat.advisors._budget.plan import build_rates, plan_output
from reactive_chat.advisors._budget.units import build_counts, to_units
from reactive_chat.domain.errors import StoreError
from reactive_chat.domain.estimate import estimate_messages
from reactive_chat.domain.meter import Attempt, Ending, Status
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.metering import GuardingMeter, is_meter_rejection
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.stores.ledger.records import ReservationRequest


class BudgetMeter(GuardingMeter):
    """Meters the requests of one run. Each settles in the period in which it was reserved."""

    def __init__(self, config: BudgetConfig, key: str) -> None:
        self.config, self._key = config, key
        self._guards: dict[str, BudgetGuard] = {}
        self._flexible_ids: set[str] = set()

    def get_target(self) -> object:
        """With the limit, so that both apply if two budgets share an account. A request settles once."""
        return self.config.store, self.config.name, self._key, self.config.limit

    def get_sub_agent_meter(self) -> BudgetMeter:
        for guard in self._guards.copy().values():
            guard.handle_tool_call()
        return self

    def before(self, attempt: Attempt) -> int | Awaitable[int | None] | None:
        config, options, request_id = self.config, attempt.prompt.options, attempt.request_id
        model = f"{attempt.provider}:{attempt.model}"
        tokens, cost = build_rates(attempt, config.prices.find_for_attempt(attempt))
        if (charge := cost if config.is_money else tokens) is None:
            raise config.prices.build_unknown_price_error(attempt)
        # The caller's max_tokens is never reduced, but one that an outer budget set can be.
        is_fixed = options.max_tokens is not None and not any(
            isinstance(meter, BudgetMeter) and request_id in meter._flexible_ids
            for meter in options.meters or ()
        )
        has_reasoned = model in config.reasoning_models
        plan = plan_output(
            attempt, config.default_max_tokens, is_limit_fixed=is_fixed, has_reasoned=has_reasoned
        )
        request = ReservationRequest(
            model, time.time(), plan.min_tokens, plan.max_tokens, charge, tokens, cost
        )
        entry = LedgerEntry(config, self._key, request_id, request, plan)

        def admit() -> int | None:
            self._guards[request_id] = BudgetGuard(config, entry)
            if not is_fixed:
                self._flexible_ids.add(request_id)
            return entry.balance_limit or plan.default_limit

        async def wait_and_admit(pending: Coroutine[Any, Any, None]) -> int | None:
            try:
                await pending
            except asyncio.CancelledError:
                await _release_despite_cancellation(entry)
                raise
            return admit()

        pending = reserve(config, entry, entry.try_admit)
        return wait_and_admit(pending) if pending else admit()

    def create_guard(self, attempt: Attempt, out: Assembler, scheduler: SubscriptionScheduler) -> BudgetGuard:
        guard = self._guards[attempt.request_id]
        guard.start(attempt, out, scheduler)
        return guard

    def after(self, attempt: Attempt, ending: Ending) -> Awaitable[None] | None:
        store, guard = self.config.store, self._guards.pop(attempt.request_id)
        self._flexible_ids.discard(attempt.request_id)
        guard.close()
        is_unsent = ending.status is Status.CANCELLED and not ending.usage.total_tokens
        if is_unsent or is_meter_rejection(ending.error):
            operation = partial(guard.entry.settle)
        else:
            operation = partial(self._settle, guard.entry, attempt, ending)
        return store.run_async(operation) if store.is_blocking else operation()

    def _settle(self, entry: LedgerEntry, attempt: Attempt, ending: Ending) -> None:
        config, usage, model = self.config, ending.usage, f"{attempt.provider}:{attempt.model}"
        generations = (g.output for g in ending.response.generations)
        if usage.reasoning_tokens and usage.reasoning_tokens > 2 * estimate_messages(generations):
            config.reasoning_models.add(model)
        cost = config.prices.compute_attempt_cost(attempt, ending)
        tokens, money = usage.total_tokens or 0, to_units(cost.minimum)
        counts = build_counts(tokens, money if cost.is_complete else None, estimated=usage.estimated)
        entry.settle(money if config.is_money else tokens, model, counts)


async def _release_despite_cancellation(entry: LedgerEntry) -> None:
    """A thread cannot be cancelled, so it may still be reserving. `settle` waits for it."""
    future = asyncio.get_running_loop().run_in_executor(thread_pool, entry.settle)
    while not future.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    with suppress(StoreError):
        future.result()
