"""Notifies a cache when a message is freed. msgspec allows no weak reference to a struct without GC."""

import weakref
from collections.abc import Callable, Iterable
from threading import Lock
from typing import Any

from msgspec.structs import force_setattr

from reactive_chat._internal.fork import register_fork_hooks

_lock = Lock()
register_fork_hooks(after_in_child=lambda: globals().update(_lock=Lock()))


class Watchable:
    """A mixin for a struct. Its slot is not a field, so it is not copied, compared or serialized."""

    __slots__ = ("_sentinel",)


class _Sentinel:
    """Only its struct references it, so they are freed together."""

    __slots__ = ("__weakref__",)


def watch_lifetimes(values: Iterable[Any], on_freed: Callable[[Any], object]) -> list[object] | None:
    """Call `on_freed` when each `Watchable` in `values` is freed, for as long as the result is referenced.

    Return None if another call is running. Waiting could deadlock in a signal handler or a finalizer.
    """
    watchers: list[object] = []
    if not (lock := _lock).acquire(blocking=False):
        return None
    try:
        for value in values:
            if (sentinel := getattr(value, "_sentinel", None)) is None:
                force_setattr(value, "_sentinel", sentinel := _Sentinel())
            watchers.append(weakref.ref(sentinel, on_freed))
    finally:
        lock.release()
    return watchers
