"""Converts chunks and aggregated responses to pandas DataFrames."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from time import monotonic
from typing import Any

from reactivex import Observable

from reactive_chat._internal.extras import import_extra
from reactive_chat.batches import Batch
from reactive_chat.domain.aggregation import aggregate_chunks
from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.domain.response import ChatResponse, Timing
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.replay import group_by_request
from reactive_chat.flux import Flux
from reactive_chat.notebook._marks import describe_item
from reactive_chat.resilience.comparison import Labelled

type Chunks = Observable[ChatResponse | Labelled] | Iterable[ChatResponse | Labelled]
type Results = Mapping[str, ChatResponse] | Chunks
type _Run = tuple[Labelled, list[ChatResponse]]
"""A run's aggregated response, and its chunks."""

_TOKEN_COLUMNS = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), "Int64")
_COMMON_COLUMNS = {"text": object, "finish_reason": object, **_TOKEN_COLUMNS}
_CHUNK_COLUMNS = {"label": object, "seconds": float, "kind": object, **_COMMON_COLUMNS}
_CHUNK_COLUMNS |= dict.fromkeys(("reasoning", "tool_calls", "model", "request_id", "error"), object)
_METRIC_COLUMNS = dict.fromkeys(("first_content", "seconds", "tokens_per_second", "cost"), float)
_SUMMARY_COLUMNS = {"model": object, **_COMMON_COLUMNS, **_METRIC_COLUMNS, "estimated": bool, "error": object}
# A response that streamed for less than this fraction of its request has no meaningful throughput.
_MIN_STREAMING_FRACTION = 0.01


def to_dataframe(chunks: Chunks) -> Any:
    """Build a DataFrame with one row for each chunk.

    Args:
        chunks: A stream or an iterable of chunks, or of the items of `compare`. A stream is consumed.

    Returns:
        The DataFrame. For a stream, the `seconds` column holds each chunk's arrival time, and a `ChatError`
        becomes the last row.

    Raises:
        ConfigurationError: `chunks` is a `Batch`.
        TypeError: An item is not a chunk.
    """
    import_extra("pandas", "data")
    rows, start = [], monotonic()
    for item in _iter_labelled(chunks):
        rows.append(_build_row(item) | {"seconds": monotonic() - start, "kind": describe_item(item)[0].value})
    unused_columns = ["label"] * (not any(row["label"] for row in rows))
    unused_columns += ["seconds"] * (not isinstance(chunks, Observable))
    return _build_dataframe(rows, _CHUNK_COLUMNS).drop(columns=unused_columns)


def summary(results: Results, prices: Prices | None = None) -> Any:
    """Build a DataFrame with one row for each response: its token counts, throughput and cost.

    Args:
        results: A stream such as `compare(...)`, which is consumed, or a list or dict of responses.
        prices: Prices that override the built-in price table.

    Returns:
        The DataFrame, indexed by label or model name. An unknown value is missing, never zero.

    Raises:
        ConfigurationError: `results` is a `Batch`.
        TypeError: An item is not a `ChatResponse`.
    """
    import_extra("pandas", "data")
    price_list = PriceList(prices)
    rows = []
    for (label, response, error), chunks in _iter_runs(results):
        label = label or _format_model_name(response)
        if partial := getattr(error, "partial", None):
            response, chunks = partial, [partial]
        cost = _compute_cost(chunks, price_list)
        rows.append(
            _build_row(Labelled(label, response, error)) | _compute_metrics(response) | {"cost": cost}
        )
    return _build_dataframe(rows, _SUMMARY_COLUMNS).set_axis([row["label"] for row in rows])


def _build_dataframe(rows: list[dict[str, Any]], dtypes: Mapping[str, Any]) -> Any:
    """Build one column for each entry of `dtypes`, without type inference."""
    pandas = import_extra("pandas", "data")
    columns = {name: pandas.Series([row[name] for row in rows], dtype=dtypes[name]) for name in dtypes}
    return pandas.DataFrame(columns)


def _iter_labelled(chunks: Chunks) -> Iterable[Labelled]:
    if isinstance(chunks, Batch):
        raise ConfigurationError("A Batch is not supported here. Call its to_dataframe() method instead")
    items: Any = Flux.wrap(chunks) if isinstance(chunks, Observable) else chunks
    try:
        for item in items if isinstance(items, Iterable) else [items]:
            if not isinstance(item, ChatResponse | Labelled):
                raise TypeError(f"Expected chunks, as from chat_response(), got {type(item).__name__}")
            yield item if isinstance(item, Labelled) else Labelled("", item)
    except ChatError as error:  # Keep the chunks received before the error, which are billed.
        yield Labelled("", ChatResponse(), error)


