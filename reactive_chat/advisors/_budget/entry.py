"""One request's entry in the ledger. Every method blocks if the store does."""

import time
from functools import partial
from threading import RLock

from msgspec.structs import replace

from reactive_chat.advisors._budget.config import BudgetConfig
from reactive_chat.advisors._budget.plan import OutputPlan
from reactive_chat.stores.ledger.base import Counts, translate_ledger_errors
from reactive_chat.stores.ledger.records import Account, ReservationRequest

_GROWTH_TOKENS = 1024
_MIN_LEASE_SECONDS, _MAX_LEASE_SECONDS = 1, 30
_NO_LIMIT = 2**63 - 1


class LedgerEntry:
    """`try_admit` and `try_grow` return False if the request must wait for live reservations to settle."""

    def __init__(
        self, config: BudgetConfig, key: str, entry_id: str, request: ReservationRequest, plan: OutputPlan
    ) -> None:
        self._config, self._id, self._request, self._plan = config, entry_id, request, plan
        self.account = Account(config.get_period_key(time.time()), key)
        self.lease_seconds = min(max(config.expires_after, _MIN_LEASE_SECONDS), _MAX_LEASE_SECONDS)
        self.reserved_tokens, self._firm_tokens = 0, plan.firm_tokens
        self.balance_limit: int | None = None
        """The output limit, if the balance covered less than the plan's `max_tokens`."""
        self.is_live = self.is_closed = self._has_waited = False
        self._lock = RLock()

    def shares_account(self, other: LedgerEntry) -> bool:
        """Two shared stores may be connections to the same ledger."""
        store, other_store = self._config.store, other._config.store
        is_same_ledger = store is other_store or (store.is_blocking and other_store.is_blocking)
        return is_same_ledger and self.account == other.account

    def try_admit(self) -> bool:
        """Make the first reservation, or raise `BudgetExceededError`."""
        config, plan, charge, now = self._config, self._plan, self._request.charge, time.time()
        with self._lock:
            if self.is_closed:
                return True
            self.account = Account(config.get_period_key(now), self.account.key)
            self._request = replace(self._request, expires_at=now + config.expires_after)
            # The lower limit proves in one operation that the balance also covers `max_tokens`.
            limit = config.limit - charge.per_token * (plan.max_tokens - plan.initial_tokens)
            if not self._has_waited and self._reserve(plan.initial_tokens, plan.initial_tokens, limit):
                return True
            self._has_waited = True
            limit, available, balance = self._read_balance()
            if (covered := self._request.fit_max_tokens(balance)) is None:
                required = config.format_amount(charge.compute_amount(plan.min_tokens))
                raise config.build_exceeded_error(f"The request needs {required}, which exceeds")
            self.balance_limit = covered if covered < plan.max_tokens else None
            tokens = min(covered, plan.initial_tokens)
            return available >= charge.compute_amount(tokens) and self._reserve(tokens, tokens, limit)

    def try_grow(self, token_count: int) -> bool:
        """Reserve at least `token_count` output tokens, or raise `BudgetExceededError`."""
        with self._lock:
            self._firm_tokens = max(self._firm_tokens, token_count + _GROWTH_TOKENS)
            reserve = partial(self._reserve, token_count, token_count + _GROWTH_TOKENS)
            if self.is_closed or reserve(self._config.limit):
                return True
            self.trim(token_count)  # Otherwise two requests that must grow would wait for each other.
            limit, _, balance = self._read_balance()
            if balance < self._request.charge.compute_amount(token_count):
                raise self._config.build_exceeded_error(f"The answer was cut at {token_count} tokens by")
            return reserve(limit)

    def trim(self, token_count: int) -> None:
        """Keep only `token_count` output tokens, and tell other requests not to wait for this one."""
        with self._lock:
            if self.is_live:
                tokens = min(token_count, self.reserved_tokens)
                self._firm_tokens = max(self._firm_tokens, tokens)
                self._reserve(tokens, tokens, _NO_LIMIT, is_live=False)

    def renew_lease(self, token_count: int) -> None:
        with self._lock:
            if self.is_live:
                self._firm_tokens = max(self._firm_tokens, token_count)
                self._reserve(self.reserved_tokens, self.reserved_tokens, _NO_LIMIT)

    @translate_ledger_errors()
    def settle(self, charge: int = 0, model: str = "", counts: Counts | None = None) -> None:
        with self._lock:
            self.is_live, self.is_closed = False, True
            self._config.store.settle(self.account, self._id, charge, model, counts or {})

    @translate_ledger_errors()
    def _reserve(self, min_tokens: int, max_tokens: int, limit: int, *, is_live: bool = True) -> bool:
        store = self._config.store
        # A lease detects a dead process, so an in-process store needs none.
        lease_expires_at = time.time() + self.lease_seconds if store.is_blocking else None
        request = replace(
            self._request,
            min_tokens=min_tokens,
            max_tokens=max_tokens,
            firm_tokens=self._firm_tokens,
            lease_expires_at=lease_expires_at if is_live else 0,
        )
        if (tokens := store.reserve(self.account, self._id, request, limit)) is not None:
            self.reserved_tokens, self.is_live = tokens, is_live
        return tokens is not None

    @translate_ledger_errors()
    def _read_balance(self) -> tuple[int, int, int]:
        """Return the limit to reserve under, the amount available now, and that plus live reservations."""
        snapshot, now = self._config.store.get_snapshot(self.account), time.time()
        own = snapshot.reservations.pop(self._id, None)
        others = snapshot.reservations.values()
        limit = min(self._config.limit + snapshot.compute_lapsed_amount(now), _NO_LIMIT)
        available = limit - snapshot.used + (own.amount if own else 0)
        return limit, available, available + sum(other.amount for other in others if other.is_live(now))
