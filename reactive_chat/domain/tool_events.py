"""What a streaming tool emits while it runs."""

from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.surrogates import escape_surrogates
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.value import Value


class ToolProgress(Value, frozen=True):
    """An item of a streaming tool that reaches only the application, and is no part of the tool's result.

    Attributes:
        data: The `data` of the resulting `ToolEvent`.
    """

    data: Any


class ToolEvent(Value, frozen=True):
    """One item that a running tool has emitted.

    Attributes:
        call_id: The id of the tool call.
        name: The tool's name.
        data: The item, or the `data` of a `ToolProgress`.
        is_progress: Whether the item was a `ToolProgress`.
    """

    call_id: str
    name: str
    data: Any
    is_progress: bool = False

    def to_serializable(self) -> ToolEvent:
        """Return a copy whose `data` is plain JSON data.

        A sub-agent's chunk or message becomes its text, without reasoning, tool calls or metadata. A value
        that has no JSON form becomes the name of its type, such as "<Lock>".
        """
        if type(self.data) is str:
            return replace(self, data=escape_surrogates(self.data))
        convert = import_extra("pydantic_core", "tools").to_json
        try:
            text = convert(self.data, fallback=_convert_unknown, bytes_mode="base64", inf_nan_mode="null")
            return replace(self, data=msgspec.json.decode(text))
        except ValueError:  # Such as a reference cycle.
            return replace(self, data=f"<{type(self.data).__name__}>")


def _convert_unknown(value: object) -> object:
    # `ChatResponse` is defined in a module that imports this one.
    if isinstance(value, AssistantMessage) or (isinstance(value, Value) and hasattr(value, "tool_events")):
        return value.text  # type: ignore[attr-defined]
    return asdict(value) if isinstance(value, msgspec.Struct) else f"<{type(value).__name__}>"
