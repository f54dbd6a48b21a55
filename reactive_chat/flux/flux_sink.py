"""The public interface for writing a source or an operator."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

from reactivex import Observable, abc


class FluxSink[T](abc.ObserverBase[T]):
    """The producer's side of a stream, which `Flux.create` passes to its function.

    It queues items, and delivers them in order whenever the consumer has demand. A producer that emits
    only while `has_demand` is true keeps at most one item queued. Any thread may emit, one at a time.

    Attributes:
        is_disposed: Whether the consumer has disposed the subscription, or has received its end.
    """

    is_disposed: bool

    @property
    @abstractmethod
    def scheduler(self) -> abc.SchedulerBase:
        """The RxPY scheduler for this producer's timers and upstream subscriptions."""

    @property
    @abstractmethod
    def has_demand(self) -> bool:
        """Whether the consumer is ready for another item."""

    @abstractmethod
    def on_next(self, value: T) -> None:
        """Emit an item. It is ignored after `on_error`, `on_completed` or disposal.

        Args:
            value: The item to deliver.
        """

    @abstractmethod
    def on_error(self, error: Exception) -> None:
        """End the stream with an error, after the queued items.

        Args:
            error: The error to deliver.
        """

    @abstractmethod
    def on_completed(self) -> None:
        """End the stream, after the queued items."""

    @abstractmethod
    def on_demand(self, callback: Callable[[], object]) -> None:
        """Call back once when the consumer is ready for another item, which may be now.

        Args:
            callback: A function without arguments. It is not called after disposal.
        """

    @abstractmethod
    async def wait_for_demand(self) -> None:
        """Wait until the consumer is ready for another item. Raises `CancelledError` after disposal."""

    @abstractmethod
    def on_dispose(self, callback: Callable[[], object]) -> None:
        """Register a clean-up function, which runs once however the stream ends.

        Args:
            callback: A function without arguments. It runs now if the sink is already disposed.
        """

    @abstractmethod
    def subscribe_to(self, source: Observable[Any], on_next: Any = None, on_completed: Any = None) -> Self:
        """Subscribe to an upstream source, which is paused and disposed together with this sink.

        Args:
            source: The upstream source. Its error goes to `on_error`.
            on_next: Receives each upstream item. By default the item is emitted unchanged.
            on_completed: Called when the source completes. By default this sink completes.

        Returns:
            This sink.
        """
