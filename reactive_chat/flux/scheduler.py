"""The scheduler that RxPY passes from a subscriber, through every operator, to the source."""

from collections.abc import Callable, Coroutine
from contextvars import copy_context
from datetime import datetime
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from reactivex import abc, typing
from reactivex.disposable import CompositeDisposable, Disposable
from reactivex.scheduler import CurrentThreadScheduler
from reactivex.scheduler.periodicscheduler import PeriodicScheduler

from reactive_chat.flux.context import (
    EVENT_LISTENERS,
    INTERCEPTOR,
    ContextKey,
    SubscriptionContext,
    ambient_context,
    ambient_interceptor,
)
from reactive_chat.flux.delivery import DELIVERY_STAGE, DeliveryStage
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.kind import INNER_KINDS
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.runtime.event_loops import call_on_loop
from reactive_chat.flux.runtime.executors import Cancel, LoopExecutor, SerialExecutor
from reactive_chat.flux.runtime.server_shutdown import delay_server_shutdown
from reactive_chat.flux.runtime.tasks import TaskHandle

if TYPE_CHECKING:
    from reactive_chat.flux.source_queue import SourceQueue

_get_trampoline = CurrentThreadScheduler.singleton


class SubscriptionScheduler(PeriodicScheduler):
    """Serial execution and timers. It also carries the subscriber's demand and context upstream."""

    source_queue: SourceQueue | None = None
    """Set for the Observable behind `Flux.wrap`."""

    def __init__(
        self,
        executor: SerialExecutor,
        demand: Demand | None = None,
        context: SubscriptionContext | None = None,
    ) -> None:
        self.executor = executor
        self.demand = demand or Demand()
        self.context = ambient_context.get() if context is None else context

    @property
    def delivery_stage(self) -> DeliveryStage:
        """The nearest downstream stage."""
        return self.context.get(DELIVERY_STAGE)

    def with_context(self, context: SubscriptionContext) -> SubscriptionScheduler:
        return SubscriptionScheduler(self.executor, self.demand, context)

    def with_value[T](self, key: ContextKey[T], value: T) -> SubscriptionScheduler:
        return self.with_context(self.context.put(key, value))

    def with_appended[T](self, key: ContextKey[tuple[T, ...]], item: T) -> SubscriptionScheduler:
        return self.with_context(self.context.append(key, item))

    def inherit(self, parent: SubscriptionScheduler) -> SubscriptionScheduler:
        """Add the context of `parent`, in whose user code this subscription was started, as by `await`."""
        publish_event = partial(parent.executor.call, parent.context.publish_event)
        # This subscription has its own subscriber, and may have another executor.
        context = parent.context.put(DELIVERY_STAGE, DELIVERY_STAGE.default).put(INNER_KINDS, None)
        return self.with_context(self.context.inherit(context.put(EVENT_LISTENERS, (publish_event,))))

    def spawn[T](
        self,
        coroutine: Coroutine[Any, Any, T],
        on_result: Callable[[T], object],
        on_error: Callable[[Exception], object],
        *,
        must_finish: bool = False,
    ) -> Cancel:
        """Run `coroutine` on the executor's loop. Unless it is cancelled, call back on the executor."""
        executor = self.executor
        delays_exit = must_finish and not isinstance(executor, LoopExecutor)
        release = executor.register_pending_work(always=delays_exit)
        if must_finish and not delays_exit:  # `asyncio.run` waits for it, unless a server ends the process.
            release = delay_server_shutdown(release)
        handle = TaskHandle(executor.loop, executor, on_result, on_error, release)
        if (rollback := executor.rollback) and not must_finish:
            rollback.cancellations.append(handle.cancel)
        variables = copy_context()
        # Always, since this may run in a callback of another stream.
        variables.run(ambient_context.set, self.context.select_inherited())
        if interceptor := self.context.get(INTERCEPTOR):
            variables.run(ambient_interceptor.set, interceptor)
        call_on_loop(handle.loop, partial(handle.start, coroutine, variables, must_finish))
        return handle.cancel

    @property
    def now(self) -> datetime:
        return self.executor.get_datetime()

    def schedule[T](self, action: abc.ScheduledAction[T], state: T | None = None) -> abc.DisposableBase:
        if self.source_queue and (queued := self.source_queue.schedule(action, state)):
            return queued
        # On the trampoline. If it were queued, an error could overtake `flat_map(just)`.
        schedule = partial(_get_trampoline().schedule, lambda *_: action(self, state))
        deferred = self.executor.deferred_actions
        if deferred is None or self.executor.owner_thread != get_ident():
            return schedule()
        scheduled = CompositeDisposable()
        deferred.append(lambda: None if scheduled.is_disposed else scheduled.add(schedule()))
        return scheduled

    def run_subscription(self, subscribe: Callable[..., None], *args: Any) -> None:
        """Call `subscribe`. What it schedules starts afterwards, once the subscription can be disposed."""
        executor = self.executor
        deferred: list[Callable[[], object]] = []
        if executor.owner_thread != get_ident() and _get_trampoline().schedule_required():
            deferred.append(partial(subscribe, *args))
        elif executor.owner_thread != get_ident() or executor.deferred_actions is not None:
            subscribe(*args)
        else:  # Most subscriptions schedule nothing, and so do not pay for the trampoline.
            executor.deferred_actions = deferred
            try:
                subscribe(*args)
            finally:
                executor.deferred_actions = None
        if deferred:
            _get_trampoline().schedule(lambda *_: ignore_signal([start() for start in deferred]))

    def schedule_relative[T](
        self, duetime: typing.RelativeTime, action: abc.ScheduledAction[T], state: T | None = None
    ) -> abc.DisposableBase:
        scheduled = CompositeDisposable()

        def run_action() -> None:
            if not scheduled.is_disposed:
                scheduled.add(self.invoke_action(action, state))

        scheduled.add(Disposable(self.executor.call_later(max(0.0, self.to_seconds(duetime)), run_action)))
        return scheduled

    def schedule_absolute[T](
        self, duetime: typing.AbsoluteTime, action: abc.ScheduledAction[T], state: T | None = None
    ) -> abc.DisposableBase:
        return self.schedule_relative(self.to_datetime(duetime) - self.now, action, state)
