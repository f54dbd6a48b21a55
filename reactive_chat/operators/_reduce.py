"""The one rule by which a stream becomes a value: a batch row, a tool result or a `map_async` result."""

from typing import Any

from reactivex import Observable, abc

from reactive_chat.domain.aggregation import aggregate_chunks
from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux.flux import Flux, get_kind, map_scheduler
from reactive_chat.flux.kind import INNER_KINDS, StreamKind
from reactive_chat.flux.scheduler import SubscriptionScheduler

_ONLY_SNAPSHOTS, _ONLY_UNKNOWN = {StreamKind.SNAPSHOTS}, {StreamKind.UNKNOWN}


class StreamReducer:
    """Accumulates a stream's items. Without `track`, they are a generator's, whose strings are text."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._kinds, self._is_generator = {StreamKind.TEXT}, True
        self._taken_count = 0

    def track(self, source: Observable[Any]) -> Flux[Any]:
        """Return the stream to subscribe to, which reports its kind to this reducer."""
        flux = Flux.wrap(source)
        self._kinds, self._is_generator = {get_kind(flux)} - {StreamKind.INNER}, False
        return flux if self._kinds else map_scheduler(flux, lambda s: s.with_value(INNER_KINDS, self._kinds))

    def add(self, item: object) -> None:
        is_joinable = isinstance(item, (str, ChatResponse))
        if self._kinds == _ONLY_SNAPSHOTS or (not is_joinable and self._kinds <= _ONLY_UNKNOWN):
            self._items.clear()  # Only the last item counts.
            self._taken_count = 0
        self._items.append(item)

    def take_text(self) -> str:
        """Return the text deltas, also those in chunks, that were added since the last call."""
        kind, items = self._get_kind(), self._items
        has_chunks = kind is StreamKind.UNKNOWN and items and isinstance(items[-1], ChatResponse)
        if not (has_chunks or kind is StreamKind.TEXT):  # A later inner stream may still change the kind.
            return ""
        items, self._taken_count = items[self._taken_count :], len(items)
        return "".join(
            i if isinstance(i, str) else i.text for i in items if isinstance(i, (str, ChatResponse))
        )

    def build(self) -> Any:
        """Raises `ChatError` if the items have no value."""
        items = self._items
        if self._is_generator and items and not isinstance(items[-1], ChatResponse):
            items = [i for i in items if isinstance(i, str)] if isinstance(items[-1], str) else items[-1:]
        return _reduce_items(items, self._get_kind())

    def _get_kind(self) -> StreamKind:
        known_kinds = self._kinds - _ONLY_UNKNOWN
        return known_kinds.pop() if len(known_kinds) == 1 else StreamKind.UNKNOWN


def reduce_stream(source: Observable[Any]) -> Flux[Any]:
    """A stream of one item: the value of `source`, as its kind defines it."""

    def subscribe(observer: abc.ObserverBase[Any], scheduler: SubscriptionScheduler) -> abc.DisposableBase:
        reducer = StreamReducer()

        def on_completed() -> None:
            try:
                value = reducer.build()
            except ChatError as error:
                return observer.on_error(error)
            observer.on_next(value)
            observer.on_completed()

        return reducer.track(source).subscribe(
            reducer.add, observer.on_error, on_completed, scheduler=scheduler
        )

    return Flux(subscribe)


def _reduce_items(items: list[Any], kind: StreamKind) -> Any:
    if kind is StreamKind.ELEMENTS:
        return items
    if kind is not StreamKind.SNAPSHOTS and items and isinstance(items[-1], ChatResponse):
        return aggregate_chunks([item for item in items if isinstance(item, ChatResponse)])
    texts = [item for item in items if isinstance(item, str)]
    if kind is StreamKind.TEXT and len(texts) == len(items):
        return "".join(texts)
    if kind is not StreamKind.SNAPSHOTS and len(texts) > 1:
        raise ConfigurationError(
            f"Cannot reduce {len(texts)} strings from a stream of unknown kind to one value. Add "
            "reduce(operator.add, '') to join them, to_list() to collect them, or last() for the last one"
        )
    return items[-1] if items else None
