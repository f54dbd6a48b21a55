"""The ledger in process memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from reactive_chat.stores.backends import InProcess
from reactive_chat.stores.ledger.base import TransactionalLedger
from reactive_chat.stores.ledger.records import Account, AccountSnapshot


class InProcessLedger(InProcess, TransactionalLedger):
    def __init__(self) -> None:
        super().__init__()
        self._accounts: dict[str, dict[str, AccountSnapshot]] = {}

    @contextmanager
    def _edit_account(self, account: Account, entry_id: str) -> Iterator[AccountSnapshot]:
        with self._lock:
            state = self._accounts.get(account.period_key, {}).get(account.key) or AccountSnapshot()
            yield state
            if state.reservations:
                self._accounts.setdefault(account.period_key, {})[account.key] = state

    def get_snapshot(self, account: Account) -> AccountSnapshot:
        with self._lock:
            state = self._accounts.get(account.period_key, {}).get(account.key) or AccountSnapshot()
            models = {model: counts.copy() for model, counts in state.models.items()}
            return AccountSnapshot(state.used, models, dict(state.reservations))

    def list_account_keys(self, period_key: str) -> list[str]:
        with self._lock:
            return list(self._accounts.get(period_key, ()))
