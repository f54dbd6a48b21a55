"""`Flux`: an RxPY Observable that can also be iterated and awaited, with backpressure."""

import sys
from collections.abc import Callable, Generator
from functools import cached_property, wraps
from threading import RLock
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from reactivex import ConnectableObservable, Observable, abc
from reactivex import operators as ops

from reactive_chat import flux as package  # Imports `piping` on use, since that is built on `Flux`.
from reactive_chat._internal.validation import check_type
from reactive_chat.flux.bridges import AsyncFluxIterator, await_last, block_last, iterate
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.flux_sink import FluxSink
from reactive_chat.flux.kind import INNER_KINDS, StreamKind, infer_kind
from reactive_chat.flux.observer import AutoDetachObserver, ignore_signal, schedule_observer
from reactive_chat.flux.operators import multicasting
from reactive_chat.flux.operators.combining.methods import CombiningMethods
from reactive_chat.flux.operators.flattening.methods import FlatteningMethods
from reactive_chat.flux.operators.windowing.methods import WindowingMethods
from reactive_chat.flux.runtime.executors import create_executor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.flux.source_queue import SourceQueue
from reactive_chat.flux.stock_methods import StockMethods
from reactive_chat.flux.subscriber import Subscriber

if TYPE_CHECKING:
    from reactive_chat.flux.connectable import ConnectableFlux

# Declared, since type checkers would infer that it is invariant.
T = TypeVar("T", covariant=True)

type _Operator[A, B] = Callable[[Observable[A]], Observable[B]]


