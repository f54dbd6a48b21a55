"""Adds up the rows of a dry run, and prices their requests as a budget's reservation does."""

from threading import Lock

from msgspec.structs import replace

from reactive_chat.advisors._budget.interceptor import BudgetMeter
from reactive_chat.advisors._budget.plan import build_rates, find_output_limit
from reactive_chat.advisors._budget.units import from_units
from reactive_chat.batches.estimate import BatchEstimate
from reactive_chat.batches.input_reader import is_missing
from reactive_chat.batches.results import BatchResult
from reactive_chat.domain.estimate import compute_max_prompt_tokens
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.price_list import PriceList
from reactive_chat.execution.dry_run import DryRunStoppedError, RequestGroup
from reactive_chat.providers.profiles import get_profile

_UNKNOWNS = {
    "media": "Not counted: the tokens of an image or file beyond 4,000.",
    "later_requests": "Not counted: requests that wait for an answer, and the turns that rows add to memory.",
    "retries": "Not counted: retries, and requests that follow an invalid structured answer.",
    "tool_rounds": "Not counted: the requests of tools, and the rounds after a tool call.",
    "searches": "Not counted: searches and other provider-side tools, with the tokens that they add.",
}


class EstimateTotals:
    def __init__(self, prices: PriceList) -> None:
        self._prices, self._lock = prices, Lock()
        self._sums = [0, 0, 0]
        self._row_count = self._resumed_count = self._missing_count = 0
        self._errors: dict[int, Exception] = {}
        self._unknowns: set[str] = set()
        self._remedies: dict[str, dict[str, None]] = {}
        self._cache_keys: set[object] = set()

    def add_row(self, row: BatchResult) -> None:
        self._row_count += 1
        if isinstance(row.error, DryRunStoppedError):
            if row.error.requests:
                self.add_requests(row.error.requests)
        elif is_missing(row.item):
            self._missing_count += 1
        elif row.error and not isinstance(row.error.__cause__, DryRunStoppedError):
            self._errors[row.index] = row.error
        else:
            self._resumed_count += row.resumed

    def add_requests(self, requests: Attempt | RequestGroup) -> None:
        with self._lock:
            self._unknowns.update(("later_requests", "retries"))
            self._sums = list(map(sum, zip(self._sums, self._measure(requests), strict=True)))

    def build(self) -> BatchEstimate:
        unknowns = {kind: " ".join(remedies) for kind, remedies in self._remedies.items()}
        if errors := dict(sorted(self._errors.items())):
            unknowns["failed_rows"] = (
                f"Not counted: failed rows, such as row {min(errors)}: {errors[min(errors)]!r}"
            )
        unknowns |= {kind: text for kind, text in _UNKNOWNS.items() if kind in self._unknowns}
        request_count, prompt_tokens, units = self._sums
        row_counts = self._row_count, self._resumed_count, self._missing_count
        max_cost = None if self._remedies else from_units(units)
        return BatchEstimate(request_count, prompt_tokens, max_cost, *row_counts, errors, unknowns)

    def _measure(self, request: Attempt | RequestGroup) -> tuple[int, ...]:
        """Return the number of requests, their prompt tokens, and their cost in a budget's units."""
        if isinstance(request, Attempt):
            options = request.prompt.options
            if options.tools:
                self._unknowns.add("tool_rounds")
            if any(message.media for message in request.prompt.messages):
                self._unknowns.add("media")
            has_server_tools = options.web_search or "tools" in (options.extra_body or ())
            if has_server_tools or get_profile(request.model).always_searches:
                self._unknowns.add("searches")
            return 1, request.prompt_estimate, self._compute_max_cost(request)
        if not request.parts:  # A tool call was next.
            self._unknowns.add("tool_rounds")
        if request.cache_key is not None:
            if request.cache_key in self._cache_keys:
                return 0, 0, 0
            self._cache_keys.add(request.cache_key)
        columns = zip((0, 0, 0), *map(self._measure, request.parts), strict=True)
        return tuple(max(column) if request.is_exclusive else sum(column) for column in columns)

    def _compute_max_cost(self, attempt: Attempt) -> int:
        meters, model = attempt.prompt.options.meters or (), f"{attempt.provider}:{attempt.model}"
        defaults = [meter.config.default_max_tokens for meter in meters if isinstance(meter, BudgetMeter)]
        limit = find_output_limit(attempt, min(filter(None, defaults), default=None))
        attempt = replace(attempt, prompt_estimate=compute_max_prompt_tokens(attempt))
        _, rate = build_rates(attempt, self._prices.find_for_attempt(attempt))
        if rate is None:
            remedy = f"The price of {model} is unknown. {self._prices.describe_remedy(attempt)}."
            self._remedies.setdefault("price", {})[remedy] = None
        if limit is None and (rate is None or rate.per_token):
            option = "reasoning_budget" if attempt.prompt.options.max_tokens else "max_tokens"
            remedy = f"The output limit of {model} is unknown. Set the option {option!r}."
            self._remedies.setdefault("output_limit", {})[remedy] = None
        return rate.compute_amount(limit or 0) if rate else 0
