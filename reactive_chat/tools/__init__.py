"""Tools, and the loop that runs them."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.tools.base import Tool, ToolContext, ToolError, keep_result
    from reactive_chat.tools.function import tool
    from reactive_chat.tools.mcp import MCPTools
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "base": ["Tool", "ToolContext", "ToolError", "keep_result"],
            "function": ["tool"],
            "mcp": ["MCPTools"],
        },
    )

__all__ = ["MCPTools", "Tool", "ToolContext", "ToolError", "keep_result", "tool"]
