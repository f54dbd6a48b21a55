"""A window or a group: it buffers the items that arrive while it has no subscriber."""

from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from reactivex import Subject, abc

from reactive_chat.flux.delivery import NO_RECEIPTS, DeliveryCursor, Position, Receipts
from reactive_chat.flux.operators.combining.errors import BufferOverflowError
from reactive_chat.flux.operators.windowing.blocking import check_can_block
from reactive_chat.flux.operators.windowing.flow_control import PREFETCH_COUNT
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import NO_ITEM, BufferedSink, Envelope

if TYPE_CHECKING:
    from reactive_chat.flux.operators.windowing.window_splitter import WindowSplitter

_ABANDONED = (
    f"This window or group was discarded, because it had no subscriber for more than {PREFETCH_COUNT} items "
    "after its last one was disposed. Keep one subscription open until you have read it"
)


class SubstreamSink(BufferedSink[Any]):
    """One subscription to a substream. It may have another executor than the source."""

    def __init__(
        self, observer: abc.ObserverBase[Any], downstream: SubscriptionScheduler, substream: Substream
    ) -> None:
        super().__init__(observer, downstream)
        self.substream = substream
        self.demand.paused = True

    def emit(self, item: object) -> None:
        downstream = self.downstream
        is_paused = self.demand.paused or downstream.demand.paused or self._queue
        if is_paused or self.receipts or downstream.executor.owner_thread != get_ident():
            self.on_next(item)
            self.substream.splitter.flow_control.check_lag(self)
        else:  # The splitter's calls are never reentrant.
            self._observer.on_next(item)

    def get_own_limit(self, cursor: DeliveryCursor) -> Position | None:
        """A stop before the first item of `cursor` is ignored, since its items may be in other substreams."""
        limit = self.get_limit(cursor)
        return limit if limit and limit.item_count else None

    def start(self, *_: object) -> None:
        self.substream.drop_replayed_items()
        self._request_drain()

    def report_demand(self) -> None:
        splitter = self.substream.splitter
        splitter.call(splitter.flow_control.reset_subscriber, self)

    def detach(self) -> None:
        self.substream.remove_subscriber(self)
        if self._queue:  # On the executor, where no drain can be taking an entry.
            self.downstream.executor.call(self._return_unread_items, self._queue)

    def _return_unread_items(self, queue: deque[Any]) -> None:
        entries = [queue.popleft() for _ in range(len(queue))]
        self.substream.restore(
            [each for each in entries if type(each) is not Envelope or each.item is not NO_ITEM]
        )


