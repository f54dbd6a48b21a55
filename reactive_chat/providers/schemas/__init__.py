"""Adapts JSON schemas to what a provider accepts."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.providers.schemas.output import (
        adapt_output_schema,
        can_claude_enforce,
        to_claude_schema,
        to_gemini_schema,
        to_openai_format,
    )
    from reactive_chat.providers.schemas.tools import adapt_tools
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "output": [
                "adapt_output_schema",
                "can_claude_enforce",
                "to_claude_schema",
                "to_gemini_schema",
                "to_openai_format",
            ],
            "tools": ["adapt_tools"],
        },
    )

__all__ = [
    "adapt_output_schema",
    "adapt_tools",
    "can_claude_enforce",
    "to_claude_schema",
    "to_gemini_schema",
    "to_openai_format",
]
