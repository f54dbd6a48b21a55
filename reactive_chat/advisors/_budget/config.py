"""The settings of a budget."""

import time
from math import inf
from typing import Literal

import msgspec

from reactive_chat.advisors._budget.units import from_units, get_period_bounds
from reactive_chat.domain.errors import BudgetExceededError
from reactive_chat.domain.price_list import PriceList
from reactive_chat.stores.ledger.base import Ledger


class BudgetConfig(msgspec.Struct, frozen=True):
    name: str
    limit: int
    is_money: bool
    per: tuple[str, ...]
    period: int | Literal["month"] | None
    store: Ledger
    prices: PriceList
    default_max_tokens: int | None
    expires_after: float
    reasoning_models: set[str] = set()
    """The models that have billed reasoning tokens without streaming them."""

    def get_period_key(self, timestamp: float) -> str:
        return f"{self.name}@{get_period_bounds(timestamp, self.period)[0]}"

    def format_amount(self, amount: int) -> str:
        return f"{from_units(amount):f}" if self.is_money else f"{amount} tokens"

    def build_exceeded_error(self, problem: str) -> BudgetExceededError:
        scope, now = f" per {' and '.join(self.per)}" if self.per else "", time.time()
        reset_delay = get_period_bounds(now, self.period)[1] - now
        return BudgetExceededError(
            f"{problem} the balance of the budget of {self.format_amount(self.limit)}{scope}",
            retry_after=reset_delay if reset_delay < inf else None,
        )
