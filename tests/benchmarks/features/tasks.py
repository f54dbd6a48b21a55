"""The tasks, and the code that all clients share."""

import itertools
import json

from ..loads import Load

TOOL_ROUND_COUNT = 5
TURN_COUNT = 5
OUTPUT_BYTES = 100_000
TOKEN_LIMIT = 10**9
FAILING_MODEL = "gpt-4o"


class JsonOutputLoad(Load):
    """The answer is a JSON catalog, in chunks of four characters."""

    def generate_tokens(self):
        products = [
            {
                "name": f"Product {index:05}",
                "price": 1000 + index,
                "tags": ["blue", "light"],
                "note": "Ships in a day.",
            }
            for index in range(self.chunks * 4 // 94)
        ]
        text = json.dumps({"products": products})
        return [text[start : start + 4] for start in range(0, len(text), 4)]


class CachedLoad(Load):
    """The warm-up fills the cache."""

    def create_warm_up(self):
        return self._replace(requests=1)


TASKS = {
    "tools": Load("run", chunks=20, requests=30),
    "partials": JsonOutputLoad("run", chunks=OUTPUT_BYTES // 4),
    "advised": Load("run", chunks=200, requests=30),
    "ai-sdk": Load("run", chunks=200, requests=30, messages=21),
    "ag-ui": Load("run", chunks=200, requests=30, messages=21),
    "cache-hit": CachedLoad("run", chunks=200, requests=300),
    "cache-miss": Load("run", chunks=200, requests=30),
    "fallback": Load("run", chunks=200, requests=30),
}


async def join_text(texts):
    return "".join([text async for text in texts])


async def get_stock(item: int) -> str:
    """Return the stock level of an item."""
    return f"{item * 7} in stock"


def create_catalog_type():
    from pydantic import BaseModel

    class Product(BaseModel):
        # With defaults, a peer that validates each partial can accept it.
        name: str = ""
        price: int = 0
        tags: list[str] = []
        note: str = ""

    class Catalog(BaseModel):
        products: list[Product] = []

    return Catalog


async def get_last_partial(partials):
    """Return the last partial object, as JSON."""
    count = 0
    async for partial in partials:  # noqa: B007
        count += 1
    if count < 2:
        raise ValueError(f"Expected at least 2 partial objects, got {count}")
    return json.dumps(partial if isinstance(partial, dict) else partial.model_dump())


def has_token_metric(data):
    """The clients follow different versions of the conventions, so the metric's full name varies."""
    return data is not None and any(
        getattr(point, "sum", 0) > 0
        for resource in data.resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        if metric.name.startswith("gen_ai.client.") and metric.unit == "{token}"
        for point in metric.data.data_points
    )


def prepare_conversations(prepare):
    """Return a `send_request()` that runs the next turn of a conversation.

    `prepare(tracer_provider, meter_provider)` returns `send_turn(conversation_id, text)` and
    `get_spent_tokens()`. Each turn must export a span with its usage. The first, which is not timed, must
    also record a token metric and count against the budget. The server checks the history.
    """
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    spans, tracer_provider, turns = InMemorySpanExporter(), TracerProvider(), itertools.count()
    tracer_provider.add_span_processor(SimpleSpanProcessor(spans))
    metrics = InMemoryMetricReader()
    send_turn, get_spent_tokens = prepare(tracer_provider, MeterProvider([metrics]))

    async def send_request():
        conversation, turn = divmod(next(turns), TURN_COUNT)
        spans.clear()
        text = await send_turn(str(conversation), f"Turn {turn}")
        if not any(span.attributes.get("gen_ai.usage.output_tokens") for span in spans.get_finished_spans()):
            raise ValueError("No span has the attribute gen_ai.usage.output_tokens")
        if conversation == turn == 0:
            if not has_token_metric(metrics.get_metrics_data()):
                raise ValueError("No gen_ai.client histogram with the unit {token} has a positive sum")
            if not get_spent_tokens():
                raise ValueError("The budget recorded 0 tokens")
        return text

    return send_request
