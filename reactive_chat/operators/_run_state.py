"""Assigns each chunk of a stream, which may merge many runs, to its run, request and candidate."""

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto

from msgspec import UNSET

from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.response import DELTA_METADATA, ChatResponse, ChatResponseMetadata, FinishReason
from reactive_chat.domain.steering import STEERED

# A run that `switch_latest` abandons sends no signal, so the least recently used runs are evicted.
MAX_OPEN_RUNS = 16_384
# After `skip_empty`, no terminal chunk removes a finished run.
_MIN_FINISHED_RUNS = 1024


class RunState(Enum):
    PENDING = auto()
    """No candidate has appeared yet."""
    STREAMING = auto()
    IDLE = auto()
    """A hand-made run sent an empty chunk before any finish reason. It may have ended, or may continue."""
    AWAITING_TOOLS = auto()
    """The request finished with tool calls or was steered, so another request may follow."""
    RESET = auto()
    """The request failed and its output is discarded. Another request follows."""
    FINISHED = auto()
    TERMINATED = auto()


# The transitions at an empty chunk without a run id. With a run id, it is always the terminal chunk.
_AFTER_EMPTY_CHUNK = {
    RunState.STREAMING: RunState.IDLE,
    RunState.AWAITING_TOOLS: RunState.TERMINATED,
    RunState.FINISHED: RunState.TERMINATED,
}
_NO_METADATA = ChatResponseMetadata()


class Run:
    """One run and its current request. An operator subclasses it to add its own state."""

    def __init__(self) -> None:
        self.state = RunState.PENDING
        self.metadata = _NO_METADATA
        self.request_id: str | None = None
        self.finish_reasons: dict[int, FinishReason | None] = {}
        """By candidate index."""
        self.started_requests: dict[str | None, RequestProgress] = {}

    @property
    def is_request_finished(self) -> bool:
        return self.state in (RunState.AWAITING_TOOLS, RunState.FINISHED, RunState.TERMINATED)

    @property
    def has_ended_request(self) -> bool:
        """Whether a model has ended the run, although its chunks may never come."""
        return any(request.is_run_ended for request in self.started_requests.values())

    def begin_request(self) -> None:
        """Called before the first chunk of each request is handled."""

    def discard_request(self) -> None:
        """Called before a reset chunk is handled. Drop what is withheld: `end_request` follows later."""

    def end_request(self, is_interrupted: bool) -> None:
        """Called when no more chunks of the current request can come. It may be called repeatedly."""

    def evict(self) -> None:
        """Called when the run is dropped without a terminal chunk."""
        self.end_request(is_interrupted=not self.is_request_finished)


class RunStateMachine[R: Run]:
    """A run's key is its `run_id`, else its `request_id`, else the provider's `id`, else the previous key."""

    def __init__(self, create_run: Callable[[], R]) -> None:
        self._create_run = create_run
        self._open_runs: OrderedDict[str | None, R] = OrderedDict()
        self._finished_runs: OrderedDict[str | None, R] = OrderedDict()
        self._max_finished_runs = _MIN_FINISHED_RUNS
        self._key: str | None = None
        self._latest_run: R | None = None

    @property
    def runs(self) -> list[R]:
        """The runs that have not been removed by their terminal chunk."""
        return [*self._finished_runs.values(), *self._open_runs.values()]

    def start_request(self, request: RequestProgress) -> R:
        """Register a request that a model has published, and return its run."""
        run = self._use_run(request.metadata.run_id)
        run.started_requests.pop(request.metadata.request_id, None)
        run.started_requests[request.metadata.request_id] = request
        return run

    def advance(self, chunk: ChatResponse) -> R:
        """Return the chunk's run, in the state that follows the chunk."""
        run, metadata, generations = self._latest_run, chunk.metadata, chunk.generations
        if (
            run is not None
            and metadata is run.metadata
            and run.state is RunState.STREAMING
            and len(generations) == 1 == len(run.finish_reasons)
            and generations[0].metadata is DELTA_METADATA
            and generations[0].index in run.finish_reasons
            and chunk._reset is UNSET
        ):
            return run  # An ordinary delta changes nothing.
        run = self._latest_run = self._use_run(self._update_key(metadata))
        if self._is_new_request(run, chunk):
            run.end_request(is_interrupted=False)
            run.metadata, run.request_id, run.finish_reasons = metadata, metadata.request_id, {}
            run.state = RunState.PENDING
            run.begin_request()
        run.metadata, run.state = metadata, _get_next_state(run, chunk)
        if run.state is RunState.TERMINATED or run.state is RunState.FINISHED:
            self._close_run(run)
        elif run.state is RunState.RESET:
            run.finish_reasons = {}
            run.discard_request()
        return run

    def end_requests(self, is_interrupted: bool) -> None:
        """End every run's request, because the stream has ended."""
        for run in self.runs:
            run.end_request(is_interrupted)

    def _update_key(self, metadata: ChatResponseMetadata) -> str | None:
        key = metadata.run_id or metadata.request_id or metadata.id or self._key
        if key and key == metadata.id and None in self._open_runs:  # Its earlier chunks had no id.
            self._open_runs.setdefault(key, self._open_runs.pop(None))
        self._key = key
        return key

    def _use_run(self, key: str | None) -> R:
        run = self._open_runs.pop(key, None) or self._finished_runs.pop(key, None) or self._create_run()
        if len(self._open_runs) >= MAX_OPEN_RUNS:
            self._open_runs.popitem(last=False)[1].evict()
        self._open_runs[key] = run
        return run

    def _close_run(self, run: R) -> None:
        del self._open_runs[self._key]
        if run.state is RunState.TERMINATED:
            run.end_request(is_interrupted=False)
            if run.metadata.run_id:  # A hand-made run is kept, since it may repeat its usage.
                self._key = self._latest_run = None
                return
        self._finished_runs[self._key] = run
        self._max_finished_runs = max(self._max_finished_runs, len(self._open_runs) + 1)
        if len(self._finished_runs) > self._max_finished_runs:
            self._finished_runs.popitem(last=False)[1].evict()

    @staticmethod
    def _is_new_request(run: Run, chunk: ChatResponse) -> bool:
        if run.metadata is _NO_METADATA:
            return True
        if chunk.metadata.request_id:
            return chunk.metadata.request_id != run.request_id
        # Without request ids, only content after a finish reason separates two requests.
        return run.is_request_finished and any(g.output and g.output.content for g in chunk.generations)


def _get_next_state(run: Run, chunk: ChatResponse) -> RunState:
    if chunk.is_terminal:
        return RunState.TERMINATED if chunk.metadata.run_id else _AFTER_EMPTY_CHUNK.get(run.state, run.state)
    if chunk.is_reset:
        return RunState.RESET
    if chunk._steering and (run.is_request_finished or not run.request_id):
        return RunState.AWAITING_TOOLS
    reasons, is_steered = run.finish_reasons, False
    for generation in chunk.generations:
        is_steered = generation.metadata.raw_finish_reason == STEERED
        reason = generation.metadata.finish_reason
        if reason or generation.index not in reasons or (generation.output and generation.output.content):
            reasons[generation.index] = reason
    if not (reasons and all(reasons.values())):
        return RunState.STREAMING
    is_continued = is_steered or FinishReason.TOOL_CALLS in reasons.values()
    return RunState.AWAITING_TOOLS if is_continued else RunState.FINISHED
