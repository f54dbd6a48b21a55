"""Opens a turn against the stored conversation, and saves it. The methods block, one at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.advisors._memory.compaction import Compaction
from reactive_chat.advisors._memory.shrinking import ShrinkingModel
from reactive_chat.advisors._memory.turn_record import INITIAL_READ_COUNT, TurnRecord
from reactive_chat.advisors._memory.window import Window
from reactive_chat.advisors.chain import Next, build_chain
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.late_results import INTERRUPTED_MESSAGE
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_rounds import apply_decided_results, find_unanswered_calls
from reactive_chat.execution.context_keys import MEMORY_PROMPT, MemoryPrompt, TurnIdentity
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.flux import Flux, defer_stream, map_scheduler
from reactive_chat.operators._masked_calls import remove_marks
from reactive_chat.stores.history.base import History
from reactive_chat.stores.history.ordering import running_turn_ids
from reactive_chat.stores.history.records import (
    Turn,
    TurnStatus,
    decode_readable_turns,
    decode_turn,
)
from reactive_chat.tools.base import build_error_result

TURN_ID_KEY = "reactive_chat.turn_id"
"""The key in a request's context that names its turn. `web` derives the name from the client's message id."""
CLIENT_HISTORY_KEY = "reactive_chat.client_history"
"""In a request's context if its messages are a web client's unverified history, which must not be stored."""
_NOT_PENDING_MESSAGE = (
    "No call is waiting for this in the stored conversation: it was resumed already, or a newer turn followed"
)


def build_interrupted_result(call: ToolCall) -> ToolMessage:
    return build_error_result(call, INTERRUPTED_MESSAGE)


def continues_turn(request: ChatRequest) -> bool:
    """Whether `request` brings decisions or results for pending calls, or no message at all."""
    last_role = next((m.role for m in reversed(request.messages) if m.role != "system"), "tool")
    return bool(request.toolbox.decisions) or last_role == "tool"


class StoredTurn:
    """A new turn, or the last one again if the request brings decisions or results for its calls."""

    def __init__(
        self,
        store: History,
        window: Window,
        conversation: str,
        request: ChatRequest,
        identity: TurnIdentity | None,
        run_id: str | None,
    ) -> None:
        self._store, self._window, self._conversation, self._request = store, window, conversation, request
        self._identity, self._run_id = identity, run_id
        self._earlier_roles: tuple[str, ...] = ()
        turn_id = identity.id if identity else request.context.get(TURN_ID_KEY) or generate_id("turn")
        self.record = TurnRecord(store, conversation, turn_id)
        self.memory_prompt = MemoryPrompt()
        self._compaction: Compaction | None = None
        self._replaced_call_ids: tuple[str, ...] = ()
        self.messages: list[Message] = []
        """The turn's messages before this run."""

    def open(self) -> ChatRequest:
        """Read the history, and return the request to send."""
        incoming = self._request.messages
        start = next((n for n, message in enumerate(incoming) if message.role != "system"), len(incoming))
        records = self._store.read_records(self._conversation, INITIAL_READ_COUNT)
        last = next(decode_readable_turns(records[-1:]), None)
        current = _drop_resent_messages(incoming[start:], last.messages) if last else list(incoming[start:])
        paused = None
        if self._request.toolbox.decisions or (current[0].role == "tool" if current else last is not None):
            self._check_pending(last, current)
            assert last is not None
            self.record.turn_id, self._replaced_call_ids = last.id, last.replaced_call_ids
            self._earlier_roles = tuple(message.role for message in last.messages)
            current, paused = [*last.messages, *current], records[-1]

        prompt = Prompt([*incoming[:start], *current], self._request.options)
        self._system, self._current = incoming[:start], current
        if self._window.compact_with is None:
            request = self._build_request(self._select_history(records, prompt))
        else:
            self._compaction = Compaction(self.record, self._window, prompt)
            self._compaction.read_history(records)
            request = self._build_request(self._compaction.history)
        messages = remove_marks([message for message in current if message.role != "system"])
        if paused:
            self._claim(paused, messages)
        elif self._identity and (cache := self._identity.record_cache) is not None:
            self.record.adopt(self._find_replayed_record(records, cache))
            if self.record.original:  # A replay sends nothing, so it needs no summary.
                self._compaction = None
        self.messages = messages
        return request

    def _select_history(self, records: list[bytes], prompt: Prompt) -> list[Message]:
        count = INITIAL_READ_COUNT
        while True:
            turns = (
                t
                for t in decode_readable_turns(records)
                if t.id != self.record.turn_id and t.id not in running_turn_ids
            )
            earlier, has_capacity = self._window.select(turns, prompt)
            if not has_capacity or len(records) < count:
                return earlier
            records = self._store.read_records(self._conversation, count := count * 4)

    def _build_request(self, earlier: list[Message]) -> ChatRequest:
        history, current = remove_marks(earlier), self._current
        self.memory_prompt = MemoryPrompt(self._request.messages, history)
        request = self._request.with_messages([*self._system, *history, *current])
        toolbox = request.toolbox.with_paused_message(current)
        return replace(request, toolbox=toolbox, wrap_model=partial(ShrinkingModel, history, current))

    def send(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        """Return the stream of `request`, which `open` has returned. It first summarizes evicted turns."""
        compaction, self._compaction = self._compaction, None
        if compaction and compaction.evicted:

            async def compact(context: SubscriptionContext) -> Flux[ChatResponse]:
                await compaction.compact(request, next, context)
                return self.send(self._build_request(compaction.history), next)

            return defer_stream(lambda context: build_chain([lambda *_: compact(context)], next)(request))
        if not self._identity:
            return next(request)
        return map_scheduler(next(request), lambda s: s.with_value(MEMORY_PROMPT, self.memory_prompt))

    def _find_replayed_record(
        self, latest: list[bytes], cache: dict[object, dict[str, bytes]]
    ) -> bytes | None:
        """The record of this turn that an earlier run of its checkpointed row has stored, if any."""
        if (record := self.record.select(latest)) or len(latest) < INITIAL_READ_COUNT:
            return record
        if (key := (id(self._store), self._conversation)) not in cache:
            records = self._store.read_records(self._conversation, None)
            cache[key] = {turn.id: record for record in records for turn in decode_readable_turns([record])}
        return cache[key].get(self.record.turn_id)

    def _check_pending(self, last: Turn | None, incoming: Sequence[Message]) -> None:
        def read_earlier_messages() -> Iterator[Message]:
            turns = list(decode_readable_turns(self._store.read_records(self._conversation, None)))
            messages = [m for turn in reversed(turns) for m in turn.messages if m.role == "assistant"]
            yield from messages[:-1]
            yield AssistantMessage([ToolCall(id) for turn in turns for id in turn.replaced_call_ids])

        decisions = self._request.toolbox.decisions
        pending = {call.id: call for call in last.pending_calls} if last else {}
        answered = [message.tool_call_id for message in incoming if isinstance(message, ToolMessage)]
        if last is None or not pending.keys() >= {*decisions, *answered}:
            raise ConfigurationError(_NOT_PENDING_MESSAGE)
        for id, decision in decisions.items():
            decision.check_matches(pending[id], read_earlier_messages())

    def _claim(self, paused: bytes, messages: list[Message]) -> None:
        """Afterwards no call is pending, so a second approval runs nothing, even after a crash."""
        placeholders = map(build_interrupted_result, find_unanswered_calls(messages))
        if not self.record.try_claim(
            paused, self._build_turn([*messages, *placeholders], TurnStatus.UNFINISHED)
        ):
            raise ConfigurationError(_NOT_PENDING_MESSAGE)

    def _build_turn(
        self, messages: Sequence[Message], status: TurnStatus, reason: FinishReason | None = None
    ) -> Turn:
        ordered = tuple(apply_decided_results(messages))
        turn = Turn(self.record.turn_id, ordered, status, reason, self._replaced_call_ids)
        return replace(turn, run_id=self._run_id, earlier_roles=self._earlier_roles)

    def save(
        self,
        messages: Sequence[Message],
        status: TurnStatus,
        reason: FinishReason | None = None,
        encoded_prefix: bytes = b"",
    ) -> None:
        """`encoded_prefix`, from `encode_messages`, has the turn's messages before `messages`."""
        if not self._is_replay_of_ended_turn():
            self._replaced_call_ids += self._store._deleted_call_ids.pop(self._conversation, ())
            self.record.write(self._build_turn(messages, status, reason), encoded_prefix)

    def _is_replay_of_ended_turn(self) -> bool:
        """Its record may have changed since, as by an approval, which a replay must not undo."""
        if not (self._identity and self.record.original and self._identity.is_replayed()):
            return False
        return decode_turn(self.record.original).status not in (TurnStatus.UNFINISHED, TurnStatus.FAILED)

    def save_late_result(self, result: ToolMessage) -> None:
        """Replace a call's placeholder with its result."""

        def replace_placeholder(turn: Turn) -> Turn:
            placeholder = result.tool_call_id, INTERRUPTED_MESSAGE
            messages = [
                result if isinstance(m, ToolMessage) and (m.tool_call_id, m.text) == placeholder else m
                for m in turn.messages
            ]
            return replace(turn, messages=tuple(messages))

        self.record.update(replace_placeholder)


def _drop_resent_messages(incoming: Sequence[Message], last: Sequence[Message]) -> list[Message]:
    """Drop the paused turn that a caller sends back, as it must without memory. It is already stored."""
    if not find_unanswered_calls(last):
        return list(incoming)
    call_index = max(n for n, message in enumerate(last) if message.role == "assistant")
    calls = _get_call_ids(last[call_index])
    resent_indexes = [n for n, message in enumerate(incoming) if _get_call_ids(message) == calls]
    if not resent_indexes:
        return list(incoming)
    stored = {m.tool_call_id for m in last[call_index:] if isinstance(m, ToolMessage)}
    rest = list(incoming[resent_indexes[-1] + 1 :])
    for message in last[call_index:]:
        if message.role == "user" and message in rest:  # A steering message that waits for the decision.
            rest.remove(message)
    return [m for m in rest if not (isinstance(m, ToolMessage) and m.tool_call_id in stored)]


def _get_call_ids(message: Message) -> list[str]:
    return [call.id for call in message.tool_calls] if isinstance(message, AssistantMessage) else []
