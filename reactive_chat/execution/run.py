"""One subscription to a model: it sends requests until one succeeds or may not be retried."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import inf
from typing import Any, ClassVar

from msgspec.structs import replace
from reactivex import abc
from reactivex.disposable import SerialDisposable

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.errors import ChatError, RateLimitError
from reactive_chat.domain.estimate import estimate_prompt
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.options import ChatOptions, Timeouts
from reactive_chat.domain.prompt import Prompt, replace_options
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, Generation
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.context_keys import METERS, RATE_LIMIT_RETRIES, RUN_ID
from reactive_chat.execution.continuation import MAX_CONTINUATIONS, Continuation
from reactive_chat.execution.deadlines import Deadlines
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.inherited_meters import INHERITED_METERS, exclude_duplicates
from reactive_chat.execution.metering import MeteredRequest
from reactive_chat.execution.schema_prompt import is_schema_rejection, move_schema_to_prompt
from reactive_chat.execution.workaround_cache import WorkaroundCache
from reactive_chat.flux.observer import CallbackObserver, Observer
from reactive_chat.flux.retry import DEFAULT_RETRY_POLICY
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

type SchemaUsage = tuple[Mapping[str, Any], bool]

_MAX_REJECTED_SCHEMAS = 64
_DEFAULT_TIMEOUTS = Timeouts()
_SCHEMA_IN_PROMPT = "schema_in_prompt"


class RequestPerformer(ABC):
    """The model interface that a run uses. It caches successful workarounds for later runs."""

    assembler: ClassVar[type[Assembler]] = Assembler
    pause_reasons: frozenset[str] = frozenset()
    """The raw finish reasons for which `build_continuation` is called."""

    def __init__(self, provider: str, name: str, retries: int) -> None:
        self.provider, self.name, self.retries = provider, name, retries
        self.workaround_cache = WorkaroundCache()
        self.rejected_schemas: tuple[SchemaUsage, ...] = ()

    @abstractmethod
    def perform(self, exchange: Exchange) -> None:
        """Start the request, usually with `exchange.sink.run_producer(coroutine)`."""

    def select_workaround(
        self, error: ChatError, prompt: Prompt, active: frozenset[str], *, can_move_schema: bool
    ) -> str | None:
        """Return the name of a change that avoids `error` for `prompt`, which was sent with `active`."""
        return _SCHEMA_IN_PROMPT if can_move_schema and is_schema_rejection(error) else None

    def build_continuation(self, prompt: Prompt, paused: Generation) -> Prompt | None:
        """Return the request that continues `paused`, the answer to `prompt` so far, if there is one."""
        return None


def get_schema_usage(options: ChatOptions) -> SchemaUsage:
    """Return the output schema, and whether the model may also call tools."""
    return options.output_schema or {}, bool(options.tools) and options.tool_choice != "none"


class RunSubscription(abc.DisposableBase):
    def __init__(
        self,
        model: RequestPerformer,
        prompt: Prompt,
        can_move_schema: bool,
        observer: Observer[ChatResponse],
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._model, self._observer, self._scheduler = model, observer, scheduler
        self._can_move_schema = can_move_schema and prompt.options.output_schema is not None
        self._rejected_schema: SchemaUsage | None = None
        inherited, added = scheduler.context.get(INHERITED_METERS), scheduler.context.get(METERS)
        if inherited or added:
            own = prompt.options.meters or ()
            # Inherited meters are first, as the outermost advisors' are.
            meters = [*exclude_duplicates(inherited, own), *own]
            meters += [meter for meter in added if meter not in meters]
            prompt = replace_options(prompt, replace(prompt.options, meters=meters))
        self._prompt = prompt
        self._run_id = scheduler.context.get(RUN_ID) or generate_id("run")
        self._prompt_estimate = estimate_prompt(prompt)
        self._timeouts = prompt.options.timeouts or _DEFAULT_TIMEOUTS
        self._attempt_count = self._retry_count = self._extra_retry_count = 0
        self._elapsed_seconds = 0.0
        self._continuation: Continuation | None = None
        self._next_continuation: Continuation | None = None
        self._workarounds = model.workaround_cache.find_workarounds(prompt)
        self._current, executor = SerialDisposable(), scheduler.executor
        self._release_pending_work = executor.register_answer(executor.register_pending_work())
        self._start_request()

    def dispose(self) -> None:
        self._current.dispose()
        self._release_pending_work()

    def _start_request(self, *_: object) -> None:
        scheduler, continuation = self._scheduler, self._continuation
        self._sent_prompt = prompt = continuation.prompt if continuation else self._prompt
        provider, name = self._model.provider, self._model.name
        run_id, request_id, estimate = self._run_id, generate_id("req"), self._prompt_estimate
        metadata = ChatResponseMetadata(
            model=name, provider=provider, run_id=run_id, request_id=request_id, prompt_estimate=estimate
        )
        self._assembler = self._model.assembler(metadata, scheduler.executor.get_time, prompt.options.n or 1)
        self._deadlines = Deadlines(self._timeouts, self._elapsed_seconds)
        retries, self._attempt_count = self._attempt_count, self._attempt_count + 1
        if self._current.is_disposed:
            return
        observer = CallbackObserver(self._observer.on_next, self._on_error, self._on_completed)
        if continuation:
            observer.on_next = continuation.start(self._assembler, self._observer.on_next)
        else:
            scheduler.context.publish_event(self._assembler)
        # A request is stored before it starts, because it may fail synchronously and start the next one.
        if prompt.options.meters:
            can_wait = bool(scheduler.context.get(RATE_LIMIT_RETRIES))
            attempt = Attempt(prompt, provider, name, run_id, request_id, estimate, retries, can_wait)
            request = MeteredRequest(attempt, self._assembler, self._send, observer, scheduler)
            self._current.disposable = request
            request.start()
        else:
            self._current.disposable = sink = BufferedSink(observer, scheduler)
            self._send(prompt, sink)

    def _send(self, prompt: Prompt, sink: BufferedSink[ChatResponse]) -> None:
        self._sent_prompt = prompt  # A meter may have changed it.
        self._assembler.start(prompt.options.tools)
        exchange = Exchange(prompt, self._assembler, sink, self._deadlines, self._workarounds)
        if self._model.pause_reasons:
            exchange.filter_last_chunks, exchange.is_published = (
                self._withhold_if_paused,
                bool(self._continuation),
            )
        self._model.perform(exchange)

    def _withhold_if_paused(self, chunks: list[ChatResponse]) -> list[ChatResponse]:
        """Remove the closing chunks of a request that will be continued, and prepare the next request."""
        assembler, previous = self._assembler, self._continuation
        reason = assembler.final_chunks[0].generations[0].metadata.raw_finish_reason
        is_at_limit = previous and previous.count == MAX_CONTINUATIONS
        if reason not in self._model.pause_reasons or assembler.candidates > 1 or is_at_limit:
            return chunks
        paused = (previous or assembler).snapshot().generations[0]
        prompt = self._model.build_continuation(self._prompt, paused)
        if prompt is None or prompt == (previous.prompt if previous else self._prompt):
            return chunks
        withheld, emitted = (chunks[:-2], []) if prompt.options.buffered else ([], chunks[:-2])
        self._next_continuation = Continuation(previous or assembler, prompt, withheld)
        self._prompt_estimate = estimate_prompt(
            Prompt([*self._prompt.messages, paused.output], prompt.options)
        )
        return emitted

    def _on_completed(self) -> None:
        if self._next_continuation:
            self._continuation, self._next_continuation = self._next_continuation, None
            self._attempt_count = self._retry_count = 0
            self._can_move_schema = False
            self._elapsed_seconds = self._deadlines.get_elapsed()
            return self._start_request()
        model = self._model
        if self._rejected_schema and self._rejected_schema not in model.rejected_schemas:
            model.rejected_schemas = (self._rejected_schema, *model.rejected_schemas)[:_MAX_REJECTED_SCHEMAS]
        if self._workarounds:
            output = (self._continuation or self._assembler).snapshot().generations[0].output
            model.workaround_cache.store_workarounds(self._prompt, output, self._workarounds)
        self._terminate(None)

    def _terminate(self, error: Exception | None) -> None:
        (self._continuation.first if self._continuation else self._assembler).is_run_ended = True
        self._observer.on_completed() if error is None else self._observer.on_error(error)

    def _on_error(self, error: Exception) -> None:
        if not isinstance(error, ChatError):
            return self._terminate(error)
        error.provider = error.provider or self._model.provider
        error.partial = (self._continuation or self._assembler).snapshot()
        if not self._assembler.has_content and self._apply_workaround(error):
            return self._start_request()
        has_emitted = self._assembler.has_content and not self._prompt.options.buffered
        if has_emitted or (delay := self._get_retry_delay(error)) is None:
            return self._terminate(error)
        self._retry_count += 1
        self._current.disposable = self._scheduler.schedule_relative(delay, self._start_request)

    def _apply_workaround(self, error: ChatError) -> bool:
        name = self._model.select_workaround(
            error, self._sent_prompt, self._workarounds, can_move_schema=self._can_move_schema
        )
        if name == _SCHEMA_IN_PROMPT:
            self._can_move_schema, self._rejected_schema = False, get_schema_usage(self._prompt.options)
            self._prompt = move_schema_to_prompt(self._prompt)
            return True
        if name is None or name in self._workarounds:
            return False
        self._workarounds |= {name}
        return True

    def _get_retry_delay(self, error: ChatError) -> float | None:
        """Return the seconds to wait before a retry, or None if the request is not retried."""
        max_extra_retries = self._scheduler.context.get(RATE_LIMIT_RETRIES)
        if isinstance(error, RateLimitError) and self._extra_retry_count < max_extra_retries:
            self._extra_retry_count += 1
        if not error.retryable or self._retry_count >= self._model.retries + self._extra_retry_count:
            return None
        if (delay := DEFAULT_RETRY_POLICY.get_delay(self._retry_count, error.retry_after)) is None:
            return None
        self._elapsed_seconds = self._deadlines.get_elapsed() + delay
        return delay if self._elapsed_seconds < (self._timeouts.total or inf) else None
