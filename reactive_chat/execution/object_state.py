"""What identifies an object's content: its data, without positions, caches or the state of connections."""

import re
import sys
from contextlib import suppress
from copyreg import dispatch_table
from dataclasses import fields, is_dataclass
from numbers import Integral
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from reactive_chat._internal.extras import import_extra

_MEMORY_ADDRESS = re.compile(r"0x[0-9a-fA-F]+|\bfd=\d+")
_HTTP_SETTINGS = ("base_url", "headers", "params", "auth")
_SDK_SETTINGS = ("base_url", "api_key", "auth_token", "organization", "project")
# The attributes that count, by package and base class. The others change whenever the object is used.
_CLIENT_SETTINGS: dict[str, dict[str, tuple[str, ...]]] = {
    "httpx": {"Client": _HTTP_SETTINGS, "AsyncClient": _HTTP_SETTINGS},
    "httpx2": {"Client": _HTTP_SETTINGS, "AsyncClient": _HTTP_SETTINGS},
    "requests": {"Session": _HTTP_SETTINGS},
    "aiohttp": {"ClientSession": ("headers", "auth")},
    "openai": {"BaseClient": _SDK_SETTINGS},
    "anthropic": {"BaseClient": _SDK_SETTINGS},
    "sqlalchemy": {"Engine": ("url",), "Connection": ("engine",), "Session": ("bind", "info")},
    "concurrent": {"Executor": ()},
    "queue": {"Queue": ()},
    "asyncio": dict.fromkeys(("Queue", "Lock", "Semaphore", "Event", "AbstractEventLoop"), ()),
    "threading": dict.fromkeys(("Semaphore", "Event"), ()),
}


def get_state(value: Any) -> object:
    """Return the values that stand for `value`. Raises if it cannot be pickled."""
    match value:
        case type():
            return value.__qualname__
        case ModuleType():
            return value.__name__
        case FunctionType():
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
        case CodeType():
            return value.co_qualname, value.co_code, value.co_consts, value.co_names
        case CellType():
            return value.cell_contents
    if is_dataclass(value):  # Without the values of cached properties.
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    library = type(value).__module__.partition(".")[0]
    if clients := _CLIENT_SETTINGS.get(library):
        for base in type(value).__mro__:
            if (names := clients.get(base.__name__)) is not None:
                return [getattr(value, name, None) for name in names]
    if library == "reactive_chat" and callable(getattr(type(value), "identity", None)):
        return value.identity()
    if library == "pandas" and isinstance(value, tuple) and value._fields[:1] == ("Index",):  # type: ignore[attr-defined]
        return value._fields, _drop_position(value[0]), value[1:]  # type: ignore[attr-defined]
    if library == "numpy" and hasattr(value, "tolist"):
        if type(value).__name__ == "ndarray" and value.dtype.kind in "biuf":
            return value.dtype.str, value.shape, value.tobytes()
        return value.dtype.names, value.dtype.kind in "mM" and value.dtype.str, value.tolist()
    if library in ("pandas", "polars", "pyarrow") and (cells := _get_cells(value)):
        return cells
    reduce = dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    # The fourth and fifth elements are iterators over the items of a list or dict subclass.
    return reduced if isinstance(reduced, str) else [*reduced[:3], *[list(i or ()) for i in reduced[3:5]]]


def _get_cells(value: object) -> object:
    """A table's or Series' labels and cells, without its memory layout. None for any other `value`."""
    narwhals = import_extra("narwhals", "data")
    data = None
    with suppress(narwhals.exceptions.DuplicateError):  # Repeated column names.
        data = narwhals.from_native(value, pass_through=True, eager_only=True, allow_series=True)
    if not isinstance(data, narwhals.DataFrame | narwhals.Series):
        return None
    index = narwhals.maybe_get_index(data)
    labels = None if index is None else list(index)
    if isinstance(data, narwhals.Series):
        return labels, _drop_position(data.name), data.to_list()
    return labels, data.columns, data.rows()


def remove_row_position(item: Any) -> object:
    """Return only the row of a pair from `DataFrame.iterrows`, and any other `item` unchanged."""
    pandas = sys.modules.get("pandas")
    is_pair = pandas and type(item) is tuple and len(item) == 2 and isinstance(item[1], pandas.Series)
    return item[1] if is_pair and item[0] is item[1].name else item


def _drop_position(label: object) -> object:
    """A row's integer label is normally its position, which changes when an earlier row is removed."""
    return None if isinstance(label, Integral) else label


def describe_handle(value: Any) -> str:
    """Describe a connection, file or lock, equally in every process."""
    sqlite3: Any = sys.modules.get("sqlite3")
    if sqlite3 and isinstance(value, sqlite3.Connection):  # Its repr does not name the database.
        with suppress(sqlite3.ProgrammingError):  # It is closed, or belongs to another thread.
            cursor = value.cursor()
            cursor.row_factory = None
            return repr(cursor.execute("PRAGMA database_list").fetchone())
    return _MEMORY_ADDRESS.sub("", repr(value))
