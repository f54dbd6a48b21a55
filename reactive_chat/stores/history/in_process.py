"""Conversation history in process memory."""

from reactive_chat.stores.backends import InProcess
from reactive_chat.stores.history.base import History


class InProcessHistory(InProcess, History):
    def __init__(self) -> None:
        super().__init__()
        self._records: dict[str, list[bytes]] = {}

    def conversations(self) -> list[str]:
        with self._lock:
            return sorted(self._records)

    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        with self._lock:
            return self._records.get(conversation, [])[-last if last else 0 :]

    def append_record(self, conversation: str, record: bytes) -> None:
        with self._lock:
            self._records.setdefault(conversation, []).append(record)

    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        with self._lock:
            records = self._records.get(conversation, [])
            for index in reversed(range(len(records))):
                if records[index] == old:
                    records[index : index + 1] = [new] if new else []
                    if not records:
                        del self._records[conversation]
                    return True
            return False

    def delete_records(self, conversation: str) -> None:
        with self._lock:
            self._records.pop(conversation, None)
