"""Advisors wrap a request, and serve `stream()` and `call()` alike."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily
from reactive_chat.domain.errors import BudgetExceededError

if TYPE_CHECKING:
    from reactive_chat.advisors._budget.advisor import Budget, budget
    from reactive_chat.advisors._budget.units import Spend
    from reactive_chat.advisors._memory.advisor import Memory, memory
    from reactive_chat.advisors._observability.log import log
    from reactive_chat.advisors._observability.meter import MeterRecord, meter
    from reactive_chat.advisors._observability.telemetry import telemetry
    from reactive_chat.advisors.chain import Advisor, Next, attach
    from reactive_chat.advisors.request import ChatRequest
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "_budget.advisor": ["Budget", "budget"],
            "_budget.units": ["Spend"],
            "_memory.advisor": ["Memory", "memory"],
            "_observability.log": ["log"],
            "_observability.meter": ["MeterRecord", "meter"],
            "_observability.telemetry": ["telemetry"],
            "chain": ["Advisor", "Next", "attach"],
            "request": ["ChatRequest"],
        },
    )

__all__ = [
    "Advisor",
    "Budget",
    "BudgetExceededError",
    "ChatRequest",
    "Memory",
    "MeterRecord",
    "Next",
    "Spend",
    "attach",
    "budget",
    "log",
    "memory",
    "meter",
    "telemetry",
]
