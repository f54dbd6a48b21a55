"""Combines an approver's edit of masked arguments with the values that the model sent."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.parts import ToolCall


def normalize_arguments(arguments: str) -> bytes:
    """Equal for equal JSON, whatever its spacing and key order. Unlike with `==`, 1 differs from true."""
    return _encode(_decode(arguments))


def restore_masked_values(call: ToolCall, edited: str, shown: Sequence[str]) -> str:
    """`edited`, with `call`'s own value wherever that was left as one of the `shown` forms has it."""
    values, original = _decode(edited), _decode(call.arguments)
    views = [view for view in map(_decode, shown) if _encode(view) != _encode(original)]
    if not views or not isinstance(values, dict):
        return edited
    for view in views:
        values = _restore(values, view, original)
    restored = msgspec.json.encode(values).decode()
    for mask in (mask for view in views for mask in _find_masks(view, original)):
        if (text := _encode(mask).decode()[1:-1]) in restored and text not in _encode(original).decode():
            raise ConfigurationError(
                f"The edited arguments of call {call.id!r} contain the mask {mask!r} where its original is "
                "not known. Nothing ran. Leave that value unchanged, or pass the real one"
            )
    return restored


def _restore(value: Any, view: Any, original: Any) -> Any:
    if _encode(value) == _encode(view):
        return original
    if type(value) is type(view) is type(original) is dict:
        common_keys = value.keys() & view.keys() & original.keys()
        return value | {key: _restore(value[key], view[key], original[key]) for key in common_keys}
    if type(value) is type(view) is type(original) is list and len(view) == len(original):
        originals: dict[bytes, dict[bytes, Any]] = {}
        for shown_item, item in zip(view, original, strict=True):
            originals.setdefault(_encode(shown_item), {})[_encode(item)] = item
        # An item may have moved, so it is restored only if it can stand for just one original.
        candidates = [list(originals.get(_encode(item), {}).values()) for item in value]
        return [found[0] if len(found) == 1 else item for item, found in zip(value, candidates, strict=True)]
    return value


def _find_masks(view: Any, original: Any) -> Iterator[str]:
    if type(view) is type(original) is dict:
        for key in view.keys() & original.keys():
            yield from _find_masks(view[key], original[key])
    elif type(view) is type(original) is list:
        for pair in zip(view, original, strict=False):
            yield from _find_masks(*pair)
    elif isinstance(view, str) and view != original:
        text = str(original)
        mask = view[_get_common_length(view, text) :]
        mask = mask[: len(mask) - _get_common_length(mask[::-1], text[::-1])]
        yield from filter(None, [mask, "[REDACTED]" if "[REDACTED]" in mask else ""])


def _get_common_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _decode(arguments: str) -> Any:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(arguments or "{}")
    return arguments.encode(errors="replace").decode()


def _encode(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
