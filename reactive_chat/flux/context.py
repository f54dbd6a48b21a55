"""Values that a subscriber passes to the operators and sources upstream of it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec
from reactivex.disposable import CompositeDisposable


class ContextKey[T](msgspec.Struct, frozen=True, eq=False):
    """A key, compared by identity, with the type and the default of its value."""

    name: str
    default: T
    is_inherited: bool = False
    """Whether the value also reaches the subscriptions that user code starts, as by `await` or `call()`."""


class SubscriptionContext(msgspec.Struct, frozen=True):
    """An immutable map. Every boundary inherits it, so a new key needs no forwarding code."""

    _values: Mapping[ContextKey[Any], Any] = {}

    def get[T](self, key: ContextKey[T]) -> T:
        value: T = self._values.get(key, key.default)
        return value

    def put[T](self, key: ContextKey[T], value: T) -> SubscriptionContext:
        return SubscriptionContext({**self._values, key: value})

    def append[T](self, key: ContextKey[tuple[T, ...]], item: T) -> SubscriptionContext:
        return self.put(key, (*self.get(key), item))

    def inherit(self, parent: SubscriptionContext) -> SubscriptionContext:
        """Combine with `parent`: tuples are concatenated, and otherwise this context's values win."""
        values = dict(parent._values)
        for key, value in self._values.items():
            values[key] = parent.get(key) + value if isinstance(value, tuple) else value
        return SubscriptionContext(values)

    def select_inherited(self) -> SubscriptionContext:
        return SubscriptionContext({key: value for key, value in self._values.items() if key.is_inherited})

    def get_interceptor(self) -> Any:
        """A subscription that user code starts, as by `await`, has the interceptor of that code's stream."""
        return self._values.get(INTERCEPTOR) or ambient_interceptor.get()

    def publish_event(self, event: object) -> None:
        """Notify downstream operators of something that is not an item, such as a request's start."""
        for listener in reversed(self.get(EVENT_LISTENERS)):
            listener(event)


EMPTY_CONTEXT = SubscriptionContext()
ambient_context = ContextVar("ambient_context", default=EMPTY_CONTEXT)
"""The context that a new subscriber starts with. It has only keys that are inherited."""
CANCELLATION_SCOPE = ContextKey[CompositeDisposable | None]("cancellation_scope", None, is_inherited=True)
"""Disposed when the enclosing tool call is cancelled, which ends the iterators that its code has started."""
EVENT_LISTENERS = ContextKey[tuple[Callable[[Any], object], ...]]("event_listeners", ())
INTERCEPTOR = ContextKey[Any]("interceptor", None)
"""A `RunInterceptor`, whose type belongs to a higher layer. Read it with `get_interceptor`."""
ambient_interceptor = ContextVar[Any]("ambient_interceptor", default=None)


def call_with_interceptor[T](interceptor: object, function: Callable[..., T], *args: object) -> T:
    """Call `function`, so that `interceptor` applies to the subscriptions and tasks that it starts."""
    with ambient_interceptor.set(interceptor):
        return function(*args)
