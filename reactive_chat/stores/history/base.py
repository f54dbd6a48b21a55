"""The interface of a conversation store, and the operations built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice

from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat._internal.validation import check_type
from reactive_chat.domain.errors import ConfigurationError, StoreError
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import MessageLike, as_messages
from reactive_chat.domain.response import FinishReason
from reactive_chat.domain.tool_rounds import find_unanswered_calls
from reactive_chat.stores.backends import Backend
from reactive_chat.stores.history.ordering import run_in_order, running_turn_ids
from reactive_chat.stores.history.records import ConversationId, Turn, TurnStatus, decode_turn, encode_turn

type _TurnUpdate = Callable[[Sequence[Message]], Sequence[Message]]

_MAX_DELETED_CALL_ENTRIES = 1024


class History(Backend, ABC):
    """A store with a list of opaque records for each conversation.

    A subclass implements the five abstract methods, each of them atomically. All methods block. An exception
    from one of the five reaches streams and the other methods' callers as a `StoreError`.
    """

    @abstractmethod
    def conversations(self) -> list[str]:
        """Return the sorted ids of the conversations that have a record."""

    @abstractmethod
    def read_records(self, conversation: str, last: int | None) -> list[bytes]:
        """Read a conversation's most recent records.

        Args:
            conversation: The conversation id.
            last: The maximum number of records, or None for all.

        Returns:
            The records, oldest first.
        """

    @abstractmethod
    def append_record(self, conversation: str, record: bytes) -> None:
        """Append `record` to the records of `conversation`."""

    @abstractmethod
    def replace_record(self, conversation: str, old: bytes, new: bytes | None) -> bool:
        """Replace or delete one record.

        Args:
            conversation: The conversation id.
            old: The record to replace. It is near the end of the list.
            new: The replacement, or None to delete `old`.

        Returns:
            False if `old` was not found.
        """

    @abstractmethod
    def delete_records(self, conversation: str) -> None:
        """Delete all records of `conversation`."""

    def messages(self, conversation_id: ConversationId) -> list[Message]:
        """Return all stored messages of a conversation, regardless of the memory window.

        Args:
            conversation_id: A non-blank str, an int or a UUID.

        Raises:
            ConfigurationError: `conversation_id` is invalid.
            StoreError: A record is corrupt or has another format version.
        """
        return [message for turn in self.turns(conversation_id) for message in turn.messages]

    def turns(self, conversation_id: ConversationId, *, before_run: str | None = None) -> list[Turn]:
        """Return all turns of a conversation, each with its messages and how it ended.

        Args:
            conversation_id: A non-blank str, an int or a UUID.
            before_run: The id of a `RunManager` run to exclude, for a caller that then attaches to it.
                A turn that it started is omitted, and one that it continued is returned as it was before.
        """
        records = run_in_order(conversation_id, lambda conversation: self.read_records(conversation, None))
        turns: dict[str, Turn] = {}
        for turn in map(decode_turn, records):
            turns.pop(turn.id, None)  # The earlier record of a turn that is being moved.
            turns[turn.id] = turn
        return [earlier for turn in turns.values() if (earlier := _exclude_run(turn, before_run))]

    def pending_calls(self, conversation_id: ConversationId) -> tuple[ToolCall, ...]:
        """Return the calls of the conversation `conversation_id` that wait for `approve` or `deny`."""
        records = run_in_order(conversation_id, lambda conversation: self.read_records(conversation, 1))
        return decode_turn(records[-1]).pending_calls if records else ()

    def add_turn(
        self,
        conversation_id: ConversationId,
        messages: MessageLike | Sequence[MessageLike],
        *,
        status: TurnStatus | None = None,
        run_id: str | None = None,
    ) -> None:
        """Append one turn to a conversation.

        Args:
            conversation_id: A non-blank str, an int or a UUID.
            messages: The turn's messages, as strings, messages or dicts.
            status: How the turn ended.
            run_id: The `RunManager` run that produced the turn, for `turns(before_run=)`.

        Raises:
            ConfigurationError: `conversation_id` is invalid, or `messages` is empty or has a system message.
        """
        turn = as_messages(messages)
        if not turn or any(message.role == "system" for message in turn):
            raise ConfigurationError("messages must be non-empty and must not contain a system message")
        check_type("status", status, TurnStatus | None, "a TurnStatus")
        check_type("run_id", run_id, str | None, "a str")
        record = encode_turn(Turn(generate_id("turn"), turn, status, run_id=run_id))
        run_in_order(conversation_id, lambda conversation: self.append_record(conversation, record))

    def clear(self, conversation_id: ConversationId) -> None:
        """Delete all turns of the conversation `conversation_id`."""

        def delete(conversation: str) -> None:
            with suppress(StoreError):
                for record in self.read_records(conversation, 1):
                    self._remember_deleted_calls(conversation, decode_turn(record))
            self.delete_records(conversation)

        run_in_order(conversation_id, delete)

    def drop_last_turn(self, conversation_id: ConversationId) -> list[Message]:
        """Delete the last turn of the conversation `conversation_id`.

        Returns:
            The deleted messages, or an empty list if the conversation has no turn.
        """
        return list(run_in_order(conversation_id, partial(self._update_last_turn, lambda _: ())))

    def replace_last_answer(self, conversation_id: ConversationId, text: str) -> None:
        """Replace the last turn's answer. The user message and the tool rounds remain.

        Args:
            conversation_id: A non-blank str, an int or a UUID.
            text: The new answer. An empty string deletes the answer.

        Raises:
            ConfigurationError: `text` is not a str, or the conversation has no turn.
        """
        check_type("text", text, str, "a str")
        update = partial(self._update_last_turn, partial(_replace_answer, text))
        if not run_in_order(conversation_id, update):
            raise ConfigurationError(f"Conversation {conversation_id!r} has no turn to update")

    def _update_last_turn(self, update: _TurnUpdate, conversation: str) -> Sequence[Message]:
        while True:
            records = reversed(self.read_records(conversation, 1 + len(running_turn_ids)))
            if not (record := next((r for r in records if decode_turn(r).id not in running_turn_ids), None)):
                return ()
            turn = decode_turn(record)
            updated = update(turn.messages)
            new_record = encode_turn(replace(turn, messages=tuple(updated))) if updated else None
            if self.replace_record(conversation, record, new_record):
                if not updated:
                    self._remember_deleted_calls(conversation, turn)
                return turn.messages

    @cached_property
    def _deleted_call_ids(self) -> dict[str, tuple[str, ...]]:
        """By conversation, the ids of deleted calls, until memory stores them with the next turn."""
        return {}

    def _remember_deleted_calls(self, conversation: str, turn: Turn) -> None:
        """A decision on a deleted call must not match a new call that reuses its id."""
        ids = [call.id for m in turn.messages if isinstance(m, AssistantMessage) for call in m.tool_calls]
        if ids := [*ids, *turn.replaced_call_ids, *self._deleted_call_ids.pop(conversation, ())]:
            self._deleted_call_ids[conversation] = tuple(dict.fromkeys(ids))
            for oldest in list(self._deleted_call_ids)[:-_MAX_DELETED_CALL_ENTRIES]:
                self._deleted_call_ids.pop(oldest, None)


def _exclude_run(turn: Turn, run_id: str | None) -> Turn | None:
    if run_id is None or turn.run_id != run_id:
        return turn
    # Not a prefix: the run inserts its results ahead of user messages that waited for the decision.
    remaining = iter(turn.messages)
    messages = tuple(
        m for role in turn.earlier_roles for m in islice((m for m in remaining if m.role == role), 1)
    )
    if find_unanswered_calls(messages):
        return Turn(turn.id, messages, TurnStatus.PAUSED, FinishReason.TOOL_CALLS)
    return Turn(turn.id, messages) if messages else None


def _replace_answer(text: str, turn: Sequence[Message]) -> list[Message]:
    """The old answer's reasoning and signatures are dropped, because they are valid only for its text."""
    *rest, last = turn
    if not isinstance(last, AssistantMessage) or last.tool_calls:
        rest.append(last)
    return [*rest, AssistantMessage(text)] if text else rest
