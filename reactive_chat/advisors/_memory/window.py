"""Selects the latest stored turns that fit, in a form that every provider accepts."""

from collections.abc import Iterable, Sequence
from math import inf

import msgspec

from reactive_chat._internal.validation import check_count
from reactive_chat.domain.estimate import estimate_prompt
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.models.base import ChatModel
from reactive_chat.stores.history.records import Turn
from reactive_chat.tools.base import build_error_result

NOT_RUN_MESSAGE = "This call was not run: the conversation moved on."


class Window(msgspec.Struct, frozen=True):
    max_messages: int | None
    max_tokens: int | None
    compact_with: ChatModel | None = None

    def __post_init__(self) -> None:
        for name in ("max_messages", "max_tokens"):
            check_count(name, getattr(self, name), 1, allow_none=True)

    def get_capacity(self, prompt: Prompt) -> tuple[float, float]:
        """The numbers of messages and tokens that can be added to `prompt`."""
        free_messages = (self.max_messages or inf) - sum(m.role != "system" for m in prompt.messages)
        return free_messages, self.max_tokens - estimate_prompt(prompt) if self.max_tokens else inf

    def accepts(self, prompt: Prompt) -> bool:
        return min(self.get_capacity(prompt)) >= 0

    def count_retained(self, stored: Sequence[Turn], current: Prompt) -> int:
        """Count the latest turns that compaction keeps: those within half the capacity, or one that fits."""
        (max_messages, max_tokens), message_count, token_count = self.get_capacity(current), 0, 0
        for index, turn in enumerate(complete_turn(stored_turn.messages) for stored_turn in stored):
            message_count, token_count = (
                message_count + len(turn),
                token_count + estimate_prompt(Prompt(turn)),
            )
            fraction = 0.5 if index else 1
            if message_count > max_messages * fraction or token_count > max_tokens * fraction:
                return index
        return len(stored)

    def select(self, stored: Iterable[Turn], current: Prompt) -> tuple[list[Message], bool]:
        """The turns that fit before `current`, which is always sent, and whether more could fit.

        `stored` has the latest turn first.
        """
        free_messages, free_tokens = self.get_capacity(current)
        turns: list[list[Message]] = []

        def try_add(turn: list[Message]) -> bool:
            nonlocal free_messages, free_tokens
            tokens = estimate_prompt(Prompt(turn)) if self.max_tokens else 0
            if len(turn) > free_messages or tokens > free_tokens:
                return False
            free_messages, free_tokens = free_messages - len(turn), free_tokens - tokens
            turns.extend([turn] if turn else [])
            return True

        has_capacity = True
        for turn in (complete_turn(stored_turn.messages) for stored_turn in stored):
            if not (has_capacity := try_add(turn)):
                # A turn with many tool rounds is still sent as its question and answer.
                try_add([m for m in turn if m.role == "user" or (m is turn[-1] and m.role == "assistant")])
                while turns and turns[-1][0].role != "user":
                    turns.pop()
                break
        return [message for turn in reversed(turns) for message in turn], has_capacity


def complete_turn(turn: Sequence[Message]) -> list[Message]:
    """Providers require a result for every call, and reject a blank answer."""
    messages: list[Message] = []
    calls: Sequence[ToolCall] = ()
    for message in (*turn, None):
        if isinstance(message, ToolMessage):
            calls = [call for call in calls if call.id != message.tool_call_id]
        else:
            if calls:
                messages += [build_error_result(call, NOT_RUN_MESSAGE) for call in calls]
            calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
        if message:
            messages.append(message)
    if messages and isinstance(last := messages[-1], AssistantMessage):
        return messages if last.text.strip() or last.refusal or last.media else messages[:-1]
    return messages
