"""A cache for a function of immutable items that are expensive to hash, such as tool definitions."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, cast

_MAX_ENTRIES = 32


def cache_by_item_identity[F: Callable[..., Any]](compute: F) -> F:
    """Cache `compute(items, *settings)` by the identity of each item. Its result must be immutable."""
    entries: dict[Hashable, tuple[Any, object]] = {}

    @wraps(compute)
    def get_result(items: Sequence[object], *settings: Hashable) -> Any:
        if not (entry := entries.get(key := (settings, *map(id, items)))):
            if len(entries) >= _MAX_ENTRIES:
                entries.clear()  # Unlike eviction of the oldest entry, this needs no lock.
            # The entry references the items, so that their ids are not reused.
            entries[key] = entry = compute(items, *settings), tuple(items)
        return entry[0]

    return cast(F, get_result)
