"""Records what a provider bills at other rates than plain tokens."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from reactive_chat.domain.usage import Usage, UsageDetail, sanitize_count

_STANDARD_RATES = frozenset(
    {"auto", "default", "standard", "unspecified", "on_demand", "global", "not_available"}
    | {"provisioned_throughput", "traffic_type_unspecified"}
)


def build_detail(
    usage: Usage, units: Mapping[str, Any], model: object = None, **conditions: object
) -> UsageDetail:
    """Combine the tokens of `usage` with `units`, omitting invalid counts and standard `conditions`."""
    counts = {
        unit: count for unit, raw in {**usage.to_units(), **units}.items() if (count := sanitize_count(raw))
    }
    special = {name: v.lower() for name, v in conditions.items() if _is_special(v)}  # type: ignore[attr-defined]
    return UsageDetail(counts, special, model if model and isinstance(model, str) else None)


def add_detail(usage: Usage, units: Mapping[str, Any], **conditions: object) -> Usage:
    """Return `usage` with a detail that covers all of it, unless only plain tokens were billed."""
    has_units = any(map(sanitize_count, filter(None, units.values())))
    if has_units or any(map(_is_special, conditions.values())):
        return replace(usage, details=(build_detail(usage, units, None, **conditions),))
    return usage


def get_field(data: Any, *path: str) -> Any:
    """Return the nested value at `path`, or None. An unexpected type must not fail a billed response."""
    for key in path:
        if not isinstance(data, dict):
            return None
        data = data.get(key)
    return data


def _is_special(condition: object) -> bool:
    return isinstance(condition, str) and bool(condition) and condition.lower() not in _STANDARD_RATES
