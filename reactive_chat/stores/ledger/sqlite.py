"""The ledger in SQLite."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from reactive_chat.stores.backends import SQLite
from reactive_chat.stores.ledger.base import (
    VERSION,
    TransactionalLedger,
    check_version,
    translate_decode_errors,
)
from reactive_chat.stores.ledger.records import Account, AccountSnapshot, Reservation

_TABLES = (
    "ledger_accounts (book TEXT, key TEXT, version INTEGER, used INTEGER, PRIMARY KEY (book, key))",
    "ledger_holds (book TEXT, key TEXT, request TEXT, hold BLOB, PRIMARY KEY (book, key, request))",
    "ledger_counts (book TEXT, key TEXT, model TEXT, name TEXT, count INTEGER,"
    " PRIMARY KEY (book, key, model, name))",
)
_BY_ACCOUNT = "WHERE book = ? AND key = ?"


class SQLiteLedger(SQLite, TransactionalLedger):
    @contextmanager
    def _edit_account(self, account: Account, entry_id: str) -> Iterator[AccountSnapshot]:
        with self._open_transaction() as db:
            snapshot = AccountSnapshot(_read_used(db, account))
            if previous := _read_reservation(db, account, entry_id):
                snapshot.reservations[entry_id] = previous
            yield snapshot
            if snapshot.reservations.get(entry_id) != previous:
                _write_changes(db, account, entry_id, snapshot)

    def get_snapshot(self, account: Account) -> AccountSnapshot:
        with self._open_transaction() as db:
            snapshot = AccountSnapshot(_read_used(db, account))
            query = f"SELECT model, name, count FROM ledger_counts {_BY_ACCOUNT}"
            for model, name, count in db.execute(query, account):
                snapshot.add_counts(model, {name: count})
            query = f"SELECT request, hold FROM ledger_holds {_BY_ACCOUNT}"
            for entry_id, reservation in db.execute(query, account):
                snapshot.reservations[entry_id] = msgspec.json.decode(reservation, type=Reservation)
            return snapshot

    def list_account_keys(self, period_key: str) -> list[str]:
        with self._open_transaction() as db:
            rows = db.execute("SELECT key FROM ledger_accounts WHERE book = ?", (period_key,))
            return [key for (key,) in rows]

    @contextmanager
    def _open_transaction(self) -> Iterator[Any]:
        with translate_decode_errors(), self._file.transaction() as db:
            for table in _TABLES:
                db.execute(f"CREATE TABLE IF NOT EXISTS {table} WITHOUT ROWID")
            yield db


def _read_used(db: Any, account: Account) -> int:
    row = db.execute(f"SELECT version, used FROM ledger_accounts {_BY_ACCOUNT}", account).fetchone()
    version, used = row or (VERSION, 0)
    check_version(version)
    return int(used)


def _write_changes(db: Any, account: Account, entry_id: str, snapshot: AccountSnapshot) -> None:
    """`snapshot` was read without its counts, so they are increments."""
    db.execute("REPLACE INTO ledger_accounts VALUES (?, ?, ?, ?)", (*account, VERSION, snapshot.used))
    if reservation := snapshot.reservations.get(entry_id):
        row = *account, entry_id, msgspec.json.encode(reservation)
        db.execute("REPLACE INTO ledger_holds VALUES (?, ?, ?, ?)", row)
    else:
        db.execute(f"DELETE FROM ledger_holds {_BY_ACCOUNT} AND request = ?", (*account, entry_id))
    db.executemany(
        "INSERT INTO ledger_counts VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (book, key, model, name) DO UPDATE SET count = count + excluded.count",
        [(*account, model, *item) for model, counts in snapshot.models.items() for item in counts.items()],
    )


def _read_reservation(db: Any, account: Account, entry_id: str) -> Reservation | None:
    query = f"SELECT hold FROM ledger_holds {_BY_ACCOUNT} AND request = ?"
    row = db.execute(query, (*account, entry_id)).fetchone()
    return msgspec.json.decode(row[0], type=Reservation) if row else None
