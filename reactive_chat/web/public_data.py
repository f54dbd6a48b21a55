"""Converts the application's values to JSON data that a client may see."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.usage import Usage
from reactive_chat.domain.value import Value


def to_public_data(item: Any) -> Any:
    _check_public_data(item)
    return msgspec.json.decode(msgspec.json.encode(item, enc_hook=_dump_model))


def _dump_model(item: Any) -> Any:
    if not hasattr(item, "model_dump"):
        raise ConfigurationError(f"An item of type {type(item).__name__} is not JSON serializable")
    return item.model_dump(mode="json", by_alias=True)


def _check_public_data(item: Any) -> None:
    """Reject nested messages and errors, which would expose reasoning, tool calls or provider state."""
    if item is None or isinstance(item, (str, int, float, Usage)):
        return
    if isinstance(item, (Value, BaseException)):
        raise ConfigurationError(f"Cannot send {type(item).__name__}, which may be private. Map it to a dict")
    for member in _iter_members(item):
        _check_public_data(member)


def _iter_members(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping):
        yield from item.values()
    elif isinstance(item, (list, tuple, set, frozenset)):
        yield from item
    elif isinstance(item, msgspec.Struct):
        yield from msgspec.structs.astuple(item)
    elif dataclasses.is_dataclass(item):
        yield from (getattr(item, field.name) for field in dataclasses.fields(item))
    elif hasattr(item, "model_dump"):
        yield from dict(item).values()
