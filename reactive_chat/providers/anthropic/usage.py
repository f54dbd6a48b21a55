"""Normalizes the usage of Anthropic's Messages protocol."""

from msgspec.structs import replace

from reactive_chat.domain.usage import Usage, add_counts, sanitize_count
from reactive_chat.providers.usage_details import add_detail, build_detail, get_field
from reactive_chat.providers.wire import Json

INPUT_KEYS = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"


def parse_usage(raw: Json, model: str | None) -> Usage:
    """Count the top-level usage and every iteration that it excludes. `model` names the responding model."""
    conditions = {key: raw.get(key) for key in ("service_tier", "speed", "inference_geo")}
    tool_units = {
        "web_searches": get_field(raw, "server_tool_use", "web_search_requests"),
        "code_executions": get_field(raw, "server_tool_use", "code_execution_requests"),
    }
    iterations = [item for item in raw.get("iterations") or () if isinstance(item, dict)]
    if any(item.get("type") == "fallback_message" for item in iterations):
        # The top level repeats only the iterations of the model that answered.
        total = add_detail(Usage(0, 0), tool_units)
        total = replace(total, reasoning_tokens=_parse_tokens(raw).reasoning_tokens)
    else:
        total = add_detail(_parse_tokens(raw), _parse_cache_units(raw) | tool_units, **conditions)
        iterations = [item for item in iterations if item.get("type", "message") != "message"]
    for item in iterations:
        tokens, other_model = _parse_tokens(item), None if item.get("model") == model else item.get("model")
        applicable = {} if item.get("type") == "advisor_message" else conditions
        detail = build_detail(tokens, _parse_cache_units(item), other_model, **applicable)
        total += replace(tokens, details=(detail,))
    return replace(total, total_tokens=None)


def _parse_tokens(raw: Json) -> Usage:
    uncached, cached, cache_write = map(raw.get, INPUT_KEYS)
    prompt = add_counts(uncached, add_counts(cached, cache_write))
    reasoning = sanitize_count(get_field(raw, "output_tokens_details", "thinking_tokens"))
    return Usage(prompt, raw.get("output_tokens"), None, cached, cache_write, reasoning)


def _parse_cache_units(raw: Json) -> Json:
    return {"cache_write_1h_tokens": get_field(raw, "cache_creation", "ephemeral_1h_input_tokens")}
