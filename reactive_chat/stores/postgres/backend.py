"""The base class that runs statements in a store's schema, and creates its tables on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from reactive_chat._internal.extras import check_extra
from reactive_chat._internal.validation import check_type
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.stores.backends import Backend
from reactive_chat.stores.postgres.encoding import encode_key
from reactive_chat.stores.postgres.tables import CHECK_VERSION, CREATE_TABLES

if TYPE_CHECKING:
    from reactive_chat.stores.postgres.pool import SharedPool

ACQUIRE_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(%(schema)s || ' ' || %(lock_name)s, 0))"
"""Excludes other transactions with the same `lock_name`. Later statements see what they committed."""

# The idle timeout releases the locks of a client that has frozen. JIT compilation outlasts these queries.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('search_path', quote_ident(%(schema)s), true), set_config('jit', 'off', true),
    set_config('statement_timeout', '30s', true),
    set_config('idle_in_transaction_session_timeout', '20s', true)
"""
_FIND_TABLES = """
SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = %(schema)s), quote_ident(%(schema)s),
    to_regclass(quote_ident(%(schema)s) || '.store_version') IS NOT NULL"""
_UNDEFINED_TABLE = "42P01"
_MAX_IDENTIFIER_BYTES = 63


class Postgres(Backend):
    def __init__(self, url: str, *, schema: str = "reactive_chat") -> None:
        check_type("url", url, str, "a str")
        check_type("schema", schema, str, "a str")
        if encode_key(schema) != schema or not 0 < len(schema.encode()) <= _MAX_IDENTIFIER_BYTES:
            raise ConfigurationError(f"schema must be an identifier of 1 to 63 bytes, got {schema!r}")
        self.url, self.schema = url, schema
        for module in ("psycopg", "psycopg_pool"):
            check_extra(module, "postgres")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_pool"}

    @cached_property
    def _pool(self) -> SharedPool:
        """Imported on first use: psycopg cooperates with gevent only if it is imported after the patch."""
        from reactive_chat.stores.postgres.pool import get_pool

        return get_pool(self.url)

    def _execute(self, statements: str, **values: object) -> list[Any]:
        """Run `statements` as a transaction in one round trip, and return the rows of the last query."""
        with self._open_transaction(f"{statements}; COMMIT", **values) as (_, rows):
            return rows

    @contextmanager
    def _open_transaction(self, statements: str, **values: object) -> Iterator[tuple[Any, list[Any]]]:
        """Start a transaction with `statements`. Yield its connection, and the rows of the last query."""
        statements, values["schema"] = f"{_BEGIN}; {CHECK_VERSION}; {statements}", self.schema
        with self._pool.connect() as connection:
            try:
                rows = _fetch_rows(connection, statements, values)
            except Exception as error:
                if getattr(error, "sqlstate", None) != _UNDEFINED_TABLE:
                    raise
                connection.rollback()
                self._create_tables(connection)
                rows = _fetch_rows(connection, statements, values)
            yield connection, rows

    def _create_tables(self, connection: Any) -> None:
        # IF NOT EXISTS is not atomic, and requires the CREATE privilege even if the object exists.
        values = {"schema": self.schema, "lock_name": "tables"}
        rows = _fetch_rows(connection, f"{_BEGIN}; {ACQUIRE_LOCK}; {_FIND_TABLES}", values)
        has_schema, quoted_schema, has_tables = rows[0]
        if not has_schema:
            connection.execute(f"CREATE SCHEMA {quoted_schema}")
        if not has_tables:
            connection.execute(CREATE_TABLES)
        connection.commit()


def _fetch_rows(connection: Any, statements: str, values: dict[str, Any]) -> list[Any]:
    cursor = connection.execute(statements, values)
    index = max(index for index, result in enumerate(cursor.results()) if result.pgresult.nfields)
    return list(cursor.set_result(index).fetchall())
