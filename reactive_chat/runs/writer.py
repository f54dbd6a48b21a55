"""Appends the pending entries of all of a manager's runs, and renews their leases, in one round trip."""

from __future__ import annotations

from threading import Lock
from time import monotonic, sleep
from typing import TYPE_CHECKING

from reactive_chat.runs.worker import Worker
from reactive_chat.stores.run_log.base import RunLog
from reactive_chat.stores.run_log.records import AppendRequest

if TYPE_CHECKING:
    from reactive_chat.runs.log_buffer import LogBuffer

# The minimum time from one batch to the next, so that a busy process does not spend its CPU on tiny ones.
_BATCH_SECONDS = 0.003


class Writer:
    def __init__(self, store: RunLog, lease_timeout: float) -> None:
        self._store, self._lease_timeout = store, lease_timeout
        self._lock = Lock()
        self._lease_deadlines: dict[LogBuffer, float] = {}
        self._due: set[LogBuffer] = set()
        self._batch: dict[LogBuffer, AppendRequest] = {}
        self._renewal_time = self._batch_time = 0.0
        self._worker = Worker("writer", self._write_batch, self._lease_deadlines)

    def add(self, buffer: LogBuffer) -> None:
        self._lease_deadlines[buffer] = monotonic() + self._lease_timeout
        self._worker.start()

    def request_write(self, buffer: LogBuffer) -> None:
        with self._lock:
            if buffer in self._lease_deadlines:
                self._due.add(buffer)
        self._worker.wake()

    def _write_batch(self) -> None:
        # A failed batch may have been applied. It is repeated unchanged, so that its result is unambiguous.
        batch = self._batch = self._batch or self._collect_batch()
        try:
            for buffer in batch:
                buffer.write_replies(self._store)
            counts = self._store.append_entries(list(batch.values())) if batch else []
        except Exception:
            for buffer, deadline in self._lease_deadlines.copy().items():
                if deadline < monotonic():
                    self._remove(buffer)
                    batch.pop(buffer, None)
            raise
        self._batch, deadline = {}, monotonic() + self._lease_timeout
        for (buffer, request), count in zip(batch.items(), counts, strict=True):
            self._lease_deadlines[buffer] = deadline
            if count != request.entry_count + len(request.entries) or not buffer.commit(request):
                self._remove(buffer)

    def _collect_batch(self) -> dict[LogBuffer, AppendRequest]:
        self._worker.wait(self._renewal_time - monotonic())
        if (delay := self._batch_time - monotonic()) > 0:
            sleep(delay)
        with self._lock:
            due, self._due = self._due, set()
        self._batch_time = monotonic() + (_BATCH_SECONDS if due else 0)
        if monotonic() >= self._renewal_time:
            self._renewal_time = monotonic() + self._lease_timeout / 4
            due = set(self._lease_deadlines.copy())
        return {buffer: buffer.build_request() for buffer in due if buffer in self._lease_deadlines}

    def _remove(self, buffer: LogBuffer) -> None:
        del self._lease_deadlines[buffer]
        buffer.close()
