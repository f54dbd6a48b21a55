"""A turn's tool calls, which are stored before and after they run, whatever the stream delivers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from threading import RLock

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.advisors._memory.turn import build_interrupted_result
from reactive_chat.advisors._memory.window import NOT_RUN_MESSAGE
from reactive_chat.advisors.steering import is_advising
from reactive_chat.domain.late_results import INTERRUPTED_MESSAGE
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.runtime.executors import log_unhandled_error
from reactive_chat.operators._masked_calls import mark_masked_message
from reactive_chat.operators._redact import Redactor
from reactive_chat.tools.base import build_error_result
from reactive_chat.tools.toolbox import Toolbox, ToolRound

type RoundResults = dict[ToolRound, dict[str, ToolMessage]]

# How long a result may wait for its chunk, which a slow subscriber or a buffering advisor delays.
_MAX_WRITE_DELAY = 0.1
# Work that outlasts its turn, such as a `must_finish` call, with the turn's conversation id.
_unfinished_calls: dict[Future[None], str] = {}
_is_in_tool = ContextVar("is_in_tool", default=False)
register_fork_hooks(after_in_child=_unfinished_calls.clear)


def delay_next_turn(conversation_id: str, work: Future[None]) -> None:
    """Make the conversation's next turn wait until `work` is done."""
    _unfinished_calls[work] = conversation_id
    work.add_done_callback(lambda _: _unfinished_calls.pop(work, None))


def run_after_unfinished_calls(
    conversation_id: str, context: SubscriptionContext, action: Callable[[], None]
) -> None:
    """A turn that a tool or a steering message's advisor starts does not wait, since that could deadlock."""
    # A future is done before its callbacks remove it.
    calls = [
        call for call, id in _unfinished_calls.copy().items() if id == conversation_id and not call.done()
    ]
    if calls and not (_is_in_tool.get() or is_advising(context)):
        calls[0].add_done_callback(lambda _: run_after_unfinished_calls(conversation_id, context, action))
    else:
        action()


class _Call(msgspec.Struct):
    round: ToolRound
    id: str
    placeholder: ToolMessage
    result: ToolMessage | None = None
    unmasked_result: ToolMessage | None = None
    has_started: bool = False
    is_due: bool = False
    """Whether to write the result ahead even without its chunk, in which an inner advisor may mask it."""


