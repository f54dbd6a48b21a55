"""A dry run: models report their requests instead of sending them, and never answer."""

from collections.abc import Callable
from typing import Any

import msgspec

from reactive_chat.domain.errors import ShutdownError
from reactive_chat.domain.meter import Attempt
from reactive_chat.flux.context import EMPTY_CONTEXT, ContextKey, SubscriptionContext, ambient_context
from reactive_chat.flux.scheduler import SubscriptionScheduler


class RequestGroup(msgspec.Struct, frozen=True):
    """Unsent requests. If `is_exclusive`, only one is billed. Groups with one `cache_key` are sent once."""

    parts: list[Attempt | RequestGroup]
    is_exclusive: bool = False
    cache_key: object = None


class DryRunStoppedError(ShutdownError):
    """Raised where code waits for an answer or a tool's result."""

    def __init__(self, requests: RequestGroup | None = None) -> None:
        super().__init__("estimate() sends no request and runs no tool, so there is no result")
        self.requests = requests


type DryRun = Callable[[Attempt | RequestGroup, SubscriptionScheduler], None]
DRY_RUN = ContextKey[DryRun | None]("dry_run", None, is_inherited=True)
"""Receives each unsent request, and ends its subscription. Where it is set, nothing may be stored."""


def get_dry_run(context: SubscriptionContext = EMPTY_CONTEXT) -> DryRun | None:
    """Return the dry run of the subscription with `context`, or else that of the calling code."""
    return context.get(DRY_RUN) or ambient_context.get().get(DRY_RUN)


async def skip_tool(dry_run: DryRun, scheduler: SubscriptionScheduler) -> Any:
    dry_run(RequestGroup([]), scheduler)
    raise DryRunStoppedError
