"""What the streams that a tool starts inherit from the run that called it."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reactivex.disposable import CompositeDisposable

from reactive_chat.domain.meter import Meter
from reactive_chat.execution.inherited_meters import inherit_meters
from reactive_chat.flux.context import CANCELLATION_SCOPE, ambient_context


@contextmanager
def enter_sub_agent_scope(meters: Sequence[Meter]) -> Iterator[None]:
    """Streams that the body starts, also in threads, get `meters`, and end if the body is cancelled."""
    context, scope = inherit_meters(ambient_context.get(), meters), CompositeDisposable()
    with ambient_context.set(context.put(CANCELLATION_SCOPE, scope)):
        try:
            yield
        except asyncio.CancelledError:
            scope.dispose()
            raise
