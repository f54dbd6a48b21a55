"""Retries after an invalid structured answer. It is below the tool loop, so no tool runs twice."""

from functools import partial
from typing import Any, Unpack

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from reactivex import abc

from reactive_chat.client.output import Output
from reactive_chat.domain.aggregation import aggregate_chunks
from reactive_chat.domain.errors import ChatError, InvalidOutputError
from reactive_chat.domain.messages import AssistantMessage, UserMessage
from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.context_keys import ANSWER_CHECK, create_run, ensure_run_id
from reactive_chat.flux import Flux
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.flux.observer import CallbackObserver
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.models.base import ChatModel
from reactive_chat.models.delegating import DelegatingChatModel


class OutputRetryModel(DelegatingChatModel):
    """Serves one run, whose rounds share `retries`. Of a rejected answer, only the usage is emitted."""

    def __init__(self, model: ChatModel, output: Output[Any], retries: int) -> None:
        super().__init__(model)
        self._output, self._retries = output, retries

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        request = Prompt.of(prompt, **options)
        return create_run(self.identity, request, partial(self._start_run, request))

    def _start_run(
        self, prompt: Prompt, observer: abc.ObserverBase[ChatResponse], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        def is_usable(response: ChatResponse) -> bool:
            """A cache may replay an invalid answer that a retry follows, but never the last one."""
            return self._output.is_usable(response) or self._build_correction(response) is not None

        scheduler = ensure_run_id(scheduler).with_value(ANSWER_CHECK, is_usable)
        messages, chunks = list(prompt.messages), list[ChatResponse]()
        rejected_usage: Usage | None = None

        def send_request() -> None:
            if not sink.is_disposed:
                stream = self.model.stream(Prompt(messages, prompt.options))
                if rejected_usage:
                    stream = map_scheduler(stream, partial(_add_usage_to_progress, rejected_usage))
                sink.subscribe_to(stream, chunks.append, on_answer)

        def on_answer() -> None:
            nonlocal rejected_usage
            if correction := self._build_correction(response := aggregate_chunks(chunks)):
                self._retries -= 1
                usage = response.metadata.usage
                rejected_usage = usage + rejected_usage if usage else rejected_usage
                text = response.text.strip()
                messages.extend([AssistantMessage(text), correction] if text else [correction])
                chunks.clear()
                send_request()
            else:
                sink.emit_all(chunks)
                sink.on_completed()

        def on_next(chunk: ChatResponse) -> None:
            if rejected_usage and (chunk.metadata.usage or chunk.is_terminal or chunk.is_finishing):
                chunk = _add_usage(rejected_usage, chunk)
            observer.on_next(chunk)

        def on_error(error: Exception) -> None:
            if rejected_usage and isinstance(error, ChatError) and error.partial:
                error.partial = _add_usage(rejected_usage, error.partial)
            observer.on_error(error)

        sink = BufferedSink(CallbackObserver(on_next, on_error, observer.on_completed), scheduler)
        send_request()
        return sink

    def _build_correction(self, response: ChatResponse) -> UserMessage | None:
        has_calls = any(g.metadata.finish_reason is FinishReason.TOOL_CALLS for g in response.generations)
        if self._retries and not has_calls:
            try:
                self._output.parse_entity(response)
            except InvalidOutputError as error:
                return UserMessage(f"{error.message}\nAnswer again, with the corrected JSON only.")
            except ChatError:
                pass  # A retry fixes no refusal or truncation. `entity()` raises the error later.
        return None


class _RetryProgress(msgspec.Struct):
    """A request's progress, for a stop or a steering message that ends it with its usage so far."""

    _request: RequestProgress
    _rejected_usage: Usage

    def get_usage(self) -> Usage:
        return self._rejected_usage + self._request.get_usage()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _add_usage_to_progress(usage: Usage, scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
    publish = scheduler.context.publish_event
    return scheduler.with_value(EVENT_LISTENERS, (lambda request: publish(_RetryProgress(request, usage)),))


def _add_usage(usage: Usage, chunk: ChatResponse) -> ChatResponse:
    is_cached = UNSET if usage.total_tokens else chunk.metadata._is_cached
    metadata = replace(chunk.metadata, usage=usage + chunk.metadata.usage, _is_cached=is_cached)
    return replace(chunk, metadata=metadata)
