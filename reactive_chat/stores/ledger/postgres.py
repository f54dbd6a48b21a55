"""The ledger in PostgreSQL: a row for each account, and one for each reservation."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from reactive_chat.stores.ledger.base import TransactionalLedger, translate_decode_errors
from reactive_chat.stores.ledger.records import Account, AccountSnapshot, Reservation
from reactive_chat.stores.postgres.backend import ACQUIRE_LOCK, Postgres
from reactive_chat.stores.postgres.encoding import SELECT_DATA, encode_key, encode_value

_BY_ACCOUNT = "WHERE period_key = %(period_key)s AND key = %(key)s"
_READ = f"""
SELECT used, {SELECT_DATA}, ARRAY(
    SELECT {SELECT_DATA} FROM ledger_reservations {_BY_ACCOUNT}
    AND (%(entry_id)s IS NULL OR entry_id = %(entry_id)s))
FROM ledger_accounts {_BY_ACCOUNT}"""
_WRITE = f"""
INSERT INTO ledger_accounts VALUES (%(period_key)s, %(key)s, %(used)s, %(data)s, %(raw_data)s)
ON CONFLICT (period_key, key) DO UPDATE
SET used = excluded.used, data = excluded.data, raw_data = excluded.raw_data;
DELETE FROM ledger_reservations {_BY_ACCOUNT} AND entry_id = %(entry_id)s;
INSERT INTO ledger_reservations SELECT %(period_key)s, %(key)s, %(entry_id)s, %(entry)s, %(raw_entry)s
WHERE %(is_reserved)s;
COMMIT"""


class PostgresLedger(Postgres, TransactionalLedger):
    @translate_decode_errors()
    def get_snapshot(self, account: Account) -> AccountSnapshot:
        return _decode_snapshot(self._execute(_READ, entry_id=None, **_encode_account(account)))

    @translate_decode_errors()
    def list_account_keys(self, period_key: str) -> list[str]:
        query = f"SELECT {SELECT_DATA} FROM ledger_accounts WHERE period_key = %(period_key)s"
        return [
            json.loads(data)["key"] for (data,) in self._execute(query, period_key=encode_key(period_key))
        ]

    @contextmanager
    def _edit_account(self, account: Account, entry_id: str) -> Iterator[AccountSnapshot]:
        keys = _encode_account(account) | {"entry_id": encode_key(entry_id)}
        lock_name = f"ledger {keys['period_key']} {keys['key']}"
        transaction = self._open_transaction(f"{ACQUIRE_LOCK}; {_READ}", lock_name=lock_name, **keys)
        with translate_decode_errors(), transaction as (connection, rows):
            snapshot = _decode_snapshot(rows)
            previous = snapshot.reservations.get(entry_id)
            yield snapshot
            if (reservation := snapshot.reservations.get(entry_id)) != previous:
                entry, raw_entry = encode_value({"entry_id": entry_id, "reservation": reservation}).values()
                values = {"used": snapshot.used, "entry": entry, "raw_entry": raw_entry}
                data = encode_value({"key": account.key, "models": snapshot.models})
                connection.execute(_WRITE, keys | values | data | {"is_reserved": bool(reservation)})


def _encode_account(account: Account) -> dict[str, str]:
    return {"period_key": encode_key(account.period_key), "key": encode_key(account.key)}


def _decode_snapshot(rows: list[Any]) -> AccountSnapshot:
    snapshot = AccountSnapshot()
    for used, data, entries in rows:
        snapshot.used = used
        for model, counts in json.loads(data)["models"].items():
            snapshot.add_counts(model, counts)
        for entry in map(json.loads, entries):
            snapshot.reservations[entry["entry_id"]] = msgspec.convert(entry["reservation"], Reservation)
    return snapshot
