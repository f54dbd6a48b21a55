"""One run for concurrent equal requests. It uses the meters of its first subscriber, the owner."""

from collections.abc import Callable
from functools import partial
from threading import Lock

from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain.aggregation import aggregate_chunks
from reactive_chat.domain.errors import BudgetExceededError, ChatError, ShutdownError
from reactive_chat.domain.failure import copy_error
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.execution.context_keys import TOKEN_LIMIT_LISTENERS
from reactive_chat.execution.metering import is_meter_rejection
from reactive_chat.flux import Flux
from reactive_chat.flux.context import CANCELLATION_SCOPE, EVENT_LISTENERS
from reactive_chat.flux.delivery import DELIVERY_STAGE
from reactive_chat.flux.retraction import RETRACTION_CHECKS
from reactive_chat.flux.runtime.event_loops import get_running_loop
from reactive_chat.flux.runtime.executors import LoopExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.operators._guard_context import GUARD_STATES, is_run_blocked
from reactive_chat.resilience.cached_chunks import CacheMarker, replay_answer

_OWNER_KEYS = DELIVERY_STAGE, RETRACTION_CHECKS, GUARD_STATES, CANCELLATION_SCOPE
_STORED_REASONS = FinishReason.STOP, FinishReason.TOOL_CALLS, FinishReason.LENGTH
_runs: dict[object, SharedRun] = {}
_lock = Lock()
register_fork_hooks(after_in_child=lambda: globals().update(_runs={}, _lock=Lock()))


class SharedRun:
    """Keeps every chunk, reads at the pace of its fastest subscriber, and ends when the last one leaves."""

    def __init__(self, key: object, owner: RunSubscriber) -> None:
        self.key, self.owner, self.is_buffered = key, owner, owner.is_buffered
        self.subscribers: dict[RunSubscriber, None] = {}
        self.entries: list[object] = []
        """The chunks, and the events of the requests."""
        self.error: BaseException | None = None
        self.partial: ChatResponse | None = None
        self.stored_answer: ChatResponse | None = None
        self.is_ended = self.is_saved = self._has_token_limit = False
        self._upstream, downstream = SingleAssignmentDisposable(), owner.sink.downstream
        context, executor = downstream.context, downstream.executor.create_sibling()
        for context_key in _OWNER_KEYS:
            context = context.put(context_key, context_key.default)
        context = context.append(TOKEN_LIMIT_LISTENERS, partial(setattr, self, "_has_token_limit", True))
        self.scheduler = SubscriptionScheduler(executor, None, context.put(EVENT_LISTENERS, (self._add,)))
        self.loop = executor.loop if isinstance(executor, LoopExecutor) and not executor.is_detached else None
        executor.on_error = self._end
        executor.is_required_at_exit = lambda: False  # Each subscriber registers its own pending work.

    def start(self, source: Flux[ChatResponse], stored_answer: ChatResponse | None) -> None:
        if stored_answer:
            self.stored_answer = stored_answer
            self._end()
        elif not self._upstream.is_disposed:
            self._upstream.disposable = source.subscribe(
                self._add, self._end, self._end, scheduler=self.scheduler
            )

    def request_entry(self, index: int) -> None:
        scheduler = self.scheduler
        scheduler.executor.call(lambda: scheduler.demand.resume() if index == len(self.entries) else None)

    def remove(self, subscriber: RunSubscriber, *, is_closing: bool = False) -> None:
        """If `is_closing`, later requests do not join this run."""
        with _lock:
            self.subscribers.pop(subscriber, None)
            if (is_closing or not self.subscribers) and _runs.get(self.key) is self:
                del _runs[self.key]
        if not self.subscribers:
            self._upstream.dispose()

    def is_cut_by_meter(self, chunk: ChatResponse) -> bool:
        reasons = (generation.metadata.finish_reason for generation in chunk.generations)
        return self._has_token_limit and FinishReason.LENGTH in reasons

    def build_whole_answer(self) -> ChatResponse | None:
        """None also if the model ran tools itself, since a replay would skip them."""
        response = aggregate_chunks(entry for entry in self.entries if isinstance(entry, ChatResponse))
        is_finished = all(g.metadata.finish_reason in _STORED_REASONS for g in response.generations)
        return (
            response
            if is_finished and len(response.messages) == 1 and not self.is_cut_by_meter(response)
            else None
        )

    def _add(self, entry: object) -> None:
        self.entries.append(entry)
        if isinstance(entry, ChatResponse) and not (self.is_buffered or entry.is_terminal):
            self.scheduler.demand.paused = True
        self._notify_subscribers()

    def _end(self, error: BaseException | None = None) -> None:
        if not self.is_ended:
            self.partial = getattr(error, "partial", None)  # The owner's operators may replace the error's.
            self.error, self.is_ended = error, True
            self._upstream.dispose()
            self._notify_subscribers()

    def _notify_subscribers(self) -> None:
        for subscriber in self.subscribers.copy():  # Never inline, since a subscriber's callback may block.
            subscriber.sink.downstream.executor.dispatch(subscriber.read_entries)


