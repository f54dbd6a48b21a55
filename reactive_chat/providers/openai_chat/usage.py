"""Normalizes the vendor-specific usage fields of Chat Completions."""

from typing import Any

from reactive_chat.domain.usage import Usage
from reactive_chat.providers.usage_details import add_detail, get_field

_CACHE_READ_KEYS = "prompt_cache_hit_tokens", "cache_read_input_tokens", "cached_tokens", "num_cached_tokens"
_CACHE_WRITE_KEYS = "cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens"
_PERPLEXITY_KEYS = "citation_tokens", "num_search_queries"
_SERVER_TOOL_KEYS = "server_tool_use", "server_tool_use_details"
_ONE_HOUR_KEY = "ephemeral_1h_input_tokens"


def parse_usage(raw: dict[str, Any], service_tier: object) -> Usage:
    prompt_details = raw.get("prompt_tokens_details") or {}
    completion_details = raw.get("completion_tokens_details") or {}
    prompt = _select_count(raw.get("prompt_tokens"), raw.get("input_tokens"))
    completion = _select_count(raw.get("completion_tokens"), raw.get("output_tokens"))
    total = _select_count(raw.get("total_tokens"))
    reasoning = _select_count(completion_details.get("reasoning_tokens"), raw.get("reasoning_tokens"))
    cached = _select_count(prompt_details.get("cached_tokens"), *map(raw.get, _CACHE_READ_KEYS))
    cache_write = _select_count(*map(prompt_details.get, _CACHE_WRITE_KEYS), raw.get(_CACHE_WRITE_KEYS[-1]))
    citation_tokens = _select_count(raw.get("citation_tokens"))
    if prompt is not None and completion is not None:
        # Some vendors exclude cached tokens from the prompt count, or reasoning from the completion count.
        cache_total, remainder = (cached or 0) + (cache_write or 0), (total or 0) - prompt - completion
        if remainder > 0 and (remainder == reasoning or remainder != cache_total):
            completion += remainder
        elif remainder > 0 or (cache_total > prompt and "cache_read_input_tokens" in raw):
            prompt += cache_total
        if not raw.keys().isdisjoint(_PERPLEXITY_KEYS):  # Billed as output, but missing from the total too.
            extra_reasoning = None if remainder > 0 else _select_count(raw.get("reasoning_tokens"))
            completion += (citation_tokens or 0) + (extra_reasoning or 0)
        total = prompt + completion
    searches = [get_field(raw[key], "web_search_requests") for key in _SERVER_TOOL_KEYS if key in raw]
    units = {
        "input_audio_tokens": prompt_details.get("audio_tokens"),
        "input_image_tokens": prompt_details.get("image_tokens"),
        "input_video_tokens": prompt_details.get("video_tokens"),
        "output_audio_tokens": completion_details.get("audio_tokens"),
        "output_image_tokens": completion_details.get("image_tokens"),
        "output_citation_tokens": citation_tokens,
        "cache_write_1h_tokens": get_field(prompt_details, "cache_creation_token_details", _ONE_HOUR_KEY)
        or get_field(raw, "cache_creation", _ONE_HOUR_KEY),
        "cache_write_12h_tokens": get_field(prompt_details, "cache_write_tokens_details", "ttl_12h_tokens"),
        "web_searches": _select_count(raw.get("num_search_queries"), *searches),
        "search_sources": raw.get("num_sources_used"),
    }
    usage = Usage(prompt, completion, total, cached, cache_write, reasoning)
    return add_detail(usage, units, service_tier=service_tier)


def _select_count(*values: object) -> int | None:
    """Return the first nonzero count, else 0 if any is present. Gateways send 0 for unknown counts."""
    for count in filter(None, values):
        if isinstance(count, (int, float)):
            return int(count)
    return 0 if 0 in values else None
