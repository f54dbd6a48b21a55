"""Encodes the calls and results of a normalized history, as several protocols need them."""

from typing import Any

import msgspec

from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_arguments import CUSTOM_INPUT_KEY
from reactive_chat.providers.wire import JsonMapping, to_json_text

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def get_error_prefix(result: ToolMessage) -> str:
    """Return the prefix that marks a failed result, for protocols that have no error flag."""
    return "Error: " if result.is_error and not result.text.startswith("Error") else ""


def get_result_text(result: ToolMessage) -> str:
    """Return the text of `result`, after its error prefix."""
    if type(result.content) is str and not result.is_error:
        return result.content
    return get_error_prefix(result) + result.text


def get_custom_input(call: ToolCall, state: JsonMapping) -> str | None:
    """Return the free text of a call that `state` marks as custom in either OpenAI protocol, or None."""
    if state.get("type") != "custom" and state.get("item", {}).get("type") != "custom_tool_call":
        return None
    return to_json_text(parse_arguments(call).get(CUSTOM_INPUT_KEY, ""))


def parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Parse the arguments of a normalized call."""
    try:
        return _decode_object(call.arguments)
    except ValueError, RecursionError:  # Valid JSON can still have a number that is out of range.
        return {"value": call.arguments}
