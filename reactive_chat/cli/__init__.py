"""The `reactive-chat` command."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.cli.command import main
else:
    __getattr__, __dir__ = export_lazily(__name__, {"command": ["main"]})

__all__ = ["main"]
