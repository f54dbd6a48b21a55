"""Many items through one function, at a bounded concurrency."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.batches.api import Batch, batch
    from reactive_chat.batches.estimate import BatchEstimate
    from reactive_chat.batches.results import BatchResult
else:
    __getattr__, __dir__ = export_lazily(
        __name__, {"api": ["Batch", "batch"], "estimate": ["BatchEstimate"], "results": ["BatchResult"]}
    )

__all__ = ["Batch", "BatchEstimate", "BatchResult", "batch"]
