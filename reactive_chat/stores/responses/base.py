"""The interface of a response cache's store."""

from abc import ABC, abstractmethod

from reactive_chat.stores.backends import Backend


class ResponseStore(Backend, ABC):
    """Opaque entries by key, for `cached`. Each method is atomic, and blocks."""

    @abstractmethod
    def read_response(self, key: str) -> bytes | None:
        """Delete the expired entries, and return the entry for `key`, or None."""

    @abstractmethod
    def write_response(self, key: str, entry: bytes, ttl: float | None) -> None:
        """Set the `entry` for `key`. It expires after `ttl` seconds, or never if `ttl` is None."""

    @abstractmethod
    def delete_responses(self, prefix: str = "") -> None:
        """Delete the entries whose key starts with `prefix`, which by default are all."""
