"""Cached responses in process memory, as an LRU cache of bounded size."""

from collections import OrderedDict
from functools import cached_property
from math import inf
from time import time

from reactive_chat.stores.backends import InProcess
from reactive_chat.stores.responses.base import ResponseStore

MAX_BYTES = 128 * 2**20
_SWEEP_SECONDS = 1.0


class InProcessResponses(InProcess, ResponseStore):
    # Not set in `__init__`, which does not run for a store that an earlier version pickled.
    _response_bytes, _next_sweep = 0, inf

    @cached_property
    def _responses(self) -> OrderedDict[str, tuple[bytes, float]]:
        return OrderedDict()

    def read_response(self, key: str) -> bytes | None:
        with self._lock:
            if (now := time()) >= self._next_sweep:
                self._remove_responses([k for k, (_, expiry) in self._responses.items() if expiry <= now])
                earliest = min((expiry for _, expiry in self._responses.values()), default=inf)
                self._next_sweep = max(earliest, now + _SWEEP_SECONDS)
            entry, expiry = self._responses.get(key, (None, 0))
            if expiry <= now:
                return None
            self._responses.move_to_end(key)
            return entry

    def write_response(self, key: str, entry: bytes, ttl: float | None) -> None:
        with self._lock:
            self._remove_responses([key])
            self._responses[key] = entry, (expiry := time() + (ttl or inf))
            self._response_bytes += len(entry)
            self._next_sweep = min(self._next_sweep, expiry)
            while self._response_bytes > MAX_BYTES:
                self._remove_responses([next(iter(self._responses))])

    def delete_responses(self, prefix: str = "") -> None:
        with self._lock:
            self._remove_responses([key for key in self._responses if key.startswith(prefix)])

    def _remove_responses(self, keys: list[str]) -> None:
        self._response_bytes -= sum(len(self._responses.pop(key, (b"", 0))[0]) for key in keys)
