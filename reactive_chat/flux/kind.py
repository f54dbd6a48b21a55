"""What a stream's items mean, which decides how the stream is reduced to one value."""

from enum import Enum, auto
from typing import Any

from reactivex import Observable

from reactive_chat._internal.compat.rxpy import forwards_inner_items
from reactive_chat.flux.context import ContextKey


class StreamKind(Enum):
    UNKNOWN = auto()
    TEXT = auto()
    """Each item is a delta of one text."""
    ELEMENTS = auto()
    """Each item is an element of a list."""
    SNAPSHOTS = auto()
    """Each item replaces the previous one."""
    LOGGED = auto()
    """The items are read from a log, so a second subscription repeats them and no work."""
    INNER = auto()
    """The items are those of other streams, whose kinds are known only once they are subscribed to."""


INNER_KINDS = ContextKey[set[StreamKind] | None]("inner_kinds", None)
"""Collects the kinds of the streams behind an `INNER` stream."""

# RxPY's operators, by their effect on the kind. The result of any other is `UNKNOWN`.
FLATTENING_OPERATORS = frozenset(
    """concat_all concat_map flat_map flat_map_indexed flat_map_latest merge merge_all switch_latest
    switch_map switch_map_indexed""".split()
)
_CONCATENATING_OPERATORS = frozenset("amb catch concat on_error_resume_next".split())
_PRESERVING_OPERATORS = frozenset(
    """as_observable debounce default_if_empty delay delay_subscription distinct distinct_until_changed
    do_action filter filter_indexed finally_action map map_indexed multicast observe_on publish ref_count
    repeat retry sample share skip skip_last skip_until skip_while skip_while_indexed slice start_with
    subscribe_on take take_last take_until take_until_with_time take_while take_while_indexed
    take_with_time throttle_first timeout""".split()
)
_SOURCES = "case catch_handler catch_with_iterable concat_with_iterable defer if_then using".split()
FORWARDING_OPERATORS = _PRESERVING_OPERATORS.union(FLATTENING_OPERATORS, _CONCATENATING_OPERATORS, _SOURCES)
"""The operators and sources of a plain Observable through which an inner stream's kind holds."""


def infer_kind(observable: Observable[Any]) -> StreamKind:
    """The kind of a plain Observable."""
    return StreamKind.INNER if forwards_inner_items(observable, FORWARDING_OPERATORS) else StreamKind.UNKNOWN


def get_result_kind(operator_name: str, source_kind: StreamKind) -> StreamKind:
    if operator_name in _PRESERVING_OPERATORS:
        return source_kind
    if operator_name in FLATTENING_OPERATORS or operator_name in _CONCATENATING_OPERATORS:
        return StreamKind.INNER
    return StreamKind.SNAPSHOTS if operator_name == "scan" else StreamKind.UNKNOWN
