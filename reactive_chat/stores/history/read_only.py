"""A view of a history that discards writes, for a dry run."""

from reactive_chat.stores.history.base import History


class ReadOnlyHistory(History):
    def __init__(self, store: History) -> None:
        self._store = store
        self.is_blocking = store.is_blocking  # type: ignore[misc]

    def conversations(self) -> list[str]:
        return self._store.conversations()

    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        return self._store.read_records(conversation, last)

    def append_record(self, conversation: str, record: bytes) -> None:
        pass

    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        return True

    def delete_records(self, conversation: str) -> None:
        pass
