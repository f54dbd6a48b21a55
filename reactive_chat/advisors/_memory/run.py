"""One subscription of `memory()`: it opens the turn, tracks what is delivered, and saves it."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from threading import RLock

from msgspec.structs import replace
from reactivex import abc
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.advisors._memory.delivery import LastRunAggregator
from reactive_chat.advisors._memory.tool_log import TurnToolLog, delay_next_turn, run_after_unfinished_calls
from reactive_chat.advisors._memory.turn import StoredTurn, continues_turn
from reactive_chat.advisors._memory.turn_builder import TurnBuilder
from reactive_chat.advisors._memory.window import Window
from reactive_chat.advisors.chain import Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.messages import Message, ToolMessage
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_rounds import find_unanswered_calls
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.steering import SteeringInbox
from reactive_chat.flux.delivery import WRITE_LISTENER, DeliveryCursor, Position
from reactive_chat.flux.runtime.executors import log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._guard_context import end_guarded_source, limit_to_released
from reactive_chat.operators._redact import REDACTORS
from reactive_chat.stores import History, TurnStatus
from reactive_chat.stores.history.ordering import conversation_queue
from reactive_chat.stores.history.read_only import ReadOnlyHistory
from reactive_chat.stores.history.records import TURN_RUN_ID

_FINAL_REASONS = set(FinishReason) - {FinishReason.TOOL_CALLS}


class MemoryRun(abc.DisposableBase):
    """The write is queued by whichever thread ends the run, so a busy executor cannot delay it."""

    def __init__(
        self,
        store: History,
        window: Window,
        conversation_id: str,
        request: ChatRequest,
        next: Next,
        observer: abc.ObserverBase[ChatResponse],
        scheduler: SubscriptionScheduler,
    ) -> None:
        store = ReadOnlyHistory(store) if get_dry_run(scheduler.context) else store
        self._store, self._conversation_id, self._next = store, conversation_id, next
        self._observer, self._scheduler, self._stage = observer, scheduler, scheduler.delivery_stage
        self._inbox = request.steering if isinstance(request.steering, SteeringInbox) else None
        redactors = scheduler.context.get(REDACTORS)
        self._tool_log = TurnToolLog(
            conversation_id, request.toolbox, redactors, self._save_progress, self._save_late_result
        )
        request = replace(request, toolbox=replace(request.toolbox, log=self._tool_log))
        interceptor = None if continues_turn(request) else scheduler.context.get_interceptor()
        self._identity = interceptor and interceptor.identify_turn(request.prompt, request.context)
        self._turn = StoredTurn(
            store, window, conversation_id, request, self._identity, scheduler.context.get(TURN_RUN_ID)
        )
        self._chunks: list[ChatResponse] = []
        self._builder = TurnBuilder(self._turn, self._tool_log, self._inbox, redactors)
        self._cursor = DeliveryCursor()
        self._upstream = SingleAssignmentDisposable()
        self._save_lock = RLock()
        self._error: Exception | None = None
        self._is_opened = self._is_disposed = self._is_ended = self._has_unsaved_progress = False
        self._has_decisions = bool(request.toolbox.decisions)
        self._release_answer = scheduler.executor.register_answer()
        self._stage.disable_prefetch()
        conversation_queue.flush_stopped_turns(conversation_id)
        conversation_queue.watch(conversation_id, self._save_if_stopped)
        release = scheduler.executor.register_pending_work()
        run_after_unfinished_calls(
            conversation_id,
            scheduler.context,
            lambda: self._continue_with(self._submit(self._open), self._send, release),
        )

    def dispose(self) -> None:
        self._is_disposed = True
        self._tool_log.close()
        self._upstream.dispose()
        # After `take` or `stop_at`, downstream buffers may still deliver what they hold.
        self._when_settled(lambda: self._save_once(self._cursor.position))

    def _when_settled(self, callback: Callable[[], None]) -> None:
        """Wait until all chunks are delivered, and each accepted steering message has passed the advisors."""
        if self._inbox:
            self._inbox.close()
            callback = partial(self._inbox.when_advised, callback)
        self._stage.when_delivered(callback)

    def _submit[T](self, work: Callable[..., T], *args: object) -> Future[T]:
        operation, allow_inline = partial(work, *args), not self._store.is_blocking
        return conversation_queue.submit(self._conversation_id, operation, allow_inline=allow_inline)

    def _continue_with[T](
        self, future: Future[T], callback: Callable[[Future[T]], None], release: Callable[[], None]
    ) -> None:
        def on_done(_: object) -> None:
            self._scheduler.executor.call(callback, future)
            release()

        future.add_done_callback(on_done)

    def _open(self) -> ChatRequest | None:
        is_opened, self._is_opened = self._is_opened, True
        return None if is_opened else self._turn.open()

    def _send(self, opened: Future[ChatRequest | None]) -> None:
        try:
            if (request := opened.result()) and not self._is_disposed:
                self._upstream.disposable = self._turn.send(request, self._next).subscribe(
                    self._on_next, self._on_terminal, self._on_terminal, scheduler=self._scheduler
                )
        except Exception as error:
            self._on_terminal(error)

    def _on_next(self, chunk: ChatResponse) -> None:
        self._chunks.append(chunk)
        if chunk.tool_results:
            self._tool_log.handle_result_chunk()
        self._stage.add_receipts({self._cursor: Position(len(self._chunks))})
        self._observer.on_next(chunk)

    def _on_terminal(self, error: Exception | None = None) -> None:
        def on_delivered() -> None:
            if not self._is_disposed:
                self._save_once(self._get_limit() or (Position(len(self._chunks)) if error else None))

        self._error = error
        if error and self._identity:
            self._identity.release()
        end_guarded_source(self._scheduler.context, self._cursor)
        self._when_settled(on_delivered)

    def _get_limit(self) -> Position | None:
        """The position that the subscriber reaches once the buffers have drained, if the run was cut."""
        limit = self._stage.get_limit(self._cursor)
        return limit and max(limit, self._cursor.position)  # A subscriber that has left may have read on.

    def _save_if_stopped(self) -> None:
        """A new turn is starting, and must see this one, whose stop may not have been delivered yet."""
        if not (self._stage.is_stopped() or self._is_disposed):
            return
        self._is_disposed, submitted = True, Future[None]()

        def save() -> None:
            expected = self._get_limit() or Position(len(self._chunks))
            self._save_once(self._cursor.position if self._stage.is_subscriber_disposed() else expected)
            submitted.set_result(None)

        if inbox := self._inbox:  # An accepted message may still be passing through the advisors.
            inbox.close()
            delay_next_turn(self._conversation_id, submitted)
            inbox.when_advised(save)
        else:
            save()

    def _save_once(self, position: Position | None) -> None:
        with self._save_lock:  # Every caller returns only after the write is queued, since it may read next.
            if self._is_ended:
                return
            self._is_ended = True
            if self._is_disposed:  # An error that was still behind buffered chunks is never delivered.
                self._error = None
            release = self._scheduler.executor.register_pending_work(always=True)
            self._release_answer()
            self._tool_log.close()
            position = limit_to_released(self._scheduler.context, self._cursor, position, len(self._chunks))
            saved = self._submit(self._save, self._chunks.copy(), position)
            self._scheduler.context.get(WRITE_LISTENER)(saved)
        conversation_queue.unwatch(self._conversation_id, self._save_if_stopped)
        self._continue_with(saved, self._forward_terminal, release)

    def _save(self, chunks: list[ChatResponse], position: Position | None) -> None:
        with closing(self._turn.record):
            self._open()  # For a run that was stopped while it waited to start.
            messages, reason = self._builder.build_final(chunks, position)
            is_steered = _count_messages(messages, "user") > _count_messages(self._turn.messages, "user")
            has_run_tools = _count_messages(messages, "tool") > _count_messages(self._turn.messages, "tool")
            # A failed turn is not stored, or it could fail every later one. But a tool's side effects are,
            # and so are steering messages, which the caller cannot be expected to send again.
            # Decisions that did not take effect leave their calls pending.
            is_void = (self._error or self._has_decisions) and not has_run_tools
            if not self._turn.messages or (is_void and not is_steered):
                return self._turn.record.restore()
            if is_void and self._has_decisions:
                return self._turn.save(messages, TurnStatus.PAUSED, FinishReason.TOOL_CALLS)
            if position is not None and is_steered and messages[-1].role == "user":
                reason = FinishReason.CANCELLED
            is_whole = reason is not FinishReason.CANCELLED and (position is None or reason in _FINAL_REASONS)
            if self._error or not is_whole:
                return self._turn.save(messages, TurnStatus.FAILED if self._error else TurnStatus.STOPPED)
            status = TurnStatus.PAUSED if find_unanswered_calls(messages) else TurnStatus.COMPLETED
            return self._turn.save(messages, status, reason)

    def _save_progress(self) -> Future[None]:
        """Write the turn so far, in case the process is killed. Queued requests share one write."""

        def save() -> None:
            if self._has_unsaved_progress and not self._is_ended:
                self._has_unsaved_progress = False
                try:
                    self._builder.save_progress(self._chunks)
                except BaseException:
                    self._has_unsaved_progress = True
                    raise

        self._has_unsaved_progress = True
        return self._submit(save)

    def _save_late_result(self, result: ToolMessage) -> Future[None]:
        return self._submit(self._turn.save_late_result, result)

    def _forward_terminal(self, saved: Future[None]) -> None:
        error = self._error
        try:
            saved.result()
        except Exception as failure:
            if error or self._is_disposed:
                log_unhandled_error(failure)
            else:
                error = failure
                if isinstance(error, ChatError):
                    error.partial = LastRunAggregator().aggregate(self._chunks)
        if not self._is_disposed:
            self._observer.on_completed() if error is None else self._observer.on_error(error)


def _count_messages(messages: list[Message], role: str) -> int:
    return sum(message.role == role for message in messages)
