"""The keys of a batch's rows, and the digests of their requests' contexts."""

from collections import Counter

from reactive_chat.execution.content_key import digest_parts
from reactive_chat.execution.object_digest import DigestCache, digest_object
from reactive_chat.execution.object_state import remove_row_position


def create_key(*parts: object) -> str:
    return digest_parts(*parts)[:16].hex()


class RowKeys:
    def __init__(self) -> None:
        self.turn_records: dict[object, dict[str, bytes]] = {}
        """Where memory keeps the records of long conversations, so that it reads each only once."""
        self._item_counts = Counter[bytes]()
        self._item_cache = DigestCache(is_large_only=True)
        self._context_cache = DigestCache(is_large_only=False)

    def add_item(self, item: object) -> tuple[str, bytes]:
        """Return the row's key, which counts earlier equal items, and a salt that is never stored."""
        digest = digest_object(remove_row_position(item), self._item_cache)
        self._item_counts[digest] += 1
        return create_key(digest, self._item_counts[digest]), digest

    def digest_context_value(self, value: object) -> bytes:
        """An object that rows share is read once: it may be large, and their tools may change it."""
        return digest_object(value, self._context_cache)