class Flux(CombiningMethods[T], FlatteningMethods[T], WindowingMethods[T], StockMethods[T]):
    """A cold stream whose operators and callbacks run in order, on one executor per subscription.

    Args:
        subscribe: A function of an observer and a scheduler, as for an RxPY Observable. `Flux.create`
            is the simpler way to write a source.
    """

    _adopted: Observable[T] | None = None
    _kind = StreamKind.UNKNOWN

    def __init__(
        self, subscribe: Callable[[abc.ObserverBase[T], SubscriptionScheduler], Any] | None = None
    ) -> None:
        self._on_subscribe = subscribe or ignore_signal

    @cached_property
    def lock(self) -> RLock:  # type: ignore[override]
        """For RxPY's operators, of which only a few use it."""
        return RLock()

    @staticmethod
    def create[A](producer: Callable[[FluxSink[A]], object]) -> Flux[A]:
        """Create a source or an operator that emits through a sink.

        Args:
            producer: Called with a new sink for each subscription. If it is async, the stream ends when
                it does, and disposal cancels it. It may return a disposable or a clean-up function.

        Returns:
            A cold stream of what `producer` emits.

        Raises:
            ConfigurationError: If `producer` is not callable.
        """
        check_type("producer", producer, Callable, "callable")

        def subscribe(observer: abc.ObserverBase[A], scheduler: SubscriptionScheduler) -> BufferedSink[A]:
            sink = BufferedSink(observer, scheduler)

            def start_producer(*_: object) -> None:
                result = sink.call_handler(producer, sink)
                if type(result) is CoroutineType:
                    sink.run_producer(result)
                elif callable(clean_up := getattr(result, "dispose", result)):
                    sink.on_dispose(clean_up)

            # On the trampoline, so that `take` can dispose a producer that emits synchronously.
            sink.on_dispose(scheduler.schedule(start_producer).dispose)
            return sink

        return Flux(subscribe)

    @staticmethod
    def wrap[A](source: Observable[A]) -> Flux[A]:
        """Adopt any Observable, and move its items from whichever thread emits them to the executor.

        RxPY's synchronous sources, such as `of`, `from_iterable` and `range`, then obey demand.

        Args:
            source: An Observable. A `Flux` is returned as it is.

        Returns:
            A stream of the same items.
        """
        if isinstance(source, (Flux, ConnectableObservable)):
            return source if isinstance(source, Flux) else package.piping.adopt_result(source)

        def subscribe(observer: abc.ObserverBase[A], scheduler: SubscriptionScheduler) -> abc.DisposableBase:
            upstream = SourceQueue(scheduler).scheduler
            return source.subscribe(schedule_observer(observer, scheduler.executor), scheduler=upstream)

        flux = Flux(subscribe)
        flux._kind = infer_kind(source)
        return flux

    def subscribe(
        self,
        on_next: abc.ObserverBase[T] | Callable[[T], object] | None = None,
        on_error: Callable[[Exception], object] | None = None,
        on_completed: Callable[[], object] | None = None,
        *,
        scheduler: abc.SchedulerBase | None = None,
    ) -> abc.DisposableBase:
        """Start a run. Async callbacks are awaited in order, and the stream is paused meanwhile.

        Args:
            on_next: Called with each item. It may also be an observer with all three callbacks.
            on_error: Called with the error that ends the stream. By default the error is logged.
            on_completed: Called when the stream completes.
            scheduler: An asyncio scheduler selects its loop, and a virtual-time scheduler its clock.

        Returns:
            The subscription. Its `dispose()` ends the run.
        """
        callbacks: Any = on_next, on_error, on_completed
        if hasattr(on_next, "on_next"):
            observer: Any = on_next
            callbacks = observer.on_next, observer.on_error, observer.on_completed
        if type(scheduler) is not SubscriptionScheduler:
            executor = create_executor(scheduler)
            subscriber = Subscriber(executor, *callbacks)
            executor.start_subscription(subscriber.subscribe_to, self, subscriber.dispose)
            return subscriber
        if (kinds := scheduler.context.get(INNER_KINDS)) is not None and self._kind is not StreamKind.INNER:
            kinds.add(self._kind)
            scheduler = scheduler.with_value(INNER_KINDS, None)
        if self._adopted is not None:
            return self._adopted.subscribe(*callbacks, scheduler=scheduler)
        subscription: AutoDetachObserver[T] = AutoDetachObserver(*callbacks)
        if (rollback := scheduler.executor.rollback) is None or rollback.add_subscription(subscription):
            scheduler.run_subscription(subscription.attach, self._on_subscribe, scheduler)
        return subscription

    def __iter__(self) -> Generator[T]:
        return iterate(self)

    def __aiter__(self) -> AsyncFluxIterator[T]:
        return AsyncFluxIterator(self)

    def __await__(self) -> Generator[Any, None, T]:
        return await_last(self).__await__()

    def run(self, scheduler: abc.SchedulerBase | None = None) -> T:
        """Block until the stream ends.

        Args:
            scheduler: The scheduler to subscribe with. By default, callbacks run on the calling thread.

        Returns:
            The last item.

        Raises:
            SequenceContainsNoElementsError: If the stream is empty.
        """
        return block_last(self) if scheduler is None else super().run(scheduler)

    def __add__[A](self, other: Observable[A]) -> Flux[T | A]:
        return self.pipe(ops.concat(other))  # type: ignore[no-any-return]

    __iadd__ = __add__

    def __getitem__(self, key: slice | int) -> Flux[T]:
        key = key if isinstance(key, slice) else slice(key, key + 1 or None)
        return self.pipe(ops.slice(key.start, key.stop, key.step))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: nothing runs until you subscribe, iterate or await>"

    @overload  # type: ignore[override]
    def pipe[A](self, op1: Callable[[Observable[T]], ConnectableObservable[A]], /) -> ConnectableFlux[A]: ...
    @overload
    def pipe[A](self, op1: _Operator[T, A], /) -> Flux[A]: ...
    @overload
    def pipe[A, B](self, op1: _Operator[T, A], op2: _Operator[A, B], /) -> Flux[B]: ...
    @overload
    def pipe[A, B, C](
        self, op1: _Operator[T, A], op2: _Operator[A, B], op3: _Operator[B, C], /
    ) -> Flux[C]: ...
    @overload
    def pipe[A, B, C, D](
        self, op1: _Operator[T, A], op2: _Operator[A, B], op3: _Operator[B, C], op4: _Operator[C, D], /
    ) -> Flux[D]: ...
    @overload
    def pipe[A, B, C, D, E](
        self,
        op1: _Operator[T, A],
        op2: _Operator[A, B],
        op3: _Operator[B, C],
        op4: _Operator[C, D],
        op5: _Operator[D, E],
        /,
    ) -> Flux[E]: ...
    @overload
    def pipe[A, B, C, D, E, F](
        self,
        op1: _Operator[T, A],
        op2: _Operator[A, B],
        op3: _Operator[B, C],
        op4: _Operator[C, D],
        op5: _Operator[D, E],
        op6: _Operator[E, F],
        /,
    ) -> Flux[F]: ...
    @overload
    def pipe[A, B, C, D, E, F, G](
        self,
        op1: _Operator[T, A],
        op2: _Operator[A, B],
        op3: _Operator[B, C],
        op4: _Operator[C, D],
        op5: _Operator[D, E],
        op6: _Operator[E, F],
        op7: _Operator[F, G],
        /,
    ) -> Flux[G]: ...
    @overload
    def pipe[A](self, op1: Callable[[Flux[T]], Observable[A]], /) -> Flux[A]: ...
    @overload
    def pipe(self, *operators: Callable[[Any], Any]) -> Any: ...
    def pipe(self, *operators: Callable[[Any], Any]) -> Any:
        """Apply operators from left to right.

        Args:
            *operators: Functions of a stream: ours, RxPY's or your own.

        Returns:
            The last operator's result, as a `Flux` if it is an Observable.
        """
        result: Any = self
        for operator in operators:
            result = (
                package.piping.apply_operator(operator, result)
                if isinstance(result, Flux)
                else package.piping.adopt_result(operator(result))
            )
        return result

    def cache(self) -> Flux[T]:
        """Start one run with the first subscriber, and replay it to every subscriber.

        Returns:
            A stream that keeps every item in memory. See `reactive_chat.operators.cache`.
        """
        return self.pipe(multicasting.cache())


