"""A callback for any way in which a stream ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from reactivex import Observable, abc

from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.meter import Ending, RequestProgress, Status
from reactive_chat.domain.response import ChatResponse, Generation
from reactive_chat.domain.usage import Usage
from reactive_chat.flux import Flux
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.finalizer import Finalizer
from reactive_chat.flux.operators.base import create_operator
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._run_state import Run, RunState, RunStateMachine


def on_end[T](callback: Callable[[Ending], object]) -> Callable[[Observable[T]], Flux[T]]:
    """Call back once, on completion, error or disposal.

    --"Hi"--"!"--X
    --"Hi"--"!"--X    callback(Ending(error, "Hi!", estimated usage))

    Args:
        callback: Receives an `Ending`. If it is async, it is awaited before the stream ends. On merged
            runs, the response is the latest run's and the usage is the sum. On a stream of text, the
            response has the joined text.

    Returns:
        An operator that emits its items unchanged.
    """

    def subscribe(
        source: Observable[T], observer: abc.ObserverBase[T], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        # Only the executor uses the tracker. After `observe_on`, items and requests arrive on another thread.
        tracker, stage, call = _EndingTracker(), scheduler.delivery_stage, scheduler.executor.call
        finalizer = Finalizer(observer, scheduler, lambda *outcome: callback(tracker.build_ending(*outcome)))

        def on_next(item: T) -> None:
            call(tracker.add_item, item)
            observer.on_next(item)

        def on_terminal(error: Exception | None = None) -> None:
            # The subscriber may still dispose before it has received the buffered items.
            stage.when_delivered(lambda: call(finalizer.terminate, error))

        stage.disable_prefetch()
        upstream = scheduler.with_appended(EVENT_LISTENERS, partial(call, tracker.start_request))
        callbacks = on_next, on_terminal, on_terminal
        finalizer.upstream.disposable = source.subscribe(*callbacks, scheduler=upstream)
        return finalizer

    return create_operator(subscribe)


class _TrackedRun(Run):
    def __init__(self, tracker: _EndingTracker) -> None:
        super().__init__()
        self.aggregator, self._tracker = ResponseAggregator(), tracker
        self._has_chunks = False

    def begin_request(self) -> None:
        previous_id = self.aggregator.metadata.request_id
        if previous_id and self.request_id:
            self.started_requests.pop(previous_id, None)
            self._tracker.usage += estimate_usage(self.aggregator.build_request())
        self._has_chunks = True

    def build_response(self) -> ChatResponse:
        """What was emitted. Before the first chunk, it has the metadata of the latest request."""
        response = self.aggregator.build()
        if self._has_chunks or not self.started_requests:
            return response
        return replace(response, metadata=next(reversed(self.started_requests.values())).metadata)

    def evict(self, is_completed: bool = False) -> None:
        """Count the run's usage. Unless it completed, that includes what had arrived but was not emitted."""
        if self._has_chunks and (is_completed or self.request_id not in self.started_requests):
            self._tracker.usage += estimate_usage(self.aggregator.build_request())
        if not (is_completed and self._has_chunks):
            for request in self.started_requests.values():
                self._tracker.usage += request.get_usage()


class _EndingTracker:
    def __init__(self) -> None:
        self.usage = Usage()
        self._machine = RunStateMachine(lambda: _TrackedRun(self))
        self._latest_run = _TrackedRun(self)
        self._texts: list[str] = []

    def start_request(self, request: RequestProgress) -> None:
        previous, self._latest_run = self._latest_run, self._machine.start_request(request)
        if previous is not self._latest_run and previous.has_ended_request:
            self._texts.clear()

    def add_item(self, item: Any) -> None:
        if isinstance(item, ChatResponse):
            run = self._latest_run = self._machine.advance(item)
            run.aggregator.add(item)
            if run.state is RunState.TERMINATED and item.metadata.run_id:
                run.evict(is_completed=True)
        elif isinstance(item, str):
            self._texts.append(item)

    def build_ending(self, error: Exception | None, is_disposed: bool) -> Ending:
        status = Status.CANCELLED if is_disposed else Status.ERROR if error else Status.COMPLETED
        response = self._latest_run.build_response()
        for run in self._machine.runs:
            run.evict(is_completed=status is Status.COMPLETED and run.aggregator.has_finished)
        if self._texts and not response.generations:
            message = AssistantMessage("".join(self._texts))
            response = ChatResponse([Generation(message)], response.metadata, messages=[message])
        elif isinstance(error, ChatError) and error.partial and not response.generations:
            response = error.partial
        if status is not Status.COMPLETED or self._texts:
            response = replace(response, metadata=replace(response.metadata, usage=self.usage))
        return Ending(status, response, self.usage, error)
