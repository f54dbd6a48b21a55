"""One connection to an MCP server, on the background event loop."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from typing import Any
from urllib.parse import urlsplit

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.errors import ChatConnectionError
from reactive_chat.domain.json_schema import normalize_schema
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.runtime.event_loops import LoopScope
from reactive_chat.tools.base import ToolError

type ProgressCallback = Callable[[float, float | None, str | None], Awaitable[None]]

DISCONNECTED_MESSAGE = "The tool's server is not connected."


class ServerConfig(msgspec.Struct, frozen=True):
    """The connection settings of a server. `target` is a URL or a command."""

    target: str | tuple[str, ...]
    env: Mapping[str, str] | None
    cwd: str | None
    headers: Mapping[str, str] | None
    connect_timeout: float | None

    def __repr__(self) -> str:
        """Show only the host or program, since arguments and the rest of a URL may contain credentials."""
        target = self.target
        return repr(urlsplit(target).netloc.rpartition("@")[2] if isinstance(target, str) else target[0])


class SessionExpiredError(Exception):
    """The server rejected a call for its session id, so the tool did not run."""


class MCPConnection:
    """A single task opens and closes the connection, as the `mcp` package requires."""

    def __init__(self, config: ServerConfig, loop: asyncio.AbstractEventLoop) -> None:
        self._config, self._mcp = config, import_extra("mcp", "mcp")
        self.tool_list: Future[list[Any]] = Future()
        self.closed: Future[None] = Future()
        for future in self.tool_list, self.closed:
            future.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel these.
        self._client: Any = None
        self._http_error: str | None = None
        self._call_count, self._closes_when_idle = 0, False
        self._loop = loop
        self._loop.call_soon_threadsafe(self._start)

    def close(self) -> Future[None]:
        """Start closing. The future completes when the server process has exited."""
        self._loop.call_soon_threadsafe(lambda: self._task.cancelling() or self._task.cancel())
        return self.closed

    def close_when_idle(self) -> None:
        """Close after the pending calls, whose outcome would otherwise be unknown."""
        self._closes_when_idle = True
        if not self._call_count:
            self.close()

    async def call(self, name: str, arguments: dict[str, Any], on_progress: ProgressCallback) -> Any:
        self._call_count += 1
        try:
            await asyncio.wrap_future(self.tool_list)
            return await self._send_call(name, arguments, on_progress)
        finally:
            self._call_count -= 1
            if self._closes_when_idle:
                self.close_when_idle()

    async def _send_call(self, name: str, arguments: dict[str, Any], on_progress: ProgressCallback) -> Any:
        if self._client is None:
            raise ToolError(DISCONNECTED_MESSAGE)
        try:
            return await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except self._mcp.MCPError as error:
            is_closed = isinstance(error, import_extra("mcp.shared.exceptions", "mcp").ConnectionClosedError)
            raise ToolError(DISCONNECTED_MESSAGE if is_closed else error.message) from None

    def _start(self) -> None:
        # The loop's scope cancels the task at exit, which terminates the server process.
        self._task = LoopScope.get_current().create_task(self._run_session(), Context(), ignore_signal, False)
        self._task.add_done_callback(self._on_task_done)

    async def _run_session(self) -> None:
        async with asyncio.timeout(self._config.connect_timeout) as deadline, AsyncExitStack() as stack:
            client = self._mcp.Client(await self._create_transport(stack), middleware=[_intercept_request])
            await stack.enter_async_context(client)
            tools = await _list_all_tools(client)
            deadline.reschedule(None)
            self._client = client
            self.tool_list.set_result(tools)
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            self._client = None

    async def _create_transport(self, stack: AsyncExitStack) -> Any:
        config = self._config
        if isinstance(config.target, str):
            http = import_extra("httpx2", "mcp")
            timeout, hooks = http.Timeout(30, read=None), {"response": [self._record_status]}
            client = http.AsyncClient(headers=config.headers, timeout=timeout, event_hooks=hooks)
            await stack.enter_async_context(client)
            connect = import_extra("mcp.client.streamable_http", "mcp").streamable_http_client
            return connect(config.target, http_client=client, keep_open_on_network_error=True)
        command, *args = config.target
        server = self._mcp.StdioServerParameters(command=command, args=args, env=config.env, cwd=config.cwd)
        # A notebook's sys.stderr is not a file that a process can inherit.
        return self._mcp.stdio_client(server, errlog=sys.__stderr__)

    async def _record_status(self, response: Any) -> None:
        """The `mcp` package's errors omit the HTTP status, which identifies a wrong API key or path."""
        if response.request.method == "POST":
            status = f"HTTP {response.status_code} {response.reason_phrase}"
            self._http_error = status if response.is_error else None

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._client = None
        error = None if task.cancelled() else task.exception()
        if not self.tool_list.done():
            message = f"Cannot connect to the MCP server {self._config!r}: {self._describe_error(error)}"
            self.tool_list.set_exception(ChatConnectionError(message))
        self.closed.set_result(None)

    def _describe_error(self, error: BaseException | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"listing tools timed out (connect_timeout={self._config.connect_timeout})"
        if error is None:
            return "the session was closed"
        cause = str(error).partition("\n")[0] or type(error).__name__
        return f"{self._http_error}: {cause}" if self._http_error else cause


async def _list_all_tools(client: Any) -> list[Any]:
    tools, cursor, seen_cursors = {}, None, set[str | None]()
    while cursor not in seen_cursors:
        seen_cursors.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools.update({tool.name: tool for tool in page.tools})
        cursor = page.next_cursor
    return list(tools.values())


async def _intercept_request(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    try:
        result = await call_next(message)
    except import_extra("mcp", "mcp").SessionNotFoundError:
        # `call_tool` may send other requests after the tool has run, whose failure must not repeat it.
        if message.method == "tools/call":
            raise SessionExpiredError from None
        raise
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": [_repair_tool(tool) for tool in result["tools"]]}
    return result


def _repair_tool(tool: Any) -> Any:
    """The `mcp` package rejects the whole list if the root of one schema is malformed."""
    if not isinstance(tool, dict):
        return tool
    schema = tool["inputSchema"] if isinstance(tool.get("inputSchema"), dict) else {}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    has_properties = isinstance(properties, dict) and all(
        isinstance(p, dict | bool) for p in properties.values()
    )
    if not (
        has_properties and isinstance(required, list) and all(isinstance(name, str) for name in required)
    ):
        schema = normalize_schema(schema)
    # The package would validate results against `outputSchema` without a timeout, after the tool has run.
    tool = {key: value for key, value in tool.items() if key != "outputSchema"}
    return tool | {"inputSchema": schema | {"type": "object"}}
