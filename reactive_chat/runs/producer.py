"""The subscription to a run's stream, in the process that started the run."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from reactivex import Subject
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain.errors import ChatError, RunLeaseExpiredError, ShutdownError
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.execution.steering import STEERING_INBOX, SteeringEntry, SteeringInbox
from reactive_chat.flux import Flux
from reactive_chat.flux.delivery import DELIVERY_STAGE, WRITE_LISTENER, pop_all
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.runtime.event_loops import get_running_loop
from reactive_chat.flux.runtime.executors import LoopExecutor, SerialExecutor, log_unhandled_error
from reactive_chat.flux.runtime.server_shutdown import delay_server_shutdown
from reactive_chat.flux.runtime.shutdown import pending_work
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators import stop_when
from reactive_chat.runs.encoding import (
    VERSION,
    Command,
    decode_document,
    encode_document,
    encode_error,
    is_http_exception,
)
from reactive_chat.runs.follower import Follower, ReadResult, Watch
from reactive_chat.runs.log_buffer import LogBuffer
from reactive_chat.runs.writer import Writer
from reactive_chat.stores.history.records import TURN_RUN_ID
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX
from reactive_chat.stores.run_log.records import ReadRequest, RunSnapshot, RunStatus

local_producers: dict[str, Producer] = {}
"""The producers of all managers in this process, by run id."""
register_fork_hooks(after_in_child=local_producers.clear)


class _Inbox(SteeringInbox):
    def __init__(self, on_claim: Callable[[], object]) -> None:
        super().__init__()
        self.was_claimed, self._on_claim = False, on_claim

    def claim(self, advise: Callable[[SteeringEntry], object]) -> bool:
        is_granted, self.was_claimed = super().claim(advise), True
        self._on_claim()
        return is_granted


class Producer:
    """Logs the stream's chunks and obeys the run's commands. `closed` is done when it writes no more."""

    def __init__(
        self, run_id: str, executor: SerialExecutor, writer: Writer, follower: Follower, max_log_size: int
    ) -> None:
        self.run_id, self.executor, self._writer, self._follower = run_id, executor, writer, follower
        self.closed: Future[None] = Future()
        self.is_terminated = False
        self._buffer = LogBuffer(run_id, writer, self.executor, max_log_size, self._close)
        self._watch = Watch(self._on_commands)
        self._subscription = SingleAssignmentDisposable()
        self._stop_signal: Subject[None] = Subject()
        self._inbox = _Inbox(partial(self.executor.post, self._offer_messages))
        self._steer_commands: list[Command] = []
        self._steer_ids: set[str] = set()
        self._writes: list[Future[None]] = []
        self._command_count = 0
        self._status = RunStatus.COMPLETED
        self._has_chunks = self._is_stop_requested = self._is_exiting = False

    @property
    def is_on_current_loop(self) -> bool:
        return isinstance(self.executor, LoopExecutor) and self.executor.loop is get_running_loop()

    def start(self, source: Flux[ChatResponse]) -> None:
        """Call it on any thread. The lease is renewed from now on, even if the executor is blocked."""
        local_producers[self.run_id], self.executor.on_error = self, self._terminate
        pending_work[self] = self._shut_down, self._is_required_at_exit
        self._follower.add(self._watch, ReadRequest(self.run_id, commands_after=0), [COMMAND_TOPIC_SUFFIX])
        self._writer.add(self._buffer)
        self.executor.call(self._subscribe, source)

    def stop(self) -> None:
        """May run the stream's callbacks on the calling thread."""
        self._is_stop_requested = True
        self._stop_signal.on_next(None)

    def _subscribe(self, source: Flux[ChatResponse]) -> None:
        if self.is_terminated:
            return
        # A server stops the stream after its grace period, and then waits for the log to be written.
        release = delay_server_shutdown(delay_server_shutdown(ignore_signal), self._shut_down)
        self.closed.add_done_callback(lambda _: release())
        scheduler = SubscriptionScheduler(self.executor, self._buffer.demand)
        context = scheduler.context.put(DELIVERY_STAGE, self._buffer).put(WRITE_LISTENER, self._writes.append)
        context = context.put(STEERING_INBOX, self._inbox).put(TURN_RUN_ID, self.run_id)
        self._subscription.disposable = source.pipe(stop_when(self._stop_signal)).subscribe(
            self._on_next, self._terminate, self._terminate, scheduler=scheduler.with_context(context)
        )
        if self._is_stop_requested:
            self.stop()

    def _shut_down(self) -> None:
        self._is_exiting = True
        self.executor.shut_down()

    def _is_required_at_exit(self) -> bool:
        """A stream registers its own requests. An idle one does not delay the exit, and is failed."""
        is_writing = self.is_terminated or self._buffer.is_flushing
        return self._is_exiting or (is_writing and self.executor.is_detached)

    def _on_next(self, chunk: ChatResponse) -> None:
        if self.is_terminated:
            return
        if not self._has_chunks:
            self._has_chunks = True
            self.executor.post(self._offer_messages)
        result = self._is_stop_requested and chunk.result
        if result and result.metadata.finish_reason is FinishReason.CANCELLED:
            self._status = RunStatus.STOPPED
        try:
            self._buffer.add_chunk(chunk)
        except ChatError as error:
            self._terminate(error)

    def _terminate(self, error: BaseException | None = None) -> None:
        if self.is_terminated:
            return
        self.is_terminated, encoded_error = True, None
        if error is not None:
            self._buffer.take_receipts()
            self._status, encoded_error = RunStatus.FAILED, encode_error(error)
            if not (isinstance(error, ChatError | ShutdownError) or is_http_exception(error)):
                log_unhandled_error(error)  # The log has no traceback.
        self._subscription.dispose()
        # Queued, since a stream that ends during `subscribe` is disposed only when that returns.
        self.executor.post(self._buffer.when_delivered, partial(self._end_after_writes, encoded_error))

    def _end_after_writes(self, error: bytes | None, _: object = None) -> None:
        """Whoever sees the run's end must find its turn in the history."""
        if self._writes:
            self._writes.pop().add_done_callback(partial(self._end_after_writes, error))
        else:
            self._buffer.end(self._status, error)

    def _close(self) -> None:
        def abort() -> None:
            self._terminate(RunLeaseExpiredError())
            self._buffer.discard()
            self._buffer.when_delivered(partial(pending_work.pop, self, None))

        self._follower.remove(self._watch)
        self.executor.post(abort)  # It has an effect only if the lease was lost.
        local_producers.pop(self.run_id, None)
        self.closed.set_result(None)

    def _on_commands(self, result: ReadResult) -> None:
        commands = result.commands if isinstance(result, RunSnapshot) else ()
        self._command_count += len(commands)
        self._follower.resume(self._watch, ReadRequest(self.run_id, commands_after=self._command_count))
        for document in commands:
            try:
                command = decode_document(document, Command)
            except ChatError as error:
                log_unhandled_error(error)
                continue
            if command.type == "stop":
                thread_pool.run(self.stop)
            elif command.type == "steer" and command.id not in self._steer_ids:
                self._steer_ids.add(command.id)
                self._steer_commands.append(command)
                self.executor.post(self._offer_messages)

    def _offer_messages(self) -> None:
        """A message that comes too late gets no reply. Its sender waits for the run's end instead."""
        inbox = self._inbox
        # A turn may begin at any time before the stream's first chunk.
        for command in pop_all(self._steer_commands) if inbox.was_claimed or self._has_chunks else ():
            if self.is_terminated or self._is_stop_requested or not command.message:
                continue
            if not inbox.was_claimed or inbox.offer(command.message):
                reply = Command(VERSION, "accepted" if inbox.was_claimed else "rejected", command.id)
                self._buffer.add_reply(encode_document("a reply", reply))
