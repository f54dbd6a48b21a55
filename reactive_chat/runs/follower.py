"""Reads, in one round trip, each watched run that the store reports as changed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from threading import Lock
from time import monotonic

from reactive_chat.domain.errors import RunNotFoundError, StoreError
from reactive_chat.flux.runtime.executors import LoopExecutor, SerialExecutor
from reactive_chat.runs.worker import Worker
from reactive_chat.stores.run_log.base import RunLog
from reactive_chat.stores.run_log.records import ReadRequest, RunSnapshot

type ReadResult = RunSnapshot | RunNotFoundError | StoreError


def build_not_found_error(run_id: str) -> RunNotFoundError:
    return RunNotFoundError(f"The run {run_id[:64]!r} does not exist, or its retention period has passed")


def read_runs(store: RunLog, requests: Sequence[ReadRequest]) -> list[RunSnapshot | None]:
    """Read `requests`, having ended each of their runs whose lease has expired."""
    snapshots = store.read_runs(requests)
    if expired := [r.run_id for r, s in zip(requests, snapshots, strict=True) if s and s.is_lease_expired]:
        store.expire_runs(expired)
        return store.read_runs(requests)
    return snapshots


class Watch:
    """Interest in one run. After each result it is paused, until `Follower.resume`."""

    def __init__(
        self, on_result: Callable[[ReadResult], object], executor: SerialExecutor | None = None
    ) -> None:
        """Without an `executor`, `on_result` runs on the follower's thread and must not block."""
        self.on_result, self.executor = on_result, executor
        self.topics: Sequence[str] = ()
        self.request: ReadRequest | None = None
        self.is_stale = True
        self.failure_time: float | None = None


class Follower:
    def __init__(self, store: RunLog, poll_interval: float, outage_timeout: float) -> None:
        self._store, self._poll_interval, self._outage_timeout = store, poll_interval, outage_timeout
        self._lock = Lock()
        self._watches: dict[str, set[Watch]] = {}
        self._due: set[Watch] = set()
        self._poll_time = 0.0
        self._reader = Worker("reader", self._read_due_watches, self._watches)
        self._listener = Worker("listener", self._listen, self._watches)

    def add(self, watch: Watch, request: ReadRequest, topic_suffixes: Sequence[str] = ("",)) -> None:
        """Read `request` now, and again when the run's topic is reported with one of `topic_suffixes`."""
        watch.topics = [self._store.get_topic(request.run_id) + suffix for suffix in topic_suffixes]
        with self._lock:
            for topic in watch.topics:
                self._watches.setdefault(topic, set()).add(watch)
        self._listener.start()
        self._reader.start()
        self.resume(watch, request)

    def remove(self, watch: Watch) -> None:
        with self._lock:
            for topic in watch.topics:
                self._watches.get(topic, set()).discard(watch)
                if not self._watches.get(topic):
                    self._watches.pop(topic, None)
            self._due.discard(watch)
            watch.topics, watch.request = (), None

    def resume(self, watch: Watch, request: ReadRequest) -> None:
        """Read `request` as soon as `watch` is stale."""
        with self._lock:
            watch.request = request if watch.topics else None
            if not (watch.request and watch.is_stale):
                return
            self._due.add(watch)
        self._reader.wake()

    def _invalidate(self, topics: Sequence[str]) -> None:
        with self._lock:
            for topic in topics:
                for watch in self._watches.get(topic, ()):
                    watch.is_stale = True
                    if watch.request:
                        self._due.add(watch)
        if self._due:
            self._reader.wake()

    def _listen(self) -> None:
        with closing(self._store.watch_runs(self._poll_interval)) as changes:
            next(changes)
            self._invalidate(list(self._watches))
            for topics in changes:
                if not self._watches:
                    return
                self._invalidate(list(topics))

    def _read_due_watches(self) -> None:
        self._reader.wait(self._poll_time - monotonic())
        # An expired lease has no notification, and a notification can be lost.
        if monotonic() >= self._poll_time:
            self._poll_time = monotonic() + self._poll_interval
            self._invalidate(list(self._watches))
        with self._lock:
            requests = {watch: watch.request for watch in self._due if watch.request}
            self._due.clear()
            for watch in requests:
                watch.request, watch.is_stale = None, False
        if not requests:
            return
        unique_requests = list(set(requests.values()))
        try:
            snapshots = dict(zip(unique_requests, read_runs(self._store, unique_requests), strict=True))
        except Exception as error:
            self._retry_or_fail(requests, error)
            raise
        for watch in requests:
            watch.failure_time = None
        _deliver({w: snapshots[r] or build_not_found_error(r.run_id) for w, r in requests.items()})

    def _retry_or_fail(self, requests: dict[Watch, ReadRequest], error: Exception) -> None:
        for watch, request in requests.items():
            watch.is_stale, watch.failure_time = True, watch.failure_time or monotonic()
            if monotonic() - watch.failure_time < self._outage_timeout:
                self.resume(watch, request)
            else:
                _deliver({watch: StoreError(f"Cannot read the run log: {error}")})


def _deliver(results: dict[Watch, ReadResult]) -> None:
    """Wakes each event loop once. A wakeup for each watch would release the GIL each time."""
    by_loop = defaultdict(list)
    for watch, result in results.items():
        if watch.executor is None:
            watch.on_result(result)
        elif isinstance(watch.executor, LoopExecutor):
            by_loop[watch.executor.loop].append((watch.executor, watch.on_result, result))
        else:
            watch.executor.post(watch.on_result, result)
    for loop, calls in by_loop.items():
        LoopExecutor(loop).post(lambda calls=calls: [executor.call(*call) for executor, *call in calls])
