"""Waits for the effect of a command: a reply from the run's producer, or the run's end."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from threading import get_ident
from time import monotonic
from typing import Any

from reactive_chat.domain.errors import ChatError, ChatTimeoutError, ConfigurationError, RunEndedError
from reactive_chat.flux.runtime.event_loops import flush_wakeups
from reactive_chat.runs.encoding import Command, decode_document
from reactive_chat.runs.follower import Follower, ReadResult, Watch
from reactive_chat.runs.producer import local_producers
from reactive_chat.stores.run_log.base import COMMAND_TOPIC_SUFFIX
from reactive_chat.stores.run_log.records import ReadRequest, RunStatus

_DRAIN_SECONDS = 0.005


def find_reply(documents: Sequence[bytes], command_id: str | None) -> str | None:
    commands = (decode_document(document, Command) for document in documents)
    return next((c.type for c in commands if c.id == command_id and c.type in ("accepted", "rejected")), None)


class CommandWaiter:
    """`future` has None once the command has taken effect, or else the error for its sender."""

    def __init__(self, follower: Follower, run_id: str, command: Command) -> None:
        self.future: Future[Exception | None] = Future()
        self._follower, self._run_id, self._command = follower, run_id, command
        self._command_count = 0
        self._watch = Watch(self._on_result)
        follower.add(self._watch, ReadRequest(run_id, commands_after=0), ("", COMMAND_TOPIC_SUFFIX))

    def close(self) -> None:
        self._follower.remove(self._watch)

    def raise_for_result(self, timeout: float) -> None:
        if not self.future.done():
            raise ChatTimeoutError(
                f"The run's producer did not {self._command.type} within {timeout} seconds"
            )
        if error := self.future.result():
            raise error

    def _on_result(self, snapshot: ReadResult) -> None:
        if isinstance(snapshot, Exception):
            return self.future.set_result(snapshot)
        try:
            reply = find_reply(snapshot.commands, self._command.id)
        except ChatError as error:
            return self.future.set_result(error)
        if reply:
            problem = "The run cannot be steered: its stream is not a request of a ChatClient"
            self.future.set_result(None if reply == "accepted" else ConfigurationError(problem))
        elif snapshot.status is not RunStatus.RUNNING:
            problem = f"The run has ended with the status '{snapshot.status}', without accepting the message"
            self.future.set_result(RunEndedError(problem) if self._command.type == "steer" else None)
        else:
            self._command_count += len(snapshot.commands)
            self._follower.resume(self._watch, ReadRequest(self._run_id, commands_after=self._command_count))


def wait_for_futures(futures: Collection[Future[Any]], timeout: float) -> None:
    """If this blocks the loop of some producers, run their queued tasks meanwhile."""
    deadline = monotonic() + timeout
    blocked = [
        producer.executor for producer in local_producers.copy().values() if producer.is_on_current_loop
    ]
    while (remaining := deadline - monotonic()) > 0:
        for executor in blocked:
            executor.drain()
        flush_wakeups()
        if not wait(futures, min(remaining, _DRAIN_SECONDS if blocked else 60)).not_done:
            return


async def await_futures(futures: Collection[Future[Any]], timeout: float) -> None:
    if futures:  # Unlike `wait_for`, `wait` cancels nothing.
        await asyncio.wait([asyncio.wrap_future(future) for future in futures], timeout=timeout)


def is_in_callback_of(run_id: str) -> bool:
    """Whether the caller is a callback of the run's stream, which cannot proceed until that returns."""
    producer = local_producers.get(run_id)
    return producer is not None and producer.executor.owner_thread == get_ident()
