"""Runs a batch as a dry run, in which each row stops at its first unsent requests."""

from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace
from reactivex import Observable, abc

from reactive_chat.batches.estimate import BatchEstimate
from reactive_chat.batches.estimate_totals import EstimateTotals
from reactive_chat.batches.input_reader import END, count_items, iterate_items
from reactive_chat.batches.subscription import BatchConfig, BatchSubscription
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.execution.dry_run import DRY_RUN, DryRun, DryRunStoppedError, RequestGroup
from reactive_chat.flux.context import ambient_context
from reactive_chat.flux.flux import Flux, with_kind
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.runtime.executors import CallerExecutor, LoopExecutor, SerialExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._reduce import reduce_stream

_IDLE_PASS_COUNT = 2  # One for a source's next time slice, and one for the task that it starts.


@contextmanager
def open_dry_run(config: BatchConfig, prices: Prices | None) -> Iterator[Flux[BatchEstimate]]:
    """Yield the estimate's stream. Consume it inside the block, so that every callback is in the dry run."""
    totals = EstimateTotals(config.prices if prices is None else PriceList(prices))

    def add_request(request: Attempt | RequestGroup, scheduler: SubscriptionScheduler) -> None:
        """For a request that a callback blocks on, which has no row in its context."""
        totals.add_requests(request)
        scheduler.executor.post(scheduler.executor.fail, DryRunStoppedError())

    def subscribe(observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> BatchSubscription:
        def create_stream(item: Any) -> Any:
            return _DryRow(scheduler.executor).create_stream(config.fn, item)

        # A thread boundary forwards the failure of its executor to the batch's.
        on_error = scheduler.executor.on_error
        scheduler.executor.on_error = lambda e: None if isinstance(e, DryRunStoppedError) else on_error(e)
        dry_config = replace(config, fn=create_stream, ordered=False, progress=False, max_failures=None)
        return BatchSubscription(dry_config, {}, observer, scheduler)

    problem = (
        f"estimate() needs 'items' with a length that can be read twice, got {type(config.items).__name__}"
    )
    item_count = count_items(config.items)
    source = getattr(config.items, "iterable", config.items)  # A progress bar has a length of its own.
    if item_count is None or isinstance(source, Iterator | AsyncIterable | Observable):
        raise ConfigurationError(f"{problem}. Pass a list of the items to batch()")
    with _set_dry_run(add_request):
        yield Flux(subscribe).map(totals.add_row).count().map(lambda _: totals.build())
    if item_count and next(iterate_items(config.items), END) is END:
        raise ConfigurationError(f"{problem}, which is now exhausted. Pass a list of the items to batch()")


def _set_dry_run(dry_run: DryRun) -> Any:
    return ambient_context.set(ambient_context.get().put(DRY_RUN, dry_run))


class _DryRow:
    """Its stream fails with a `DryRunStoppedError` that has the row's requests, if there are any."""

    def __init__(self, executor: SerialExecutor) -> None:
        self._requests: list[Attempt | RequestGroup] = []
        self._executor, self._error = executor, DryRunStoppedError(RequestGroup(self._requests))
        self._on_error: Callable[[Exception], None] = ignore_signal
        self._waiting: list[SerialExecutor] = []
        self._is_stopped = False

    def create_stream(self, fn: Callable[[Any], Any], item: Any) -> Any:
        try:
            with _set_dry_run(self._add_blocking_request):
                source = fn(item)
        except Exception as error:
            raise self._error if self._requests else error from None
        if not isinstance(source, Observable):
            return source
        return with_kind(Flux(partial(self._subscribe, reduce_stream(source))), StreamKind.SNAPSHOTS)

    def _subscribe(
        self, source: Flux[Any], observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        def on_terminal(error: Exception | None = None) -> None:
            if not self._requests:  # Otherwise `_stop_when_idle` ends the row.
                observer.on_error(error) if error else observer.on_completed()

        self._on_error, scheduler = observer.on_error, scheduler.with_value(DRY_RUN, self._add_request)
        with _set_dry_run(self._add_blocking_request):
            return source.subscribe(observer.on_next, on_terminal, on_terminal, scheduler=scheduler)

    def _add_request(self, request: Attempt | RequestGroup, scheduler: SubscriptionScheduler) -> None:
        if not self._is_stopped:  # Otherwise it is a retry after the stop's error.
            self._requests.append(request)
        if (executor := scheduler.executor) is not self._executor:
            self._waiting.append(executor)
            if (
                isinstance(executor, CallerExecutor | LoopExecutor)
                and executor.loop is not self._executor.loop
            ):
                executor.post(self._fail_waiting)  # Its caller may be blocking the row's loop.
        self._executor.post(self._stop_when_idle, len(self._requests), _IDLE_PASS_COUNT)

    def _add_blocking_request(
        self, request: Attempt | RequestGroup, scheduler: SubscriptionScheduler
    ) -> None:
        """Synchronous code has started it, as by `call()`, and blocks the row's executor until it ends."""
        self._add_request(request, scheduler)
        scheduler.executor.post(self._fail_waiting)

    def _stop_when_idle(self, request_count: int, pass_count: int) -> None:
        """Each pass runs the queues of the executor and its loop, where concurrent requests may be."""
        if request_count != len(self._requests):
            return  # A later request has begun its own passes.
        if pass_count:
            self._executor.call_later(0, partial(self._stop_when_idle, request_count, pass_count - 1))
        else:
            self._on_error(self._error)
            self._fail_waiting()

    def _fail_waiting(self) -> None:
        """End the subscriptions that user code has started. No operator of theirs sees the error."""
        self._is_stopped, waiting, self._waiting = True, self._waiting, []
        for executor in waiting:
            executor.fail(DryRunStoppedError())
