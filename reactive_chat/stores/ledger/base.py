"""The interface of a budget ledger. Amounts are integers: tokens or units of money.

A reservation stays in the ledger until it is settled, however late. Expiry only changes how it is read, so a
crashed worker's reservation is charged, and a slow request is never charged twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import msgspec

from reactive_chat.domain.errors import ChatError, StoreError
from reactive_chat.stores.backends import Backend
from reactive_chat.stores.ledger.records import Account, AccountSnapshot, ReservationRequest

VERSION = 1


type Counts = dict[str, int]


def check_version(version: int) -> None:
    if version != VERSION:
        raise StoreError(f"The budget ledger has format version {version}; expected version {VERSION}")


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise StoreError(f"The budget ledger is corrupt: {error}") from None


@contextmanager
def translate_ledger_errors() -> Iterator[None]:
    """Report the failure of a custom ledger as the built-in ones report theirs."""
    try:
        yield
    except ChatError:
        raise
    except Exception as error:
        raise StoreError(f"The budget ledger failed: {type(error).__name__}: {error}") from error


class Ledger(Backend, ABC):
    """A store with the amount that each account of a budget has used.

    A subclass implements four methods. Each is atomic, and may block. `AccountSnapshot` has the arithmetic.
    A budget reports an exception from a method as a `StoreError`.
    """

    @abstractmethod
    def reserve(self, account: Account, entry_id: str, request: ReservationRequest, limit: int) -> int | None:
        """Apply `AccountSnapshot.reserve(entry_id, request, limit)` to `account`, and return its result."""

    @abstractmethod
    def settle(self, account: Account, entry_id: str, charge: int, model: str, counts: Counts) -> None:
        """Apply `AccountSnapshot.settle(entry_id, charge, model, counts)` to `account`."""

    @abstractmethod
    def get_snapshot(self, account: Account) -> AccountSnapshot:
        """Return a copy of the state of `account`, which is empty if the account is unknown."""

    @abstractmethod
    def list_account_keys(self, period_key: str) -> list[str]:
        """Return the keys that have an account under `period_key`."""


class TransactionalLedger(Ledger):
    """A ledger that reads an account, changes it and writes it back, under a lock."""

    def reserve(self, account: Account, entry_id: str, request: ReservationRequest, limit: int) -> int | None:
        with self._edit_account(account, entry_id) as snapshot:
            return snapshot.reserve(entry_id, request, limit)

    def settle(self, account: Account, entry_id: str, charge: int, model: str, counts: Counts) -> None:
        with self._edit_account(account, entry_id) as snapshot:
            snapshot.settle(entry_id, charge, model, counts)

    @abstractmethod
    def _edit_account(self, account: Account, entry_id: str) -> AbstractContextManager[AccountSnapshot]:
        """Yield the account's state, and store its changes. It may omit the other entries' reservations."""
