"""Converts what a tool returns to the content of its result."""

import json
from collections.abc import Sequence
from inspect import isawaitable

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.surrogates import escape_surrogates
from reactive_chat.domain.media import Media
from reactive_chat.tools.streaming import STREAM_TYPES

ToolOutput = str | Sequence[str | Media]


def convert_thread_result(result: object) -> ToolOutput | None:
    """The output of a function that returned `result`, or None if `result` is work that has yet to run."""
    is_lazy = isawaitable(result) or isinstance(result, STREAM_TYPES)
    return None if is_lazy else convert_output(result)


def convert_output(result: object) -> ToolOutput:
    if isinstance(result, Media):
        return [result]
    if isinstance(result, list | tuple) and any(isinstance(item, Media) for item in result):
        return [item if isinstance(item, Media) else _to_text(item) for item in result]
    return _to_text(result)


def _to_text(result: object) -> str:
    if not isinstance(result, str):
        data = import_extra("pydantic_core", "tools").to_jsonable_python(result, fallback=msgspec.to_builtins)
        result = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return escape_surrogates(result)
