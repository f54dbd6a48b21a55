"""Immutable values and errors."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if not TYPE_CHECKING:
    __getattr__, __dir__ = export_lazily(__name__, {})
