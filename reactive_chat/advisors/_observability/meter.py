"""An advisor that reports one usage record for each request, for billing."""

from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from reactive_chat._internal.validation import check_type
from reactive_chat.advisors.chain import Advisor, Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.frozen import FrozenDict
from reactive_chat.domain.meter import Attempt, Ending, Status
from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.inherited_meters import INHERITED_METERS, RunMeter
from reactive_chat.execution.metering import is_meter_rejection
from reactive_chat.flux import Flux
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.flux import defer_stream


class MeterRecord(msgspec.Struct, frozen=True):
    """The usage and cost of one request.

    Attributes:
        run_id: The id shared by all requests of a run.
        request_id: The id of this request.
        response_id: The provider's id for the response, if it sent one.
        context: The request's context.
        provider: The provider that responded.
        model: The model that responded.
        usage: The token counts.
        cost: The cost, or None if the price of the model or of a reported charge is unknown.
        outcome: Whether the request completed, failed or was cancelled.
        error: The exception that ended the request, if any.
        is_retry: Whether the request is a retry of a failed one.
        is_hedge_loser: Whether `hedge` cancelled the request because another model responded first.
    """

    run_id: str
    request_id: str
    response_id: str | None
    context: Mapping[str, Any]
    provider: str
    model: str
    usage: Usage
    cost: Decimal | None
    outcome: Status
    error: BaseException | None
    is_retry: bool
    is_hedge_loser: bool


def meter(fn: Callable[[MeterRecord], object], prices: Prices | None = None) -> Advisor:
    """Create an advisor that calls `fn` with a `MeterRecord` after each request.

    Args:
        fn: A synchronous or asynchronous callback. It runs to completion even if the caller is cancelled.
        prices: Prices that override the built-in price table, by `"provider:model"`.

    Returns:
        The advisor.

    Raises:
        ConfigurationError: `fn` is not callable, or `prices` is invalid.
    """
    check_type("fn", fn, Callable, "a callable that takes a MeterRecord")
    return _MeterAdvisor(fn, PriceList(prices))


class _MeterAdvisor(msgspec.Struct, frozen=True, eq=False):
    fn: Callable[[MeterRecord], Any]
    prices: PriceList

    def __call__(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        def send(context: SubscriptionContext) -> Flux[ChatResponse]:
            values = request.context
            for parent in context.get(INHERITED_METERS):
                # This meter replaces the parent's, whose context may identify who pays.
                if isinstance(parent, _RecordingMeter) and parent.get_target() == self.fn:
                    values = FrozenDict({**parent.context, **values})
            return next(request.with_options(meters=[_RecordingMeter(self, values)]))

        return defer_stream(send)


class _RecordingMeter(RunMeter):
    def __init__(self, advisor: _MeterAdvisor, context: Mapping[str, Any]) -> None:
        self._advisor, self.context = advisor, context

    def get_target(self) -> object:
        return self._advisor.fn

    def after(self, attempt: Attempt, ending: Ending) -> Awaitable[None] | None:
        if is_meter_rejection(ending.error):
            return None
        metadata = ending.response.metadata
        record = MeterRecord(
            attempt.run_id,
            attempt.request_id,
            metadata.id,
            self.context,
            metadata.provider or attempt.provider,
            metadata.model or attempt.model,
            ending.usage,
            self._advisor.prices.compute_attempt_cost(attempt, ending).total,
            ending.status,
            ending.error,
            attempt.retries > 0,
            ending.outraced,
        )
        result: Awaitable[None] | None = self._advisor.fn(record)
        return result
