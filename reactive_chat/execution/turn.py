"""One run of several requests: it sends the conversation again after each steering message."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from itertools import takewhile
from typing import Any

from msgspec.structs import replace
from reactivex import Observable, abc
from reactivex.disposable import Disposable, SerialDisposable

from reactive_chat._internal.validation import check_type
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.reset import rewrite_reset
from reactive_chat.domain.response import (
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
    build_finish,
)
from reactive_chat.domain.steering import STEERED, build_steering_chunk, select_kept_output
from reactive_chat.execution.context_keys import HAS_CHANGED_PROMPT, RUN_ID, create_run, ensure_run_id
from reactive_chat.execution.steering import SteeringInbox
from reactive_chat.flux import Flux
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.retry import SIDE_EFFECT_LISTENERS
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._guard_context import is_run_blocked
from reactive_chat.operators._redact import REDACTORS
from reactive_chat.operators._stop_base import STEERED_RUNS

type RoundHook = Callable[[Prompt], Prompt | Awaitable[Prompt]]


def create_turn(
    get_identity: Callable[[], object],
    stream: Callable[[Prompt], Observable[ChatResponse]],
    prompt: Prompt,
    inbox: SteeringInbox,
    hooks: Sequence[RoundHook],
) -> Flux[ChatResponse]:
    """Return a steered run that executes no tool. A checkpoint stores its requests, as for a tool loop."""
    return create_run(get_identity, prompt, partial(TurnRun, stream, prompt, inbox, hooks), is_tool_loop=True)


class TurnRun(abc.DisposableBase):
    """The tool loop extends it, to continue after tool calls too."""

    def __init__(
        self,
        stream: Callable[[Prompt], Observable[ChatResponse]],
        prompt: Prompt,
        inbox: SteeringInbox | None,
        hooks: Sequence[RoundHook],
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._stream, self._inbox, self._hooks, self._observer = stream, inbox, hooks, observer
        self._scheduler = scheduler = ensure_run_id(scheduler)
        self._options = prompt.options
        self._messages: list[Message] = list(prompt.messages)
        self._aggregator = ResponseAggregator()
        self._metadata = ChatResponseMetadata(run_id=scheduler.context.get(RUN_ID))
        self._step = SerialDisposable()
        self._taken_count = 0
        self._is_first_request = True
        self._is_generating = self._is_streaming = False
        self._requests: dict[str | None, RequestProgress] = {}
        if inbox:
            inbox.redactors = scheduler.context.get(REDACTORS)
            # Never inline, since a subscriber may steer while it handles a chunk.
            inbox.listeners.append(partial(scheduler.executor.post, self._interrupt_if_steered))
            for runs in scheduler.context.get(STEERED_RUNS):
                runs[self._metadata.run_id] = lambda: inbox.redact(e.message for e in inbox.get_accepted())
            inbox.reopen()
        self._start()
        self._release_answer = scheduler.executor.register_answer()

    def dispose(self) -> None:
        self._step.dispose()
        self._release_answer()

    def _start(self) -> None:
        self._prepare_request()

    def _when_consumer_ready(self, action: Callable[[], None]) -> None:
        """A consumer with undelivered chunks may be about to stop, so tools and requests wait for it."""

        def on_demand() -> None:
            if not self._step.is_disposed and self._scheduler.demand.has_demand(wait_for_delivery):
                context = self._scheduler.context
                self._complete() if is_run_blocked(context, context.get(RUN_ID)) else action()

        def wait_for_delivery() -> None:
            self._scheduler.delivery_stage.when_delivered(partial(self._scheduler.executor.call, on_demand))

        wait_for_delivery()

    def _prepare_request(self) -> None:
        if self._has_steering():
            return self._take_steering(partial(self._when_consumer_ready, self._prepare_request))
        prompt = Prompt(self._messages, self._options)
        if self._is_first_request or not self._hooks:
            return self._send_request(prompt)
        self._step.disposable = step = SerialDisposable()
        step.disposable = Disposable(
            self._scheduler.spawn(self._run_hooks(prompt), self._send_request, self._fail)
        )

    async def _run_hooks(self, prompt: Prompt) -> Prompt:
        for hook in self._hooks:
            prompt = await result if isawaitable(result := hook(prompt)) else result
            check_type("The result of a round hook", prompt, Prompt, "a Prompt")
        return prompt

    def _send_request(self, prompt: Prompt) -> None:
        if self._has_steering():  # It arrived during the hooks.
            return self._prepare_request()
        self._step.disposable = step = SerialDisposable()
        if step.is_disposed:
            return
        try:
            stream = Flux.wrap(self._stream(prompt))
        except Exception as error:
            return self._fail(error)
        scheduler, self._is_first_request = self._scheduler, False
        if self._taken_count or self._hooks:
            scheduler = scheduler.with_value(HAS_CHANGED_PROMPT, True)
        callbacks: list[Any] = [self._on_chunk, self._fail, self._on_answer]
        if self._inbox:
            self._is_generating, self._is_streaming, self._requests = True, False, {}
            scheduler = scheduler.with_appended(EVENT_LISTENERS, self._track_request)
            callbacks = [partial(self._handle_signal, step, callback) for callback in callbacks]
        step.disposable = stream.subscribe(*callbacks, scheduler=scheduler)

    def _track_request(self, request: RequestProgress) -> None:
        self._requests.pop(request.metadata.request_id, None)
        self._requests[request.metadata.request_id] = request

    def _handle_signal(self, step: SerialDisposable, callback: Callable[..., None], *args: object) -> None:
        self._interrupt_if_steered()
        if not step.is_disposed:  # A synchronous stream goes on after its interruption.
            callback(*args)

    def _on_chunk(self, chunk: ChatResponse) -> None:
        self._metadata = chunk.metadata
        if chunk.is_reset:
            self._is_streaming, self._requests = False, {}
            self._emit(rewrite_reset(chunk, self._add_rounds_to_error))
        elif chunk.generations:
            self._is_streaming = True
            self._emit(chunk)

    def _emit(self, chunk: ChatResponse) -> None:
        self._aggregator.add(chunk)
        self._observer.on_next(chunk)

    def _on_answer(self) -> None:
        if not self._inbox:
            return self._complete()
        answer = self._aggregator.build_request().result
        # Unanswered calls pause the turn, since no user message may precede their results.
        if (answer and answer.output.tool_calls) or self._inbox.close_if_drained(self._taken_count):
            return self._complete()
        self._is_generating = False
        self._messages += select_kept_output(answer)
        return self._prepare_request()

    def _has_steering(self) -> bool:
        return self._inbox is not None and len(self._inbox.entries) > self._taken_count

    def _interrupt_if_steered(self) -> None:
        if not (self._is_generating and self._has_steering()) or self._step.is_disposed:
            return
        if self._is_streaming and self._aggregator.has_finished:
            return  # Its completion follows.
        self._is_generating = False
        self._step.disposable = Disposable()
        if self._is_streaming or self._requests:
            self._finish_interrupted_request()
            self._messages += select_kept_output(self._aggregator.build_request().result)
        self._prepare_request()

    def _finish_interrupted_request(self) -> None:
        request = self._requests.get(self._metadata.request_id)
        if not self._is_streaming:
            request = next(reversed(self._requests.values()))
            self._metadata = request.metadata
            if self._options.buffered and (text := request.snapshot().text):
                self._emit(ChatResponse((Generation(AssistantMessage(text)),), self._metadata))
        usage = request.get_usage() if request else estimate_usage(self._aggregator.build_request())
        self._metadata = replace(self._metadata, usage=usage, raw=None)
        indexes = range(request.candidates if request else 1)
        self._emit(
            ChatResponse([build_finish(FinishReason.OTHER, STEERED, i) for i in indexes], self._metadata)
        )

    def _take_steering(self, proceed: Callable[[], None]) -> None:
        """Emit the waiting messages and add them to the conversation, once the advisors have passed them."""
        inbox = self._inbox
        assert inbox

        def take() -> None:
            if self._step.is_disposed:
                return None
            entries = list(takewhile(lambda entry: entry.advised.done(), inbox.entries[self._taken_count :]))
            self._taken_count += len(entries)
            for notify in self._scheduler.context.get(SIDE_EFFECT_LISTENERS):
                notify()
            if accepted := [entry for entry in entries if not entry.is_rejected]:
                self._messages += [message for entry in accepted for message in entry.advised.result()]
                self._emit(build_steering_chunk([entry.message for entry in accepted], self._metadata))
            errors = [error for entry in entries if isinstance(error := entry.advised.exception(), Exception)]
            return self._fail(errors[0]) if errors else proceed()

        inbox.when_advised(partial(self._scheduler.executor.call, take))

    def _close_inbox(self) -> bool:
        """Return whether messages are still waiting."""
        self._is_generating = False
        if self._inbox:
            self._inbox.close()
        return self._has_steering()

    def _complete(self) -> None:
        if self._close_inbox():
            return self._take_steering(self._complete)
        self._observer.on_next(ChatResponse((), self._metadata))
        return self._observer.on_completed()

    def _fail(self, error: Exception) -> None:
        if self._close_inbox():
            return self._take_steering(partial(self._fail, error))
        return self._observer.on_error(self._add_rounds_to_error(error))

    def _add_rounds_to_error(self, error: Exception) -> Exception:
        if isinstance(error, ChatError):
            error.partial = self._aggregator.build_with_failed_request(error.partial)
        return error
