"""Normalizes the usage of the Responses protocol."""

from collections.abc import Iterable

from reactive_chat.domain.usage import Usage
from reactive_chat.providers.usage_details import add_detail, get_field
from reactive_chat.providers.wire import Json

_UNITS_BY_ITEM_TYPE = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "x_search_call": "social_searches",
    "code_interpreter_call": "code_executions",
    "image_generation_call": "image_generations",
}
# The provider's own counts, which take precedence over the number of output items.
_REPORTED_UNITS = (
    ("web_searches", "tool_usage web_search num_requests"),
    ("web_searches", "usage tool_calls_details search_web invocation"),
    ("web_searches", "usage server_tool_use web_search_requests"),
    ("web_searches", "usage server_tool_use_details web_search_requests"),
    ("web_searches", "usage server_side_tool_usage_details web_search_calls"),
    ("social_searches", "usage server_side_tool_usage_details x_search_calls"),
    ("cache_write_12h_tokens", "usage input_tokens_details cache_write_tokens_details ttl_12h_tokens"),
    ("input_audio_tokens", "usage input_tokens_details audio_tokens"),
    ("output_audio_tokens", "usage output_tokens_details audio_tokens"),
)
_REPORTED_PATHS = [(unit, path.split()) for unit, path in _REPORTED_UNITS]


def parse_usage(response: Json, items: Iterable[Json]) -> Usage:
    """Read the usage of the final `response`, including the server-side tool calls among `items`."""
    raw = response["usage"]
    prompt, completion = raw.get("input_tokens"), raw.get("output_tokens")
    cache = raw.get("input_tokens_details") or {}
    reasoning = (raw.get("output_tokens_details") or {}).get("reasoning_tokens")
    total = raw.get("total_tokens")
    if prompt is not None and completion is not None:
        if reasoning and total == prompt + completion + reasoning:  # Some servers count it separately.
            completion += reasoning
        total = prompt + completion
    cached = cache.get("cached_tokens", cache.get("cache_read_input_tokens"))
    usage = Usage(prompt, completion, total, cached, cache.get("cache_write_tokens"), reasoning)
    billed = [*filter(None, map(_get_billed_unit, items))]
    units: Json = {unit: billed.count(unit) for unit in dict.fromkeys(billed)}
    units |= {unit: count for unit, path in _REPORTED_PATHS if (count := get_field(response, *path))}
    return add_detail(usage, units, service_tier=response.get("service_tier"))


def _get_billed_unit(item: Json) -> str | None:
    is_free = item.get("status") == "failed" or get_field(item, "action", "type") in (
        "open_page",
        "find_in_page",
    )
    return None if is_free else _UNITS_BY_ITEM_TYPE.get(item.get("type") or "")