def get_kind(source: Flux[Any]) -> StreamKind:
    return source._kind


def with_kind[A](source: Flux[A], kind: StreamKind) -> Flux[A]:
    """The same stream, declared to be of `kind`."""
    if source._kind is kind:
        return source
    flux = Flux(source._on_subscribe)
    flux._adopted, flux._kind = source._adopted, kind
    return flux


def defer_stream[A](factory: Callable[[SubscriptionContext], Observable[A]]) -> Flux[A]:
    """A stream that `factory` creates for each subscription, from its context."""

    def subscribe(observer: abc.ObserverBase[A], scheduler: SubscriptionScheduler) -> abc.DisposableBase:
        return Flux.wrap(factory(scheduler.context)).subscribe(observer, scheduler=scheduler)

    return Flux(subscribe)


def map_scheduler[A](
    source: Flux[A], mapper: Callable[[SubscriptionScheduler], SubscriptionScheduler]
) -> Flux[A]:
    """`source`, subscribed to with a changed scheduler. This adds no call for each item."""
    return Flux(lambda observer, scheduler: subscribe_directly(source, observer, mapper(scheduler)))


def subscribe_directly[A](
    source: Flux[A], observer: abc.ObserverBase[A], scheduler: SubscriptionScheduler
) -> Any:
    """Subscribe without an `AutoDetachObserver`. The caller returns the result to the one downstream."""
    if source._adopted is not None:
        return source._adopted.subscribe(observer, scheduler=scheduler)
    return source._on_subscribe(observer, scheduler)


def _pipe_operator(name: str) -> Callable[..., Any]:
    def call_operator(self: Flux[Any], *args: Any, **kwargs: Any) -> Any:
        return self.pipe(getattr(ops, name)(*args, **kwargs))

    return wraps(getattr(Observable, name))(call_operator)


# The few methods of RxPY that do not go through `pipe`, unless a base class has replaced them.
for _name in ("sum", "exclusive", "partition_indexed"):
    if getattr(Flux, _name) is getattr(Observable, _name):
        setattr(Flux, _name, _pipe_operator(_name))

# The base classes cannot import `Flux`, but `inspect.signature` evaluates their annotations.
for _base in Flux.__mro__[1:]:
    if _base.__module__.startswith(f"{__package__}."):
        vars(sys.modules[_base.__module__])["Flux"] = Flux
