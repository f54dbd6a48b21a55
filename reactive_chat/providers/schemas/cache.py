"""Caches the adaptation of a schema, which every request repeats."""

from collections.abc import Callable, Hashable, Mapping
from functools import wraps
from typing import Any, cast

from reactive_chat.domain.frozen import FrozenDict

_MAX_ENTRIES = 1024


def cache_by_schema[F: Callable[..., Any]](adapt: F) -> F:
    """Cache `adapt(schema, *settings)`, whose result must be immutable.

    Hashing a schema costs more than encoding it, so a frozen one is first looked up by identity. The key for
    its content is its `repr`, since `==` ignores the order of properties and equates 1 with True.
    """
    by_identity: dict[Hashable, tuple[object, Any]] = {}
    by_content: dict[Hashable, tuple[object, Any]] = {}

    @wraps(adapt)
    def get_adapted(schema: Mapping[str, Any], *settings: Hashable) -> Any:
        if entry := by_identity.get((id(schema), settings)):
            return entry[1]
        content_key = repr(schema), settings
        if not (entry := by_content.get(content_key)):
            entry = store_entry(by_content, content_key, (None, adapt(schema, *settings)))
        if type(schema) is FrozenDict:  # The entry references the schema, so that its id is not reused.
            store_entry(by_identity, (id(schema), settings), (schema, entry[1]))
        return entry[1]

    return cast(F, get_adapted)


def store_entry[V](entries: dict[Hashable, V], key: Hashable, entry: V) -> V:
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()  # Unlike eviction of the oldest entry, this needs no lock.
    entries[key] = entry
    return entry
