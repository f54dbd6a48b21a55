"""Undoes a subscription that Ctrl-C interrupted, before its caller had anything to dispose."""

from collections.abc import Callable
from typing import Protocol


class _Subscription(Protocol):
    is_stopped: bool

    def dispose(self) -> None: ...


class Rollback:
    """What a call of `subscribe` has started. Operators link these only as their own calls return."""

    def __init__(self) -> None:
        self._has_run = False
        self._subscriptions: list[_Subscription] = []
        self.cancellations: list[Callable[[], None]] = []

    def add_subscription(self, subscription: _Subscription) -> bool:
        """Return False if it must not start: a timer or a permit can resume a partly constructed run."""
        subscriptions = self._subscriptions
        while (
            subscriptions and subscriptions[-1].is_stopped
        ):  # A synchronous stream may subscribe without end.
            subscriptions.pop()
        subscriptions.append(subscription)
        return not self._has_run

    def run(self) -> None:
        self._has_run = True
        for subscription in self._subscriptions:
            subscription.dispose()
        for cancel in self.cancellations:
            cancel()
