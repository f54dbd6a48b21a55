"""An MCP server. It uses stdio, or streamable HTTP if its argument is a listening socket's descriptor."""

import asyncio
import os
import socket
import sys
import time
from pathlib import Path

import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

INVALID_NAMES = ["files.read", "files/read", "files_read", "9 lives", "天气", "x" * 70, "x" * 71]
NAMES = ["add", "pid", "picture", "data", "twice", "refuse", "reject", "slow", "die", "key", *INVALID_NAMES]


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    page = [
        types.Tool(name=name, description=f"About {name}", input_schema={"type": "object"})
        for name in NAMES[start : start + 4]
    ]
    return types.ListToolsResult(tools=page, next_cursor=str(start + 4) if NAMES[start + 4 :] else None)


def build_result(text, *extra_content, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(text)), *extra_content], **fields)


async def call_tool(context, params):
    arguments = params.arguments
    match params.name:
        case "add":
            if arguments.get("progress"):
                await context.session.report_progress(1, 2, "half")
            return build_result(arguments["a"] + arguments["b"])
        case "pid":
            return build_result(os.getpid())
        case "picture":
            image = types.ImageContent(data="UE5H", mime_type="image/png")
            return build_result("A dot", image, types.AudioContent(data="UE5H", mime_type="audio/wav"))
        case "data":
            return build_result("One row", structured_content={"rows": [1]})
        case "twice":
            return build_result('{"rows": [1]}', structured_content={"rows": [1]})
        case "refuse":
            return build_result("No such city", is_error=True)
        case "reject":
            raise MCPError(types.INVALID_PARAMS, "city is required")
        case "slow":
            try:
                Path(arguments["mark"]).write_text("started")
                await asyncio.sleep(3600)
            finally:
                Path(arguments["mark"]).write_text("cancelled")
        case "die":
            os._exit(1)
        case "key":
            return build_result(context.request.headers["x-key"] if context.request else os.environ["KEY"])
    return build_result(params.name)


async def serve_stdio(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    if sys.argv[1:]:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        asyncio.run(serve_stdio(server))
        time.sleep(float(os.environ.get("LINGER", 0)))
