"""Conversation history in PostgreSQL, with one row for each record."""

from hashlib import sha256
from typing import Any

from reactive_chat.stores.history.base import History
from reactive_chat.stores.postgres.backend import Postgres
from reactive_chat.stores.postgres.encoding import SELECT_DATA, encode_key, encode_record

_LIST = "SELECT DISTINCT conversation_id, raw_conversation_id FROM history_turns"
_READ = f"""
SELECT {SELECT_DATA} FROM history_turns WHERE conversation_id = %(id)s
ORDER BY position DESC LIMIT %(last)s"""
_APPEND = """
INSERT INTO history_turns (conversation_id, raw_conversation_id, data, raw_data)
VALUES (%(id)s, %(raw_id)s, %(data)s, %(raw_data)s)"""
# A digest is cheaper to send and parse than a long record.
# FOR UPDATE compares the record again if another transaction has changed it.
_BY_RECORD = f"""
WHERE conversation_id = %(id)s AND position = (
    SELECT position FROM history_turns WHERE conversation_id = %(id)s AND sha256({SELECT_DATA}) = %(digest)s
    ORDER BY position DESC LIMIT 1 FOR UPDATE)
RETURNING position"""


class PostgresHistory(Postgres, History):
    def conversations(self) -> list[str]:
        return sorted(raw.decode(errors="surrogatepass") if raw else id for id, raw in self._execute(_LIST))

    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        return [record for (record,) in self._execute_for(conversation, _READ, last=last or None)[::-1]]

    def append_record(self, conversation: str, record: bytes) -> None:
        is_exact = encode_key(conversation) == conversation
        raw_id = None if is_exact else conversation.encode(errors="surrogatepass")
        self._execute_for(conversation, _APPEND, raw_id=raw_id, **encode_record(record))

    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        digest = sha256(old).digest()
        if new is None:
            return bool(
                self._execute_for(conversation, f"DELETE FROM history_turns {_BY_RECORD}", digest=digest)
            )
        update = f"UPDATE history_turns SET data = %(data)s, raw_data = %(raw_data)s {_BY_RECORD}"
        return bool(self._execute_for(conversation, update, digest=digest, **encode_record(new)))

    def delete_records(self, conversation: str) -> None:
        self._execute_for(conversation, "DELETE FROM history_turns WHERE conversation_id = %(id)s")

    def _execute_for(self, conversation: str, statement: str, **values: object) -> list[Any]:
        return self._execute(statement, id=encode_key(conversation), **values)
