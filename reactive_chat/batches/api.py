"""`batch`, and the ways to consume its results."""

import os
import warnings
from collections.abc import AsyncIterable, Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import replace
from reactivex import Observable

from reactive_chat._internal.extras import check_extra, import_extra
from reactive_chat._internal.validation import check_count, check_type
from reactive_chat.batches.estimate import BatchEstimate
from reactive_chat.batches.input_reader import check_items
from reactive_chat.batches.results import BatchResult
from reactive_chat.batches.subscription import BatchConfig, BatchSubscription
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.price_list import PriceList, Prices
from reactive_chat.execution.run_reports import OUTPUT_TYPES
from reactive_chat.flux import Flux
from reactive_chat.flux.flux import map_scheduler


def batch[Item, Value](
    items: Iterable[Item] | AsyncIterable[Item] | Observable[Item],
    fn: Callable[[Item], Observable[Value]],
    concurrency: int = 16,
    *,
    ordered: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    max_failures: int | None = 25,
    prices: Prices | None = None,
) -> Batch[Item, Value]:
    """Run a stream for each item, with bounded concurrency, and emit one result for each.

    fn(a)  --a1--a2--|
    fn(b)  --x
    fn(c)     --c1-|
    batch  ----------(a)(b: error)(c)|

    Args:
        items: An iterable, async iterable or Observable, read lazily. A DataFrame gives a dict for each row.
        fn: Returns the stream for an item. That stream is reduced to the row's value.
        concurrency: The maximum number of rows that run at once.
        ordered: Whether results keep the input's order, or are emitted as rows finish.
        checkpoint: The path of a file of answers and tool results, from which a later run resumes.
        progress: Whether to show a progress bar. By default, in a terminal or notebook with tqdm.
        max_failures: This many consecutive failed rows stop the batch. None sets no limit.
        prices: Prices by model, which take precedence over the built-in ones.

    Returns:
        A cold stream of `BatchResult`s.

    Raises:
        ConfigurationError: If an argument is invalid.
    """
    check_items(items)
    check_type("fn", fn, Callable, "a function from an item to its stream")
    check_count("concurrency", concurrency, 1)
    check_count("max_failures", max_failures, 1, allow_none=True)
    check_type("checkpoint", checkpoint, str | os.PathLike | None, "a file path")
    price_list = PriceList(prices)
    return Batch(BatchConfig(items, fn, concurrency, ordered, checkpoint, progress, max_failures, price_list))


