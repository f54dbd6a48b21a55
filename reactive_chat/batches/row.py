"""One item of a batch, from its stream to its result."""

from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from reactivex import Observable
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.batches.concurrency_limiter import MAX_RATE_LIMIT_RETRIES, AdaptiveConcurrencyLimiter
from reactive_chat.batches.interceptor import StepInterceptor
from reactive_chat.batches.results import BatchResult
from reactive_chat.batches.row_checkpoint import RowCheckpoint
from reactive_chat.batches.row_meter import Charge, RowMeter, sum_charges
from reactive_chat.batches.row_store import RowStore
from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.meter import Attempt, Ending, Meter
from reactive_chat.domain.price_list import PriceList
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.execution.context_keys import METERS, RATE_LIMIT_RETRIES, RUN_ID
from reactive_chat.execution.inherited_meters import INHERITED_METERS
from reactive_chat.execution.run_reports import CACHE_HIT_LISTENERS
from reactive_chat.flux import Flux
from reactive_chat.flux.context import EVENT_LISTENERS, INTERCEPTOR, call_with_interceptor
from reactive_chat.flux.delivery import DELIVERY_STAGE
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._reduce import StreamReducer


def create_row_scheduler(scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
    """A row is its stream's subscriber: it runs to its end, whatever the pace of the batch's consumer."""
    context = scheduler.context.put(DELIVERY_STAGE, DELIVERY_STAGE.default).put(EVENT_LISTENERS, ())
    return scheduler.with_context(context.put(RUN_ID, None).put(RATE_LIMIT_RETRIES, MAX_RATE_LIMIT_RETRIES))


class Row(Meter):
    """`on_result` also gets the charges of the requests that were sent, and any error from the checkpoint."""

    def __init__(
        self,
        fn: Callable[[Any], Observable[Any]],
        scheduler: SubscriptionScheduler,
        limiter: AdaptiveConcurrencyLimiter,
        open_store: Callable[[int, Any], RowStore] | None,
        prices: PriceList,
        index: int,
        item: Any,
        on_result: Callable[[BatchResult, list[Charge], Exception | None], None],
    ) -> None:
        self._index, self._item, self._fn, self._on_result = index, item, fn, on_result
        self._executor, self._limiter, self._open_store = scheduler.executor, limiter, open_store
        self._context = scheduler.context
        self._checkpoint: RowCheckpoint | None = None
        self._open_request_ids: set[str] = set()
        self._finish: Callable[[], None] | None = None
        self._meter = RowMeter(prices)
        self._last_response: ChatResponse | None = None

    def before(self, attempt: Attempt) -> Flux[None] | None:
        return self._limiter.acquire(attempt.request_id, self._open_request_ids)

    def after(self, attempt: Attempt, ending: Ending) -> None:
        self._meter.after(attempt, ending)
        # After a boundary such as `share`, meters are called on another executor.
        self._executor.call(self._on_request_end, attempt.request_id, ending)

    def dispose(self) -> None:
        self._finish = None
        self._subscription.dispose()
        if self._checkpoint:
            self._checkpoint.is_open = False

    def start(self) -> None:
        self._subscription = subscription = SingleAssignmentDisposable()
        self._value: Any = None
        reducer = StreamReducer()
        context = self._context.append(METERS, self).append(INHERITED_METERS, self._meter)
        context = context.append(CACHE_HIT_LISTENERS, self._on_cached_chunk)
        try:
            if self._open_store:
                store = (
                    self._checkpoint.store if self._checkpoint else self._open_store(self._index, self._item)
                )
                on_abort = partial(self._executor.post, self._on_terminal, subscription)
                self._checkpoint = RowCheckpoint(store, self._index, on_abort)
                context = context.put(INTERCEPTOR, StepInterceptor(self._checkpoint))
            elif enclosing := context.get_interceptor():
                context = context.put(INTERCEPTOR, enclosing.scope_to_item(self._item))
            interceptor = context.get_interceptor()
            stream = reducer.track(_check_stream(call_with_interceptor(interceptor, self._fn, self._item)))
        except Exception as error:
            return self._on_terminal(subscription, error)
        on_error = partial(self._executor.call, self._on_terminal, subscription)
        on_completed = partial(self._executor.call, self._on_completed, subscription, reducer)
        scheduler = SubscriptionScheduler(self._executor, context=context)
        subscribe = partial(stream.subscribe, reducer.add, on_error, on_completed, scheduler=scheduler)
        subscription.disposable = call_with_interceptor(interceptor, subscribe)

    def _on_completed(self, subscription: SingleAssignmentDisposable, reducer: StreamReducer) -> None:
        try:
            self._value = reducer.build()
        except ChatError as error:
            return self._on_terminal(subscription, error)
        return self._on_terminal(subscription)

    def _on_cached_chunk(self, chunk: ChatResponse) -> None:
        if chunk.generations:
            self._meter.add_cache_hit(chunk)
            self._last_response = chunk

    def _on_request_end(self, request_id: str, ending: Ending) -> None:
        if not ending.outraced:
            self._last_response = ending.response
        self._open_request_ids.discard(request_id)
        self._limiter.release(request_id, ending)
        if self._finish and not self._open_request_ids:
            self._finish()

    def _on_terminal(self, subscription: SingleAssignmentDisposable, error: Exception | None = None) -> None:
        if not subscription.is_disposed:
            subscription.dispose()
            # The result waits for the usage of requests that the disposal has cancelled.
            self._finish = partial(self._emit_result, error)
            if not self._open_request_ids:
                self._finish()

    def _emit_result(self, error: Exception | None) -> None:
        value, checkpoint, self._finish = self._value, self._checkpoint, None
        if checkpoint:
            checkpoint.finish(value, error)
            if checkpoint.must_restart:
                return self.start()
            if checkpoint.abort_error:
                value, error = None, checkpoint.abort_error
        replayed = checkpoint.replayed_responses if checkpoint else []
        spent = list(self._meter.charges.values())
        response = self._last_response or next((r for r in reversed(replayed) if r.generations), None)
        if isinstance(value, ChatResponse):
            response = value
            if not (spent or replayed) and value.metadata.usage:  # From a model that calls no meters.
                spent = [self._meter.compute_charge(value, value.metadata.usage)]
        usage, cost = sum_charges([*spent, *map(self._meter.compute_charge, replayed)])
        is_resumed = checkpoint is not None and checkpoint.is_fully_replayed and not checkpoint.abort_error
        model = response.metadata.model if response else None
        reason = response.result.metadata.finish_reason if response and response.result else None
        if response and not (reason or error or response is value):  # An operator has ended the request.
            reason = FinishReason.CANCELLED
        result = BatchResult(self._index, self._item, value, usage, error, is_resumed, cost, model, reason)
        return self._on_result(result, spent, checkpoint.save_error if checkpoint else None)


def _check_stream(stream: object) -> Observable[Any]:
    if isinstance(stream, Observable):
        return stream
    if isinstance(stream, CoroutineType):
        stream.close()
    expected = "a stream, such as client.prompt(item).stream().chat_response()"
    raise ConfigurationError(f"fn must return {expected}, got {type(stream).__name__}")
