"""Unique tool call ids. Some providers reuse an id, and an AG-UI client merges calls that share one."""

from collections.abc import Iterable
from typing import Any

_SEPARATOR = "#repeat-"


class CallIds:
    """Gives a reused id a suffix. A result or an event belongs to the latest call with its id."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._latest: dict[str, str] = {}

    def add_call(self, call_id: str) -> str:
        if call_id in self._used:
            call_id = f"{get_original_id(call_id)}{_SEPARATOR}{len(self._used)}"
        self._used.add(call_id)
        self._latest[get_original_id(call_id)] = call_id
        return call_id

    def get_latest(self, call_id: str) -> str:
        return self._latest.get(call_id, call_id)

    def add_messages(self, messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add the calls of AG-UI `messages`, and return the messages with unique ids."""
        renamed = []
        for message in messages:
            if message["role"] == "assistant" and (calls := message.get("toolCalls")):
                message = message | {
                    "toolCalls": [call | {"id": self.add_call(call["id"])} for call in calls]
                }
            elif message["role"] == "tool" and (call_id := message.get("toolCallId")):
                message = message | {"toolCallId": self.get_latest(call_id)}
            renamed.append(message)
        return renamed


def get_original_id(call_id: str) -> str:
    return call_id.partition(_SEPARATOR)[0]
