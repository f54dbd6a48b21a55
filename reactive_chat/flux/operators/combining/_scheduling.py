"""Thread boundaries."""

from typing import Any

from reactivex import Observable, abc

from reactive_chat._internal.validation import check_type
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.runtime.executors import SchedulerExecutor, SerialExecutor, create_executor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import THREAD_BOUNDARY_PREFETCH, BufferedSink


def observe_on[T](scheduler: abc.SchedulerBase) -> Operator[T, T]:
    """Run downstream operators and callbacks on `scheduler`. The source runs at most 256 items ahead.

    --a--b--|    the source's thread
    ---a--b--|   the scheduler's thread

    Args:
        scheduler: An RxPY scheduler.

    Returns:
        An operator that emits the same items.

    Raises:
        ConfigurationError: If `scheduler` is not a scheduler.
    """
    check_type("scheduler", scheduler, abc.SchedulerBase, "an RxPY scheduler")

    def subscribe(source: Observable[T], observer: Any, downstream: SubscriptionScheduler) -> BufferedSink[T]:
        sink = _create_sink(observer, downstream, SchedulerExecutor(scheduler), downstream.executor)
        return sink.subscribe_to(source)

    return create_operator(subscribe)


def subscribe_on[T](scheduler: abc.SchedulerBase) -> Operator[T, T]:
    """Subscribe to the source on `scheduler`, with a new executor. The source runs at most 256 items ahead.

    --a--b--|
    ---a--b--|   subscribed on the scheduler's thread

    Args:
        scheduler: An RxPY scheduler.

    Returns:
        An operator that emits the same items.

    Raises:
        ConfigurationError: If `scheduler` is not a scheduler.
    """
    check_type("scheduler", scheduler, abc.SchedulerBase, "an RxPY scheduler")

    def subscribe(source: Observable[T], observer: Any, downstream: SubscriptionScheduler) -> BufferedSink[T]:
        executor = create_executor(scheduler)
        sink = _create_sink(observer, downstream, executor, executor)
        sink.on_dispose(scheduler.schedule(lambda *_: subscribe_upstream(sink, source)).dispose)
        return sink

    return create_operator(subscribe)


def link_executor(executor: SerialExecutor, downstream: SerialExecutor) -> None:
    """Make `executor` part of the subscription that `downstream` runs."""
    executor.on_error = downstream.fail
    executor.is_required_at_exit = lambda: downstream.is_detached


def subscribe_upstream(sink: BufferedSink[Any], source: Observable[Any]) -> None:
    """Subscribe on the sink's upstream executor. A synchronous source starts once it can be disposed."""
    scheduler = sink.scheduler
    if not scheduler.executor.try_run(scheduler.run_subscription, (sink.subscribe_to, source)):
        scheduler.executor.post(scheduler.run_subscription, sink.subscribe_to, source)


def _create_sink(
    observer: Any, downstream: SubscriptionScheduler, executor: SerialExecutor, upstream: SerialExecutor
) -> BufferedSink[Any]:
    link_executor(executor, downstream.executor)
    scheduler = SubscriptionScheduler(executor, downstream.demand, downstream.context)
    return BufferedSink(observer, scheduler, THREAD_BOUNDARY_PREFETCH, upstream)
