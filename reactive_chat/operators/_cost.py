"""A running total of money."""

from collections.abc import Callable
from decimal import Decimal

from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.domain.prices import EXACT_ARITHMETIC
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.usage import Usage
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.operators.base import Operator, create_item_operator
from reactive_chat.operators._run_state import RunStateMachine
from reactive_chat.operators._usage import UsageRun


class _CostRun(UsageRun):
    def begin_request(self) -> None:
        self.usage, self.cost = None, Decimal(0)

    def lacks_usage(self) -> bool:
        """Whether the request finished without token counts. A hand-made one may still send them."""
        is_cancelled = FinishReason.CANCELLED in self.finish_reasons.values()
        if is_cancelled or not (self.request_id and self.is_request_finished):
            return False
        return self.usage is None or None in (self.usage.prompt_tokens, self.usage.completion_tokens)


def accumulate_cost(prices: Prices | None = None) -> Operator[ChatResponse, Decimal | None]:
    """Emit the running cost whenever it changes: the latest within a request, summed across requests.

    --"Hi"--a($5)--a($7)--b($3)--c(no price)--|
    --------5------7------10-----None---------|

    Args:
        prices: Prices by model, which take precedence over the built-in ones.

    Returns:
        An operator from chunks to totals. Once a request's price or usage is unknown, it emits None,
        and then nothing more.
    """
    price_list = PriceList(prices)

    def create_handler(emit: Callable[[Decimal | None], None]) -> Callable[[ChatResponse], None]:
        machine, total = RunStateMachine(_CostRun), Decimal(0)
        is_known, has_emitted = True, False

        def on_next(chunk: ChatResponse) -> None:
            nonlocal total, is_known, has_emitted
            run = machine.advance(chunk)
            change, lacks_usage = run.update_usage(), bool(chunk.generations) and run.lacks_usage()
            if not (is_known and (change or lacks_usage)):
                return
            price = price_list.find(chunk.metadata.provider, chunk.metadata.model)
            usage = change[1] if change and not lacks_usage else Usage()
            cost = price_list.compute_cost(price, chunk.metadata.provider, usage).total
            cost = Decimal(0) if chunk.metadata.is_cached else cost
            if cost is None:
                is_known = False
                emit(None)
            elif cost != run.cost or not has_emitted:
                total = EXACT_ARITHMETIC.add(total, EXACT_ARITHMETIC.subtract(cost, run.cost))
                run.cost, has_emitted = cost, True
                emit(total)

        return on_next

    return create_item_operator(create_handler, StreamKind.SNAPSHOTS)
