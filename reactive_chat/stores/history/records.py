"""A conversation turn, and its encoding as one JSON record."""

import logging
from collections.abc import Iterator, Sequence
from enum import StrEnum
from uuid import UUID

import msgspec

from reactive_chat.domain.errors import ConfigurationError, StoreError
from reactive_chat.domain.messages import Message
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.response import FinishReason
from reactive_chat.domain.tool_rounds import find_pending_calls
from reactive_chat.flux.context import ContextKey

VERSION = 1

ConversationId = str | int | UUID

TURN_RUN_ID = ContextKey[str | None]("turn_run_id", None)
"""A `RunManager` sets it to its run's id, which memory stores as `Turn.run_id`."""


class TurnStatus(StrEnum):
    """How a turn ended. `UNFINISHED` means that it is still running, or that its process was killed."""

    COMPLETED = "completed"
    PAUSED = "paused"
    STOPPED = "stopped"
    FAILED = "failed"
    UNFINISHED = "unfinished"


class Turn(msgspec.Struct, frozen=True):
    """A user message and all the messages in response to it.

    Attributes:
        id: Identifies the turn.
        messages: The turn's messages, in order.
        status: How it ended. It is None if that was not recorded, as for `add_turn`.
        finish_reason: Why the last request of a completed or paused turn ended.
        replaced_call_ids: The ids of the calls of deleted turns that this one replaced.
        version: The format version of the stored record.
        run_id: The id of the `RunManager` run that last wrote the turn, or None if there was none.
        earlier_roles: The roles of the messages that the turn had before that run continued it.
    """

    id: str
    messages: tuple[Message, ...]
    status: TurnStatus | None = None
    finish_reason: FinishReason | None = None
    replaced_call_ids: tuple[str, ...] = ()
    version: int = VERSION
    run_id: str | None = None
    earlier_roles: tuple[str, ...] = ()

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """The calls that the turn ended without running. Only those of the last turn can be approved."""
        return () if self.status is TurnStatus.UNFINISHED else find_pending_calls(self.messages)


class CorruptRecordError(StoreError):
    """A record cannot be read by any version."""


class _Versioned(msgspec.Struct):
    version: int


class _Identified(msgspec.Struct, gc=False):
    id: str


_turn_decoder, _id_decoder = msgspec.json.Decoder(Turn), msgspec.json.Decoder(_Identified)


def encode_turn(turn: Turn, encoded_prefix: bytes = b"") -> bytes:
    """`encoded_prefix`, from `encode_messages`, has the messages that precede `turn.messages`."""
    fields = msgspec.structs.asdict(turn)
    if encoded_prefix:
        fields["messages"] = (msgspec.Raw(encoded_prefix), *turn.messages)
    if turn.run_id is None:
        del fields["run_id"], fields["earlier_roles"]
    return _encode_json(fields)


def encode_messages(messages: Sequence[Message], encoded_prefix: bytes) -> bytes:
    """Append at least one message to `encoded_prefix`, which is a JSON array without its brackets."""
    encoded = _encode_json(messages)[1:-1]
    return b",".join((encoded_prefix, encoded)) if encoded_prefix else encoded


def _encode_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise StoreError("Cannot encode a message as UTF-8: it contains a lone surrogate") from None


def decode_turn(record: bytes) -> Turn:
    try:
        try:
            turn = _turn_decoder.decode(record)
        except msgspec.ValidationError:
            _check_version(msgspec.json.decode(record, type=_Versioned).version)
            raise
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CorruptRecordError(f"A stored turn is corrupt: {error}") from None
    _check_version(turn.version)
    return turn


def decode_turn_id(record: bytes) -> str:
    """Decode only the id. Unlike `decode_turn`, this validates neither the messages nor the version."""
    try:
        return _id_decoder.decode(record).id
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return decode_turn(record).id  # It raises the specific error.


def decode_readable_turns(records: Sequence[bytes]) -> Iterator[Turn]:
    """The latest first. A corrupt record is skipped, since it would fail every later turn."""
    seen_ids = set()  # A process that was killed while it moved a turn has left both records.
    for record in reversed(records):
        try:
            if (turn := decode_turn(record)).id not in seen_ids:
                seen_ids.add(turn.id)
                yield turn
        except CorruptRecordError as error:
            logging.getLogger("reactive_chat").warning("A turn is left out of the prompt: %s", error)


def _check_version(version: int) -> None:
    if version != VERSION:
        raise StoreError(f"A stored turn has format version {version}; expected version {VERSION}")


def validate_conversation_id(value: object) -> str:
    """Return the id as a str. Other types are rejected: `str(None)` would be one id for all users."""
    text = str(value) if isinstance(value, ConversationId) and not isinstance(value, bool) else ""
    if not text.strip() or text.encode(errors="replace").decode() != text:
        raise ConfigurationError(
            f"conversation_id must be a non-blank str, an int or a UUID, got {value!r}."
            " Set it on a request with .context(conversation_id=...)"
        )
    return text
