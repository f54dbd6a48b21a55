"""Event ids for a logged stream. A reconnection encodes the log again, so its usage totals are the same."""

import re

LAST_ID = "end"
EVENT_ID_PATTERN = re.compile(r"[0-9]{1,18}(\.[0-9]{1,9})?")


class EventIds:
    """Labels events, and drops those up to `last_id`.

    An item's last event has its cursor, such as "7". Its other events count from the previous cursor: "6.1".
    """

    def __init__(self, last_id: str | None) -> None:
        cursor, _, event_count = (last_id or "0").partition(".")
        self._received = int(cursor), int(event_count or 0)
        self._cursor = 0

    def label_item(self, text: str, cursor: int | None) -> str:
        """An item that was mapped from a `RunEvent` has no `cursor`, so it is counted."""
        self._cursor = cursor or self._cursor + 1
        if self._cursor <= self._received[0]:
            return ""
        return self._label(text, self._cursor - 1, str(self._cursor))

    def label_end(self, text: str) -> str:
        return self._label(text, self._cursor, LAST_ID)

    def _label(self, text: str, previous_cursor: int, last_id: str) -> str:
        events, labeled = text.split("\n\n")[:-1], ""
        for count, event in enumerate(events, 1):
            if count == len(events):
                labeled += f"id: {last_id}\n{event}\n\n"
            elif (previous_cursor, count) > self._received:
                labeled += f"id: {previous_cursor}.{count}\n{event}\n\n"
        return labeled
