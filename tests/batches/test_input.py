"""What a batch accepts as its items."""

import itertools
import threading
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reactivex
from reactivex import Subject
from reactivex.testing import TestScheduler

from reactive_chat import AuthenticationError, ConfigurationError, Flux, batch
from reactive_chat.testing import FakeChatModel


class Dataset:
    """Indexes past its length succeed, so Python's own iteration over it would not end."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return "abc"[index % 3]


@pytest.mark.parametrize("items", [reactivex.of(*"abc"), Flux.wrap(reactivex.of(*"abc")), Dataset()])
def test_observable_or_sequence_gives_each_item_once(items):
    assert [row.value for row in itertools.islice(batch(items, reactivex.just, 2), 10)] == list("abc")


def test_empty_and_failing_observables():
    assert list(batch(reactivex.empty(), reactivex.just)) == []
    rows = []
    with pytest.raises(OSError):
        rows.extend(batch(reactivex.concat(reactivex.of("a"), reactivex.throw(OSError())), reactivex.just))
    assert [row.value for row in rows] == ["a"]


@pytest.mark.parametrize("wrap", [Flux.wrap, lambda subject: subject, lambda s: Flux.wrap(s).share()])
def test_hot_source_loses_no_item(wrap):
    subject, items, completed = Subject(), [], threading.Event()
    rows = batch(wrap(subject), lambda _: FakeChatModel("ok").stream("Hi"), 2)
    rows.subscribe(lambda row: items.append(row.item), on_completed=completed.set)
    for number in range(500):
        subject.on_next(number)
    subject.on_completed()
    assert completed.wait(30) and items == list(range(500))


def test_flux_is_paused_while_all_rows_run_and_is_disposed_with_the_batch():
    def produce(sink):
        def emit():
            sink.on_next(next(numbers))
            sink.on_demand(emit)

        sinks.append(sink)
        sink.on_demand(emit)

    scheduler, numbers, sinks = TestScheduler(), itertools.count(), []
    subscription = batch(Flux.create(produce), lambda _: reactivex.never(), 4).subscribe(scheduler=scheduler)
    scheduler.advance_to(10)
    subscription.dispose()
    assert 4 <= next(numbers) <= 6 and sinks[0].is_disposed


def test_object_with_only_getitem_is_rejected():
    class Lookup:
        def __getitem__(self, key):
            return key

    with pytest.raises(ConfigurationError, match="must be an iterable"):
        batch(Lookup(), reactivex.just)


STRINGS = pd.Series(["a", None], dtype="string")


@pytest.mark.parametrize(
    "items",
    [
        *(STRINGS, STRINGS.values, STRINGS.tolist(), STRINGS.to_numpy(), pd.Index(["a", None])),
        *(pd.Series(pd.to_datetime(["2020-01-01", None])).tolist(), pd.Categorical(["a", None])),
        *(pl.Series(["a", None]), pl.Series(["a", None]).to_list(), pl.Series([0, np.nan], strict=False)),
        *(np.array(["a", None]), np.array([0, np.nan], np.float32), np.array([0, "NaT"], "datetime64[s]")),
        *(np.ma.array([0, 1], mask=[0, 1]), [np.zeros(2), Decimal("nan")]),
    ],
    ids=lambda items: type(items).__name__,
)
def test_missing_cell_is_not_sent(items):
    model = FakeChatModel("ok")
    present, missing = batch(items, lambda cell: model.stream(f"{cell}"))
    assert (present.error, len(model.prompts)) == (None, 1) and "missing" in str(missing.error)


def test_record_with_a_missing_cell_is_passed_on():
    records = pd.DataFrame({"name": ["a"], "count": [np.nan]}).to_records(index=False)
    assert [row.value for row in batch(records, lambda record: reactivex.just(record["name"]))] == ["a"]


@pytest.mark.parametrize(
    "items",
    [np.array(list("abc")), pl.Series(list("abc")), pd.Index(list("abc")), dict.fromkeys("abc"), Dataset()],
    ids=lambda items: type(items).__name__,
)
def test_stopped_table_has_a_row_for_every_item(items):
    with pytest.warns(UserWarning, match="AuthenticationError"):
        table = batch(items, FakeChatModel("ok", AuthenticationError("401")).stream, 1).to_dataframe()
    assert list(table["item"]) == list("abc") and list(table["error"].notna()) == [False, True, True]
