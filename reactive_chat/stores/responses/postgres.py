"""Cached responses in PostgreSQL, with one row for each."""

from reactive_chat.stores.postgres.backend import Postgres
from reactive_chat.stores.postgres.encoding import SELECT_DATA, encode_record
from reactive_chat.stores.responses.base import ResponseStore

# SKIP LOCKED, so that concurrent readers neither wait for each other nor deadlock.
_READ = f"""
DELETE FROM cached_responses WHERE key IN (
    SELECT key FROM cached_responses WHERE expires_at <= now() FOR UPDATE SKIP LOCKED);
SELECT {SELECT_DATA} FROM cached_responses WHERE key = %(key)s AND coalesce(expires_at > now(), true)"""
_WRITE = """
INSERT INTO cached_responses VALUES (%(key)s, now() + make_interval(secs => %(ttl)s), %(data)s, %(raw_data)s)
ON CONFLICT (key) DO UPDATE
SET expires_at = excluded.expires_at, data = excluded.data, raw_data = excluded.raw_data"""


class PostgresResponses(Postgres, ResponseStore):
    def read_response(self, key: str) -> bytes | None:
        return next((entry for (entry,) in self._execute(_READ, key=key)), None)

    def write_response(self, key: str, entry: bytes, ttl: float | None) -> None:
        self._execute(_WRITE, key=key, ttl=ttl, **encode_record(entry))

    def delete_responses(self, prefix: str = "") -> None:
        self._execute("DELETE FROM cached_responses WHERE starts_with(key, %(prefix)s)", prefix=prefix)
