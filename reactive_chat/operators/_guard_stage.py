"""One subscription to `guard_output`.

A run holds its unfinished sentence. Complete sentences of all runs then share one queue, in which a check
precedes the pieces that it covers. So a slow run delays no other, and consecutive runs keep their order.
"""

from collections import ChainMap, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from reactivex import abc

from reactive_chat.domain.errors import InvalidDataError, OutputRefusedError
from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.reset import rewrite_reset
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.delivery import Position, Receipts, pop_all
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.operator_stage import OperatorStage
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import Envelope
from reactive_chat.operators._guard_checks import Check, CheckRunner
from reactive_chat.operators._guard_context import GUARD_STATES, UNREGISTERED_GUARDS, GuardState
from reactive_chat.operators._guard_filter import (
    GuardedProgress,
    filter_error,
    iterate_error_sentences,
    remove_raw,
)
from reactive_chat.operators._guard_run import GuardedRun, build_text_chunk
from reactive_chat.operators._guard_text import Piece
from reactive_chat.operators._run_state import RunState, RunStateMachine

MAX_QUEUE_LENGTH = 1024
_WHOLE_ITEM_KINDS = StreamKind.ELEMENTS, StreamKind.SNAPSHOTS

type _Entry = tuple[GuardedRun | None, Check | Piece | Callable[[], object]]


