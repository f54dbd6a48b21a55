"""Builds a turn's messages from its chunks, tool calls and steering messages."""

from collections.abc import Sequence

import msgspec

from reactive_chat.advisors._memory.delivery import (
    LastRunAggregator,
    build_delivered_messages,
    merge_steering,
)
from reactive_chat.advisors._memory.tool_log import RoundResults, TurnToolLog
from reactive_chat.advisors._memory.turn import StoredTurn
from reactive_chat.domain.messages import Message
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_rounds import apply_decided_results
from reactive_chat.execution.steering import SteeringInbox
from reactive_chat.flux.delivery import Position
from reactive_chat.operators._redact import Redactor
from reactive_chat.stores.history.records import TurnStatus, encode_messages


class _Prefix(msgspec.Struct):
    """A turn's finished tool rounds: their encoded messages, and the input that they were built from."""

    encoded: bytes = b""
    chunk_count: int = 0
    call_count: int = 0
    steering_count: int = 0
    run_id: str | None = None
    request_ids: set[str | None] = msgspec.field(default_factory=set)
    aggregator: LastRunAggregator = msgspec.field(default_factory=LastRunAggregator)
    """For the chunks after the prefix."""

    def is_outdated_by(self, chunks: Sequence[ChatResponse], rounds: RoundResults) -> bool:
        """Whether later input may change the prefix, as when an inner advisor delays chunks or retries."""
        request_ids = _get_request_ids(chunks, rounds)
        return (
            None in request_ids
            or not self.request_ids.isdisjoint(request_ids)
            or any(chunk.messages or chunk.metadata.run_id != self.run_id for chunk in chunks)
        )


class TurnBuilder:
    """A write during the turn builds and encodes only the messages that follow its finished rounds."""

    def __init__(
        self,
        turn: StoredTurn,
        tool_log: TurnToolLog,
        inbox: SteeringInbox | None,
        outer_redactors: Sequence[Redactor],
    ) -> None:
        self._turn, self._tool_log, self._inbox, self._redactors = turn, tool_log, inbox, outer_redactors
        self._prefix = _Prefix()

    def build_final(
        self, chunks: Sequence[ChatResponse], position: Position | None
    ) -> tuple[list[Message], FinishReason | None]:
        """Return all messages up to `position`, and the finish reason if the last request is whole."""
        rounds, prefix = self._tool_log.get_final_results(), _Prefix()
        delivered, reason = _build_delivered(prefix, chunks, position, rounds)
        messages, waiting = self._merge(prefix, delivered, rounds)
        return messages + waiting, reason

    def save_progress(self, all_chunks: Sequence[ChatResponse]) -> None:
        """Write the turn as unfinished. Another thread may append to `all_chunks` meanwhile."""
        prefix = self._prefix
        rounds, finished_call_count = self._tool_log.get_progress(prefix.call_count)
        chunks = all_chunks[prefix.chunk_count :]
        if prefix.encoded and prefix.is_outdated_by(chunks, rounds):
            self._prefix = _Prefix()
            return self.save_progress(all_chunks)
        delivered, _ = _build_delivered(prefix, chunks, Position(len(chunks)), rounds)
        messages, waiting = self._merge(prefix, delivered, rounds)
        self._turn.save(messages + waiting, TurnStatus.UNFINISHED, encoded_prefix=prefix.encoded)
        if finished_call_count and messages and messages[-1].role != "assistant":
            prefix.encoded = encode_messages(apply_decided_results(messages), prefix.encoded)
            prefix.chunk_count += len(chunks)
            prefix.call_count = finished_call_count
            prefix.steering_count += sum(message.role == "user" for message in delivered)
            prefix.run_id = chunks[-1].metadata.run_id if chunks else prefix.run_id
            prefix.request_ids |= _get_request_ids(chunks, rounds)
            prefix.aggregator = LastRunAggregator()
        return None

    def _merge(
        self, prefix: _Prefix, delivered: list[Message], rounds: RoundResults
    ) -> tuple[list[Message], list[Message]]:
        """Return the messages after `prefix`, and the steering messages that were not delivered."""
        earlier, waiting = [] if prefix.encoded else self._turn.messages, list[Message]()
        if inbox := self._inbox:
            entries = inbox.get_accepted()[prefix.steering_count :]
            stored = [inbox.redact(entry.stored, self._redactors) for entry in entries]
            delivered, waiting = merge_steering(delivered, stored)
        messages = apply_decided_results([*earlier, *delivered])
        return self._tool_log.merge_into(messages, len(earlier), rounds), waiting


def _build_delivered(
    prefix: _Prefix, chunks: Sequence[ChatResponse], position: Position | None, rounds: RoundResults
) -> tuple[list[Message], FinishReason | None]:
    last_request_id = next((round.request_id for round in reversed(rounds)), None)
    return build_delivered_messages(prefix.aggregator, chunks, position, last_request_id)


def _get_request_ids(chunks: Sequence[ChatResponse], rounds: RoundResults) -> set[str | None]:
    return {chunk.metadata.request_id for chunk in chunks} | {round.request_id for round in rounds}
