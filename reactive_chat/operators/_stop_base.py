"""The base of `stop_when`, `stop_at` and `guard_output`, which end runs with usage and closing chunks."""

from collections.abc import Callable

from msgspec.structs import replace
from reactivex import abc
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.messages import UserMessage
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, FinishReason, build_finish
from reactive_chat.domain.steering import build_steering_chunk
from reactive_chat.domain.usage import Usage
from reactive_chat.flux.context import EVENT_LISTENERS, ContextKey
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage, pop_all
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._run_state import Run, RunState, RunStateMachine

type _SteeredRuns = dict[str | None, Callable[[], list[UserMessage]]]

STEERED_RUNS = ContextKey[tuple[_SteeredRuns, ...]]("steered_runs", ())
"""One for each downstream stop operator. By run id, a function that lists the accepted steering messages."""


class StoppableRun(Run):
    steering_count = 0

    @property
    def is_open(self) -> bool:
        """Also false if its chunks never come: it failed, or an upstream operator consumed it."""
        is_lost = self.state is RunState.PENDING and self.has_ended_request
        return not (is_lost or self.state is RunState.TERMINATED)

    def begin_request(self) -> None:
        self.aggregator = ResponseAggregator()
        self.progress = self.started_requests.get(self.metadata.request_id)
        self.started_requests.clear()  # The others were retried, or lost a hedge.
        if self.progress:
            self.finish_reasons = dict.fromkeys(range(self.progress.candidates))

    def build_metadata(self) -> ChatResponseMetadata:
        """The current request's metadata, with its usage so far."""
        if self.progress:
            return replace(self.metadata, usage=self.progress.get_usage(), raw=None)
        usage = estimate_usage(self.aggregator.build_request())
        return replace(self.aggregator.metadata, usage=usage, raw=None)

    def build_closing_chunks(self, reason: FinishReason) -> list[ChatResponse]:
        """The chunks that end the run now. Their usage is one request's, as on any finishing chunk."""
        if self.state is RunState.FINISHED and not self.started_requests:
            return [ChatResponse((), self.metadata)]
        indexes = sorted(index for index, finish_reason in self.finish_reasons.items() if not finish_reason)
        if self.state in (RunState.STREAMING, RunState.IDLE):
            metadata = self.build_metadata()
        elif self.started_requests:  # A request was sent, and has emitted nothing yet.
            request = next(reversed(self.started_requests.values()))
            indexes = list(range(request.candidates))
            metadata = replace(request.metadata, usage=request.get_usage())
        else:  # Before the first request or between tool rounds: nothing was sent.
            run_id = generate_id("run") if self.state is RunState.PENDING else self.metadata.run_id
            metadata = ChatResponseMetadata(None, self.metadata.model, Usage(0, 0, 0), self.metadata.provider)
            metadata = replace(metadata, run_id=run_id, request_id=generate_id("req"))
        generations = [build_finish(reason, index=index) for index in indexes or [0]]
        return [ChatResponse(generations, metadata), ChatResponse((), metadata)]


class StopOperator[R: StoppableRun](DeliveryStage, abc.DisposableBase):
    def __init__(
        self, observer: ChunkObserver, scheduler: SubscriptionScheduler, create_run: Callable[[], R]
    ) -> None:
        super().__init__(scheduler.delivery_stage)
        self._observer, self._machine = observer, RunStateMachine(create_run)
        self._steered_runs: _SteeredRuns = {}
        context = scheduler.context.append(EVENT_LISTENERS, self._machine.start_request)
        context = context.append(STEERED_RUNS, self._steered_runs)
        self._scheduler = scheduler.with_context(context.put(DELIVERY_STAGE, self))
        self._upstream = SingleAssignmentDisposable()
        self._is_disposed = self._is_stopping = False
        self._barriers: list[Callable[[], object]] = []
        self.disable_prefetch()

    def dispose(self) -> None:
        self._is_disposed = True
        self._upstream.dispose()
        self._release_barriers()

    def when_delivered(self, callback: Callable[[], object]) -> None:
        """While stopping, a barrier follows the closing chunks, which flush operators such as `aggregate`."""
        self._barriers.append(callback)
        if not self._is_stopping or self._is_disposed:
            self._release_barriers()

    def _release_barriers(self) -> None:
        for callback in pop_all(self._barriers):
            self.downstream_stage.when_delivered(callback)

    def _disconnect(self) -> None:
        self._is_stopping = True
        self._upstream.dispose()

    def _advance(self, chunk: ChatResponse) -> R | None:
        """The chunk's run, or None if this operator is disposed."""
        if not isinstance(chunk, ChatResponse):
            problem = f"stop_when and stop_at take chunks, got {type(chunk).__name__}"
            self._observer.on_error(InvalidDataError(f"{problem}. Put them before extract_text()"))
            self.dispose()
        if self._is_disposed:
            return None
        run = self._machine.advance(chunk)
        if run.progress is None:
            run.aggregator.add(chunk)
        if chunk._steering:
            run.steering_count += len(chunk._steering)
        elif not chunk.generations:
            self._steered_runs.pop(chunk.metadata.run_id, None)
        return run

    def _get_open_runs(self) -> list[R]:
        return [run for run in self._machine.runs if run.is_open]

    def _stop_runs(self, runs: list[R], reason: FinishReason) -> None:
        self._disconnect()
        for run in runs:
            chunks = run.build_closing_chunks(reason)
            list_messages = self._steered_runs.get(chunks[0].metadata.run_id, list) if chunks else list
            if waiting := list_messages()[run.steering_count :]:  # Accepted, so the response must have them.
                chunks.insert(0, build_steering_chunk(waiting, chunks[0].metadata))
            for chunk in chunks:
                self._observer.on_next(chunk)
        self._observer.on_completed()
