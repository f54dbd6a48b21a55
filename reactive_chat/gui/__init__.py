"""Streams on a window's thread."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.gui.qt import on_qt
    from reactive_chat.gui.tk import on_tk
else:
    __getattr__, __dir__ = export_lazily(__name__, {"qt": ["on_qt"], "tk": ["on_tk"]})

__all__ = ["on_qt", "on_tk"]
