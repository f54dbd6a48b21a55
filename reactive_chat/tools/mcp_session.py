"""An MCP session that outlives its connections. It runs on the background loop, for any thread or loop."""

import asyncio
import os
from concurrent.futures import Future
from threading import Lock
from typing import Any

from reactive_chat.domain.errors import ChatConnectionError
from reactive_chat.flux.runtime.event_loops import get_background_loop
from reactive_chat.tools.base import ToolError
from reactive_chat.tools.mcp_connection import (
    DISCONNECTED_MESSAGE,
    MCPConnection,
    ProgressCallback,
    ServerConfig,
    SessionExpiredError,
)


class MCPSession:
    """Replaces its connection when the server no longer has that connection's session id."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self._loop = config, get_background_loop()
        self._connection = MCPConnection(config, self._loop)
        self._connections = [self._connection]
        self._needs_reopening = self._is_closed = False
        self.tool_list = self._connection.tool_list

    def close(self) -> Future[None]:
        """Start closing. The future completes when the server process has exited."""
        closed: Future[None] = Future()
        closed.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel the closing.
        closing = asyncio.run_coroutine_threadsafe(self._close(), self._loop)
        closing.add_done_callback(lambda _: closed.set_result(None))
        return closed

    async def call(self, name: str, arguments: dict[str, Any], on_progress: ProgressCallback) -> Any:
        await asyncio.wrap_future(self.tool_list)
        future = asyncio.run_coroutine_threadsafe(self._call(name, arguments, on_progress), self._loop)
        return await asyncio.wrap_future(future)

    async def _close(self) -> None:
        self._is_closed = True
        for closed in [connection.close() for connection in self._connections]:
            await asyncio.wrap_future(closed)

    async def _call(self, name: str, arguments: dict[str, Any], on_progress: ProgressCallback) -> Any:
        for _ in range(2):
            if self._needs_reopening and not self._is_closed:
                self._reopen_connection()
            connection = self._connection
            try:
                return await connection.call(name, arguments, on_progress)
            except (SessionExpiredError, ChatConnectionError) as error:
                # A concurrent call may have replaced the connection already.
                self._needs_reopening |= connection is self._connection
                if isinstance(error, ChatConnectionError):
                    break
        raise ToolError(DISCONNECTED_MESSAGE)

    def _reopen_connection(self) -> None:
        self._connection.close_when_idle()
        self._connection, self._needs_reopening = MCPConnection(self._config, self._loop), False
        self._connections = [
            *(item for item in self._connections if not item.closed.done()),
            self._connection,
        ]


_sessions: dict[tuple[int, str], MCPSession] = {}
_lock = Lock()


def get_session(key: str, config: ServerConfig) -> MCPSession:
    """Return the session that all copies of a tool share in this process, opening it on first use."""
    with _lock:
        cache_key = os.getpid(), key
        if cache_key not in _sessions:
            _sessions[cache_key] = MCPSession(config)
        return _sessions[cache_key]
