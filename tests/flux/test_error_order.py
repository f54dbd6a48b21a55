"""A source's error follows the items that are queued in its windows, its groups or `zip`."""

import itertools
import threading
import time

import pytest
import reactivex
from reactivex.scheduler import NewThreadScheduler

from reactive_chat import Flux
from reactive_chat.flux.operators.combining import _zip


def move_to_new_thread(flux):
    return flux.observe_on(NewThreadScheduler())


PIPELINES = {
    "window_concat_map": lambda flux: flux.window_with_count(3).concat_map(lambda window: window),
    "window_flat_map": lambda flux: flux.window_with_count(3).flat_map(lambda window: window),
    "window_sequential": lambda flux: flux.window_with_count(3).flat_map_sequential(lambda window: window),
    "group_by_sequential": lambda flux: flux.group_by(lambda item: item % 3).flat_map_sequential(Flux.wrap),
    # The source starts last, so that the other input is already paused.
    "zip": lambda flux: flux.delay_subscription(0.001).zip(range(100)).map(lambda pair: pair[0]),
    "group_by_flat_map": lambda flux: flux.group_by(lambda item: item % 3).flat_map(lambda group: group),
    "window_observe_on": lambda flux: flux.window_with_count(3).flat_map(move_to_new_thread),
    "group_by_observe_on": lambda flux: flux.group_by(lambda item: item % 3).flat_map(move_to_new_thread),
    "group_by_observe_on_twice": lambda flux: flux.group_by(lambda item: item % 3).flat_map(
        lambda group: move_to_new_thread(move_to_new_thread(group).take_while(lambda _: True))
    ),
}


def create_failing_source(item_count):
    """It ignores demand, so its items are still queued when it fails."""

    def emit_items(observer, _):
        for item in range(item_count):
            observer.on_next(item)
        observer.on_error(OSError("source failed"))

    return Flux.wrap(reactivex.create(emit_items))


@pytest.mark.parametrize("item_count", range(1, 9))
@pytest.mark.parametrize("name", PIPELINES)
def test_every_item_precedes_the_source_error(name, item_count):
    items = []
    with pytest.raises(OSError, match="source failed"):
        for item in PIPELINES[name](create_failing_source(item_count)):
            items.append(item)
    assert sorted(items) == list(range(item_count))


def test_an_endless_inner_stream_does_not_delay_the_source_error():
    windows = create_failing_source(4).window_with_count(3)
    with pytest.raises(OSError, match="source failed"):
        list(windows.flat_map(lambda window: window.concat(reactivex.never())))


def generate_slowly(item_count):
    """Each item exceeds a time slice of `from_iterable`."""
    for item in range(item_count):
        time.sleep(0.006)
        yield item


@pytest.mark.parametrize(("other_count", "expected_count"), [(100, 3), (4, 2)])
def test_zip_delays_an_error_for_an_iterable_between_time_slices(other_count, expected_count):
    other = Flux.from_iterable(generate_slowly(other_count)).filter(lambda item: item % 2 == 0)
    pairs = []
    with pytest.raises(OSError, match="source failed"):
        pairs.extend(create_failing_source(3).delay_subscription(0.001).zip(other))
    assert pairs == [(index, 2 * index) for index in range(expected_count)]


def test_zip_delays_an_error_that_arrives_while_an_iterable_emits():
    def generate_items():
        create_failing_source(3).subscribe(source)
        yield from range(100)

    source, pairs = reactivex.Subject(), []
    with pytest.raises(OSError, match="source failed"):
        pairs.extend(Flux.wrap(source).zip(generate_items()))
    assert pairs == [(0, 0), (1, 1), (2, 2)]


def test_zip_does_not_delay_an_error_for_an_iterable_on_another_thread():
    def generate_items():
        create_failing_source(3).subscribe(source)
        has_failed.wait()
        yield 0

    source, has_failed = reactivex.Subject(), threading.Event()
    other = Flux.from_iterable(generate_items()).subscribe_on(NewThreadScheduler())
    with pytest.raises(OSError, match="source failed"):
        list(Flux.wrap(source).zip(other))
    has_failed.set()


@pytest.mark.parametrize("item_count", [0, 3])
def test_zip_emits_an_error_if_an_infinite_iterable_stops_passing_a_filter(item_count, monkeypatch):
    monkeypatch.setattr(_zip, "MAX_STALLED_TIME_SLICES", 3)
    other, pairs = Flux.from_iterable(itertools.count()).filter(lambda item: item < item_count), []
    with pytest.raises(OSError, match="source failed"):
        pairs.extend(create_failing_source(5).delay_subscription(0.001).zip(other))
    assert pairs == [(index, index) for index in range(item_count)]


def test_each_pair_extends_the_delay_of_an_error_in_zip(monkeypatch):
    monkeypatch.setattr(_zip, "MAX_STALLED_TIME_SLICES", 4)
    other, pairs = Flux.from_iterable(generate_slowly(100)).filter(lambda item: item % 2 == 0), []
    with pytest.raises(OSError, match="source failed"):
        pairs.extend(create_failing_source(10).delay_subscription(0.001).zip(other))
    assert pairs == [(index, 2 * index) for index in range(10)]
