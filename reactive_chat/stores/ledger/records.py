"""The values that a ledger stores: accounts and their reservations."""

from typing import NamedTuple

import msgspec


class Account(NamedTuple):
    """Identifies one limit: `period_key` names a budget and a period, and `key` has the values of `per`."""

    period_key: str
    key: str


class Rate(msgspec.Struct, frozen=True):
    """An amount that is linear in the number of output tokens."""

    prompt: int
    per_token: int = msgspec.field(name="each")

    def compute_amount(self, max_tokens: int) -> int:
        return self.prompt + self.per_token * max_tokens


class ReservationRequest(msgspec.Struct, frozen=True):
    """A request for a part of an account's balance. A `Ledger` passes it to `AccountSnapshot.reserve`.

    Attributes:
        model: The model, as `provider:name`.
        expires_at: The Unix time after which the reservation is reported as spent.
        min_tokens: The lowest acceptable output limit.
        max_tokens: The highest output limit.
        charge: The rate in the budget's unit.
        tokens: The rate in tokens.
        cost: The rate in money, or None if the price is unknown.
        firm_tokens: The output tokens that still count once the lease has expired. None counts all.
        lease_expires_at: The Unix time at which the lease expires. None uses `expires_at`.
    """

    model: str
    expires_at: float = msgspec.field(name="expires")
    min_tokens: int = msgspec.field(name="least")
    max_tokens: int = msgspec.field(name="most")
    charge: Rate
    tokens: Rate
    cost: Rate | None
    firm_tokens: int | None = None
    lease_expires_at: float | None = None

    def fit_max_tokens(self, available: int) -> int | None:
        """Return the highest output limit whose charge fits in `available`, or None."""
        if available < self.charge.compute_amount(self.min_tokens):
            return None
        if available >= self.charge.compute_amount(self.max_tokens):
            return self.max_tokens
        return (available - self.charge.prompt) // self.charge.per_token


class Reservation(NamedTuple):
    """A request, and the output limit that it was granted."""

    request: ReservationRequest
    max_tokens: int

    @property
    def amount(self) -> int:
        return self.request.charge.compute_amount(self.max_tokens)

    @property
    def firm_tokens(self) -> int:
        return min(self.max_tokens, self.request.firm_tokens or self.max_tokens)

    @property
    def firm_amount(self) -> int:
        return self.request.charge.compute_amount(self.firm_tokens)

    def is_live(self, now: float) -> bool:
        """Whether its request is making progress, so that it is worth waiting for."""
        lease_expires_at = self.request.lease_expires_at
        return now < (self.request.expires_at if lease_expires_at is None else lease_expires_at)


class AccountSnapshot(msgspec.Struct):
    """An account's state, and the operations on it. msgspec can encode and decode it.

    Attributes:
        used: The amount used, including the reservations.
        models: The settled counts of each model.
        reservations: The unsettled reservations, by entry id.
    """

    used: int = 0
    models: dict[str, dict[str, int]] = {}
    reservations: dict[str, Reservation] = {}

    def reserve(self, entry_id: str, request: ReservationRequest, limit: int) -> int | None:
        """Make or replace the reservation `entry_id`, with as much of `request` as fits under `limit`.

        Returns:
            The output limit that was granted, or None if nothing fits. The state is then unchanged.
        """
        previous = self.reservations.get(entry_id)
        used = self.used - (previous.amount if previous else 0)
        if (max_tokens := request.fit_max_tokens(limit - used)) is not None:
            reservation = self.reservations[entry_id] = Reservation(request, max_tokens)
            self.used = used + reservation.amount
        return max_tokens

    def settle(self, entry_id: str, charge: int, model: str, counts: dict[str, int]) -> None:
        """Replace the reservation `entry_id`, if it exists, with `charge`, and add `counts` to `model`."""
        if reservation := self.reservations.pop(entry_id, None):
            self.used += charge - reservation.amount
            self.add_counts(model, counts)

    def compute_lapsed_amount(self, now: float) -> int:
        """Return the part of `used` that no longer counts, since its reservations are not live at `now`."""
        return sum(r.amount - r.firm_amount for r in self.reservations.values() if not r.is_live(now))

    def add_counts(self, model: str, counts: dict[str, int]) -> None:
        """Add `counts` to those of `model`."""
        for name, count in counts.items():
            totals = self.models.setdefault(model, {})
            totals[name] = totals.get(name, 0) + count
