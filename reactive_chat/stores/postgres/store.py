"""The public PostgreSQL store."""

from reactive_chat.stores.base import Store
from reactive_chat.stores.history.postgres import PostgresHistory
from reactive_chat.stores.ledger.postgres import PostgresLedger
from reactive_chat.stores.responses.postgres import PostgresResponses
from reactive_chat.stores.run_log.postgres import PostgresRunLog


class PostgresStore(PostgresLedger, PostgresHistory, PostgresRunLog, PostgresResponses, Store):
    """Stores conversations, ledgers, runs and responses in PostgreSQL, as JSON that SQL can query.

    Args:
        url: A libpq URL or connection string. The store parses it and connects on first use.
        schema: The schema of its tables. The schema and the tables are created if they are missing.

    Raises:
        ConfigurationError: `schema` is invalid, or the `postgres` extra is not installed.
    """
