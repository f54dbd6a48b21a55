"""The base of operators that rewrite each candidate's content, and may withhold text meanwhile."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace
from reactivex import abc

from reactive_chat.domain.aggregation import join_parts
from reactive_chat.domain.messages import AssistantMessage, ToolMessage, UserMessage
from reactive_chat.domain.reset import rewrite_reset
from reactive_chat.domain.response import ChatResponse, Generation
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage
from reactive_chat.flux.observer import Observer
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkSource
from reactive_chat.operators._run_state import Run, RunState, RunStateMachine


class Rewriter(Protocol):
    @property
    def withheld_length(self) -> int:
        """The length of the text that was fed and is not yet rewritten."""

    def rewrite(self, generation: Generation, is_last: bool, is_interrupted: bool) -> Generation:
        """One candidate's next delta, or `generation` itself if nothing changes."""


type RewriterFactory = Callable[[], Rewriter]


def rewrite_response(response: ChatResponse, create: RewriterFactory, is_interrupted: bool) -> ChatResponse:
    """Rewrite a response that no chunk follows, such as an error's `partial`."""
    generations = [_rewrite_generation(g, create, is_interrupted) for g in response.generations]
    messages = _rewrite_messages(response, create, is_interrupted)
    return replace(response, generations=generations, messages=messages)


def _rewrite_generation(generation: Generation, create: RewriterFactory, is_interrupted: bool) -> Generation:
    result = create().rewrite(generation, True, is_interrupted and not generation.metadata.finish_reason)
    if result.output is generation.output:
        return result
    return replace(result, output=replace(result.output, content=join_parts(result.output.parts)))


def _rewrite_messages(
    response: ChatResponse, create: RewriterFactory, is_interrupted: bool
) -> list[AssistantMessage | ToolMessage | UserMessage]:
    last = response.messages[-1] if is_interrupted and response.messages else None
    return [
        _rewrite_generation(Generation(m), create, m is last).output if isinstance(m, AssistantMessage) else m
        for m in response.messages
    ]


class _RewrittenRun(Run):
    def __init__(self, emit: Callable[[ChatResponse], None]) -> None:
        super().__init__()
        self.rewriters: dict[int, Rewriter] = {}
        self._emit = emit

    def discard_request(self) -> None:
        self.rewriters = {}

    def end_request(self, is_interrupted: bool) -> None:
        rewriters, self.rewriters = self.rewriters, {}
        for index, rewriter in rewriters.items():
            empty = Generation(AssistantMessage(), index=index)
            if (withheld := rewriter.rewrite(empty, True, is_interrupted)) != empty:
                self._emit(ChatResponse((withheld,), replace(self.metadata, usage=None, raw=None)))


def subscribe_rewriting(
    create: RewriterFactory,
    rewrite_error: Callable[[Exception], Exception],
    source: ChunkSource,
    observer: Observer[ChatResponse],
    scheduler: SubscriptionScheduler,
    emit_chunk: Callable[[ChatResponse], None] | None = None,
) -> abc.DisposableBase:
    """`create` returns a candidate's rewriter, and `emit_chunk` replaces `observer.on_next`."""
    emit = emit_chunk or observer.on_next
    machine, stage = RunStateMachine(lambda: _RewrittenRun(emit)), DeliveryStage(scheduler.delivery_stage)

    def on_next(chunk: ChatResponse) -> None:
        run, generations = machine.advance(chunk), None
        if run.state is RunState.RESET and chunk.is_reset:
            stage.forward_receipts()
            return emit(rewrite_reset(chunk, rewrite_error))
        rewriters = run.rewriters
        for position, original in enumerate(chunk.generations):
            rewriter = rewriters.get(original.index) or rewriters.setdefault(original.index, create())
            is_last = original.metadata.finish_reason is not None
            if (rewritten := rewriter.rewrite(original, is_last, False)) is not original:
                generations = generations or list(chunk.generations)
                generations[position] = rewritten
            if is_last:
                del rewriters[original.index]
        if generations:
            chunk = replace(chunk, generations=tuple(generations))
        if chunk.messages:
            chunk = replace(chunk, messages=_rewrite_messages(chunk, create, False))
        if stage.receipts:
            stage.forward_receipts(rewriters[0].withheld_length if 0 in rewriters else 0)
        emit(chunk)

    def on_terminal(error: Exception | None = None) -> None:
        machine.end_requests(is_interrupted=error is not None)
        observer.on_completed() if error is None else observer.on_error(rewrite_error(error))

    upstream = scheduler.with_value(DELIVERY_STAGE, stage)
    return source.subscribe(on_next, on_terminal, on_terminal, scheduler=upstream)
