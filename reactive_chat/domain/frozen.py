"""Immutable JSON data that can be pickled, hashed and encoded."""

from collections.abc import Container, Mapping
from enum import Enum
from typing import Any, NoReturn

from reactive_chat.domain.errors import InvalidDataError

MAX_DEPTH = 128


class FrozenDict(dict[str, Any]):
    """A read-only dict. Create one with `freeze`, which also freezes its values."""

    __slots__ = ()

    def _reject_mutation(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("FrozenDict is read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __eq__(self, other: object) -> bool:
        # Compares equal to its source data, although lists were converted to tuples.
        return isinstance(other, Mapping) and dict.__eq__(self, freeze(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


_IMMUTABLE_TYPES = frozenset({str, int, float, bool, type(None), FrozenDict})


def freeze(data: Any, depth: int = 0) -> Any:
    """Return a deep read-only copy: mappings become `FrozenDict`, and lists become tuples."""
    if type(data) in _IMMUTABLE_TYPES:
        return data
    if depth >= MAX_DEPTH:
        raise InvalidDataError(f"JSON is nested more than {MAX_DEPTH} levels deep")
    if isinstance(data, (list, tuple)):
        return tuple([freeze(item, depth + 1) for item in data])
    if isinstance(data, (dict, Mapping)):
        if not data:
            return EMPTY  # Values skip the freezing of a field that is this object.
        if not _IMMUTABLE_TYPES.issuperset(map(type, data.values())):
            data = {
                key: item if type(item) in _IMMUTABLE_TYPES else freeze(item, depth + 1)
                for key, item in data.items()
            }
        return FrozenDict(data)
    if isinstance(data, str) and not isinstance(data, Enum):  # msgspec cannot encode `numpy.str_`.
        return str.__str__(data)
    return frozenset(data) if isinstance(data, set) else bytes(data) if isinstance(data, bytearray) else data


def thaw(data: Any) -> Any:
    """Return a deep copy made of plain dicts and lists."""
    if isinstance(data, Mapping):
        return {key: thaw(item) for key, item in data.items()}
    if isinstance(data, (list, tuple)):
        return [thaw(item) for item in data]
    return data


def merge_deep(
    base: Mapping[str, Any], overrides: Mapping[str, Any], join_lists_of: Container[str] = ()
) -> dict[str, Any]:
    """Merge `overrides` into a copy of `base` recursively. Lists under `join_lists_of` are concatenated."""
    merged = dict(base)
    for key, item in overrides.items():
        old = merged.get(key)
        if isinstance(old, Mapping) and isinstance(item, Mapping):
            item = merge_deep(old, item, join_lists_of)
        elif key in join_lists_of and isinstance(old, (list, tuple)) and isinstance(item, (list, tuple)):
            item = [*old, *item]
        merged[key] = item
    return merged


EMPTY: Mapping[str, Any] = FrozenDict()
