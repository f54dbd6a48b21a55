"""One subscription to `attach`. It reads the next page of the log when it has delivered the previous one."""

from collections import defaultdict
from functools import partial

from reactivex import abc

from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import ConfigurationError, RunLeaseExpiredError, StoreError
from reactive_chat.flux.runtime.executors import CallerExecutor
from reactive_chat.flux.runtime.shutdown import pending_work
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.runs.encoding import METADATA_INTERVAL, EntryCodec, decode_error
from reactive_chat.runs.events import ON_LOCAL_RUN, RunEvent
from reactive_chat.runs.follower import Follower, ReadResult, Watch
from reactive_chat.runs.producer import local_producers
from reactive_chat.stores.run_log.records import ReadRequest, RunSnapshot, RunStatus

_PAGE_SIZE = 256


class RunSubscription(BufferedSink[RunEvent]):
    def __init__(
        self,
        follower: Follower,
        run_id: str,
        after: int,
        observer: abc.ObserverBase[RunEvent],
        scheduler: SubscriptionScheduler,
    ) -> None:
        super().__init__(observer, scheduler)
        self._follower, self._run_id, self._after = follower, run_id, after
        self._position = after - after % METADATA_INTERVAL
        self._codec = EntryCodec()
        self._aggregators: defaultdict[str | None, ResponseAggregator] | None = None
        """Set while the log of a failed run is read again, for the error's `partial`."""
        executor = scheduler.executor
        if isinstance(executor, CallerExecutor):
            _check_not_blocking_producer(run_id)
        if run_id in local_producers and (on_local_run := scheduler.context.get(ON_LOCAL_RUN)):
            on_local_run()
        self._watch = Watch(partial(self.call_handler, self._handle_result), executor)
        # While the run's producer is in this process, that decides whether the exit waits.
        pending_work[self] = (
            executor.shut_down,
            lambda: executor.is_detached and run_id not in local_producers,
        )
        self.on_dispose(partial(pending_work.pop, self, None))
        self.on_dispose(partial(follower.remove, self._watch))
        follower.add(self._watch, self._build_request())

    def _build_request(self) -> ReadRequest:
        return ReadRequest(self._run_id, self._position, _PAGE_SIZE)

    def _read_next_page(self) -> None:
        if self.demand.has_demand(self._read_next_page):
            self._follower.resume(self._watch, self._build_request())

    def _handle_result(self, snapshot: ReadResult) -> None:
        if isinstance(snapshot, Exception):
            raise snapshot
        if self._after > snapshot.entry_count:
            raise ConfigurationError(
                f"after={self._after} is past the run's last cursor, {snapshot.entry_count}"
            )
        if len(snapshot.entries) < min(_PAGE_SIZE, snapshot.entry_count - self._position):
            raise StoreError(f"The run log is corrupt: entries after cursor {self._position} are missing")
        chunks = list(map(self._codec.decode, snapshot.entries))
        first_cursor, self._position = self._position + 1, self._position + len(chunks)
        if self._aggregators is not None:
            for chunk in chunks:
                self._aggregators[chunk.metadata.run_id].add(chunk)
        elif chunks:
            self.preload(
                [RunEvent(*event) for event in enumerate(chunks, first_cursor) if event[0] > self._after]
            )
            self.pause_until_drained()
        if self._position < snapshot.entry_count:
            self._watch.is_stale = True
        elif snapshot.status is RunStatus.FAILED and self._aggregators is None:
            self._aggregators, self._position, self._watch.is_stale = defaultdict(ResponseAggregator), 0, True
        elif self._aggregators is not None:
            raise _build_error(snapshot, self._aggregators)
        elif snapshot.status is not RunStatus.RUNNING:
            return self.on_completed()
        self._read_next_page()


def _build_error(snapshot: RunSnapshot, aggregators: dict[str | None, ResponseAggregator]) -> Exception:
    """`partial` is that of the request that failed or, if the error names none, of the latest one."""
    problem = "The run's lease expired: its producer died, or could not reach the store"
    error, source_id = (
        decode_error(snapshot.error) if snapshot.error else (RunLeaseExpiredError(problem), None)
    )
    aggregator = aggregators[source_id or next(reversed(aggregators), None)]
    error.partial = aggregator.build()  # type: ignore[attr-defined]
    return error


def _check_not_blocking_producer(run_id: str) -> None:
    if (producer := local_producers.get(run_id)) and producer.is_on_current_loop:
        producer.executor.drain()
        if not producer.is_terminated:
            raise ConfigurationError(
                "`for` would block the event loop that produces this run. Use `async for`"
            )
        producer.executor.drain()
