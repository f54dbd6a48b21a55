"""`RunManager`: starts runs, and reads, stops and steers the runs of any process that shares its store."""

import logging
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from secrets import token_hex
from typing import Any

import msgspec
from reactivex import Observable

from reactive_chat._internal.compat.gevent_patches import adapt_to_gevent
from reactive_chat._internal.validation import check_count, check_seconds, check_type
from reactive_chat.domain.errors import ConfigurationError, RunConflictError, ShutdownError
from reactive_chat.domain.prompt import MessageLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.steering import as_steering_message
from reactive_chat.flux import Flux
from reactive_chat.flux.flux import get_kind, with_kind
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.runtime.executors import SerialExecutor, create_executor
from reactive_chat.runs.commands import (
    CommandWaiter,
    await_futures,
    find_reply,
    is_in_callback_of,
    wait_for_futures,
)
from reactive_chat.runs.encoding import VERSION, Command, encode_document
from reactive_chat.runs.events import RunEvent
from reactive_chat.runs.follower import Follower, build_not_found_error, read_runs
from reactive_chat.runs.producer import Producer
from reactive_chat.runs.retention import RetentionTimer
from reactive_chat.runs.subscription import RunSubscription
from reactive_chat.runs.writer import Writer
from reactive_chat.stores import InProcessStore, RunLog
from reactive_chat.stores.history.records import ConversationId, validate_conversation_id
from reactive_chat.stores.run_log.records import ReadRequest, RunInfo, RunStatus

_RUN_ID = re.compile("run_[0-9a-f]{32}")
_CURSOR = re.compile("[0-9]{1,9}")
_STOP = Command(VERSION, "stop")
# The lease is shorter than `lease_timeout`, so that subscribers poll and fail within that timeout.
_LEASE_FRACTION, _POLL_FRACTION = 0.8, 0.1
_MAX_POLL_SECONDS = 1.0
_REPLY_SECONDS = 30.0


class _ProcessState:
    """Threads and their clients, which a forked child must not inherit."""

    def __init__(self, store: RunLog, lease_timeout: float, retention: float) -> None:
        adapt_to_gevent()
        self.writer = Writer(store, lease_timeout * _LEASE_FRACTION)
        self.follower = Follower(store, min(lease_timeout * _POLL_FRACTION, _MAX_POLL_SECONDS), lease_timeout)
        self.retention_timer = RetentionTimer(store, retention)
        self.retention_timer.extend()  # For the runs of processes that have exited.
        self.producers: dict[str, Producer] = {}


