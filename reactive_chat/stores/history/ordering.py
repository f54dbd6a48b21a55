"""Runs the reads and writes of each conversation in submission order, within one process."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import RLock, get_ident
from typing import Any

import msgspec

from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain.errors import ChatError, StoreError
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.stores.history.records import ConversationId, validate_conversation_id


class _Entry(msgspec.Struct, eq=False):
    operation: Callable[[], Any]
    future: Future[Any]
    thread_id: int | None = None
    """The thread that has started `operation`."""


class _ConversationQueue:
    """Keyed by id alone, because two store objects may refer to one file. It needs no event loop."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        self._queues: dict[str, deque[_Entry]] = {}
        self._stop_checks: dict[str, set[Callable[[], None]]] = {}

    def watch(self, conversation: str, check_stopped: Callable[[], None]) -> None:
        """Register a turn that can be stopped without a callback. `check_stopped` then submits its write."""
        with self._lock:
            self._stop_checks.setdefault(conversation, set()).add(check_stopped)

    def unwatch(self, conversation: str, check_stopped: Callable[[], None]) -> None:
        with self._lock:
            if checks := self._stop_checks.get(conversation):
                checks.discard(check_stopped)
                if not checks:
                    del self._stop_checks[conversation]

    def flush_stopped_turns(self, conversation: str) -> None:
        """Submit the writes of all stopped turns, so that later operations are ordered after them."""
        with self._lock:
            checks = list(self._stop_checks.get(conversation, ()))
        for check_stopped in checks:
            check_stopped()

    def submit[T](self, conversation: str, operation: Callable[[], T], *, allow_inline: bool) -> Future[T]:
        entry = _Entry(operation, Future())
        try:
            with self._lock:
                queue = self._queues.setdefault(conversation, deque())
                queue.append(entry)
                is_first = len(queue) == 1
            if is_first and allow_inline:
                self._run_next(conversation)
            elif is_first:
                thread_pool.run(partial(self._run_next, conversation))
        except BaseException:  # A Ctrl-C at any point must not leave the conversation blocked.
            self._advance_queue(conversation, entry if entry.thread_id == get_ident() else None)
            raise
        return entry.future

    def _run_next(self, conversation: str) -> None:
        """Run the first operation, unless it has started."""
        with self._lock:
            queue = self._queues.get(conversation)
            if not queue or (entry := queue[0]).thread_id is not None:
                return
            entry.thread_id = get_ident()
        future = entry.future
        try:
            future.set_running_or_notify_cancel()
            complete_future = partial(future.set_result, entry.operation())
        except BaseException as error:
            complete_future = partial(future.set_exception, _to_store_error(error))
        # Dequeue first: the future's callbacks may block on another operation of this conversation.
        self._advance_queue(conversation, entry)
        complete_future()

    def _advance_queue(self, conversation: str, finished_entry: _Entry | None) -> None:
        """Remove `finished_entry`, and schedule the next operation. A repeated call has no effect."""
        with self._lock:
            queue = self._queues.get(conversation)
            if queue and queue[0] is finished_entry:
                queue.popleft()
            if queue:
                thread_pool.run(partial(self._run_next, conversation))
            else:
                self._queues.pop(conversation, None)


def _to_store_error(error: BaseException) -> BaseException:
    if isinstance(error, ChatError) or not isinstance(error, Exception):
        return error
    store_error = StoreError(f"The conversation store failed: {type(error).__name__}: {error}")
    store_error.__cause__ = error
    return store_error


running_turn_ids: set[str] = set()
"""New turns that this process has written ahead. Other turns and edits of the last turn skip them."""
register_fork_hooks(after_in_child=running_turn_ids.clear)
conversation_queue = _ConversationQueue()
register_fork_hooks(after_in_child=conversation_queue.reset)


def run_in_order[T](conversation_id: ConversationId, operation: Callable[[str], T]) -> T:
    """Run `operation` after the pending operations of the conversation, and return its result."""
    conversation = validate_conversation_id(conversation_id)
    conversation_queue.flush_stopped_turns(conversation)
    future = conversation_queue.submit(conversation, partial(operation, conversation), allow_inline=True)
    return future.result()
