"""Connects a subscription to its sources of steering messages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from reactivex import Observable, abc
from reactivex.disposable import CompositeDisposable, Disposable

from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.steering import (
    STEERING_INBOX,
    UNANSWERED,
    SteeringEntry,
    SteeringInbox,
    as_steering_message,
)
from reactive_chat.execution.turn import TurnRun
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver


def subscribe_steered(
    create_turn: Callable[[SteeringInbox], Flux[ChatResponse]],
    advise: Callable[[SubscriptionScheduler, SteeringEntry], None],
    sources: Sequence[Observable[Any]],
    observer: ChunkObserver,
    scheduler: SubscriptionScheduler,
) -> abc.DisposableBase:
    """Subscribe to a turn that takes the context's inbox, if that is free, and the items of `sources`."""
    inbox, executor = scheduler.context.get(STEERING_INBOX), scheduler.executor
    scheduler = scheduler.with_value(STEERING_INBOX, None)
    advise_on_executor = partial(executor.call, advise, scheduler)
    if not (inbox and inbox.claim(advise_on_executor)):
        (inbox := SteeringInbox()).claim(advise_on_executor)
    resources = CompositeDisposable(Disposable(inbox.close))

    def on_message(item: Any) -> None:
        try:
            message = as_steering_message(item)
        except Exception as error:
            inbox.fail(error)
        else:
            inbox.submit(message)

    def on_error(error: Exception) -> None:
        resources.dispose()
        inbox.release()
        observer.on_error(error)

    def on_completed() -> None:
        inbox.close()
        if inbox.entries and not inbox.listeners:
            on_error(ChatError(UNANSWERED))
        else:
            observer.on_completed()

    def start_turn(*_: object) -> None:
        turn = Flux.defer(partial(create_turn, inbox))
        resources.add(turn.subscribe(observer.on_next, on_error, on_completed, scheduler=scheduler))

    for source in sources:  # On another executor, since a slow consumer may block this subscription's.
        sibling = SubscriptionScheduler(executor.create_sibling())
        resources.add(source.subscribe(on_message, inbox.fail, scheduler=sibling))
    # After sources such as `of`, which emit from the trampoline.
    resources.add(scheduler.schedule(start_turn))
    return resources


def subscribe_steered_model(
    stream: Callable[[Prompt], Observable[ChatResponse]],
    prompt: Prompt,
    observer: ChunkObserver,
    scheduler: SubscriptionScheduler,
) -> abc.DisposableBase:
    """For a model's own stream, which has no advisors."""
    return subscribe_steered(
        lambda inbox: Flux(partial(TurnRun, stream, prompt, inbox, ())),
        lambda _, entry: entry.advised.set_result([entry.message]),
        (),
        observer,
        scheduler,
    )