class RunManager:
    """Runs streams apart from their subscribers, and logs their chunks in a store.

    Each blocking method has an `a`-prefixed form, and raises `StoreError` if the store is unavailable.

    Args:
        store: Where runs are logged. The default is a new `InProcessStore`.
        lease_timeout: The maximum seconds from a producer's death until its runs' subscribers get an error.
        retention: The seconds for which a run is kept after it has ended.
        max_log_size: The maximum bytes of one run's entries. A longer run fails with `RunLogLimitError`.

    Raises:
        ConfigurationError: An argument is invalid.
    """

    def __init__(
        self,
        store: RunLog | None = None,
        *,
        lease_timeout: float = 15.0,
        retention: float = 3600.0,
        max_log_size: int = 32 * 2**20,
    ) -> None:
        check_type("store", store, RunLog | None, "a RunLog, such as SQLiteStore")
        for name, seconds in {"lease_timeout": lease_timeout, "retention": retention}.items():
            check_seconds(name, seconds)
            if not seconds:
                raise ConfigurationError(f"{name} must be greater than 0")
        check_count("max_log_size", max_log_size, 1)
        self._store = InProcessStore() if store is None else store
        self._lease_timeout, self._retention, self._max_log_size = lease_timeout, retention, max_log_size
        self._reply_timeout = lease_timeout + _REPLY_SECONDS
        self._states: dict[int, _ProcessState] = {}
        self._is_draining = False

    def start(
        self,
        flux: Observable[ChatResponse],
        *,
        key: ConversationId | None = None,
        idempotency_key: str | None = None,
        metadata: Any = None,
    ) -> str:
        """Subscribe to `flux` as a new run, on the running event loop if there is one.

        Args:
            flux: A stream of chunks, such as `stream().chat_response()`.
            key: A name such as a conversation id. At most one run of a key is running, across processes.
            idempotency_key: If a retained run of `key` was started with it, or the latest one was steered
                with it, that run's id is returned and `flux` is not subscribed to.
            metadata: JSON data that `get_run` returns.

        Returns:
            The run id, which has 128 random bits.

        Raises:
            RunConflictError: Another run of `key` is running.
            ShutdownError: `drain` has been called.
            ConfigurationError: An argument is invalid.
        """
        run = _build_run(key, idempotency_key, metadata)
        return self._start_run(run, _validate_stream(flux), create_executor(None))

    async def astart(
        self,
        flux: Observable[ChatResponse],
        *,
        key: ConversationId | None = None,
        idempotency_key: str | None = None,
        metadata: Any = None,
    ) -> str:
        """The async form of `start(flux, key=, idempotency_key=, metadata=)`.

        The run may start even if the call is cancelled.
        """
        run, source = _build_run(key, idempotency_key, metadata), _validate_stream(flux)
        return await self._store.run_async(partial(self._start_run, run, source, create_executor(None)))

    def attach(self, run_id: str, after: int | str | None = None) -> Flux[RunEvent]:
        """Return a stream that replays a run's events, and then follows it. Disposal does not stop the run.

        Args:
            run_id: The result of `start`, in any process.
            after: The cursor of the last event already received, or its decimal text. None replays all.

        Returns:
            A stream that ends as the run does. A failed run's error has `partial`, the aggregate of all
            logged chunks. If the run is unknown or has expired, the error is `RunNotFoundError`.

        Raises:
            ConfigurationError: `after` is not a cursor.
        """
        check_type("run_id", run_id, str, "a str")
        if after is not None and not (isinstance(after, int | str) and _CURSOR.fullmatch(str(after))):
            raise ConfigurationError(f"after must be a cursor or its decimal text, got {after!r:.64}")

        def subscribe(*arguments: Any) -> RunSubscription:
            return RunSubscription(
                self._state.follower, _validate_run_id(run_id), int(after or 0), *arguments
            )

        return with_kind(Flux(subscribe), StreamKind.LOGGED)

    def stop(self, run_id: str) -> None:
        """Stop a run as `stop_when` does, and wait until it has ended. An ended run is left as it is.

        Args:
            run_id: The result of `start`, in any process.

        Raises:
            RunNotFoundError: The run is unknown or has expired.
            ChatTimeoutError: The producer is blocked. It will still stop.
        """
        if not self._stop_locally(run_id):
            self._append_command(run_id, _STOP)
        if not is_in_callback_of(run_id):
            self._wait_for_command(run_id, _STOP)

    async def astop(self, run_id: str) -> None:
        """The async form of `stop(run_id)`."""
        if not self._stop_locally(run_id):
            await self._store.run_async(partial(self._append_command, run_id, _STOP))
        await self._await_command(run_id, _STOP)

    def steer(self, run_id: str, message: MessageLike, *, idempotency_key: str | None = None) -> None:
        """Add a user message to a run's turn, and wait until its producer has accepted it.

        Args:
            run_id: The result of `start`, in any process.
            message: The message, or its text.
            idempotency_key: A later call with the same key adds nothing, and has the first call's result.

        Raises:
            RunEndedError: The run ended first, and the message was not added.
            RunNotFoundError: The run is unknown or has expired.
            ConfigurationError: The run's stream cannot be steered, or an argument is invalid.
            ChatTimeoutError: The producer is blocked. It may still accept the message.
        """
        command = _build_steer_command(message, idempotency_key)
        if is_in_callback_of(_validate_run_id(run_id)):
            raise ConfigurationError(
                "steer would block the run whose callback calls it. Use RequestSpec.steer"
            )
        self._append_command(run_id, command)
        self._wait_for_command(run_id, command)

    async def asteer(self, run_id: str, message: MessageLike, *, idempotency_key: str | None = None) -> None:
        """The async form of `steer(run_id, message, idempotency_key=)`."""
        command = _build_steer_command(message, idempotency_key)
        await self._store.run_async(partial(self._append_command, _validate_run_id(run_id), command))
        await self._await_command(run_id, command)

    def get_status(self, run_id: str) -> RunStatus:
        """Return the status of the run `run_id`.

        Raises:
            RunNotFoundError: The run is unknown or has expired.
        """
        if status := self._read_status(_validate_run_id(run_id)):
            return status
        raise build_not_found_error(run_id)

    async def aget_status(self, run_id: str) -> RunStatus:
        """The async form of `get_status(run_id)`."""
        return await self._store.run_async(partial(self.get_status, run_id))

    def get_run(self, key: ConversationId) -> RunInfo | None:
        """Return the latest retained run that was started with `key`, or None."""
        while run := self._store.find_run(_validate_key("key", key)):
            if run.status is not RunStatus.RUNNING or self._read_status(run.id) is RunStatus.RUNNING:
                return run
        return None

    async def aget_run(self, key: ConversationId) -> RunInfo | None:
        """The async form of `get_run(key)`."""
        return await self._store.run_async(partial(self.get_run, key))

    def drain(self, timeout: float) -> None:
        """Refuse new runs, wait for those that this manager started, and then stop the rest.

        Args:
            timeout: The seconds to wait before stopping. The call returns once the stopped runs are logged.
                Runs on the caller's event loop cannot proceed meanwhile, so async code needs `adrain`.
        """
        if timeout and any(producer.is_on_current_loop for producer in self._state.producers.copy().values()):
            problem = "drain blocks the event loop of its runs, so they will be stopped. Use `await adrain`"
            logging.getLogger("reactive_chat").warning(problem)
        for futures, seconds in self._iterate_drain_phases(timeout):
            wait_for_futures(futures, seconds)

    async def adrain(self, timeout: float) -> None:
        """The async form of `drain(timeout)`."""
        for futures, seconds in self._iterate_drain_phases(timeout):
            await await_futures(futures, seconds)

    @property
    def _state(self) -> _ProcessState:
        return self._states.get(pid := os.getpid()) or self._states.setdefault(
            pid, _ProcessState(self._store, self._lease_timeout, self._retention)
        )

    def _start_run(self, run: RunInfo, source: Flux[ChatResponse], executor: SerialExecutor) -> str:
        state, run_id = self._state, None

        def unregister(_: object) -> None:
            del state.producers[run.id]
            state.retention_timer.extend()

        # Registered before the run exists, so that a concurrent `drain` cannot miss it.
        producer = Producer(run.id, executor, state.writer, state.follower, self._max_log_size)
        state.producers[run.id] = producer
        producer.closed.add_done_callback(unregister)
        try:
            if self._is_draining:
                raise ShutdownError("The RunManager is draining, and starts no more runs")
            return (run_id := self._create_run(run))
        finally:
            producer.start(source) if run_id == run.id else producer.closed.set_result(None)

    def _create_run(self, run: RunInfo) -> str:
        if run.key and run.idempotency_key and (latest := self._store.find_run(run.key)):
            [snapshot] = self._store.read_runs([ReadRequest(latest.id, commands_after=0)])
            if snapshot and find_reply(snapshot.commands, run.idempotency_key) == "accepted":
                return latest.id
        while True:
            stored = self._store.create_run(run, self._lease_timeout * _LEASE_FRACTION, self._retention)
            if stored.id == run.id or (run.idempotency_key and run.idempotency_key == stored.idempotency_key):
                return stored.id
            if self._read_status(stored.id) is RunStatus.RUNNING:
                error = RunConflictError(f"A run with the key {run.key!r} is already running")
                error.run_id = stored.id
                raise error

    def _read_status(self, run_id: str) -> RunStatus | None:
        [snapshot] = read_runs(self._store, [ReadRequest(run_id)])
        return snapshot.status if snapshot else None

    def _stop_locally(self, run_id: str) -> bool:
        if producer := self._state.producers.get(_validate_run_id(run_id)):
            producer.stop()
        return producer is not None

    def _append_command(self, run_id: str, command: Command) -> None:
        self._store.append_command(run_id, encode_document("the message", command))

    def _wait_for_command(self, run_id: str, command: Command) -> None:
        with closing(CommandWaiter(self._state.follower, run_id, command)) as waiter:
            wait_for_futures([waiter.future], self._reply_timeout)
            waiter.raise_for_result(self._reply_timeout)

    async def _await_command(self, run_id: str, command: Command) -> None:
        with closing(CommandWaiter(self._state.follower, run_id, command)) as waiter:
            await await_futures([waiter.future], self._reply_timeout)
            waiter.raise_for_result(self._reply_timeout)

    def _iterate_drain_phases(self, timeout: float) -> Iterator[tuple[list[Future[None]], float]]:
        check_seconds("timeout", timeout)
        self._is_draining = True
        producers = list(self._state.producers.values())
        yield [producer.closed for producer in producers], timeout
        for producer in producers:
            producer.stop()
        yield [producer.closed for producer in producers], self._reply_timeout


