"""Durable runs: streams that outlive their connections, and that any process can attach to."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily
from reactive_chat.domain.errors import (
    RunConflictError,
    RunEndedError,
    RunLeaseExpiredError,
    RunLogLimitError,
    RunNotFoundError,
    ShutdownError,
)
from reactive_chat.stores.run_log.records import RunInfo, RunStatus

if TYPE_CHECKING:
    from reactive_chat.runs.events import RunEvent
    from reactive_chat.runs.manager import RunManager
else:
    __getattr__, __dir__ = export_lazily(__name__, {"events": ["RunEvent"], "manager": ["RunManager"]})

__all__ = [
    "RunConflictError",
    "RunEndedError",
    "RunEvent",
    "RunInfo",
    "RunLeaseExpiredError",
    "RunLogLimitError",
    "RunManager",
    "RunNotFoundError",
    "RunStatus",
    "ShutdownError",
]
