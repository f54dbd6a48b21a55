"""A run's encoded events, between the source and the client's socket."""

import asyncio
from functools import partial
from typing import Any

from reactive_chat.flux import Flux
from reactive_chat.flux.bridges import END, IteratorBuffer
from reactive_chat.flux.flux import get_kind, map_scheduler
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.runtime.executors import LoopExecutor, ShutdownError
from reactive_chat.flux.runtime.server_shutdown import delay_server_shutdown
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import NO_ITEM
from reactive_chat.runs.events import ON_LOCAL_RUN, RunEvent
from reactive_chat.web.encoding import Encoder
from reactive_chat.web.event_ids import EventIds

_MAX_WRITE_LENGTH = 64 * 1024
_LAST_WRITE_SECONDS = 1.0


class EventBuffer:
    """Subscribes on the running loop. The source is paused while a write is in progress."""

    def __init__(self, flux: Flux[Any], encoder: Encoder, event_ids: EventIds | None) -> None:
        self.events: list[str] = []
        self.is_done = False
        self.has_output = False
        """Whether the client has events to read, or has read some on an earlier connection."""
        self.error: Exception | None = None
        self._encoder, self._event_ids, self._length = encoder, event_ids, 0
        self._is_logged, self._is_local = get_kind(flux) is StreamKind.LOGGED, False
        self._executor, self._task = LoopExecutor(asyncio.get_running_loop()), asyncio.current_task()
        self._cancellation: asyncio.TimerHandle | None = None
        self._items = IteratorBuffer(map_scheduler(flux, self._extend_context), self._executor)
        self._release = delay_server_shutdown(ignore_signal, partial(self._executor.call, self._stop))

    @property
    def needs_reconnect(self) -> bool:
        """True if this server's shutdown has ended the subscription, but the run's log remains."""
        return self._is_logged and bool(self._cancellation) and isinstance(self.error, ShutdownError)

    def stop_if_remote(self) -> None:
        """Any other worker can serve a run that this one does not produce, so it gets no grace period."""
        if self._is_logged and not self._is_local:
            self._stop()

    async def wait(self) -> None:
        """Wait until there are events, or the run has ended."""
        while not self._encode_available_items():
            await self._items.create_waiter()
        if self._length > _MAX_WRITE_LENGTH:
            await asyncio.sleep(0)  # A source that never waits must not starve the loop.

    def take_text(self) -> str:
        text, self._length = "".join(self.events), 0
        self.events.clear()
        return text

    def label_end(self, text: str) -> str:
        return self._event_ids.label_end(text) if self._event_ids else text

    def close(self) -> None:
        self._items.dispose()
        self._release()
        if self._cancellation:
            self._cancellation.cancel()

    def _extend_context(self, scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
        scheduler = scheduler.with_value(ON_LOCAL_RUN, partial(setattr, self, "_is_local", True))
        return self._encoder.final_output.register(scheduler)

    def _encode(self, item: Any) -> str:
        cursor, item = (item.cursor, item.chunk) if type(item) is RunEvent else (None, item)
        text = self._encoder.encode_end() if self.is_done else self._encoder.encode_item(item)
        self.has_output = self.has_output or bool(text)
        if self._event_ids is None:
            return text
        return self.label_end(text) if self.is_done else self._event_ids.label_item(text, cursor)

    def _stop(self) -> None:
        """End with an error event. A client that does not read it must not delay the shutdown."""
        if self._task and not self._cancellation:
            self._cancellation = self._executor.loop.call_later(_LAST_WRITE_SECONDS, self._task.cancel)
            self._executor.shut_down()

    def _encode_available_items(self) -> bool:
        try:
            while not self.is_done and self._length <= _MAX_WRITE_LENGTH:
                if (item := self._items.poll()) is NO_ITEM:
                    break
                self.is_done = item is END
                if text := self._encode(item):
                    self.events.append(text)
                    self._length += len(text)
        except Exception as error:
            self.is_done, self.error = True, error
            self._items.dispose()
        return self.is_done or bool(self.events)
