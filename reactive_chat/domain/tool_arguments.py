"""Converts the argument text of a tool call to a JSON object, if it has exactly one meaning."""

import json
import re
from typing import Any

import msgspec

from reactive_chat._internal.lazy_regex import compile_lazily

CUSTOM_INPUT_KEY = "input"
"""The only argument of a call to a custom tool, whose input is free text."""

_check_json = msgspec.json.Decoder(msgspec.Raw).decode
_check_object = msgspec.json.Decoder(msgspec.defstruct("AnyObject", (), gc=False)).decode
_scan_value = json.JSONDecoder().raw_decode
_STRING = compile_lazily(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_WHITESPACE = compile_lazily(r"[ \t\r\n]*")
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class CompleteArguments(str):
    """The whole arguments of a call, which replace the fragments that a decoder emitted earlier."""


def normalize_tool_arguments(text: str) -> str | None:
    """Return `text` as the text of a JSON object, or None if it is truncated, invalid or ambiguous.

    A valid object is returned unchanged. Also accepted: blank text and `null` for no arguments, an object
    encoded as a JSON string, raw control characters in strings, and an object that is repeated or is
    adjacent to `{}` or `null`.
    """
    if is_json_object(text):
        return text
    try:
        objects = _split_objects(escape_control_characters(text))
        # The comparison is textual, because `1 == True`.
        distinct = {json.dumps(json.loads(item), sort_keys=True): item for item in reversed(objects)}
    except ValueError, RecursionError:
        return None
    distinct.pop("{}", None)
    first, *others = distinct.values() or ["{}"]
    return first if not others and is_json_object(first) else None


def parse_tool_arguments(text: str) -> dict[str, Any] | None:
    """Return the object that `normalize_tool_arguments` finds in `text`, or None."""
    try:
        return msgspec.json.decode(normalize_tool_arguments(text) or "", type=dict[str, Any])
    except ValueError, RecursionError:
        return None


def escape_control_characters(text: str) -> str:
    """Return the JSON `text`, which may be incomplete, with raw control characters in strings escaped."""
    return _STRING.sub(lambda match: match[0].translate(_CONTROL_ESCAPES), text)


def is_json_object(text: str) -> bool:
    """Return whether `text` is exactly one valid JSON object."""
    try:
        _check_object(text)
    except ValueError, RecursionError:
        return False
    return True


def is_truncated_json(text: str | bytes) -> bool:
    """Return whether `text` is the incomplete start of a JSON value."""
    try:
        _check_json(text)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def _split_objects(text: str) -> list[str]:
    """Return the text of each of the concatenated objects. Raise ValueError for a value of another type."""
    objects, end = [], 0
    while (start := _skip_whitespace(text, end)) < len(text):
        value, end = _scan_value(text, start)
        if isinstance(value, dict):
            objects.append(text[start:end])
        elif isinstance(value, str) and (decoded := normalize_tool_arguments(value)):
            objects.append(decoded)
        elif value is not None:
            raise ValueError("expected a JSON object")
    return objects


def _skip_whitespace(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    return match.end() if match else start