def _iter_runs(results: Results) -> Iterable[_Run]:
    if isinstance(results, Mapping):
        errors = getattr(results, "errors", {})  # Set by `side_by_side`.
        for label, response in results.items():
            item, chunks = _aggregate_runs([response])[0]
            yield item._replace(label=label, error=errors.get(label)), chunks
    else:  # Sort by label, so that the order does not depend on arrival times.
        yield from sorted(_aggregate_runs(results), key=lambda run: run[0].label)


def _aggregate_runs(chunks: Chunks) -> list[_Run]:
    runs = defaultdict[tuple[str, object], list[ChatResponse]](list)
    errors = {}
    key: tuple[str, object] = "", None
    for index, (label, chunk, error) in enumerate(_iter_labelled(chunks)):
        if label:
            key = label, None
        elif not error:  # A stream's error is attributed to the run of the previous chunk.
            key = label, chunk.metadata.run_id or (None if isinstance(chunks, Observable) else index)
        runs[key].append(chunk)
        errors[key] = error
    return [(Labelled(key[0], aggregate_chunks(run), errors[key]), run) for key, run in runs.items()]


def _format_model_name(response: ChatResponse) -> str:
    return ":".join(filter(None, [response.metadata.provider, response.metadata.model])) or "unnamed"


def _build_row(item: Labelled) -> dict[str, Any]:
    result, metadata = item.chunk.result, item.chunk.metadata
    output, reason = result and result.output, result and result.metadata.finish_reason
    return {
        "label": item.label,
        "model": metadata.model,
        "request_id": metadata.request_id,
        "text": item.chunk.text,
        "reasoning": output.reasoning if output else "",
        "tool_calls": output.tool_calls if output else (),
        "finish_reason": reason and reason.value,
        **{name: getattr(metadata.usage, name, None) for name in _TOKEN_COLUMNS},
        "error": item.error,
    }


def _has_tool_rounds(response: ChatResponse) -> bool:
    return sum(isinstance(message, AssistantMessage) for message in response.messages) > 1


def _compute_cost(chunks: list[ChatResponse], prices: PriceList) -> Decimal | None:
    """Price each request separately, since tiers and fees apply per request."""
    requests = group_by_request([chunk for chunk in chunks if chunk.metadata.request_id] or chunks)
    costs = [_compute_response_cost(aggregate_chunks(request), prices) for request in requests]
    return None if None in costs else sum(filter(None, costs), Decimal(0))


def _compute_response_cost(response: ChatResponse, prices: PriceList) -> Decimal | None:
    metadata, usage = response.metadata, response.metadata.usage or Usage()
    price = prices.find(metadata.provider, metadata.model)
    if price is None or usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    if _has_tool_rounds(response) and (price.request or any(usage.prompt_tokens > n for n in price.above)):
        return None  # An aggregated response has only the sum of its requests' usage.
    return prices.compute_cost(price, metadata.provider, usage).total


def _compute_metrics(response: ChatResponse) -> dict[str, Any]:
    metadata = response.metadata
    usage, timing = metadata.usage or Usage(), metadata.timing or Timing()
    if _has_tool_rounds(response):
        timing = Timing()  # `metadata.timing` covers only the last tool round.
    return {
        "first_content": timing.first_content,
        "seconds": timing.total,
        "tokens_per_second": _compute_throughput(response, usage, timing),
        "estimated": usage.estimated,
    }


def _compute_throughput(response: ChatResponse, usage: Usage, timing: Timing) -> float | None:
    """Tokens per second, measured from the first content token and excluding it."""
    if timing.first_content is None or timing.total is None or usage.completion_tokens is None:
        return None
    tokens, seconds = usage.completion_tokens - 1, timing.total - timing.first_content
    if not (response.result and response.result.output.reasoning):
        tokens -= usage.reasoning_tokens or 0  # Hidden reasoning precedes the first content.
    return tokens / seconds if tokens > 0 and seconds > timing.total * _MIN_STREAMING_FRACTION else None
