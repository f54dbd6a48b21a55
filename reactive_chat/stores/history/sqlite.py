"""Conversation history in SQLite, with one row for each turn."""

from typing import Any

from reactive_chat.stores.backends import SQLite
from reactive_chat.stores.history.base import History

_SCHEMA = (
    "TABLE IF NOT EXISTS history_turns (place INTEGER PRIMARY KEY, conversation TEXT, record BLOB)",
    "INDEX IF NOT EXISTS history_order ON history_turns (conversation, place)",
)
_ROW_ID = "(SELECT max(place) FROM history_turns WHERE conversation = ? AND record = ?)"


class SQLiteHistory(SQLite, History):
    def conversations(self) -> list[str]:
        return self._execute("SELECT DISTINCT conversation FROM history_turns ORDER BY 1")[0]

    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        query = "SELECT record FROM history_turns WHERE conversation = ? ORDER BY place DESC LIMIT ?"
        return self._execute(query, conversation, last or -1)[0][::-1]

    def append_record(self, conversation: str, record: bytes) -> None:
        self._execute("INSERT INTO history_turns VALUES (NULL, ?, ?)", conversation, record)

    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        if new is None:
            return self._execute(f"DELETE FROM history_turns WHERE place = {_ROW_ID}", conversation, old)[1]
        query = f"UPDATE history_turns SET record = ? WHERE place = {_ROW_ID}"
        return self._execute(query, new, conversation, old)[1]

    def delete_records(self, conversation: str) -> None:
        self._execute("DELETE FROM history_turns WHERE conversation = ?", conversation)

    def _execute(self, query: str, *values: object) -> tuple[list[Any], bool]:
        """Return the first column of the result, and whether a row changed."""
        with self._file.transaction() as db:
            for definition in _SCHEMA:
                db.execute(f"CREATE {definition}")
            cursor = db.execute(query, values)
            return [row[0] for row in cursor], cursor.rowcount > 0
