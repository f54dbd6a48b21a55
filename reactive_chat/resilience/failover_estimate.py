"""The dry run of `fallback` and `hedge`: every model that may be tried reports its request."""

from collections.abc import Sequence

from reactivex import abc
from reactivex.disposable import CompositeDisposable

from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.prompt import Prompt
from reactive_chat.execution.dry_run import DRY_RUN, DryRun, RequestGroup
from reactive_chat.flux import Flux
from reactive_chat.flux.observer import ignore_signal
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.resilience.failover_run import FailoverPolicy, Member


def estimate_failover(
    members: Sequence[Member],
    policy: FailoverPolicy,
    prompt: Prompt,
    dry_run: DryRun,
    observer: ChunkObserver,
    scheduler: SubscriptionScheduler,
) -> abc.DisposableBase:
    """A member answers only from a cache. That is the run's answer, unless a request precedes it."""
    # A hedge's loser, a rejected answer and a failed one that is recovered are all billed.
    group = RequestGroup([], policy.after is None and not (policy.on_finish or policy.recovery))
    waiting, subscriptions = list(members), CompositeDisposable()

    def start_next(error: Exception | None = None) -> None:
        if not waiting:
            return observer.on_error(error) if error and not group.parts else dry_run(group, scheduler)
        model = waiting.pop(0).model
        on_next, on_completed = (
            (ignore_signal, start_next) if group.parts else (observer.on_next, observer.on_completed)
        )
        stream = Flux.defer(lambda: model.stream(prompt))
        return subscriptions.add(stream.subscribe(on_next, start_next, on_completed, scheduler=upstream))

    def add_request(request: Attempt | RequestGroup, _: SubscriptionScheduler) -> None:
        group.parts.append(request)
        scheduler.executor.call(start_next)

    upstream = scheduler.with_value(DRY_RUN, add_request)
    start_next()
    return subscriptions
