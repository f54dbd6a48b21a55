"""The stored record of one turn, as a run creates, rewrites or restores it. The methods block."""

from collections.abc import Callable
from itertools import takewhile

from reactive_chat.stores.history.base import History
from reactive_chat.stores.history.ordering import running_turn_ids
from reactive_chat.stores.history.records import Turn, TurnStatus, decode_turn, encode_turn
from reactive_chat.stores.history.summaries import decode_summary, remove_summary

INITIAL_READ_COUNT = 64


class TurnRecord:
    def __init__(self, store: History, conversation: str, turn_id: str) -> None:
        self.store, self.conversation, self.turn_id = store, conversation, turn_id
        self.original: bytes | None = None
        """The record from before this run, if the run continues or replays a turn."""
        self._current: bytes | None = None

    def adopt(self, record: bytes | None) -> None:
        self.original = self._current = record

    def try_claim(self, record: bytes, turn: Turn) -> bool:
        """Replace `record` with `turn`, unless another run has changed it."""
        if is_claimed := self.store.replace_record(self.conversation, record, claimed := encode_turn(turn)):
            self.original, self._current = record, claimed
        return is_claimed

    def write(self, turn: Turn, encoded_prefix: bytes) -> None:
        """A new turn ends up last, since turns are ordered by their end, even if it was deleted meanwhile."""
        record, is_unfinished = encode_turn(turn, encoded_prefix), turn.status is TurnStatus.UNFINISHED
        if self.original:
            if self._replace(record):
                self._discard_later_summaries()
        else:
            if is_unfinished:
                running_turn_ids.add(self.turn_id)
            stays = self._current and (is_unfinished or self._is_last())
            if not (stays and self._replace(record)):
                self.store.append_record(self.conversation, record)
                if self._current and not stays:
                    self._delete_moved(self._current, record)
        self._current = record

    def restore(self) -> None:
        """Leave the conversation as it was before this run."""
        self._replace(self.original)

    def update(self, change: Callable[[Turn], Turn]) -> None:
        """Change the turn after its run has ended, when it may have been edited or deleted."""
        while record := self._find():
            if self.store.replace_record(self.conversation, record, encode_turn(change(decode_turn(record)))):
                return self._discard_later_summaries()

    def close(self) -> None:
        running_turn_ids.discard(self.turn_id)

    def select(self, records: list[bytes]) -> bytes | None:
        encoded_id = self.turn_id.encode()
        return next(
            (r for r in reversed(records) if encoded_id in r and decode_turn(r).id == self.turn_id), None
        )

    def _delete_moved(self, old: bytes | None, new: bytes) -> None:
        """Another process may have added a summary to `old`."""
        while old and not self.store.replace_record(self.conversation, old, None):
            old = self.select([r for r in self.store.read_records(self.conversation, None) if r != new])

    def _discard_later_summaries(self) -> None:
        """They cover the turn as it was before a change."""
        records = [] if self._is_last() else self.store.read_records(self.conversation, None)
        for record in filter(decode_summary, takewhile(lambda r: not self.select([r]), reversed(records))):
            self.store.replace_record(self.conversation, record, remove_summary(record))

    def _is_last(self) -> bool:
        return bool(self.select(self.store.read_records(self.conversation, 1)))

    def _replace(self, record: bytes | None) -> bool:
        """False if the turn is not stored."""
        old = self._current
        while old and old != record and not self.store.replace_record(self.conversation, old, record):
            old = self._find()
        return bool(old)

    def _find(self) -> bytes | None:
        latest = self.store.read_records(self.conversation, INITIAL_READ_COUNT)
        if (record := self.select(latest)) or len(latest) < INITIAL_READ_COUNT:
            return record
        return self.select(self.store.read_records(self.conversation, None))