def _validate_stream(flux: Observable[ChatResponse]) -> Flux[ChatResponse]:
    expected = "a stream of chunks, such as stream().chat_response()"
    check_type("flux", flux, Observable, expected)
    if get_dry_run():
        raise ConfigurationError("estimate() stores nothing, so it cannot start a run of a RunManager")
    if (kind := get_kind(source := Flux.wrap(flux))) in (StreamKind.TEXT, StreamKind.ELEMENTS):
        raise ConfigurationError(f"flux must be {expected}, got a stream of {kind.name.lower()}")
    return source


def _validate_run_id(run_id: str) -> str:
    check_type("run_id", run_id, str, "a str")
    if not _RUN_ID.fullmatch(run_id):
        raise build_not_found_error(run_id)
    return run_id


def _validate_key(name: str, key: object) -> str:
    with suppress(ConfigurationError):
        if "\0" not in (text := validate_conversation_id(key)):
            return text
    raise ConfigurationError(f"{name} must be a non-blank str without NUL, an int or a UUID, got {key!r:.64}")


def _build_run(key: Any, idempotency_key: Any, metadata: object) -> RunInfo:
    if idempotency_key is not None:
        idempotency_key = _validate_key("idempotency_key", idempotency_key)
        if key is None:
            raise ConfigurationError("idempotency_key requires key")
    key = None if key is None else _validate_key("key", key)
    metadata = msgspec.json.decode(encode_document("metadata", metadata))
    return RunInfo(f"run_{token_hex(16)}", RunStatus.RUNNING, key, idempotency_key, metadata)


def _build_steer_command(message: MessageLike, idempotency_key: str | None) -> Command:
    command_id = (
        token_hex(16) if idempotency_key is None else _validate_key("idempotency_key", idempotency_key)
    )
    return Command(VERSION, "steer", command_id, as_steering_message(message))
