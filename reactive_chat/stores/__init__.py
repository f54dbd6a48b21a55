"""Storage for conversations, ledgers, runs and cached responses: in memory, SQLite, Redis or PostgreSQL."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.stores.history.base import History
    from reactive_chat.stores.history.records import Turn, TurnStatus
    from reactive_chat.stores.in_process import InProcessStore
    from reactive_chat.stores.ledger.base import Ledger
    from reactive_chat.stores.ledger.records import Account, AccountSnapshot, ReservationRequest
    from reactive_chat.stores.postgres.store import PostgresStore
    from reactive_chat.stores.redis import RedisStore
    from reactive_chat.stores.responses.base import ResponseStore
    from reactive_chat.stores.run_log.base import RunLog
    from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunSnapshot
    from reactive_chat.stores.sqlite import SQLiteStore
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "history.base": ["History"],
            "history.records": ["Turn", "TurnStatus"],
            "in_process": ["InProcessStore"],
            "ledger.base": ["Ledger"],
            "ledger.records": ["Account", "AccountSnapshot", "ReservationRequest"],
            "postgres.store": ["PostgresStore"],
            "redis": ["RedisStore"],
            "responses.base": ["ResponseStore"],
            "run_log.base": ["RunLog"],
            "run_log.records": ["AppendRequest", "ReadRequest", "RunSnapshot"],
            "sqlite": ["SQLiteStore"],
        },
    )

__all__ = [
    "Account",
    "AccountSnapshot",
    "AppendRequest",
    "History",
    "InProcessStore",
    "Ledger",
    "PostgresStore",
    "ReadRequest",
    "RedisStore",
    "ReservationRequest",
    "ResponseStore",
    "RunLog",
    "RunSnapshot",
    "SQLiteStore",
    "Turn",
    "TurnStatus",
]
