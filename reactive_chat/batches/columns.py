"""Converts Python values to columns whose types Parquet can store."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
import narwhals as nw

from reactive_chat._internal.surrogates import escape_surrogates
from reactive_chat._internal.type_aliases import resolve_alias
from reactive_chat.batches.input_reader import is_missing
from reactive_chat.domain.value import Value

_SCALAR_TYPES = {
    str: nw.String(),
    bool: nw.Boolean(),
    int: nw.Int64(),
    float: nw.Float64(),
    bytes: nw.Binary(),
    datetime: nw.Datetime("us"),  # Before its base class.
    date: nw.Date(),
    time: nw.Time(),
    timedelta: nw.Duration("us"),
}
_DECIMAL_PRECISION, _MIN_DECIMAL_SCALE = 38, 9
_MAX_DEPTH = 8


class Column(NamedTuple):
    dtype: Any
    cells: list[Any]


def build_column(values: Sequence[Any], hint: Any = Any, enclosing: tuple[Any, ...] = ()) -> Column:
    """The type covers both `hint` and `values`. Values that have no common type become text.

    `enclosing` has the hints of the enclosing columns, which end a recursive type.
    """
    is_plain = set(map(type, values)) <= {NoneType, str, bool, int}
    cells, hints = list(values if is_plain else map(_normalize_cell, values)), _expand_hint(hint)
    classes = set(map(type, cells)) - {NoneType} | {get_origin(member) or member for member in hints}
    kinds, nested = set(map(_get_kind, classes)), (*enclosing, hint)
    kind: Any = kinds.pop() if len(kinds) == 1 else float if kinds == {int, float} else None
    if len(enclosing) < _MAX_DEPTH and (hint is Any or hint not in enclosing):
        if kind is list:
            return _build_list_column(cells, hints, nested)
        has_dynamic_keys = any(get_origin(member) in (dict, Mapping) for member in hints)
        if kind is dict and not has_dynamic_keys and (columns := build_field_columns(cells, hint, nested)):
            rows = zip(cells, *[column.cells for column in columns.values()], strict=True)
            records = [None if cell is None else dict(zip(columns, row, strict=True)) for cell, *row in rows]
            return Column(nw.Struct({name: column.dtype for name, column in columns.items()}), records)
    dtype = _select_scalar_type(kind, [cell for cell in cells if cell is not None])
    convert = {float: float, str: escape_surrogates}.get(kind) if dtype else _format_cell
    cells = [None if cell is None else convert(cell) for cell in cells] if convert else cells
    return Column(dtype or nw.String(), cells)


def build_field_columns(
    values: Sequence[Any], hint: Any, enclosing: tuple[Any, ...] = ()
) -> dict[str, Column]:
    """Return a column for each field that `hint` declares, or that one of `values` has."""
    hints: dict[str, Any] = {}
    for member in *_expand_hint(hint), *dict.fromkeys(map(type, values)):
        for name, declared in _get_field_hints(get_origin(member) or member).items():
            hints[name] = Union[hints.get(name, declared), declared]  # noqa: UP007
    records = list(map(get_fields, values))
    names = dict.fromkeys([*hints, *[name for record in records for name in record]])
    return {
        name: build_column([record.get(name) for record in records], hints.get(name, Any), enclosing)
        for name in names
    }


def matches_hint(value: Any, hint: Any) -> bool:
    """Whether `value` has a class that `hint` allows, or the keys of such a TypedDict."""
    return any(
        cls.__required_keys__ <= value.keys() <= _get_field_hints(cls).keys()
        if type(value) is dict and hasattr(cls, "__required_keys__")
        else type(value) is cls
        for cls in [get_origin(member) or member for member in _expand_hint(hint)]
    )


def get_fields(value: Any) -> Mapping[str, Any]:
    """Return the fields of an entity. Any other `value` has none."""
    cls: Any = type(value)
    if _get_kind(cls) is not dict:
        return {}
    if isinstance(value, Mapping):
        return {str(name): cell for name, cell in value.items()}
    declared = {name: getattr(value, name, None) for name in _get_field_hints(cls)}
    return declared | (getattr(value, "__pydantic_extra__", None) or {})


@lru_cache(256)
def _get_field_hints(cls: Any) -> dict[str, Any]:
    if hasattr(cls, "model_fields"):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if is_dataclass(cls):
        names = [field.name for field in fields(cls)]
    elif hasattr(cls, "__required_keys__"):  # A TypedDict, also that of typing_extensions.
        names = [*cls.__required_keys__, *cls.__optional_keys__]
    else:
        names = [] if issubclass(cls, Value) else getattr(cls, "__struct_fields__", [])
    hints = {}
    with suppress(NameError, TypeError):  # An annotation names a local type, so the values decide.
        hints = get_type_hints(cls) if names else {}
    return {name: hints.get(name, Any) for name in (*hints, *sorted(names)) if name in names}


@lru_cache(256)
def _get_kind(cls: Any) -> type:
    """Return the scalar base class of `cls`, `dict` for a record, `list` for a collection, or `object`."""
    if issubclass(cls, Mapping) or _get_field_hints(cls):
        return dict
    scalar = next((base for base in (*_SCALAR_TYPES, Decimal) if issubclass(cls, base)), None)
    return scalar or (list if issubclass(cls, Sequence | Set) else object)


def _expand_hint(hint: Any) -> list[Any]:
    """Return the classes and generic aliases that `hint` allows, apart from None."""
    hint = resolve_alias(hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, Annotated):
        return [
            member for a in (arguments if origin is Union else arguments[:1]) for member in _expand_hint(a)
        ]
    if origin is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
        return [type(_normalize_cell(value)) for value in arguments or hint if value is not None]
    if hint in (Any, NoneType, object) or not isinstance(origin or hint, type):
        return []
    # Such as `EmailStr` and `PastDate`, whose values have another class.
    return [] if hint.__module__.startswith("pydantic.") else [hint]


def _normalize_cell(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if is_missing(value):
        return None
    if type(value).__module__ == "numpy":  # A time in nanoseconds would become an int.
        return (value.astype(f"{value.dtype.kind}8[us]") if value.dtype.kind in "mM" else value).tolist()
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_dict"):  # A row or a table.
        return value.to_dict()
    return value.root if hasattr(type(value), "model_fields") and value.__pydantic_root_model__ else value


def _build_list_column(cells: list[Any], hints: list[Any], enclosing: tuple[Any, ...]) -> Column:
    declared = tuple([argument for hint in hints for argument in get_args(hint) if argument is not ...])
    lists = [sorted(cell, key=repr) if isinstance(cell, Set) else cell for cell in cells]
    flat = [element for cell in lists for element in cell or ()]
    dtype, converted = build_column(flat, Union[declared] if declared else Any, enclosing)  # noqa: UP007
    elements = iter(converted)
    return Column(nw.List(dtype), [None if c is None else list(islice(elements, len(c))) for c in cells])


def _select_scalar_type(kind: Any, cells: list[Any]) -> Any:
    """Return None if no type holds all of `cells` exactly."""
    if kind is Decimal:
        if not all(cell.is_finite() for cell in cells):
            return None
        scale = max([_MIN_DECIMAL_SCALE, *[-cell.as_tuple().exponent for cell in cells]])
        digit_count = scale + max([0, *[cell.adjusted() + 1 for cell in cells]])
        return nw.Decimal(_DECIMAL_PRECISION, scale) if digit_count <= _DECIMAL_PRECISION else None
    if kind in (datetime, time) and any(cell.tzinfo for cell in cells):
        return nw.Datetime("us", "UTC") if kind is datetime and all(c.tzinfo for c in cells) else None
    limit = {int: 2**63, float: 2**53}.get(kind)
    if limit and any(type(cell) is int and not -limit <= cell < limit for cell in cells):
        return None
    return _SCALAR_TYPES.get(kind)


def _format_cell(cell: Any) -> str:
    """Return JSON for data, and the plain text of a single value such as a path."""
    if isinstance(cell, Value):
        return cell.to_json()
    if isinstance(cell, BaseException):
        return escape_surrogates(f"{type(cell).__name__}: {cell}")
    with suppress(TypeError, ValueError, RecursionError):
        data = msgspec.to_builtins(
            cell, str_keys=True, enc_hook=lambda other: get_fields(other) or str(other)
        )
        return escape_surrogates(data) if isinstance(data, str) else msgspec.json.encode(data).decode()
    return escape_surrogates(str(cell))