class Substream:
    """Each item goes to all current subscribers, or else to the next one.

    The splitter's executor appends and closes. Any thread may subscribe, so both take the splitter's lock,
    but never while they call a subscriber.
    """

    def __init__(self, splitter: WindowSplitter, create_item: Callable[[Any], object]) -> None:
        self.splitter, self.create_item = splitter, create_item
        self.subscribers: tuple[SubstreamSink, ...] = ()
        self.subject: Subject[Any] | None = None
        """It receives every signal too."""
        self.is_closed = self.is_emitted = False
        self._backlog: list[Any] = []
        self._error: Exception | None = None
        self._is_buffering = self._is_counted = True

    def append(self, item: object, receipts: Receipts = NO_RECEIPTS) -> None:
        subscribers = self.subscribers or self._buffer(item, receipts)
        if subscribers and self._backlog:
            self.drop_replayed_items()
        for sink in subscribers:
            if receipts:
                self.splitter.limits.update(dict.fromkeys(receipts))
                sink.add_receipts(receipts)
            sink.emit(item)
        if self.subject is not None and self.subject.observers:
            self.subject.on_next(item)

    def close(self, error: Exception | None) -> None:
        with self.splitter.lock:
            self.is_closed, self._error = True, self._error or error
            observers = self._get_observers()
            self.splitter.subscribed.discard(self)
            self.splitter.unclaimed.discard(self)
            if self.is_emitted:  # Its items now belong to the consumer, as those of a list do.
                self._stop_counting()
        for observer in observers:
            observer.on_completed() if error is None else observer.on_error(error)

    def emit(self) -> object:
        """Return the item that represents this substream downstream."""
        with self.splitter.lock:
            self.is_emitted = True
            self._stop_counting() if self.is_closed else self.splitter.unclaimed.add(self)
        return self.create_item(_Reference(self).subscribe)

    def discard(self, error: Exception | None = None) -> None:
        """Stop buffering. A later subscriber gets `error` instead of incomplete data."""
        with self.splitter.lock:
            if error is None or not self.subscribers:
                self._stop_counting()
                self._backlog, self._is_buffering, self._error = [], False, error
                self.splitter.unclaimed.discard(self)

    def get_unread_count(self) -> int:
        return len(self._backlog) if self._is_counted else 0

    def add_subscriber(self, observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> Any:
        sink, splitter = SubstreamSink(observer, scheduler, self), self.splitter
        with splitter.lock:
            if is_open := self._is_buffering and not self.is_closed:
                check_can_block(splitter.executor, scheduler.executor)
                splitter.subscribed.add(self)
            else:
                sink.is_closed, sink.error = True, self._error
            splitter.unclaimed.discard(self)
            self._stop_counting()
            sink.preload(self._backlog)
            self.subscribers += (sink,)
        sink.on_dispose(sink.detach)
        splitter.add_subscriber(sink, is_open)
        if (
            is_open
            and splitter.is_busy
            and splitter.executor.owner_thread == get_ident()
            and not self._backlog
        ):
            sink.start()
        else:  # On the trampoline, so that all subscribers of one `zip` or `merge` get the backlog.
            scheduler.schedule(sink.start)
        return sink

    def remove_subscriber(self, sink: SubstreamSink) -> None:
        with self.splitter.lock:
            self.subscribers = tuple(other for other in self.subscribers if other is not sink)
            if not self.subscribers:
                self._backlog = []
                self.splitter.subscribed.discard(self)
        self.splitter.remove_subscriber(sink)

    def drop_replayed_items(self) -> None:
        with self.splitter.lock:
            if self.subscribers:
                self._backlog = []

    def restore(self, entries: list[Any]) -> None:
        """Keep what the last subscriber left unread, for the next one."""
        with self.splitter.lock:
            if self._is_buffering and not self.subscribers:
                self._backlog[:0] = entries

    def _get_observers(self) -> tuple[abc.ObserverBase[Any], ...]:
        return self.subscribers if self.subject is None else (*self.subscribers, self.subject)

    def _buffer(self, item: object, receipts: Receipts) -> tuple[SubstreamSink, ...]:
        """Buffer `item`, or return the subscribers that another thread has just added."""
        with self.splitter.lock:
            if self._is_buffering and not self.subscribers:
                self._backlog.append(Envelope(item, receipts) if receipts else item)
                if self._is_counted:
                    self.splitter.unread_count += 1
                    self.splitter.active_demand = None
                elif len(self._backlog) > PREFETCH_COUNT:
                    self.discard(BufferOverflowError(_ABANDONED))
            return self.subscribers if self._is_buffering else ()

    def _stop_counting(self) -> None:
        self.splitter.unread_count -= self.get_unread_count()
        self._is_counted = False


class SubjectSubstream(Substream):
    """A group whose custom subject, such as a `ReplaySubject`, decides what each subscriber receives."""

    subject: Subject[Any]

    def append(self, item: object, receipts: Receipts = NO_RECEIPTS) -> None:
        subscribers = self.subscribers
        for sink in subscribers:
            sink.add_receipts(receipts)
        self.subject.on_next(item)
        for sink in subscribers:
            self.splitter.flow_control.check_lag(sink)

    def add_subscriber(self, observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> Any:
        if self.is_closed:
            return BufferedSink(observer, scheduler).subscribe_to(self.subject)
        return super().add_subscriber(observer, scheduler).subscribe_to(self.subject)

    def _get_observers(self) -> tuple[abc.ObserverBase[Any], ...]:
        return (self.subject,)


class _Reference:
    """Only the consumer holds this. Once it is collected, nobody can subscribe, so nothing is buffered."""

    __slots__ = ("_substream",)

    def __init__(self, substream: Substream) -> None:
        self._substream = substream

    def subscribe(self, observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> Any:
        return self._substream.add_subscriber(observer, scheduler)

    def __del__(self) -> None:
        if not self._substream.is_closed:
            self._substream.splitter.release_substream(self._substream)
