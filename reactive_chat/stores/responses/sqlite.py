"""Cached responses in SQLite, with one row for each."""

from time import time
from typing import Any

from reactive_chat.stores.backends import SQLite
from reactive_chat.stores.responses.base import ResponseStore

_SCHEMA = (
    "TABLE IF NOT EXISTS cached_responses (key TEXT PRIMARY KEY, expires_at REAL, entry BLOB)",
    "INDEX IF NOT EXISTS cached_responses_expiry ON cached_responses (expires_at)",
)


class SQLiteResponses(SQLite, ResponseStore):
    def read_response(self, key: str) -> bytes | None:
        row = self._query_responses("SELECT entry FROM cached_responses WHERE key = ?", key)
        return row[0] if row else None

    def write_response(self, key: str, entry: bytes, ttl: float | None) -> None:
        self._query_responses(
            "REPLACE INTO cached_responses VALUES (?, ?, ?)", key, ttl and time() + ttl, entry
        )

    def delete_responses(self, prefix: str = "") -> None:
        self._query_responses("DELETE FROM cached_responses WHERE instr(key, ?) = 1", prefix)

    def _query_responses(self, query: str, *values: object) -> Any:
        with self._file.transaction() as db:
            for definition in _SCHEMA:
                db.execute(f"CREATE {definition}")
            db.execute("DELETE FROM cached_responses WHERE expires_at <= ?", (time(),))
            return db.execute(query, values).fetchone()