class GuardStage(OperatorStage):
    def __init__(
        self,
        runner: CheckRunner,
        max_checks: int,
        kind: StreamKind,
        observer: abc.ObserverBase[Any],
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._demand, self._state, self._call = Demand(), GuardState(self), scheduler.executor.call
        context = scheduler.context.append(GUARD_STATES, self._state).append(UNREGISTERED_GUARDS, self._state)
        context = context.put(EVENT_LISTENERS, (self._on_request,))
        super().__init__(self._demand, observer, scheduler.with_context(context))
        self._runner, self._max_checks, self._publish_event = (
            runner,
            max_checks,
            scheduler.context.publish_event,
        )
        self._kind = kind
        self._text_run: GuardedRun | None = None
        self._latest_request: RequestProgress | None = None
        self._machine = RunStateMachine(self._create_run)
        self._queue: deque[_Entry] = deque()
        self._on_demand = partial(scheduler.executor.dispatch, self._advance)
        self._check_count = 0
        self._actions: list[Callable[[], object]] = []  # Barriers and events, which disposal must not drop.
        self._blocked_runs: list[GuardedRun] = []  # Those whose closing chunks are not queued yet.
        self._error: Exception | None = None
        self._error_run = self._create_run()  # For the text that only the error has.
        self._error_verdicts = ChainMap(self._error_run.verdicts)
        self._is_advancing = self._is_input_closed = self._is_released = False
        self.sink.on_dispose(self._on_dispose)

    # Input

    def on_next(self, item: object) -> None:
        if self._is_input_closed:
            return None
        if isinstance(item, ChatResponse):
            chunk = item if item.metadata.raw is None else remove_raw(item)
        elif isinstance(item, str):
            chunk = build_text_chunk(item)
        else:
            self.on_terminal(
                InvalidDataError(f"guard_output takes chunks or text, got {type(item).__name__}")
            )
            return self.input.dispose()
        queue_length = len(self._queue)
        run, receipts = self._machine.advance(chunk), self.take_receipts()
        if isinstance(item, str):
            self._text_run = run
        if self._state.stop_functions:
            run.stop_function = self._state.stop_functions.pop(chunk.metadata.run_id, run.stop_function)
        if run.progress is None:
            run.aggregator.add(chunk)
        if receipts and not run.cursors.issuperset(receipts):
            run.cursors.update(receipts)
            for cursor in receipts:
                self._state.released_positions.setdefault(cursor, Position(0))
        run.is_interrupted = False
        if not run.block_cause:
            self._add_chunk(run, chunk, receipts)
        if self._blocked_runs:
            self._close_blocked_runs()
        elif len(self._queue) == queue_length and run.state is RunState.STREAMING:
            return None  # The chunk is held, and the queue still waits for a check or for demand.
        return self._advance() if self._queue else None

    def _add_chunk(self, run: GuardedRun, chunk: ChatResponse, receipts: Receipts) -> None:
        if run.state is RunState.RESET:
            self._reset_request(run, chunk, receipts)
        elif run is self._text_run and self._kind in _WHOLE_ITEM_KINDS:
            run.add_whole_chunk(chunk, receipts)
        else:
            run.add_chunk(chunk, receipts)

    def on_terminal(self, error: Exception | None = None) -> None:
        if self._is_input_closed:
            return
        self._is_input_closed, self._error = True, error
        runs = self._machine.runs
        for run in runs:
            run.flush(is_interrupted=error is not None)
        if error:
            self._error_verdicts.maps += [run.verdicts for run in runs]
            for sentence in iterate_error_sentences(error):
                if sentence not in self._error_verdicts:
                    self._add_check(self._error_run, sentence)
        self._close_blocked_runs()
        self._advance()

    def when_delivered(self, callback: Callable[[], object]) -> None:
        barrier = partial(self.sink.when_delivered, callback)
        self._add_action(barrier) if self.sink.is_disposed else self._call(self._add_barrier, barrier)

    def _add_barrier(self, barrier: Callable[[], object]) -> None:
        """A barrier passes an unfinished sentence, unless the sentence's source has ended."""
        request = self._latest_request
        if (
            self._text_run
            and self._kind is not StreamKind.INNER
            and request
            and request.snapshot().is_finishing
        ):
            self._text_run.flush()  # Text has no finishing chunk, and a tool must wait for these checks.
        ended_cursors, receipts, owner = self._state.ended_cursors, self.take_receipts(), None
        for run in self._machine.runs if ended_cursors or receipts else ():
            if any(cursor in ended_cursors for cursor in run.cursors):
                ended_cursors -= run.cursors
                run.flush(is_interrupted=True)
            if not run.cursors.isdisjoint(receipts):
                owner = run
        # An upstream operator has consumed the item of these receipts. They cover all text before it.
        if receipts and not (owner and (owner.block_cause or owner.has_unfinished_sentence())):
            self._queue.append((owner, partial(self._release_receipts, receipts)))
        self._add_action(barrier)

    def _on_request(self, request: RequestProgress) -> None:
        run, self._latest_request = self._machine.start_request(request), request
        for other in self._machine.runs:  # As after `retry`, a failed run's text precedes the next run's.
            if other is not run and other.has_failed():
                other.flush(is_interrupted=True)
        progress = GuardedProgress(request, run.verdicts, run.has_unreleased_chunks)
        self._add_action(partial(self._publish_event, progress))

    def _create_run(self) -> GuardedRun:
        return GuardedRun(self._add_check, self._add_piece)

    def _add_check(self, run: GuardedRun, sentence: str) -> None:
        if not run.block_cause:
            run.verdicts.setdefault(sentence, False)
            check = Check(sentence, partial(self._on_check_done, run, run.is_interrupted))
            self._queue.append((run, check))
            self._check_count += 1
            self._runner.add(check)

    def _add_piece(self, run: GuardedRun, piece: Piece) -> None:
        if not run.block_cause:
            self._queue.append((run, piece))
            run.queued_count += 1

    def _add_action(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        if self._is_released:
            self._run_actions()
        elif not self.sink.is_disposed:
            self._queue.append((None, partial(self._run_actions, 1)))
            self._advance()

    def _reset_request(self, run: GuardedRun, chunk: ChatResponse, receipts: Receipts) -> None:
        run.buffers.clear()
        unfinished_checks: list[Check] = []
        for owner, entry in self._queue:
            if owner is run and isinstance(entry, Check) and not entry.is_done:
                unfinished_checks.append(entry)
            elif owner is run and isinstance(entry, Piece) and entry.chunk.is_finishing:
                unfinished_checks.clear()  # Those belong to an earlier round.
        if unfinished_checks:
            self._discard_entries(run, unfinished_checks[0])

        def release_reset() -> None:
            self._release(rewrite_reset(chunk, partial(filter_error, verdicts=run.verdicts)), receipts)

        self._queue.append((run, release_reset))

    # Blocking

    def _on_check_done(self, run: GuardedRun, is_interrupted: bool, check: Check) -> None:
        run.verdicts[check.sentence] = check.cause is None
        if check.cause:
            index = self._queue.index((run, check))
            self._discard_entries(run, check)
            if not (run.block_cause or run is self._error_run):
                self._blocked_runs.append(run)
                self._state.blocked_run_ids.add(run.metadata.run_id)
            run.block_cause = check.cause
            run.is_interrupted &= is_interrupted
            run.buffers.clear()
            self._close_blocked_runs(run, index)
        self._advance()

    def _discard_entries(self, run: GuardedRun, first: Check) -> None:
        """Remove the run's entries from `first` on. Its earlier checks may still pass, or fail."""
        entries, is_discarding = list(self._queue), False
        self._queue.clear()
        for owner, entry in entries:
            is_discarding |= entry is first
            if not (is_discarding and owner is run):
                self._queue.append((owner, entry))
            elif isinstance(entry, Check):
                self._runner.cancel(entry)
                self._check_count -= 1
            elif isinstance(entry, Piece):
                run.queued_count -= 1

    def _close_blocked_runs(self, failed_run: GuardedRun | None = None, check_index: int = 0) -> None:
        """If only the fragment before a failure is blocked, the run ends with its error instead."""
        blocked = [run for run in self._blocked_runs if not run.is_interrupted]
        open_runs = [run for run in blocked if run.is_open and not run.aggregated_response]
        must_stop = self._must_close_input(open_runs)
        for run in blocked:
            is_ended = self._is_input_closed or run.is_request_finished or run.aggregated_response
            if must_stop or is_ended or run.stop_function:
                self._blocked_runs.remove(run)
                run.record_final_metadata()
                index = check_index if run is failed_run else len(self._queue)  # Before any later run.
                self._queue.insert(index, (None, partial(self._release_closing_chunks, run)))
        if must_stop:  # A faster check would have prevented an error that has arrived meanwhile.
            self._is_input_closed, self._error = True, None
            self.input.dispose()
        for run in open_runs:
            if run.stop_function:
                run.stop_function()

    def _must_close_input(self, blocked_runs: list[GuardedRun]) -> bool:
        """A shared run has no stop function. If other runs may follow, it is read and dropped."""
        if self._text_run in blocked_runs:
            return True
        is_model_output = all(run.metadata.run_id for run in blocked_runs)
        if not blocked_runs or (self._kind is StreamKind.INNER and is_model_output):
            return False
        return (self._is_input_closed or not all(run.stop_function for run in blocked_runs)) and not any(
            run.is_open and not run.block_cause and (self._is_input_closed or not run.is_interrupted)
            for run in self._machine.runs
        )

    # Output

    def _advance(self) -> None:
        self._runner.start_checks()
        if self._is_advancing:
            return
        self._is_advancing = True
        while self._queue and not self.sink.is_disposed and self._release_next_entry():
            pass
        self._is_advancing = False
        if self.sink.is_disposed:
            self._queue.clear()
        elif self._is_input_closed:
            if not self._queue:
                error, self._error = self._error, None
                super().on_terminal(error and filter_error(error, self._error_verdicts))
        elif self._check_count < self._max_checks and len(self._queue) < MAX_QUEUE_LENGTH:
            self._demand.resume()
        else:
            self._demand.paused = True

    def _release_next_entry(self) -> bool:
        run, entry = self._queue[0]
        if isinstance(entry, Piece):
            demand = self.sink.demand if self.sink.demand.paused else self.sink.downstream.demand
            # If another thread resumes it meanwhile, `_on_demand` runs within this loop, and has no effect.
            if not demand.has_demand(self._on_demand) and demand.paused:
                return False
            self._queue.popleft()
            self._release(entry.chunk.text if run is self._text_run else entry.chunk, entry.receipts)
            run.queued_count -= 1  # type: ignore[union-attr]
        elif isinstance(entry, Check):
            if not entry.is_done:
                return False
            self._queue.popleft()
            self._check_count -= 1
        else:
            self._queue.popleft()
            entry()
        return True

    def _release(self, item: ChatResponse | str, receipts: Receipts) -> None:
        if receipts:
            self._release_receipts(receipts)
        if not (sink := self.sink).is_closed:  # Unlike `on_next`, this pauses the sink only for a backlog.
            sink.emit_all((Envelope(item, sink.take_receipts()) if sink.receipts else item,))
            if sink.buffered_count:
                sink.pause_until_drained()

    def _release_receipts(self, receipts: Receipts) -> None:
        self._state.released_positions.update(receipts)
        self.sink.add_receipts(receipts)

    def _release_closing_chunks(self, run: GuardedRun) -> None:
        if run is not self._text_run:
            for chunk in run.build_block_chunks():
                self.sink.on_next(chunk)
        elif self._kind is StreamKind.INNER:  # Completion would hide that other answers are missing.
            problem = f"guard_output blocked a merged text stream: {run.block_cause}"
            self.sink.on_error(
                OutputRefusedError(f"{problem}. To end only one answer, guard each inner stream")
            )

    def _run_actions(self, count: int = -1) -> None:
        for action in pop_all(self._actions, count):
            action()

    def _on_dispose(self) -> None:
        self._runner.dispose()
        self._state.is_disposed = self._is_released = True
        self._run_actions()
        self._call(self._demand.resume)  # A source that RxPY shares may still use this demand.