class Batch[Item = Any, Value = Any](Flux[BatchResult[Item, Value]]):
    """A cold stream of row results: each subscription runs the batch.

    Args:
        plan: The arguments of `batch()`, which is the way to create one.
    """

    def __init__(self, plan: BatchConfig) -> None:
        super().__init__(lambda *downstream: BatchSubscription(plan, self._reset().finished, *downstream))
        self._config, self._results = plan, _Results()

    @property
    def undelivered(self) -> list[BatchResult[Item, Value]]:
        """The rows that had finished, but had not been consumed, when the latest run was disposed."""
        return self._results.get_all()

    def __iter__(self) -> Generator[BatchResult[Item, Value]]:
        """After Ctrl-C, the finished rows are yielded before the interrupt is raised."""
        results = self._reset()
        try:
            with closing(iter(results.create_stream(self._config))) as stream:
                for result in stream:
                    yield results.emitted.pop(result.index)
        except KeyboardInterrupt:
            for result in results.get_all():
                results.finished.pop(result.index, None)
                results.emitted.pop(result.index, None)
                yield result
            raise

    def to_dataframe(self, *, field_prefix: str | None = "", storable: bool = False) -> Any:
        """Run the batch, block until it ends, and return a pandas DataFrame.

        Args:
            field_prefix: Precedes the name of each entity field's column. None omits those columns.
            storable: Whether `item`, `value` and `error` hold data that Parquet stores, instead of objects.

        Returns:
            A row for each item. After a stop or Ctrl-C, it warns, and each unfinished row of an input of
            known length has an `error`.

        Raises:
            ConfigurationError: If a field has the name of another column, or the `data` extra is missing.
            ChatError: If the batch stopped before any row succeeded.
        """
        check_extra("pyarrow", "data")
        table, stop_cause = self._collect_table("pandas", field_prefix, storable)
        if stop_cause:
            table.attrs["stopped_by"] = repr(stop_cause)
        return table

    def to_polars(self, *, field_prefix: str | None = "") -> Any:
        """Run the batch, block until it ends, and return a polars DataFrame that Parquet can store.

        Args:
            field_prefix: Precedes the name of each entity field's column. None omits those columns.

        Returns:
            The rows and columns of `to_dataframe(storable=True)`, also after a stop or Ctrl-C.

        Raises:
            ConfigurationError: If a field has the name of another column, or the `data` extra is missing.
            ChatError: If the batch stopped before any row succeeded.
        """
        return self._collect_table("polars", field_prefix, True)[0]

    def _collect_table(
        self, library_name: str, field_prefix: str | None, is_storable: bool
    ) -> tuple[Any, BaseException | None]:
        """Return the table, and the exception that stopped the batch, if any."""
        check_type("field_prefix", field_prefix, str | None, "a str or None")
        library = import_extra(library_name, "data")
        check_extra("narwhals", "data")
        from reactive_chat.batches.table import add_unfinished_rows, build_table, find_field_clash

        results, items, stop_cause = self._reset(), self._config.items, None
        output_types: dict[int, Any] = {}
        find_clash = partial(find_field_clash, field_prefix)
        # The table restores the order, so a slow row need not delay the others.
        stream = results.create_stream(replace(self._config, ordered=False, find_stop_error=find_clash))
        try:
            map_scheduler(stream, lambda s: s.with_value(OUTPUT_TYPES, output_types)).count().run()
        except (Exception, KeyboardInterrupt) as cause:
            if all(row.error for row in results.get_all()):
                raise
            stop_cause = cause
        rows = finished = results.get_all()
        if stop_cause:
            error = ChatError(f"The batch was stopped by {stop_cause!r}")
            error.__cause__ = stop_cause
            rows = add_unfinished_rows(finished, items, error)
        clash = next(filter(None, map(find_clash, finished)), None) if stop_cause else None
        table = build_table(
            library, rows, items, output_types.values(), "value_" if clash else field_prefix, is_storable
        )
        if clash:
            clash.table = table
            raise clash
        if stop_cause:
            warnings.warn(f"{error}. The table has the {len(finished)} rows that ended", stacklevel=3)
        self._reset()
        return table, stop_cause

    def estimate(self, prices: Prices | None = None) -> BatchEstimate:
        """Call `fn` for each item, and count its requests. Nothing is sent or stored, and no tool runs.

        Args:
            prices: Prices that take precedence over those of genai-prices. By default, the batch's.

        Returns:
            The requests, their prompt tokens and their maximum cost, and what those leave out.

        Raises:
            ConfigurationError: If `prices` is invalid, or `items` has no length or can be read only once.
            InvalidDataError: If the checkpoint is corrupt.
        """
        from reactive_chat.batches.estimate_run import open_dry_run

        with open_dry_run(self._config, prices) as stream:
            return stream.run()

    async def aestimate(self, prices: Prices | None = None) -> BatchEstimate:
        """The async form of `estimate`, with the same `prices`, result and errors."""
        from reactive_chat.batches.estimate_run import open_dry_run

        with open_dry_run(self._config, prices) as stream:
            return await stream

    def _reset(self) -> _Results:
        self._results = results = _Results()
        return results


class _Results:
    """A run's results by row index. Each is always in one of the two dicts, so an interrupt loses none."""

    def __init__(self) -> None:
        self.finished: dict[int, BatchResult] = {}
        self.emitted: dict[int, BatchResult] = {}

    def create_stream(self, config: BatchConfig) -> Flux[BatchResult]:
        stream = Flux[BatchResult](partial(BatchSubscription, config, self.finished))
        return stream.map(lambda result: self.emitted.setdefault(result.index, result))

    def get_all(self) -> list[BatchResult]:
        return sorted((self.finished | self.emitted).values(), key=lambda result: result.index)
