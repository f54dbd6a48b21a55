"""The tools of an MCP server."""

import asyncio
import os
import re
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn
from zlib import crc32

import msgspec

from reactive_chat._internal.ids import generate_id
from reactive_chat._internal.validation import check_timeout
from reactive_chat.domain.errors import ConfigurationError, build_unknown_name_error
from reactive_chat.domain.media import Media, decode_base64
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.tool_events import ToolProgress
from reactive_chat.tools.base import Tool, ToolError
from reactive_chat.tools.channel import ToolChannel
from reactive_chat.tools.mcp_connection import ServerConfig
from reactive_chat.tools.mcp_session import MCPSession, get_session
from reactive_chat.tools.output import ToolOutput

_MAX_NAME_LENGTH = 64
_IMAGE_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp"}


class MCPTools:
    """A context manager that connects to an MCP server and returns its tools.

    Use `with` or `async with`. Entering raises `ChatConnectionError` if the connection fails, and
    `ConfigurationError` if `only` or `needs_approval` names a tool that the server does not have.

    Args:
        server: An http(s) URL, or a command as a list of the program and its arguments.
        env: Environment variables for the command.
        cwd: The working directory of the command.
        headers: HTTP headers for the URL.
        only: The names of the tools to expose, as the server lists them. None exposes all.
        prefix: A prefix for each tool name that the model sees.
        needs_approval: True, or the names of the tools that need approval, as the server lists them.
        timeout: The time limit of each tool call in seconds, or None for no limit.
        connect_timeout: The time limit in seconds for connecting and listing the tools.

    Raises:
        ConfigurationError: An argument is invalid, or does not apply to this kind of `server`.

    Example:
        with MCPTools(["python", "server.py"]) as tools:
            ChatClient(model, tools=tools).prompt("What is 2 + 3?").call()
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        needs_approval: bool | Collection[str] = False,
        timeout: float | None = None,
        connect_timeout: float | None = 60,
    ) -> None:
        target: str | tuple[str, ...]
        if isinstance(server, str) and server.lower().startswith(("http://", "https://")):
            target, invalid_option = server, env or cwd
        elif isinstance(server, list | tuple) and server:
            target, invalid_option = tuple(map(os.fspath, server)), headers
        else:
            raise ConfigurationError("'server' must be an http(s) URL, or a non-empty list of arguments")
        if invalid_option:
            raise ConfigurationError("'env' and 'cwd' require a command, and 'headers' requires a URL")
        if isinstance(only, str) or isinstance(needs_approval, str):
            raise ConfigurationError("'only' and 'needs_approval' must be collections of names, got str")
        check_timeout("timeout", timeout)
        check_timeout("connect_timeout", connect_timeout)
        self._config = ServerConfig(target, env, os.fspath(cwd) if cwd else None, headers, connect_timeout)
        self._only, self._prefix, self._needs_approval, self._timeout = only, prefix, needs_approval, timeout
        self._key: str | None = None

    def __repr__(self) -> str:
        return f"MCPTools({self._config!r})"

    def __iter__(self) -> NoReturn:
        raise ConfigurationError("MCPTools is not iterable. Use 'with MCPTools(...) as tools'")

    def __enter__(self) -> tuple[Tool, ...]:
        key, session = self._open_session()
        try:
            return self._build_tools(key, session.tool_list.result())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._close_session().result()

    async def __aenter__(self) -> tuple[Tool, ...]:
        key, session = self._open_session()
        try:
            return self._build_tools(key, await asyncio.wrap_future(session.tool_list))
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self._close_session())

    def _open_session(self) -> tuple[str, MCPSession]:
        if self._key:
            raise ConfigurationError(f"{self!r} is already open. Reuse its tools, or create a new instance")
        key = generate_id("mcp")
        session, self._key = get_session(key, self._config), key
        return key, session

    def _close_session(self) -> Future[None]:
        assert self._key
        session, self._key = get_session(self._key, self._config), None
        return session.close()

    def _build_tools(self, key: str, tool_list: list[Any]) -> tuple[Tool, ...]:
        names = _sanitize_names([entry.name for entry in tool_list], self._prefix)
        approval_names = names if self._needs_approval is True else self._needs_approval or ()
        for name in (*approval_names, *(self._only or ())):
            if name not in names:
                raise build_unknown_name_error("MCP tool", name, names)
        tools = []
        for entry in tool_list:
            if self._only is None or entry.name in self._only:
                schema = {"properties": {}, **entry.input_schema}
                spec = ToolSpec(names[entry.name], entry.description or entry.title or "", schema)
                tool = _MCPTool(key, self._config, entry.name, spec)
                tool.timeout, tool.needs_approval = self._timeout, entry.name in approval_names
                tools.append(tool)
        return tuple(tools)


class _MCPTool(Tool):
    validates_arguments = True

    def __init__(self, key: str, config: ServerConfig, name: str, spec: ToolSpec) -> None:
        self._key, self._config, self._name, self.spec = key, config, name, spec

    def __repr__(self) -> str:
        return f"<tool {self.spec.name!r} of the MCP server {self._config!r}>"

    async def run(self, arguments: str, context: Mapping[str, Any]) -> ToolOutput:
        return await self._run_with_channel(arguments, context, None)

    async def _run_with_channel(
        self, arguments: str, context: Mapping[str, Any], channel: ToolChannel | None
    ) -> ToolOutput:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            if channel:
                channel.emit_item(ToolProgress({"progress": progress, "total": total, "message": message}))

        session = get_session(self._key, self._config)
        result = await session.call(self._name, self.parse_arguments(arguments), on_progress)
        parts = [_convert_content(block) for block in result.content]
        texts = [part for part in parts if isinstance(part, str)]
        if result.structured_content is not None and not _duplicates_text(texts, result.structured_content):
            texts.append(msgspec.json.encode(result.structured_content).decode())
            parts.append(texts[-1])
        if result.is_error:
            raise ToolError("\n".join(texts) or "The tool failed.")
        return "\n".join(texts) if len(texts) == len(parts) else parts


def _sanitize_names(names: list[str], prefix: str) -> dict[str, str]:
    """Map each server tool name to a unique name that all providers accept. Valid names are unchanged."""
    sanitized = {name: re.sub(r"^(?![A-Za-z_])|[^\w-]", "_", prefix + name, flags=re.ASCII) for name in names}
    used_names = {sanitized[name] for name in names if sanitized[name] == prefix + name}
    for name in sorted(names):
        is_collision = sanitized[name] != prefix + name and sanitized[name] in used_names
        if is_collision or len(sanitized[name]) > _MAX_NAME_LENGTH:
            sanitized[name] = f"{sanitized[name][: _MAX_NAME_LENGTH - 9]}_{crc32(name.encode()):08x}"
        used_names.add(sanitized[name])
    return sanitized


def _convert_content(block: Any) -> str | Media:
    item = block.resource if block.type == "resource" else block
    if hasattr(item, "text"):
        return str(item.text)
    if block.type == "resource_link":
        return f"{item.name}: {item.uri}"
    if item.mime_type in _IMAGE_TYPES:
        return Media(item.mime_type, decode_base64(item.blob if block.type == "resource" else item.data))
    # A provider that does not support this media type would reject the entire request.
    return f"[Content of type {item.mime_type or 'unknown'} is left out.]"


def _duplicates_text(texts: list[str], structured: Any) -> bool:
    """Servers usually send a value both as text and as structured content, possibly under "result"."""
    values: list[Any] = []
    for text in texts:
        values.append(text)
        with suppress(msgspec.DecodeError):
            values[-1] = msgspec.json.decode(text)
    candidates = [*values, *texts, values, texts] if texts else []
    return any(structured in (candidate, {"result": candidate}) for candidate in candidates)
