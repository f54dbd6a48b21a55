"""A limit on tokens or money. Each request reserves an amount, and settles its actual charge."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from math import inf
from typing import Any
from uuid import UUID

from reactive_chat._internal.validation import check_count, check_type
from reactive_chat.advisors._budget.config import BudgetConfig
from reactive_chat.advisors._budget.interceptor import BudgetMeter
from reactive_chat.advisors._budget.plan import MIN_OUTPUT_TOKENS
from reactive_chat.advisors._budget.units import Period, Spend, build_spend, parse_period, to_units
from reactive_chat.advisors.chain import Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.domain.prices import Money, parse_money
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.inherited_meters import INHERITED_METERS
from reactive_chat.flux import Flux
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.flux import defer_stream
from reactive_chat.stores import InProcessStore
from reactive_chat.stores.ledger.base import Ledger, translate_ledger_errors
from reactive_chat.stores.ledger.records import Account

_MAX_LIMIT = 9 * 10**18  # The stores use signed 64-bit integers.


class Budget:
    """An advisor that limits the tokens or the money spent, per context key and per period.

    A request that the balance cannot cover fails with `BudgetExceededError`: before it is sent, or with
    `partial` if its answer is cut. While other requests have reserved the balance, it waits.

    Args:
        tokens: The limit in tokens. Pass either this or `money`.
        money: The limit in the currency of the prices, at most 9,000,000.
        per: The context keys whose values each get a separate limit. By default there is one limit.
        period: When the limit resets, in UTC: "minute", "hour", "day", "week", "month", a `timedelta` or
            a number of seconds. None never resets.
        store: The store of the ledger. The default is a new `InProcessStore`.
        prices: Prices that take precedence over those of genai-prices.
        default_max_tokens: The output limit for a request that sets no `max_tokens`. By default only the
            balance limits it.
        expires_after: The seconds after which an unsettled reservation is reported as spent. It also
            limits the wait for other requests.
        name: Budgets in one store share their spending if `name`, unit, `per` and `period` are equal.

    Raises:
        ConfigurationError: An argument is invalid.

    Example:
        >>> daily = budget(money="2.50", per="user", period="day")
        >>> ChatClient(model, advisors=[daily]).prompt("Hi").context(user="ann").call()
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        money: Money | None = None,
        per: str | Sequence[str] = (),
        period: Period = None,
        store: Ledger | None = None,
        prices: Prices | None = None,
        default_max_tokens: int | None = None,
        expires_after: float = 900,
        name: str = "",
    ) -> None:
        if (tokens is None) == (money is None):
            raise ConfigurationError("Pass exactly one of tokens and money. To limit both, use two budgets")
        limit = tokens if money is None else to_units(min(parse_money(money, "money"), Decimal(2**63)))
        if type(limit) is not int or not 0 <= limit <= _MAX_LIMIT:
            raise ConfigurationError(
                f"tokens must be an integer >= 0, or money at most 9,000,000, got {tokens=}, {money=}"
            )
        keys = tuple(per) if isinstance(per, (list, tuple)) else (per,)
        if not all(isinstance(key, str) and key for key in keys):
            raise ConfigurationError(f"per must be a context key or a list of context keys, got {per!r}")
        check_type("store", store, Ledger | None, "a Ledger instance")
        check_count("default_max_tokens", default_max_tokens, MIN_OUTPUT_TOKENS, allow_none=True)
        if not (isinstance(expires_after, (int, float)) and 0 < expires_after < inf):
            raise ConfigurationError(f"expires_after must be a finite number > 0, got {expires_after!r}")
        per, length, is_money = tuple(map(str, keys)), parse_period(period), money is not None
        name = json.dumps([name, "money" if is_money else "tokens", per, length])
        store = InProcessStore() if store is None else store
        self._config = BudgetConfig(
            name, limit, is_money, per, length, store, PriceList(prices), default_max_tokens, expires_after
        )
        self._origin_pid: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        is_shared = self._config.store.is_blocking
        return self.__dict__ | {"_origin_pid": None if is_shared else self._origin_pid or os.getpid()}

    def __call__(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        if self._origin_pid and self._origin_pid != os.getpid():
            raise ConfigurationError(
                "An in-process budget was copied from another process, so the limit cannot be enforced. "
                "Pass a SQLiteStore, RedisStore or PostgresStore as store"
            )

        def send(context: SubscriptionContext) -> Flux[ChatResponse]:
            inherited = context.get(INHERITED_METERS)
            is_inherited = any(isinstance(m, BudgetMeter) and m.config is self._config for m in inherited)
            if is_inherited and request.context.keys().isdisjoint(self._config.per):
                return next(request)  # A sub-agent without a key of its own spends from its parent's account.
            meter = BudgetMeter(self._config, self._build_account_key(request.context))
            return next(request.with_options(meters=[meter]))

        return defer_stream(send)

    @translate_ledger_errors()
    def spent(self, at: datetime | None = None, /, **context: Any) -> Spend:
        """Read the spending of one key, as in `spent(user="ann")`. This call blocks.

        Args:
            at: A time in the period to read. The default is now.
            **context: A value for each key in `per`.

        Returns:
            The key's spending in that period.

        Raises:
            ConfigurationError: `at` is not a datetime, or a key is missing.
            StoreError: The store cannot be read.
        """
        return self._read_spend(Account(self._get_period_key(at), self._build_account_key(context)))

    @translate_ledger_errors()
    def report(self, at: datetime | None = None) -> dict[str | tuple[str, ...], Spend]:
        """Read the spending of every key. This call blocks.

        Args:
            at: A time in the period to read. The default is now.

        Returns:
            The spending by context value, or by tuple of values unless `per` has exactly one key.

        Raises:
            ConfigurationError: `at` is not a datetime.
            StoreError: The store cannot be read.
        """
        period_key, report = self._get_period_key(at), {}
        for key in sorted(self._config.store.list_account_keys(period_key)):
            values, account = json.loads(key), Account(period_key, key)
            report[values[0] if len(values) == 1 else tuple(values)] = self._read_spend(account)
        return report

    def _read_spend(self, account: Account) -> Spend:
        snapshot = self._config.store.get_snapshot(account)
        return build_spend(snapshot, self._config.limit, time.time(), is_money=self._config.is_money)

    def _get_period_key(self, at: datetime | None) -> str:
        check_type("at", at, datetime | None, "a datetime (context keys are passed by keyword)")
        return self._config.get_period_key(at.timestamp() if at else time.time())

    def _build_account_key(self, context: Mapping[str, Any]) -> str:
        for key in self._config.per:
            if not isinstance(context.get(key), (str, int, UUID)) or context[key] == "":
                raise ConfigurationError(
                    f"A budget per {key!r} requires .context({key}=...) with a non-empty str, int or UUID"
                )
        return json.dumps([str(context[key]) for key in self._config.per])


budget = Budget