class TurnToolLog:
    """Masks what it keeps with the redactors between the tool loop and memory, so not `outer_redactors`."""

    def __init__(
        self,
        conversation_id: str,
        toolbox: Toolbox,
        outer_redactors: Sequence[Redactor],
        save_progress: Callable[[], Future[None]],
        save_late_result: Callable[[ToolMessage], Future[None]],
    ) -> None:
        self._conversation_id, self._outer_redactors = conversation_id, outer_redactors
        self._save_progress, self._save_late_result = save_progress, save_late_result
        self._must_finish_names = {tool.spec.name for tool in toolbox.tools if tool.must_finish}
        self._lock = RLock()
        self._is_closed = False
        self._calls: list[_Call] = []
        self._finished_count = 0
        """The number of leading calls whose rounds have ended, and whose results are all due."""
        self._round_writes: dict[ToolRound, Future[None]] = {}
        """The write that has all of a round's calls so far."""
        self._running: dict[Future[None], ToolCall] = {}

    async def record(
        self, round: ToolRound, call: ToolCall, proceed: Callable[[], Awaitable[ToolMessage]]
    ) -> ToolMessage:
        interrupted_result = round.annotate_result(build_interrupted_result(call))
        entry = _Call(round, call.id, self._redact(round, interrupted_result))
        with self._lock:
            if not round.request_id and (earlier := self._find_approved_call(call.id)):
                return earlier.unmasked_result or interrupted_result
            self._calls.append(entry)
        self._round_writes.pop(round, None)
        await asyncio.sleep(0)  # So that the round's parallel calls share one write.
        if round not in self._round_writes:
            self._round_writes[round] = self._save_progress()
        await _wait_for_write(self._round_writes[round])  # If that fails, the tool does not run.
        with self._lock:
            if self._is_closed:
                return build_error_result(call, "This call was not run: its turn was stopped.")
            entry.has_started, self._running[done := Future[None]()] = True, call
        _is_in_tool.set(True)
        try:
            result = await proceed()
            with self._lock:
                entry.result, entry.unmasked_result = self._redact(round, result), result
                late_write = self._save_late_result(entry.result) if self._is_closed else None
            if late_write:
                with suppress(Exception):
                    await _wait_for_write(_log_failure(late_write))
            else:
                asyncio.get_running_loop().call_later(_MAX_WRITE_DELAY, self._save_if_overdue, entry)
            return result
        finally:
            with self._lock:
                del self._running[done]
            done.set_result(None)

    def _find_approved_call(self, call_id: str) -> _Call | None:
        """An approval covers one execution, also if an inner advisor retries its request."""
        calls = (call for call in self._calls if call.has_started and not call.round.request_id)
        return next((call for call in calls if call.id == call_id), None)

    def handle_result_chunk(self) -> None:
        """If no call is running, the loop's next step follows, and its write has the result too."""
        if self._running:
            _log_failure(self._save_progress())

    def flush(self) -> Future[None]:
        with self._lock:
            calls = self._calls[self._finished_count :]
            for call in calls:
                call.is_due |= call.round is calls[-1].round
            if all(call.result and call.is_due for call in calls):
                self._finished_count = len(self._calls)
        return _log_failure(self._save_progress())

    def _save_if_overdue(self, entry: _Call) -> None:
        if not (entry.is_due or self._is_closed):
            entry.is_due = True
            _log_failure(self._save_progress())

    def close(self) -> None:
        """No call starts from now on, and a new turn waits for the running `must_finish` calls."""
        with self._lock:
            self._is_closed = True
            for done, call in self._running.items():
                if call.name in self._must_finish_names:
                    delay_next_turn(self._conversation_id, done)

    def get_final_results(self) -> RoundResults:
        with self._lock:
            return _group_results((call for call in self._calls if call.has_started), is_final=True)

    def get_progress(self, start: int) -> tuple[RoundResults, int | None]:
        """Return the results of the calls from index `start`, including those that are about to start.

        Also return the number of calls in the turn, if all their rounds have finished.
        """
        with self._lock:
            finished_count = self._finished_count if self._finished_count == len(self._calls) else None
            return _group_results(self._calls[start:], is_final=False), finished_count

    def merge_into(self, messages: Sequence[Message], run_start: int, rounds: RoundResults) -> list[Message]:
        """Add each missing round and result to a turn's `messages`. The run's own begin at `run_start`."""
        merged = list(messages)
        # Backwards, since some providers reuse call ids. A missing round goes before the final answer.
        end = len(merged)
        insert_index = end - (end > run_start and merged[-1].role == "assistant")
        for round, results in reversed(rounds.items()):
            candidates = range(run_start, end) if round.request_id else range(run_start)
            index = next((i for i in reversed(candidates) if _has_any_call(merged[i], results)), None)
            if index is None:
                index = insert_index
                merged.insert(index, self._build_call_message(round))
            _add_results(merged, index, results)
            end = insert_index = max(index, run_start)
        return merged

    def _build_call_message(self, round: ToolRound) -> AssistantMessage:
        """Without its text, which the subscriber did not receive."""
        parts = [part for part in round.message.parts if not isinstance(part, Text | Refusal | ToolCallDelta)]
        message = self._redact(round, replace(round.message, content=parts))
        return mark_masked_message(message, round.request_id)

    def _redact[M: AssistantMessage | ToolMessage](self, round: ToolRound, message: M) -> M:
        response = ChatResponse(messages=(message,))
        for redactor in reversed(round.redactors):
            if redactor not in self._outer_redactors:
                response = redactor.redact_response(response)
        return response.messages[0]  # type: ignore[return-value]


def _group_results(calls: Iterable[_Call], is_final: bool) -> RoundResults:
    rounds: RoundResults = {}
    for call in calls:
        result = call.result if call.result and (is_final or call.is_due) else call.placeholder
        rounds.setdefault(call.round, {})[call.id] = result
    return rounds


def _has_any_call(message: Message, call_ids: dict[str, ToolMessage]) -> bool:
    return any(isinstance(part, ToolCall | ToolCallDelta) and part.id in call_ids for part in message.parts)


def _add_results(messages: list[Message], index: int, results: dict[str, ToolMessage]) -> None:
    """Answer the calls of `messages[index]`. One that did not start stays pending only at the turn's end."""
    message, end = messages[index], index + 1
    assert isinstance(message, AssistantMessage)
    answered = set[str]()
    while end < len(messages) and isinstance(result := messages[end], ToolMessage):
        if result.text == INTERRUPTED_MESSAGE:  # The aggregator's placeholder must not hide a result.
            messages[end] = results.get(result.tool_call_id, result)
        answered.add(result.tool_call_id)
        end += 1
    if unanswered := [call for call in message.tool_calls if call.id not in answered]:
        is_continued = any(later.role == "assistant" for later in messages[end:])
        messages[end:end] = [
            results.get(call.id) or build_error_result(call, NOT_RUN_MESSAGE)
            for call in unanswered
            if call.id in results or is_continued
        ]


def _log_failure(write: Future[None]) -> Future[None]:
    """The run goes on, since the turn's next write has the result too."""

    def on_done(_: object) -> None:
        if error := write.exception():
            log_unhandled_error(error)

    write.add_done_callback(on_done)
    return write


async def _wait_for_write(write: Future[None]) -> None:
    write.result() if write.done() else await asyncio.shield(asyncio.wrap_future(write))
