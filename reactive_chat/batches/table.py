"""A batch's results as a pandas or polars DataFrame."""

from collections.abc import AsyncIterable, Collection, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import narwhals as nw

from reactive_chat.batches.columns import Column, build_column, build_field_columns, get_fields, matches_hint
from reactive_chat.batches.input_reader import count_items, iterate_items
from reactive_chat.batches.results import BatchResult
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.response import ChatResponse

_TOKEN_COLUMNS = "prompt_tokens", "completion_tokens", "total_tokens"
_COLUMN_HINTS: dict[str, Any] = {"item": Any, "value": Any, "text": str, **dict.fromkeys(_TOKEN_COLUMNS, int)}
_COLUMN_HINTS |= {"error": str, "cost": float, "model": str, "finish_reason": str, "resumed": bool}
_OBJECT_COLUMNS = "item", "value", "text", "error"


class FieldClashError(ConfigurationError):
    """`table` has the rows that were already paid for."""

    table: Any = None


def find_field_clash(field_prefix: str | None, result: BatchResult) -> FieldClashError | None:
    for name in get_fields(result.value) if field_prefix is not None else ():
        if f"{field_prefix}{name}" in _COLUMN_HINTS:
            return FieldClashError(
                f"The field {name!r} of row {result.index} clashes with the table's column "
                f"'{field_prefix}{name}'. Pass field_prefix='value_', or field_prefix=None for no field "
                "columns. This error's `table` attribute has the rows that finished"
            )
    return None


def add_unfinished_rows(results: Iterable[BatchResult], items: object, error: Exception) -> list[BatchResult]:
    """Give `error` to each row without a result, if the length of `items` is known."""
    by_index = {result.index: result for result in results}
    # An input that can be read only once does not give its items again.
    is_repeatable = not isinstance(items, (Iterator, AsyncIterable))
    padded = chain(iterate_items(items) if is_repeatable else (), repeat(None))
    for index, item in enumerate(islice(padded, count_items(items) or 0)):
        by_index.setdefault(index, BatchResult(index, item, error=error))
    return [by_index[index] for index in sorted(by_index)]


def build_table(
    library: Any,
    rows: list[BatchResult],
    items: Any,
    output_types: Collection[Any],
    field_prefix: str | None,
    is_storable: bool,
) -> Any:
    """`library` is pandas or polars. Unless `is_storable`, some columns hold the original objects."""
    cells = {name: [_get_cell(row, name) for row in rows] for name in _COLUMN_HINTS}
    value_hint = _select_value_hint(cells["value"], output_types)
    columns = {
        name: build_column(cells[name], hint)
        if is_storable or name not in _OBJECT_COLUMNS
        else Column(nw.Object(), cells[name])
        for name, hint in (_COLUMN_HINTS | {"value": value_hint}).items()
    }
    if field_prefix is not None:
        for name, column in build_field_columns(cells["value"], value_hint).items():
            columns.setdefault(field_prefix + name, column)  # A field that clashes here has no values.
    if library.__name__ == "polars":
        schema = {name: column.dtype for name, column in columns.items()}
        data = {name: column.cells for name, column in columns.items()}
        return nw.from_dict(data, schema, backend=library).to_native()
    series = {name: library.Series(c.cells, dtype=_get_pandas_type(c.dtype)) for name, c in columns.items()}
    # Labels are set last, by position, since they may repeat.
    table, indexes = library.DataFrame(series), [row.index for row in rows]
    if isinstance(items, (library.Series, library.DataFrame)):
        return table.set_axis(items.index)
    return table if indexes == list(table.index) else table.set_axis(indexes)


def _get_cell(row: BatchResult, name: str) -> Any:
    if name == "text":
        value = row.value
        return value.text if isinstance(value, ChatResponse) else value if isinstance(value, str) else None
    cell = getattr(row.usage if name in _TOKEN_COLUMNS else row, name)
    return float(cell) if name == "cost" and cell is not None else cell


def _select_value_hint(values: list[Any], output_types: Collection[Any]) -> Any:
    """Return the declared type of `values`. An operator may have replaced the entities with other values."""
    sample = next((value for value in values if value is not None), None)
    hints = [hint for hint in output_types if sample is None or matches_hint(sample, hint)]
    return hints[-1] if hints else Any


def _get_pandas_type(dtype: Any) -> Any:
    # pandas cannot read its own Parquet file if a column has a nested Arrow type.
    if dtype.is_nested() or dtype == nw.Object:
        return object
    return "str" if dtype == nw.String else nw.Schema({"": dtype}).to_pandas("numpy_nullable")[""]
