"""Tracks which of a source's items have reached the subscriber, through operators that buffer them.

Each buffering operator is a `DeliveryStage`. Two things travel down the chain of stages, in order with
the items: a *receipt*, which moves a `DeliveryCursor` when its item reaches the subscriber, and a
*barrier*, which calls back when all earlier items have reached it.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from reactive_chat.flux.context import ContextKey


class Position(NamedTuple):
    """The first `item_count` items, with their text's end moved by `text_offset` (0 or less) characters."""

    item_count: int
    text_offset: int = 0


class DeliveryCursor:
    """How much of one source the subscriber has received."""

    def __init__(self) -> None:
        self.position = Position(0)


type Receipts = Mapping[DeliveryCursor, Position]

NO_RECEIPTS: Receipts = {}


class DeliveryStage:
    """Holds the receipts for the next item, and forwards barriers. Its methods are called from upstream."""

    def __init__(self, downstream_stage: DeliveryStage) -> None:
        self.downstream_stage = downstream_stage
        self.receipts = NO_RECEIPTS

    def add_receipts(self, receipts: Receipts) -> None:
        """Attach `receipts` to the next item."""
        self.receipts = {**self.receipts, **receipts} if self.receipts else receipts

    def take_receipts(self, withheld_length: int = 0) -> Receipts:
        """Remove and return the receipts, moved back by the length of the text that this stage withholds."""
        receipts, self.receipts = self.receipts, NO_RECEIPTS
        return shift_receipts(receipts, withheld_length) if withheld_length else receipts

    def forward_receipts(self, withheld_length: int = 0) -> None:
        if self.receipts:
            self.downstream_stage.add_receipts(self.take_receipts(withheld_length))

    def when_delivered(self, callback: Callable[[], object]) -> None:
        """Call back, on any thread, once the subscriber has processed all earlier items or has disposed."""
        self.downstream_stage.when_delivered(callback)

    def disable_prefetch(self) -> None:
        """Make every downstream buffer request one item at a time, when the subscriber is ready for it."""
        self.downstream_stage.disable_prefetch()

    def is_stopped(self) -> bool:
        """Whether a downstream stop signal has fired. Disposal may not have reached the caller yet."""
        return self.downstream_stage.is_stopped()

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        """The position at which a downstream operator has cut the source of `cursor`, if one has."""
        return self.downstream_stage.get_limit(cursor)

    def is_subscriber_disposed(self) -> bool:
        """Whether no cursor can move again. A barrier may still be pending on another thread."""
        return self.downstream_stage.is_subscriber_disposed()


class _FinalStage(DeliveryStage):
    """The end of the chain: whatever arrives here has been delivered."""

    def __init__(self) -> None:
        pass

    def add_receipts(self, receipts: Receipts) -> None:
        for cursor, position in receipts.items():
            cursor.position = max(cursor.position, position)

    def when_delivered(self, callback: Callable[[], object]) -> None:
        callback()

    def disable_prefetch(self) -> None:
        pass

    def is_stopped(self) -> bool:
        return False

    def get_limit(self, cursor: DeliveryCursor) -> Position | None:
        return None

    def is_subscriber_disposed(self) -> bool:
        return False


def select_lowest(*limits: Position | None) -> Position | None:
    return min(filter(None, limits), default=None)


def shift_receipts(receipts: Receipts, withheld_length: int) -> Receipts:
    return {cursor: Position(count, offset - withheld_length) for cursor, (count, offset) in receipts.items()}


def pop_all[T](items: list[T], count: int = -1) -> Iterator[T]:
    """Remove and yield up to `count` items. If two threads do so at once, each item goes to only one."""
    while items and count:
        count -= 1
        try:
            item = items.pop(0)
        except IndexError:
            return
        yield item


DELIVERY_STAGE = ContextKey[DeliveryStage]("delivery_stage", _FinalStage())
WRITE_LISTENER = ContextKey[Callable[[Future[None]], object]]("write_listener", lambda _: None)
"""Receives the future of each write that records what was delivered, which may outlast the subscription."""
