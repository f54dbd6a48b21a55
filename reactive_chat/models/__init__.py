"""`ChatModel`, the registry, the HTTP model and the embedded model."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.models.http import HttpModel
    from reactive_chat.models.local.model import LocalModel
else:
    __getattr__, __dir__ = export_lazily(__name__, {"http": ["HttpModel"], "local.model": ["LocalModel"]})

__all__ = ["HttpModel", "LocalModel"]
