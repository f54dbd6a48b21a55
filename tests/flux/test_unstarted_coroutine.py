"""A mapper's coroutine is closed if the stream is disposed before it starts."""

import inspect

from reactivex import Subject
from reactivex.testing import TestScheduler as VirtualScheduler

from reactive_chat import Flux


def test_coroutine_is_closed_if_its_mapper_disposes_the_subscription():
    source, scheduler, coroutines = Subject(), VirtualScheduler(), []

    async def return_item(item):
        return item

    def dispose_and_map(item):
        subscription.dispose()
        coroutines.append(return_item(item))
        return coroutines[0]

    subscription = Flux.wrap(source).flat_map(dispose_and_map).subscribe(scheduler=scheduler)
    scheduler.advance_by(1)
    source.on_next(1)
    scheduler.advance_by(1)
    assert list(map(inspect.getcoroutinestate, coroutines)) == [inspect.CORO_CLOSED]
