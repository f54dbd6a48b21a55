"""The part of a run's log that the store does not have yet."""

from collections import deque
from collections.abc import Callable
from threading import Lock

from reactive_chat.domain.errors import RunLogLimitError
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux.delivery import DELIVERY_STAGE, NO_RECEIPTS, DeliveryStage, Receipts
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.runtime.executors import SerialExecutor
from reactive_chat.runs.encoding import EntryCodec
from reactive_chat.runs.writer import Writer
from reactive_chat.stores.run_log.base import RunLog
from reactive_chat.stores.run_log.records import AppendRequest, RunStatus

_MAX_PENDING_BYTES = 32 * 1024


class LogBuffer(DeliveryStage):
    """The last delivery stage of a run. A chunk counts as delivered once the store has it.

    So memory stores what was logged, and a tool starts only after its call was logged under a valid lease.
    """

    def __init__(
        self,
        run_id: str,
        writer: Writer,
        executor: SerialExecutor,
        max_size: int,
        on_close: Callable[[], None],
    ) -> None:
        super().__init__(DELIVERY_STAGE.default)
        self.demand = Demand()
        self._run_id, self._writer, self._executor, self._on_close = run_id, writer, executor, on_close
        self._max_size, self._size, self._pending_size = max_size, 0, 0
        self._codec, self._lock = EntryCodec(), Lock()
        self._committed_count = self._entry_count = 0
        self._entries: list[bytes] = []
        self._entry_receipts: list[Receipts] = []
        self._barriers: deque[tuple[int, Receipts, Callable[[], object]]] = deque()
        self._replies: list[bytes] = []
        self._end: tuple[RunStatus, bytes | None] = RunStatus.RUNNING, None
        # Neither the writer's thread, which must not block, nor the stream's executor, which may be blocked.
        self._barrier_executor = SerialExecutor()
        self._is_write_requested = self._is_discarded = False

    @property
    def is_flushing(self) -> bool:
        return bool(self._entries or self._barriers or self.demand.paused)

    def add_chunk(self, chunk: ChatResponse) -> None:
        receipts, self.receipts = self.receipts, NO_RECEIPTS
        entry = self._codec.encode(chunk, self._entry_count)
        self._size += len(entry)
        if self._size > self._max_size:
            raise RunLogLimitError(f"The run's log exceeds max_log_size={self._max_size} bytes")
        with self._lock:
            self._entry_count += 1
            self._entries.append(entry)
            self._entry_receipts.append(receipts)
            self._pending_size += len(entry)
            if self._pending_size > _MAX_PENDING_BYTES:
                self.demand.paused = True
        self._request_write()

    def add_reply(self, command: bytes) -> None:
        self._replies.append(command)
        self._request_write()

    def end(self, status: RunStatus, error: bytes | None) -> None:
        self._end = status, error
        self._request_write()

    def when_delivered(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._barriers.append((self._entry_count, self.take_receipts(), callback))
        if not self._entries or self._is_discarded:  # Otherwise `commit` or `discard` releases it.
            self._barrier_executor.post(self._release_barriers)

    def discard(self) -> None:
        """Release the barriers without their chunks. The stream must have been disposed."""
        self._is_discarded = True
        if self._barriers:
            self._barrier_executor.post(self._release_barriers)

    def build_request(self) -> AppendRequest:
        self._is_write_requested = False
        end = self._end  # Before the entries, since none is added after it.
        return AppendRequest(self._run_id, self._committed_count, self._entries.copy(), *end)

    def write_replies(self, store: RunLog) -> None:
        while self._replies:
            store.append_command(self._run_id, self._replies[0])
            del self._replies[0]

    def commit(self, request: AppendRequest) -> bool:
        """Record that the store has applied `request`. Return whether the run continues."""
        count = len(request.entries)
        with self._lock:
            for receipts in filter(None, self._entry_receipts[:count]):
                self.downstream_stage.add_receipts(receipts)
            del self._entries[:count], self._entry_receipts[:count]
            self._committed_count += count
            self._pending_size -= sum(map(len, request.entries))
        if self._barriers:
            self._barrier_executor.post(self._release_barriers)
        if self.demand.paused:
            self._executor.post(self._resume)
        return request.status is RunStatus.RUNNING

    def close(self) -> None:
        """The writer has written the run's end, or has lost its lease."""
        self._on_close()

    def _request_write(self) -> None:
        if not self._is_write_requested:
            self._is_write_requested = True
            self._writer.request_write(self)

    def _resume(self) -> None:
        if self._pending_size <= _MAX_PENDING_BYTES:
            self.demand.resume()

    def _release_barriers(self) -> None:
        while self._barriers and (self._barriers[0][0] <= self._committed_count or self._is_discarded):
            _, receipts, callback = self._barriers[0]
            try:
                if not self._is_discarded:
                    self.downstream_stage.add_receipts(receipts)
                callback()
            finally:
                self._barriers.popleft()
