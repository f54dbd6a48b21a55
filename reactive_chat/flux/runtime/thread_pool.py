"""A thread pool that grows only while its tasks are blocked."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

from reactive_chat._internal.compat.gevent_patches import adapt_to_gevent, register_patch_hook
from reactive_chat._internal.fork import register_fork_hooks

MAX_WORKERS = 256
_STALL_SECONDS = 0.002
_MONITOR_PAUSE_SECONDS = 0.01
_IDLE_SECONDS = 10.0


# asyncio requires this base class, but its threads are not used: they are joined at exit and reject
# work from then on, which breaks the DNS lookups of pending requests.
class ElasticThreadPool(ThreadPoolExecutor):
    def __init__(self) -> None:
        self._reset()
        register_fork_hooks(after_in_child=self._reset)
        register_patch_hook(self._reset)

    def _reset(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = Lock()
        self._backlog = Event()
        self._worker_count = 0
        # One entry for each task that waits or runs. A list, since its changes are atomic.
        self._unfinished: list[None] = []
        self._started_count = 0

    def _start_threads(self) -> None:
        adapt_to_gevent()
        with self._lock:
            if not self._worker_count:
                self._add_worker()
                Thread(target=self._monitor_backlog, name="reactive_chat-pool", daemon=True).start()

    def run(self, task: Callable[[], object]) -> None:
        if not self._worker_count:
            self._start_threads()
        self._unfinished.append(None)
        self._tasks.put(task)
        if len(self._unfinished) > self._worker_count and not self._backlog.is_set():
            self._backlog.set()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run_task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self.run(run_task)
        return future

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """The pool lasts as long as the process."""

    def _add_worker(self) -> None:
        Thread(target=self._run_worker, name="reactive_chat-worker", daemon=True).start()
        self._worker_count += 1

    def _run_worker(self) -> None:
        tasks, unfinished = self._tasks, self._unfinished
        while True:
            try:
                task = tasks.get(timeout=_IDLE_SECONDS)
            except Empty:
                if tasks is not self._tasks:  # The pool was reset.
                    return
                with self._lock:
                    if self._worker_count > 1:
                        self._worker_count -= 1
                        self._backlog.set()
                        return
                continue
            self._started_count += 1
            task()
            del task
            unfinished.pop()

    def _monitor_backlog(self) -> None:
        while self._backlog.wait():
            self._backlog.clear()
            worker_count = self._worker_count
            while not self._tasks.empty():
                self._grow_if_stalled()
            if self._worker_count == worker_count:  # The workers keep up, and each check competes with them.
                time.sleep(_MONITOR_PAUSE_SECONDS)

    def _grow_if_stalled(self) -> None:
        """Add a worker if a task waits for all of `_STALL_SECONDS`, unless the workers are CPU-bound."""
        started, cpu, wall = self._started_count, time.process_time(), time.monotonic()
        waiting_count = self._tasks.qsize()
        time.sleep(_STALL_SECONDS)
        if self._started_count >= started + waiting_count:
            return
        is_cpu_idle = time.process_time() - cpu < (time.monotonic() - wall) / 4
        is_stalled = is_cpu_idle or started == self._started_count
        with self._lock, suppress(RuntimeError):  # Threads cannot start late in the exit.
            if is_stalled and self._worker_count < min(len(self._unfinished), MAX_WORKERS):
                self._add_worker()


thread_pool = ElasticThreadPool()
