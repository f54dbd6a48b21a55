"""A thread that exists only while it has work."""

import logging
from collections.abc import Callable, Sized
from threading import Event, Lock, Thread
from time import sleep

from reactive_chat.flux.runtime.event_loops import defer_wakeup

_RETRY_SECONDS = 0.05


class Worker:
    """Repeats `step` while `clients` is not empty, also after an exception.

    It does not use the thread pool, which blocking tools can exhaust.
    """

    def __init__(self, name: str, step: Callable[[], None], clients: Sized) -> None:
        self._name, self._step, self._clients = name, step, clients
        self._lock, self._wakeup = Lock(), Event()
        self._is_running = False

    def start(self) -> None:
        """Call it after adding a client."""
        with self._lock:
            if not self._is_running:
                Thread(target=self._run, name=f"reactive_chat-run-{self._name}", daemon=True).start()
                self._is_running = True

    def wake(self) -> None:
        if not self._wakeup.is_set():
            defer_wakeup(self._wakeup.set)

    def wait(self, timeout: float) -> None:
        """Block until `wake` is called, unless it has been since the previous `wait`."""
        self._wakeup.wait(timeout)
        self._wakeup.clear()

    def _run(self) -> None:
        is_failing = False
        while True:
            with self._lock:
                if not self._clients:
                    self._is_running = False
                    return
            try:
                self._step()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logging.getLogger("reactive_chat").warning("The run %s retries: %r", self._name, error)
                is_failing = True
                sleep(_RETRY_SECONDS)
                self._wakeup.set()
