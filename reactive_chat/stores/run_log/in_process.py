"""The run log in process memory."""

from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from queue import Empty, SimpleQueue
from threading import RLock
from time import time

from msgspec import Struct
from msgspec.structs import replace

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.stores.backends import InProcess
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX, RunLog
from reactive_chat.stores.run_log.records import AppendRequest, ReadRequest, RunInfo, RunSnapshot, RunStatus

# Not in a store, which can be pickled. A fork must not happen while a manager's thread holds the lock.
_lock = RLock()
_watchers: list[SimpleQueue[list[str]]] = []
register_fork_hooks(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
register_fork_hooks(after_in_child=_watchers.clear)


class _Run(Struct):
    info: RunInfo
    lease_timeout: float
    retention: float
    deadline: float
    error: bytes | None = None
    entries: list[bytes] = []
    commands: list[bytes] = []

    @property
    def is_running(self) -> bool:
        return self.info.status is RunStatus.RUNNING

    @property
    def is_lease_expired(self) -> bool:
        return self.is_running and self.deadline <= time()

    @property
    def is_retained(self) -> bool:
        return time() < self.deadline + self.retention


class InProcessRunLog(InProcess, RunLog):
    @cached_property
    def _runs(self) -> dict[str, _Run]:
        return {}

    @cached_property
    def _runs_by_key(self) -> dict[str, dict[str, _Run]]:
        return {}

    def create_run(self, run: RunInfo, lease_timeout: float, retention: float) -> RunInfo:
        with _lock:
            others = self._list_runs(run.key)
            matches = [other for other in others if other.id == run.id]
            matches += [o for o in others if run.idempotency_key and o.idempotency_key == run.idempotency_key]
            matches += [other for other in others if other.status is RunStatus.RUNNING]
            if matches:
                return matches[0]
            stored = self._runs.setdefault(
                run.id, _Run(run, lease_timeout, retention, time() + lease_timeout)
            )
            if run.key is not None:
                self._runs_by_key.setdefault(run.key, {})[run.id] = stored
            return stored.info

    def find_run(self, key: str) -> RunInfo | None:
        with _lock:
            return deepcopy(next(reversed(self._list_runs(key)), None))

    def append_entries(self, requests: Sequence[AppendRequest]) -> list[int | None]:
        with _lock:
            counts = [self._append(request) for request in requests]
        _publish([r.run_id for r in requests if r.entries or r.status is not RunStatus.RUNNING])
        return counts

    def append_command(self, run_id: str, command: bytes) -> None:
        with _lock:
            if (run := self._runs.get(run_id)) and run.is_running:
                run.commands.append(command)
        _publish([run_id + COMMAND_TOPIC_SUFFIX])

    def read_runs(self, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
        with _lock:
            return [self._read(request) for request in requests]

    def expire_runs(self, run_ids: Sequence[str]) -> None:
        with _lock:
            for run in filter(None, map(self._runs.get, run_ids)):
                if run.is_lease_expired:
                    run.info = replace(run.info, status=RunStatus.FAILED)
            self._delete([run.info for run in self._runs.values() if not run.is_retained])
        _publish(list(run_ids))

    def delete_runs(self, key: str) -> None:
        with _lock:
            runs = self._runs_by_key.get(key, {}).values()
            self._delete([run.info for run in runs if not run.is_running or run.is_lease_expired])

    def watch_runs(self, timeout: float) -> Generator[Collection[str]]:
        queue: SimpleQueue[list[str]] = SimpleQueue()
        _watchers.append(queue)
        try:
            topics: list[str] = []
            while True:
                yield topics
                topics = []
                with suppress(Empty):
                    topics = queue.get(timeout=timeout)
        finally:
            _watchers.remove(queue)

    def _delete(self, runs: list[RunInfo]) -> None:
        for run in runs:
            del self._runs[run.id]
            if run.key is not None:
                del self._runs_by_key[run.key][run.id]
                if not self._runs_by_key[run.key]:
                    del self._runs_by_key[run.key]

    def _list_runs(self, key: str | None) -> list[RunInfo]:
        return [run.info for run in self._runs_by_key.get(key or "", {}).values() if run.is_retained]

    def _append(self, request: AppendRequest) -> int | None:
        run = self._runs.get(request.run_id)
        if run is None or not run.is_running or run.is_lease_expired:
            return None
        if len(run.entries) == request.entry_count:
            run.entries += request.entries
            run.deadline = time() + run.lease_timeout
            if request.status is not RunStatus.RUNNING:
                run.info, run.error, run.deadline = (
                    replace(run.info, status=request.status),
                    request.error,
                    time(),
                )
        return len(run.entries)

    def _read(self, request: ReadRequest) -> RunSnapshot | None:
        run = self._runs.get(request.run_id)
        if run is None or not run.is_retained:
            return None
        entries = run.entries[request.after : request.after + request.limit]
        commands = [] if request.commands_after is None else run.commands[request.commands_after :]
        return RunSnapshot(
            run.info.status, len(run.entries), run.is_lease_expired, run.error, entries, commands
        )


def _publish(topics: list[str]) -> None:
    for queue in _watchers.copy() if topics else ():
        queue.put(topics)
