"""Executes the tool calls of one round, and emits their chunks."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace
from reactivex import abc

from reactive_chat.domain.messages import AssistantMessage, ToolMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.reset import build_reset
from reactive_chat.domain.response import (
    EMPTY_GENERATIONS,
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    build_finish,
)
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.flux.observer import CallbackObserver, ignore_signal
from reactive_chat.flux.retraction import can_retract
from reactive_chat.flux.retry import SIDE_EFFECT_LISTENERS
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.operators._guard_context import GUARD_STATES
from reactive_chat.tools.base import ToolError
from reactive_chat.tools.call_runner import CallRunner
from reactive_chat.tools.channel import ToolChannel
from reactive_chat.tools.direct_answer import DirectAnswer
from reactive_chat.tools.threads import run_until_finished
from reactive_chat.tools.toolbox import ToolRound

# Otherwise each item of a long stream would wait for a round trip to the subscriber's thread.
_MAX_PREFETCH = 64


class RoundPlan(msgspec.Struct, frozen=True):
    round: ToolRound
    calls: Sequence[ToolCall]
    errors: Mapping[str, str]
    """A call whose id is here does not run, and gets that text as its result."""
    metadata: ChatResponseMetadata
    may_answer: bool
    """Whether `return_direct` applies."""


class RoundResult(msgspec.Struct, frozen=True):
    messages: list[ToolMessage]
    metadata: ChatResponseMetadata
    """Of the last request, which is the direct answer if there is one."""
    answer: AssistantMessage | None = None
    """The direct answer, which has been emitted with its finishing chunk."""


class RoundExecution(abc.DisposableBase):
    def __init__(
        self,
        runner: CallRunner,
        plan: RoundPlan,
        scheduler: SubscriptionScheduler,
        on_chunk: Callable[[ChatResponse], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._runner, self._plan, self._scheduler, self._on_chunk = runner, plan, scheduler, on_chunk
        self._metadata, self._on_error = replace(plan.metadata, usage=None, raw=None), on_error
        self._results: dict[int, ToolMessage] = {}
        self._waiting = deque(enumerate(plan.calls))
        self._sink = BufferedSink(CallbackObserver(on_chunk, on_error, self._finish), scheduler)
        self._answer: DirectAnswer | None = None
        tools, hooks = runner.tools, runner.toolbox.hooks
        is_direct = all(call.name in tools and tools[call.name].return_direct for call in plan.calls)
        if is_direct and plan.may_answer:
            # Text that a hook may replace is withheld until the hook has returned.
            is_live = all(getattr(hook, "keeps_result", False) for hook in hooks)
            is_live &= not (runner.options.buffered or plan.errors)
            self._answer = DirectAnswer(len(plan.calls), self._metadata, self._sink, is_live)
        # A direct result repeats the answer, so `guard_output` must see the answer first.
        self._defers_results = bool(self._answer and scheduler.context.get(GUARD_STATES))

    def start(
        self, when_ready: Callable[[Callable[[], None]], None], on_finished: Callable[[RoundResult], None]
    ) -> None:
        """`when_ready` defers the start of a call until the consumer has received the earlier chunks."""
        self._when_ready, self._on_finished = when_ready, on_finished
        when_ready(self._start_calls) if self._waiting else self._sink.on_completed()

    def dispose(self) -> None:
        self._sink.dispose()

    def _start_calls(self) -> None:
        for _ in range(len(self._waiting) if self._runner.toolbox.parallel else 1):
            if not self._sink.is_disposed:
                self._start_call(*self._waiting.popleft())

    def _start_call(self, index: int, call: ToolCall) -> None:
        plan, scheduler, tool = self._plan, self._scheduler, self._runner.tools.get(call.name)
        must_finish, results = tool is not None and tool.must_finish, list[ToolMessage]()
        for notify in scheduler.context.get(SIDE_EFFECT_LISTENERS):
            notify()
        # The result follows the items that are still queued.
        callbacks = partial(self._on_output, index), ignore_signal, lambda: self._on_result(index, results[0])
        prefetch = 0 if self._answer else _MAX_PREFETCH  # A stopped answer's result must not have more text.
        outputs = BufferedSink[ToolEvent | str](CallbackObserver(*callbacks), self._sink.scheduler, prefetch)
        channel = ToolChannel(call, outputs, must_finish)
        channel.is_answer_streamed = bool(self._answer and self._answer.is_live)

        def on_done(result: ToolMessage) -> None:
            results.append(result)
            outputs.on_completed()

        task = self._runner.run_call(plan.round, call, plan.errors.get(call.id), scheduler, channel)
        task = run_until_finished(task) if must_finish else task
        self._sink.on_dispose(outputs.dispose)
        self._sink.on_dispose(scheduler.spawn(task, on_done, self._sink.on_error, must_finish=must_finish))

    def _get_metadata(self) -> ChatResponseMetadata:
        """A request's chunks are consecutive, so all that follows the answer's first text belongs to it."""
        return self._answer.metadata if self._answer and self._answer.emitted_texts else self._metadata

    def _on_output(self, index: int, output: ToolEvent | str) -> None:
        if isinstance(output, str):
            if self._answer:
                self._answer.add_text(index, output)
        elif output.is_progress or not self._answer:  # An event would get the answer past `guard_output`.
            self._sink.on_next(ChatResponse(EMPTY_GENERATIONS, self._get_metadata(), _tool_events=(output,)))

    def _on_result(self, index: int, result: ToolMessage) -> None:
        self._results[index] = result
        if self._answer:
            self._answer.add_result(index, result)
        if not self._defers_results:
            self._emit_result(result)
        if self._waiting:
            self._when_ready(self._start_calls)
        elif len(self._results) == len(self._plan.calls):
            if self._answer and not any(result.is_error for result in self._results.values()):
                self._answer.flush()
            for deferred in self._results.values() if self._defers_results else ():
                self._emit_result(deferred)
            self._sink.on_completed()

    def _emit_result(self, result: ToolMessage) -> None:
        self._sink.on_next(ChatResponse(EMPTY_GENERATIONS, self._get_metadata(), (result,)))

    def _finish(self) -> None:
        answer, results = self._answer, [self._results[index] for index in sorted(self._results)]
        failure = next((result for result in results if result.is_error), None)
        if not answer or (failure and not answer.emitted_texts):
            return self._on_finished(RoundResult(results, self._plan.metadata))
        metadata, answer.is_run_ended = replace(answer.metadata, usage=answer.get_usage()), True
        if failure:
            return self._when_ready(partial(self._retract_answer, failure, RoundResult(results, metadata)))
        self._on_chunk(ChatResponse((build_finish(FinishReason.STOP, "return_direct"),), metadata))
        return self._on_finished(RoundResult(results, metadata, answer.snapshot().generations[0].output))

    def _retract_answer(self, failure: ToolMessage, result: RoundResult) -> None:
        """The model answers instead, unless a consumer cannot discard the text that it has emitted."""
        error = ToolError(f"The tool {failure.name!r} failed after its answer had started: {failure.text}")
        if not can_retract(self._scheduler.context, result.metadata.request_id):
            return self._on_error(error)
        self._on_chunk(build_reset(result.metadata, error))
        return self._on_finished(result)
