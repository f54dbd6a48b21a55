"""Deletes the runs whose retention period has passed."""

from contextlib import suppress
from threading import Lock
from time import monotonic
from weakref import ref

from reactive_chat.domain.errors import StoreError
from reactive_chat.flux.runtime.executors import SerialExecutor
from reactive_chat.stores.run_log.base import RunLog

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 60.0


class RetentionTimer:
    """Repeats the deletion until the manager's latest run has expired. It has no thread of its own."""

    def __init__(self, store: RunLog, retention: float) -> None:
        self._store, self._retention = ref(store), retention
        self._interval = min(max(retention, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        self._executor, self._lock = SerialExecutor(), Lock()
        self._deadline: float | None = None

    def extend(self) -> None:
        """Keep deleting for one retention period from now."""
        with self._lock:
            is_scheduled, self._deadline = self._deadline is not None, monotonic() + self._retention
        if not is_scheduled:
            self._executor.post(self._delete_expired_runs)

    def _delete_expired_runs(self) -> None:
        store = self._store()
        with self._lock:
            if store and self._deadline and monotonic() < self._deadline:
                self._executor.call_later(self._interval, self._delete_expired_runs)
            else:
                self._deadline = None
        with suppress(StoreError):  # A later call deletes the same runs.
            if store:
                store.expire_runs(())
