"""The usage and cost of one row's requests."""

from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import NamedTuple

from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.meter import Attempt, Ending, Meter
from reactive_chat.domain.price_list import PriceList
from reactive_chat.domain.prices import EXACT_ARITHMETIC
from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.usage import Usage


class Charge(NamedTuple):
    """The usage of one request, and its cost if that is known."""

    usage: Usage
    cost: Decimal | None


class RowMeter(Meter):
    """Sub-agents inherit it, so `after` may be called on any thread."""

    def __init__(self, prices: PriceList) -> None:
        self._prices = prices
        self.charges: dict[str, Charge] = {}
        """For each request of this run, by id."""

    def add_cache_hit(self, chunk: ChatResponse) -> None:
        self.charges[chunk.metadata.request_id or ""] = Charge(Usage(0, 0), Decimal(0))

    def after(self, attempt: Attempt, ending: Ending) -> None:
        if attempt.request_id not in self.charges:
            cost = self._prices.compute_attempt_cost(attempt, ending).total
            self.charges[attempt.request_id] = _create_charge(ending.usage, cost)

    def compute_charge(self, response: ChatResponse, usage: Usage | None = None) -> Charge:
        """Price a response that no meter has seen."""
        metadata, usage = response.metadata, usage or estimate_usage(response)
        price = self._prices.find_if_installed(metadata.provider, metadata.model)
        return _create_charge(usage, self._prices.compute_cost(price, metadata.provider, usage).total)


def _create_charge(usage: Usage, cost: Decimal | None) -> Charge:
    """A rejected request and a cache hit are free, even if their model has no price."""
    return Charge(usage, Decimal(0) if cost is None and usage.total_tokens == 0 else cost)


def sum_charges(charges: Sequence[Charge]) -> Charge:
    """The total cost is unknown if any cost is."""
    return reduce(_add_charges, charges) if charges else Charge(Usage(), None)


def _add_charges(first: Charge, second: Charge) -> Charge:
    if first.cost is None or second.cost is None:
        return Charge(first.usage + second.usage, None)
    return Charge(first.usage + second.usage, EXACT_ARITHMETIC.add(first.cost, second.cost))
