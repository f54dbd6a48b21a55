"""Undocumented parts of uvicorn. `tests/web/test_shutdown.py` checks each assumption, on real processes.

After a graceful shutdown, uvicorn raises its signal again with the default handler. That ends the process
before `asyncio.run` or `atexit` can wait for anything, and ASGI gives a library no hook. The class is
patched, since no reference leads from a request to the running instance.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

_is_installed = False


class ServerState:
    """A server whose shutdown has begun."""

    def __init__(self, server: Any) -> None:
        self._server = server
        timeout, lame_duck = (
            server.config.timeout_graceful_shutdown,
            getattr(server.config, "timeout_lame_duck", 0),
        )
        self.timeout: float | None = None if timeout is None else timeout + lame_duck
        """The seconds until it cancels its requests, or None if it never does."""
        self.ends_process = bool(getattr(server, "_captured_signals", True))
        self.has_ended_requests = False

    @property
    def is_forced(self) -> bool:
        return bool(self._server.force_exit)


def install_shutdown_hook(start_hook: Callable[[ServerState], Any]) -> bool:
    """Return whether uvicorn is in use. The lifespan's shutdown waits for `start_hook`'s task."""
    global _is_installed
    if _is_installed or not (server_class := getattr(sys.modules.get("uvicorn.server"), "Server", None)):
        return _is_installed
    _is_installed, shut_down = True, server_class.shutdown

    @wraps(shut_down)
    async def shut_down_with_hook(server: Any, *args: Any, **kwargs: Any) -> None:
        state, shut_down_lifespan = ServerState(server), server.lifespan.shutdown
        hook = start_hook(state)

        async def shut_down_lifespan_after_hook() -> None:
            state.has_ended_requests = True
            await hook
            await shut_down_lifespan()

        server.lifespan.shutdown = shut_down_lifespan_after_hook
        try:
            await shut_down(server, *args, **kwargs)
        finally:
            hook.cancel()

    server_class.shutdown = shut_down_with_hook
    return True
