"""The client of a worker process. Requests and events are JSON lines, multiplexed by request id.

The engine is native code that prints, panics, holds the GIL and does not survive `fork`. In a separate
process none of that affects the application.
"""

import asyncio
import atexit
import json
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from tempfile import TemporaryFile
from threading import Lock, Thread
from typing import Any

from reactive_chat._internal.compat.gevent_patches import register_patch_hook
from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.domain import errors
from reactive_chat.flux.runtime.event_loops import call_on_loop
from reactive_chat.flux.runtime.shutdown import pending_work

type Event = dict[str, Any]


class WorkerProcess:
    def __init__(self, directory: str) -> None:
        self.loaded: Future[Event] = Future()
        self.is_alive = True
        self._listeners: dict[int, Callable[[Event], object]] = {}
        self._ids, self._lock = count(), Lock()
        self._log = TemporaryFile()  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "reactive_chat.models.local.worker", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_LOG": "off"},
            start_new_session=True,  # Ctrl-C cancels a request, and must not unload the model.
        )
        Thread(target=self._read_events, name="reactive_chat-local", daemon=True).start()

    @contextmanager
    def send_request(self, request: Event) -> Iterator[Callable[[], Awaitable[Event]]]:
        """Yield a function that returns the next event. Leaving the block cancels the request."""
        id, loop, events = next(self._ids), asyncio.get_running_loop(), asyncio.Queue[Event]()

        async def receive_event() -> Event:
            return check_event(await events.get())

        self._listeners[id] = lambda event: call_on_loop(loop, lambda: events.put_nowait(event))
        try:
            if not self.is_alive:
                raise errors.ServerError("The engine of the local model exited")
            self._write_line([id, request])
            yield receive_event
        finally:
            del self._listeners[id]
            self._write_line([id, None])

    def _write_line(self, value: object) -> None:
        line = json.dumps(value).encode() + b"\n"
        with self._lock, suppress(OSError, ValueError):  # `_read_events` reports the exit.
            self.process.stdin.write(line)
            self.process.stdin.flush()

    def _read_events(self) -> None:
        for line in self.process.stdout:
            if not line.endswith(b"\n"):
                break
            id, event = json.loads(line)
            if id is None:
                self.is_alive = "error" not in event
                self.loaded.set_result(event)
            elif listener := self._listeners.get(id):
                listener(event)
        self.is_alive = False
        with suppress(OSError), self._log, self.process:
            self._log.seek(0)
            output = " ".join(self._log.read().decode(errors="replace").split())[-500:]
        message = f"The engine of the local model exited with status {self.process.wait()}. {output}".strip()
        event = {"error": "ServerError", "message": message}
        if not self.loaded.done():
            self.loaded.set_result(event)
        for listener in self._listeners.copy().values():
            listener(event)


def check_event(event: Event) -> Event:
    """Return `event`, or raise the `ChatError` that it describes."""
    if "error" in event:
        raise getattr(errors, event["error"])(event["message"], retryable=False)
    return event


_workers: dict[str, WorkerProcess] = {}
_workers_lock = Lock()


async def get_worker(directory: str) -> WorkerProcess:
    """Return the process that has loaded the model in `directory`. Start one if there is none."""
    with _workers_lock:
        if not ((worker := _workers.get(directory)) and worker.is_alive):
            worker = _workers[directory] = WorkerProcess(directory)
    if not worker.loaded.done():
        await asyncio.shield(asyncio.wrap_future(worker.loaded))
    check_event(worker.loaded.result())
    return worker


def _detach_workers() -> None:
    """A worker exits when its input closes, so a forked child must not hold the pipe open."""
    global _workers_lock
    _workers_lock = Lock()
    while _workers:
        with suppress(ValueError), open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), _workers.popitem()[1].process.stdin.fileno(), inheritable=False)


@atexit.register
def _kill_workers() -> None:
    """A worker that is loading does not read its input. Pending streams still need their workers."""
    for worker in () if pending_work else _workers.copy().values():
        worker.process.kill()


register_fork_hooks(after_in_child=_detach_workers)
register_patch_hook(_detach_workers)
