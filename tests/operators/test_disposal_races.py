"""Operators that track requests keep their state on the executor, also after a thread boundary."""

import threading

import reactivex
from reactivex import operators as ops
from reactivex.scheduler import NewThreadScheduler

from reactive_chat import Flux, hedge
from reactive_chat.flux.context import EVENT_LISTENERS
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.operators import on_end, stop_when
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until
from tests.support.steering import NEVER


def on_request(listener):
    """An operator that calls `listener` before any downstream operator is told about a request."""
    return lambda flux: map_scheduler(
        flux, lambda scheduler: scheduler.with_appended(EVENT_LISTENERS, listener)
    )


class LateRequest:
    """A hedge, whose second request is published on another thread while the first one's usage is read."""

    def __init__(self):
        self.is_held, self._is_released, self._is_published = (threading.Event() for _ in range(3))
        self._first_request = None

    def subscribe_through(self, operator):
        model = hedge(FakeChatModel((NEVER,)), FakeChatModel((NEVER,)), after=0.001)
        return (
            model.stream("Q")
            .pipe(ops.observe_on(NewThreadScheduler()), on_request(self._hold_request))
            .pipe(operator, on_request(self._confirm_request))
            .subscribe()
        )

    def _hold_request(self, request):
        if self._first_request:
            self.is_held.set()
            assert self._is_released.wait(10)
            return
        self._first_request, get_usage = request, request.get_usage

        def publish_and_get_usage(*args):
            if not args:
                self._is_released.set()
                assert self._is_published.wait(10)
            return get_usage(*args)

        request.get_usage = publish_and_get_usage

    def _confirm_request(self, request):
        if request is not self._first_request:
            self._is_published.set()


def test_on_end_calls_back_if_a_request_is_published_during_disposal():
    late_request, endings = LateRequest(), []
    subscription = late_request.subscribe_through(on_end(endings.append))
    assert late_request.is_held.wait(10)
    subscription.dispose()
    wait_until(lambda: endings, 10)
    assert [ending.status for ending in endings] == ["cancelled"]


def test_on_end_calls_back_if_disposing_its_source_raises(caplog):
    def fail():
        raise OSError("clean-up failed")

    endings = []
    Flux.wrap(reactivex.never()).pipe(ops.finally_action(fail), on_end(endings.append)).subscribe().dispose()
    wait_until(lambda: endings, 10)
    assert [ending.status for ending in endings] == ["cancelled"]
    assert "clean-up failed" in caplog.text


def test_stop_when_receives_a_request_on_its_executor():
    def subscribe(observer, scheduler):
        def check_thread(_):
            is_on_executor.append(scheduler.executor.owner_thread == threading.get_ident())

        return chunks.subscribe(observer, scheduler=scheduler.with_appended(EVENT_LISTENERS, check_thread))

    chunks = FakeChatModel("Hi").stream("Q").observe_on(NewThreadScheduler())
    chunks, is_on_executor = chunks.pipe(stop_when(threading.Event())), []
    Flux(subscribe).run()
    assert is_on_executor == [True]