class RunSubscriber:
    """Joins the run with `key`, or starts it with `connect`. `save` gets the delivered answer."""

    def __init__(
        self,
        key: object,
        is_buffered: bool,
        connect: Callable[[SharedRun], None],
        save: Callable[[ChatResponse, Callable[[], None]], None],
        sink: BufferedSink[ChatResponse],
    ) -> None:
        self.is_buffered, self.sink, self._connect, self._save = is_buffered, sink, connect, save
        self._key = key, sink.downstream.executor.clock
        self._marker = CacheMarker(sink.downstream.context)

    def join_run(self) -> None:
        executor = self.sink.downstream.executor
        loop = executor.loop if isinstance(executor, LoopExecutor) else None
        with _lock:
            run = _runs.get(self._key)
            # A blocking call on the thread of the run's event loop would deadlock.
            if (
                not run
                or run.error
                or run.stored_answer
                or (run.loop and not loop and run.loop is get_running_loop())
            ):
                run = _runs[self._key] = SharedRun(self._key, self)
            run.subscribers[self] = None
        self._run, self._index, self._has_emitted, self._is_done = run, 0, False, False
        self._pending: list[ChatResponse] = []
        # Another event loop may close at any time, and then this subscriber must be able to start again.
        self._is_withholding = run.owner is not self and (self.is_buffered or run.loop not in (None, loop))
        self.sink.on_dispose(partial(run.remove, self))
        run.scheduler.executor.call(self._connect, run) if run.owner is self else self.read_entries()

    def read_entries(self) -> None:
        run, sink = self._run, self.sink
        is_ended, is_free = run.is_ended, run.owner is not self
        while self._index < len(run.entries) and not (self._is_done or sink.is_closed):
            entry, self._index = run.entries[self._index], self._index + 1
            if not isinstance(entry, ChatResponse):
                None if is_free else sink.enqueue_event(entry)
            elif is_free and run.is_cut_by_meter(entry):
                return self._fail(
                    BudgetExceededError("A meter of an equal request truncated the shared answer")
                )
            else:
                self._pending.append(self._marker.mark_chunk(entry) if is_free else entry)
                if not (self._is_withholding or entry.is_terminal):
                    self._has_emitted = True
                    sink.on_next(self._pending.pop())
        if self._is_done or sink.is_closed:
            return None
        if not is_ended:
            return self._request_entry()
        if run.error:
            return self._fail(run.error)
        self._is_done = True
        if run.stored_answer:
            run.remove(self, is_closing=True)
            return replay_answer(run.stored_answer, sink)
        sink.emit_all(self._pending[:-1])
        return sink.when_delivered(partial(sink.downstream.executor.call, self._save_answer))

    def _request_entry(self) -> None:
        # Not `sink.on_demand`, whose trampoline would double the cost of a chunk.
        if not self.sink.is_disposed and self.sink.demand.has_demand(self._request_entry):
            self._run.request_entry(self._index)

    def _save_answer(self) -> None:
        """The terminal chunk waits for the write, so that the next equal request is a hit."""
        run, sink = self._run, self.sink

        def complete(is_closing: bool) -> None:
            run.remove(self, is_closing=is_closing)
            sink.emit_all(self._pending[-1:], is_final=True)
            sink.on_completed()

        run_id = self._pending[-1].metadata.run_id if self._pending else None
        is_stopped = sink.is_disposed or is_run_blocked(sink.downstream.context, run_id)
        if is_stopped or run.is_saved:  # Until the write has finished, requests join this run.
            return complete(is_closing=not run.is_saved)
        if not (answer := run.build_whole_answer()):
            return complete(is_closing=True)
        run.is_saved = True
        return self._save(answer, partial(complete, is_closing=True))

    def _fail(self, error: BaseException) -> None:
        run = self._run
        run.remove(self, is_closing=True)
        if run.owner is not self and not self._has_emitted:
            is_owner_error = is_meter_rejection(error) or isinstance(
                error, BudgetExceededError | ShutdownError
            )
            # Unlike a streaming request, a buffered one is retried after content.
            if is_owner_error or (self.is_buffered and not run.is_buffered):
                return self.join_run()
        if run.owner is not self and isinstance(error, ChatError):
            error = copy_error(error)
            error.partial = run.partial and self._marker.mark_chunk(run.partial)
        return self.sink.on_error(error)  # type: ignore[arg-type]
