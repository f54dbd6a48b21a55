"""The store that implements every interface in a SQLite file."""

from reactive_chat.stores.base import Store
from reactive_chat.stores.history.sqlite import SQLiteHistory
from reactive_chat.stores.ledger.sqlite import SQLiteLedger
from reactive_chat.stores.responses.sqlite import SQLiteResponses
from reactive_chat.stores.run_log.sqlite import SQLiteRunLog


class SQLiteStore(SQLiteRunLog, SQLiteLedger, SQLiteHistory, SQLiteResponses, Store):
    """Stores conversations, ledgers, runs and responses in a file that one machine's processes can share.

    Args:
        path: The database file. It is created on first use, readable only by its owner.
    """
