"""Reads a conversation in order, except that a call takes its result from anywhere in its turn."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage


class HistoryReader:
    """Read all replies of a turn before using its results.

    Attributes:
        messages: The whole conversation.
        unread: The messages to read, as a stack that the caller fills.
        taken: The results that calls have taken in the current turn.
        queues: The results that `extract_results` has removed from `unread` and no call has taken, by
            call id, or None.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages
        self.unread: list[Message] = []
        self.taken: list[ToolMessage] = []
        self.queues: dict[str, deque[ToolMessage]] | None = None
        self._extracted: list[ToolMessage] = []

    def is_open(self) -> bool:
        """Return whether no user or system message follows the current turn's replies."""
        return len(self.unread) < self._open_message_count

    @cached_property
    def _open_message_count(self) -> int:
        """The number of messages from the first reply after the last user or system message."""
        last = [*takewhile(lambda message: message.role in ("assistant", "tool"), reversed(self.messages))]
        return max((count for count, m in enumerate(last, 1) if m.role == "assistant"), default=0)

    def take_result(self, call_id: str) -> ToolMessage | None:
        """Remove and return the turn's first result for `call_id`."""
        result = self.unread[-1] if self.unread else None
        if type(result) is ToolMessage and result.tool_call_id == call_id:
            del self.unread[-1]
        elif queue := self.extract_results().get(call_id):
            result = queue.popleft()
        else:
            return None
        self.taken.append(result)
        return result

    def extract_results(self) -> dict[str, deque[ToolMessage]]:
        """Move the turn's results to `queues`, once, and return it."""
        if self.queues is None:
            self.queues, self._extracted, others = {}, [], []
            while self.unread and type(self.unread[-1]) is not AssistantMessage:
                if type(message := self.unread.pop()) is ToolMessage:
                    self._extracted.append(message)
                    self.queues.setdefault(message.tool_call_id, deque()).append(message)
                else:
                    others.append(message)
            self.unread += reversed(others)
        return self.queues

    def take_orphans(self, *, keeps_duplicates: bool) -> list[ToolMessage]:
        """Remove and return the turn's results that equal none that a call has taken."""
        self.extract_results()
        self.queues, taken = None, set(self.taken)
        results = self._extracted if keeps_duplicates else dict.fromkeys(self._extracted)
        return [result for result in results if result not in taken]
