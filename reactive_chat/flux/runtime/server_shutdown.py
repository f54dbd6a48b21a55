"""Makes a web server's graceful shutdown wait for running answers, and for what must finish after them."""

import asyncio
from collections.abc import Callable
from time import monotonic

from reactive_chat._internal.compat.uvicorn_server import ServerState, install_shutdown_hook
from reactive_chat._internal.fork import register_fork_hooks
from reactive_chat.flux.runtime.event_loops import get_running_loop

# For a server without a timeout. Kubernetes and gunicorn kill a process after 30 seconds.
DEFAULT_GRACE_SECONDS = 25.0
# Answers stop this much before the server cancels their requests, so that clients still get an error event.
_MARGIN_SECONDS = 0.2
_STOP_SECONDS = 2.0
_POLL_SECONDS = 0.02

# For each piece of work: the loop that started it, and a function that stops it, or None if it must finish.
_work: dict[object, tuple[asyncio.AbstractEventLoop | None, Callable[[], object] | None]] = {}
register_fork_hooks(after_in_child=_work.clear)


def delay_server_shutdown(
    release: Callable[[], None], stop: Callable[[], object] | None = None
) -> Callable[[], None]:
    """Register work, and return `release` extended to unregister it.

    After the grace period, `stop` is called. Work without `stop` is waited for, however long it takes.
    """
    if not install_shutdown_hook(_start_waiting):
        return release

    def release_work() -> None:
        release()
        _work.pop(token, None)

    _work[token := object()] = get_running_loop(), stop
    return release_work


def _start_waiting(server: ServerState) -> asyncio.Task[None]:
    return asyncio.create_task(_wait_for_work(server))


async def _wait_for_work(server: ServerState) -> None:
    loop, idle_count = asyncio.get_running_loop(), 0
    deadline = monotonic() + (
        DEFAULT_GRACE_SECONDS if server.timeout is None else server.timeout - _MARGIN_SECONDS
    )
    # Work that ends may hand over to more on another thread, so it must be absent twice in a row.
    while idle_count < 2 and not server.is_forced:
        await asyncio.sleep(_POLL_SECONDS)
        # If the process goes on, the work of other loops and threads is not this server's.
        stops = [stop for owner, stop in _work.copy().values() if server.ends_process or owner is loop]
        if monotonic() > deadline:
            for stop in filter(None, stops):
                stop()
        # A stream that nobody reads any more never acts on its stop.
        has_work = bool(stops) if monotonic() < deadline + _STOP_SECONDS else None in stops
        idle_count = idle_count + 1 if server.has_ended_requests and not has_work else 0
