"""The main module of a worker process, which serves one model until its standard input closes."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from select import select
from threading import Lock, Thread
from typing import Any

from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.models.local.engine import Engine


@contextmanager
def _exit_on_input_close() -> Iterator[None]:
    """Loading holds the GIL, so no thread can detect the parent's exit. On Linux, SIGIO ends the process."""
    if sys.platform == "linux":
        from fcntl import F_SETFL, F_SETOWN, fcntl

        fcntl(0, F_SETOWN, os.getpid())
        fcntl(0, F_SETFL, os.O_ASYNC)
        if select([0], [], [], 0)[0]:  # No request precedes loading, so this is the end of the input.
            os._exit(0)
        yield
        fcntl(0, F_SETFL, 0)
    else:
        yield


def serve_model(directory: str) -> None:
    output, output_lock = os.dup(1), Lock()
    os.dup2(2, 1)  # What the engine prints must not be parsed as an event.
    active_ids: set[int] = set()

    def send_event(id: int | None, event: dict[str, Any]) -> None:
        with output_lock, open(output, "w", closefd=False) as file:
            print(json.dumps([id, event]), file=file)

    def send_error(id: int | None, error: ChatError) -> None:
        send_event(id, {"error": type(error).__name__, "message": " ".join(error.message.split())})

    def run_request(id: int, request: dict[str, Any]) -> None:
        try:
            for event in engine.generate(request):
                if id not in active_ids:
                    break  # Dropping the engine's stream stops generation.
                send_event(id, event)
        except ChatError as error:
            send_error(id, error)
        except BaseException as error:  # After a panic the engine's state is unknown, so it is restarted.
            print(repr(error), file=sys.stderr, flush=True)
            os._exit(1)

    try:
        with _exit_on_input_close():
            engine = Engine(directory)
    except BaseException as error:  # A panic is not an `Exception`.
        return send_error(None, ConfigurationError(f"Cannot load the model {directory!r}: {error}"))
    send_event(None, {"supports_tools": engine.template.supports_tools})
    for id, request in map(json.loads, sys.stdin):
        if request:
            active_ids.add(id)
            Thread(target=run_request, args=(id, request), daemon=True).start()
        else:
            active_ids.discard(id)
    os._exit(0)


if __name__ == "__main__":
    serve_model(sys.argv[1])
