"""Budget periods, integer units of money, and the `Spend` summary."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from math import ceil, inf
from typing import Literal

import msgspec

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import EMPTY, FrozenDict
from reactive_chat.domain.prices import EXACT_ARITHMETIC
from reactive_chat.stores.ledger.base import Counts
from reactive_chat.stores.ledger.records import AccountSnapshot

Period = Literal["minute", "hour", "day", "week", "month"] | timedelta | int | None

_UNITS_PER_CURRENCY_UNIT = 10**12
_PERIOD_SECONDS = {"minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_FIRST_MONDAY = 4 * 86_400


def to_units(money: Decimal) -> int:
    return ceil(EXACT_ARITHMETIC.multiply(money, _UNITS_PER_CURRENCY_UNIT))


def from_units(units: int) -> Decimal:
    return EXACT_ARITHMETIC.divide(units, _UNITS_PER_CURRENCY_UNIT)


def parse_period(period: Period) -> int | Literal["month"] | None:
    if period is None:
        return None
    if period == "month":
        return "month"
    seconds = period / timedelta(seconds=1) if isinstance(period, timedelta) else period
    length = _PERIOD_SECONDS.get(seconds, 0) if isinstance(seconds, str) else seconds
    if type(length) not in (int, float) or length < 1 or length % 1:
        raise ConfigurationError(
            f"period must be in {[*_PERIOD_SECONDS, 'month']}, integer seconds >= 1, or None, got {period!r}"
        )
    return int(length)


def get_period_bounds(timestamp: float, length: int | Literal["month"] | None) -> tuple[int, float]:
    """Return the start and end timestamps of the UTC period that contains `timestamp`."""
    if length is None:
        return 0, inf
    if length == "month":
        date = datetime.fromtimestamp(timestamp, UTC)
        month_start = datetime(date.year, date.month, 1, tzinfo=UTC)
        return int(month_start.timestamp()), (month_start + timedelta(days=31)).replace(day=1).timestamp()
    start = int(timestamp) - (int(timestamp) - _FIRST_MONDAY) % length
    return start, start + length


class Spend(msgspec.Struct, frozen=True):
    """The spending of one budget key in one period.

    Attributes:
        tokens: The total tokens of the settled and expired requests.
        cost: Their cost, or None if one of them had no price.
        requests: Their number.
        estimated: True if the usage of one of them is an estimate.
        by_model: The same four values for each `provider:model`.
        reserved: The amount reserved by requests in flight, in the budget's unit. It is not yet spent.
        remaining: The limit minus the spent and reserved amounts, and at least 0.
    """

    tokens: int
    cost: Decimal | None
    requests: int
    estimated: bool
    by_model: Mapping[str, Spend] = EMPTY
    reserved: int | Decimal = 0
    remaining: int | Decimal = 0


def build_counts(tokens: int, cost: int | None, *, estimated: bool) -> Counts:
    """Return the ledger's counter increments for one request."""
    flags = {"unpriced": int(cost is None and tokens > 0), "estimated": int(estimated)}
    return {"requests": 1, "tokens": tokens, "cost": cost or 0, **flags}


def build_spend(snapshot: AccountSnapshot, limit: int, now: float, *, is_money: bool) -> Spend:
    reserved = 0
    for reservation in snapshot.reservations.values():
        request, max_tokens = reservation.request, reservation.firm_tokens
        if request.expires_at > now:
            reserved += reservation.amount if reservation.is_live(now) else reservation.firm_amount
        else:
            cost = request.cost.compute_amount(max_tokens) if request.cost else None
            tokens = request.tokens.compute_amount(max_tokens)
            snapshot.add_counts(request.model, build_counts(tokens, cost, estimated=True))
    remaining = max(limit - snapshot.used + snapshot.compute_lapsed_amount(now), 0)
    models = {model: Counter(counts) for model, counts in sorted(snapshot.models.items())}
    return msgspec.structs.replace(
        _to_spend(sum(models.values(), Counter[str]())),
        by_model=FrozenDict({model: _to_spend(counts) for model, counts in models.items()}),
        reserved=from_units(reserved) if is_money else reserved,
        remaining=from_units(remaining) if is_money else remaining,
    )


def _to_spend(counts: Counter[str]) -> Spend:
    cost = None if counts["unpriced"] else from_units(counts["cost"])
    return Spend(counts["tokens"], cost, counts["requests"], counts["estimated"] > 0)
