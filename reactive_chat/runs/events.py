"""What a subscriber of a run receives."""

from collections.abc import Callable

from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.value import Value
from reactive_chat.flux.context import ContextKey

ON_LOCAL_RUN = ContextKey[Callable[[], None] | None]("on_local_run", None)
"""`attach` calls it on subscription, if this process produces the run."""


class RunEvent(Value, frozen=True):
    """One chunk of a run, with its position in the run's log.

    Attributes:
        cursor: The position, counted from 1. `attach(run_id, after=cursor)` continues with the next event.
        chunk: The chunk.
    """

    cursor: int
    chunk: ChatResponse
