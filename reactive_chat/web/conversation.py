"""A stored conversation as a page sees it: turns with the client's message ids, and the open run."""

import asyncio
from collections.abc import Sequence
from hashlib import sha256
from itertools import dropwhile
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from reactive_chat.advisors.chain import Advisor
from reactive_chat.domain.messages import Message, ToolMessage
from reactive_chat.domain.parts import Text, ToolCall
from reactive_chat.domain.response import FinishReason
from reactive_chat.flux import Flux
from reactive_chat.operators import map_async
from reactive_chat.runs import RunInfo, RunManager, RunStatus
from reactive_chat.stores.history.base import History
from reactive_chat.stores.history.ordering import run_in_order, running_turn_ids
from reactive_chat.stores.history.records import (
    ConversationId,
    Turn,
    TurnStatus,
    decode_turn,
    decode_turn_id,
    validate_conversation_id,
)


class _RunInput(msgspec.Struct):
    """The metadata of a run. Memory may store the question only when the run ends."""

    turn_id: str = ""
    input_messages: tuple[Message, ...] = ()
    continues_turn: bool = False
    version: int = 1


class Conversation(msgspec.Struct):
    turns: list[Turn]
    run: RunInfo | None = None
    open_events: Flux[Any] | None = None
    """The events that follow the last turn's messages, if the store lacks their outcome."""


def read_visible_turns(
    store: History, conversation_id: ConversationId, before_run: str | None = None
) -> list[Turn]:
    return list(map(_omit_withheld_answer, store.turns(conversation_id, before_run=before_run)))


def _omit_withheld_answer(turn: Turn) -> Turn:
    """A `return_direct` result has the whole answer, of which `guard_output` may have blocked a part."""
    is_whole = turn.status in (TurnStatus.COMPLETED, TurnStatus.PAUSED, None)
    if not turn.messages or (is_whole and turn.finish_reason is not FinishReason.CONTENT_FILTER):
        return turn
    messages = list(turn.messages)
    end = len(messages) - (messages[-1].role == "assistant")
    start = next((index + 1 for index in reversed(range(end)) if messages[index].role != "tool"), 0)
    results = [m for m in messages[start:end] if isinstance(m, ToolMessage) and not m.is_error]
    answer = "".join(message.text for message in messages[end:])
    if len(results) == end - start and "\n".join(result.text for result in results).startswith(answer):
        messages[start:end] = [replace(result, content="") for result in results]
    return replace(turn, messages=tuple(messages))


def build_turn_id(conversation: str, message_id: str) -> str:
    """Turn ids must be ASCII, and differ between conversations."""
    return f"{sha256(conversation.encode()).hexdigest()[:16]}:{quote(message_id, safe='')}"


def get_message_id(turn_id: str) -> str:
    """The id of the turn's question."""
    return unquote(turn_id.rpartition(":")[2])


def read_records(store: History, conversation: str, last: int | None) -> list[bytes]:
    return run_in_order(conversation, lambda _: store.read_records(conversation, last))


def get_pending_calls(turns: Sequence[Turn]) -> tuple[ToolCall, ...]:
    return turns[-1].pending_calls if turns and turns[-1].status in (TurnStatus.PAUSED, None) else ()


def build_run_metadata(turn_id: str, messages: Sequence[Message], continues_turn: bool) -> Any:
    """Media is left out, since every status query reads the metadata."""
    texts = [replace(m, content=[part for part in m.parts if isinstance(part, Text)]) for m in messages]
    return msgspec.json.decode(msgspec.json.encode(_RunInput(turn_id, tuple(texts), continues_turn)))


def create_turn_remover(store: History, conversation: str, message_id: str) -> Advisor:
    """Return an advisor that first deletes the turn of `message_id`, and all later turns."""

    def is_kept(record: bytes) -> bool:
        turn_id = decode_turn_id(record)
        return turn_id in running_turn_ids or get_message_id(turn_id) != message_id

    def find_obsolete_ids() -> set[str]:
        records = dropwhile(is_kept, read_records(store, conversation, None))
        # Decoded whole, so that an unreadable record raises before any turn is deleted.
        return {decode_turn(record).id for record in records} - running_turn_ids

    def find_last_ended_id() -> str | None:
        records = read_records(store, conversation, 1 + len(running_turn_ids))
        return next((id for id in map(decode_turn_id, reversed(records)) if id not in running_turn_ids), None)

    def remove_turns() -> None:
        while obsolete_ids := find_obsolete_ids():
            # Another process may add or delete a turn at any time.
            while find_last_ended_id() in obsolete_ids:
                store.drop_last_turn(conversation)

    removal = Flux.just(remove_turns).pipe(map_async(asyncio.to_thread))
    return lambda request, next: removal.concat_map(lambda _: next(request))


def load_conversation(
    store: History, conversation_id: ConversationId, runs: RunManager | None
) -> Conversation:
    # The run is read first: if it has ended, the store has its turn.
    if not (runs and (run := runs.get_run(validate_conversation_id(conversation_id)))):
        return Conversation(read_visible_turns(store, conversation_id))
    run_input = msgspec.convert(run.metadata or {}, _RunInput)
    if run.status is not RunStatus.RUNNING:
        turns = read_visible_turns(store, conversation_id)
        own = next((t for t in turns if t.id == run_input.turn_id or t.run_id == run.id), None)
        if run.status is not RunStatus.FAILED or (own and own.status is not TurnStatus.UNFINISHED):
            return Conversation(turns, run)
    turns = read_visible_turns(store, conversation_id, run.id)
    opened = Turn(run_input.turn_id or run.id, run_input.input_messages, TurnStatus.UNFINISHED)
    index = next(
        (n for n, turn in enumerate(turns) if get_message_id(turn.id) == get_message_id(opened.id)), None
    )
    if run_input.continues_turn:
        if index is None:  # The conversation was cleared.
            return Conversation(turns)
        opened = replace(opened, messages=turns[index].messages + opened.messages)
    return Conversation([*turns[:index], opened], run, runs.attach(run.id))
