"""Reads the input one item at a time, without blocking the executor."""

import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Iterator, Sized
from contextvars import copy_context
from decimal import Decimal
from functools import partial
from math import isnan
from queue import SimpleQueue
from threading import Thread
from typing import Any

from reactivex import Observable

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.flux import Flux
from reactive_chat.flux.demand import Demand
from reactive_chat.flux.observer import CallbackObserver
from reactive_chat.flux.runtime.executors import Cancel, VirtualTimeExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink

END = object()


def check_items(items: object) -> None:
    name = type(items).__name__
    if isinstance(items, (str, bytes, bytearray)):
        raise ConfigurationError(f"'items' must be a collection such as [text], got {name}")
    if _is_table(items):
        _wrap_table(items)
    # Python would also iterate over an object that has only `__getitem__`, possibly without end.
    is_sequence = hasattr(items, "__getitem__") and isinstance(items, Sized)
    if not (is_sequence or isinstance(items, (Iterable, AsyncIterable, Observable))):
        raise ConfigurationError(f"'items' must be an iterable, async iterable or Observable, got {name}")


def _is_table(items: object) -> bool:
    return hasattr(type(items), "shape") and hasattr(type(items), "columns")


def _wrap_table(items: object) -> Any:
    narwhals = import_extra("narwhals", "data")
    try:
        return narwhals.from_native(items, eager_only=True)
    except (TypeError, ValueError) as error:
        expected = "an in-memory DataFrame with unique column names"
        raise ConfigurationError(f"A table in 'items' must be {expected}: {error}") from None


def count_items(items: object) -> int | None:
    """The length of `items`, if it is known."""
    try:
        return len(items) if isinstance(items, Sized) else None
    except TypeError:  # As from a progress bar around a generator.
        return None


def iterate_items(items: Any) -> Iterator[Any]:
    if _is_table(items):
        items = _wrap_table(items).iter_rows(named=True)
    # Not `yield from`, which would close the caller's file or generator along with this one.
    for item in items if isinstance(items, Iterable) else map(items.__getitem__, range(len(items))):  # noqa: UP028
        yield item


def is_missing(item: Any) -> bool:
    """Whether `item` stands for a missing cell, which an f-string would format as "None", "nan" or "<NA>"."""
    if item is None or isinstance(item, str):
        return item is None
    if isinstance(item, (float, Decimal)):
        return item.is_nan() if isinstance(item, Decimal) else isnan(item)
    match type(item).__module__.partition(".")[0]:
        case "numpy":  # NaN and NaT differ from themselves.
            is_masked = type(item).__name__ == "MaskedConstant"
            numpy = sys.modules["numpy"]
            is_cell = isinstance(item, numpy.generic) and not isinstance(item, numpy.void)  # Not a record.
            return is_masked or (is_cell and bool(item != item))
        case "pandas":
            return sys.modules["pandas"].isna(item) is True
        case "pyarrow":
            return getattr(item, "is_valid", None) is False
    return False


def create_reader(
    items: Any,
    scheduler: SubscriptionScheduler,
    on_item: Callable[[Any], None],
    on_error: Callable[[Exception], None],
) -> IterableReader | ObservableReader:
    """Each `request_item` calls `on_item`, with an item or `END`, or else `on_error`, on the executor."""
    reader = ObservableReader if isinstance(items, Observable) else IterableReader
    return reader(items, scheduler, on_item, on_error)


class ObservableReader:
    """It subscribes at once, and queues the items of a source that cannot be paused."""

    def __init__(
        self,
        items: Observable[Any],
        scheduler: SubscriptionScheduler,
        on_item: Callable[[Any], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        def on_next(item: object) -> None:
            demand.paused = True
            on_item(item)

        demand = Demand()
        demand.paused = True
        observer = CallbackObserver(on_next, on_error, partial(on_item, END))
        sink = BufferedSink(observer, SubscriptionScheduler(scheduler.executor, demand))
        self.request_item, self.close = demand.resume, sink.dispose
        sink.subscribe_to(Flux.wrap(items))


class IterableReader:
    def __init__(
        self,
        items: Any,
        scheduler: SubscriptionScheduler,
        on_item: Callable[[Any], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._scheduler, self._on_item, self._on_error = scheduler, on_item, on_error
        self._cancel: Cancel | None = None
        self._requests: SimpleQueue[bool] | None = None
        self._async_iterator = aiter(items) if isinstance(items, AsyncIterable) else None
        self._iterator = iterate_items(items)
        # A collection cannot block, and a database cursor may be bound to its thread.
        reads_inline = isinstance(items, Collection) or hasattr(items, "fetchone")
        is_virtual_time = isinstance(scheduler.executor, VirtualTimeExecutor)
        if self._async_iterator is None and not reads_inline and not is_virtual_time:
            # One thread for all items, since a generator may open a thread-bound resource.
            self._requests = SimpleQueue()
            arguments = self._run_reader_thread, self._requests
            Thread(target=copy_context().run, args=arguments, name="reactive_chat-batch", daemon=True).start()

    def request_item(self) -> None:
        if self._async_iterator is not None:
            next_item = _read_async_item(self._async_iterator)
            self._cancel = self._scheduler.spawn(next_item, self._on_item, self._on_error)
        elif self._requests:
            self._requests.put(True)
        else:
            self._read_item()

    def close(self) -> None:
        if self._cancel:
            self._cancel()
        if self._requests:
            self._requests.put(False)

    def _run_reader_thread(self, requests: SimpleQueue[bool]) -> None:
        try:
            while requests.get():
                self._read_item()
        except BaseException as error:  # Such as SystemExit, which would end this thread silently.
            self._scheduler.executor.fail(error)

    def _read_item(self) -> None:
        try:
            item = next(self._iterator, END)
        except Exception as error:
            self._scheduler.executor.call(self._on_error, error)
        else:
            self._scheduler.executor.call(self._on_item, item)


async def _read_async_item(items: AsyncIterator[Any]) -> Any:
    return await anext(items, END)
