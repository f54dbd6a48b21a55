"""Digests of arbitrary objects, which are equal in every process for equal content."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from hashlib import sha256
from threading import Lock
from types import MappingProxyType
from typing import Any, NamedTuple

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import FrozenDict
from reactive_chat.execution.content_key import digest_parts
from reactive_chat.execution.object_state import describe_handle, get_state

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAPPING_TYPES = frozenset({dict, FrozenDict, MappingProxyType})
_MAX_CACHE_GENERATIONS = 128
# A size counts scalars, and a long one counts once for every 256 bytes.
_MIN_LARGE_SIZE = 512


class _Digested(NamedTuple):
    """It keeps `value` alive, so that its id is not reused."""

    value: object
    digest: bytes
    owns_handle: bool = False
    is_in_cycle: bool = False


class DigestCache:
    """The digests of the objects in recent `digest_object` calls, so that a shared one is read only once.

    If `is_large_only`, a small object is read each time, and so is the outermost one.
    """

    def __init__(self, *, is_large_only: bool) -> None:
        self.is_large_only = is_large_only
        self._entries = OrderedDict[int, tuple[int, _Digested]]()
        self._generation, self._lock = 0, Lock()

    def get(self, value: object) -> _Digested | None:
        _, entry = self._entries.get(id(value), (0, None))
        if entry:
            self.put(entry)
        return entry

    def put(self, entry: _Digested) -> None:
        with self._lock:
            self._entries[id(entry.value)] = self._generation, entry
            self._entries.move_to_end(id(entry.value))

    def start_generation(self) -> None:
        """Evict the entries that no recent generation has used."""
        with self._lock:
            self._generation += 1
            entries, oldest = self._entries, self._generation - _MAX_CACHE_GENERATIONS
            while entries and next(iter(entries.values()))[0] < oldest:
                entries.popitem(last=False)


def digest_object(
    value: object, cache: DigestCache | None = None, ignored_types: tuple[type, ...] = ()
) -> bytes:
    """Digest the state of `value`. An object in `cache` keeps the digest that it had when it was added."""
    if cache and type(value) not in _SCALAR_TYPES:
        cache.start_generation()
    try:
        return _ObjectDigester(cache, ignored_types).digest(value)
    except RecursionError:
        raise ConfigurationError(f"A {type(value).__name__} is nested too deeply to be in a key") from None


def digest_and_collect(value: object, kind: type) -> tuple[bytes, list[Any]]:
    """Return the digest of `value`, and the instances of `kind` that it covers."""
    digester = _ObjectDigester(None, ())
    return digester.digest(value), [e.value for e in digester._visited.values() if isinstance(e.value, kind)]


class _ObjectDigester:
    """Pickle's own output would depend on object identity and on the order of sets."""

    def __init__(self, cache: DigestCache | None, ignored_types: tuple[type, ...]) -> None:
        self._cache, self._ignored_types = cache, ignored_types
        self._visited: dict[int, _Digested] = {}
        self._depth = self._handle_count = self._cycle_count = self._size = 0

    def digest(self, value: object) -> bytes:
        if type(value) not in _SCALAR_TYPES:
            entry = self._visited.get(id(value)) or self._visit(value)
            self._handle_count += entry.owns_handle
            self._cycle_count += entry.is_in_cycle
            return entry.digest
        data = b":" + value if type(value) is bytes else ascii(value).encode()
        self._size += 1 + len(data) // 256
        return sha256(data).digest()

    def _visit(self, value: object) -> _Digested:
        cache = None if self._cache and self._cache.is_large_only and not self._depth else self._cache
        if cache and (entry := cache.get(value)):
            return entry
        self._visited[id(value)] = _Digested(value, digest_parts("cycle", self._depth), is_in_cycle=True)
        size, handle_count, cycle_count = self._size, self._handle_count, self._cycle_count
        self._depth += 1
        digest = digest_parts(type(value).__qualname__, self._digest_state(value))
        self._depth -= 1
        entry = _Digested(value, digest, self._handle_count > handle_count, self._cycle_count > cycle_count)
        self._visited[id(value)] = entry
        # The digest of an object in a cycle depends on the object from which it was reached.
        is_reusable = not (entry.is_in_cycle and self._depth)
        if cache and (self._size - size > _MIN_LARGE_SIZE or (is_reusable and not cache.is_large_only)):
            cache.put(entry)
        return entry

    def _digest_state(self, value: Any) -> list[bytes]:
        kind: Any = type(value)
        if isinstance(value, self._ignored_types):
            return []
        if kind in (list, tuple):
            return list(map(self.digest, value))
        if kind in _MAPPING_TYPES:
            return sorted([self.digest(key) + self.digest(item) for key, item in value.items()])
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        handle_count, attributes = self._handle_count, getattr(value, "__dict__", None)
        try:
            state = get_state(value)
        except ConfigurationError, RecursionError:
            raise
        except Exception:  # Pickling methods raise any type of error.
            if isinstance(value, Collection):  # Such as a `sqlite3.Row`.
                return [self.digest(dict(value) if isinstance(value, Mapping) else list(value))]
            self._handle_count += 1
            state = describe_handle(value), attributes
        digest = self.digest(state)
        has_only_repr = kind.__eq__ is object.__eq__ and kind.__repr__ is not object.__repr__
        if self._handle_count > handle_count and has_only_repr and attributes:
            # A client's connection pool has process ids and timestamps, while its repr names the server.
            plain = {name: item for name, item in attributes.items() if not self._owns_handle(item)}
            return [self.digest((describe_handle(value), plain))]
        return [digest]

    def _owns_handle(self, value: object) -> bool:
        handle_count = self._handle_count
        self.digest(value)
        return self._handle_count > handle_count
