"""The ordered parts of a message."""

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import astuple

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.media import Media
from reactive_chat.domain.value import Value


class _Part(Value, frozen=True, tag_field="kind"):
    """The base class of parts. In JSON, `kind` identifies the subclass."""


class ProviderState(_Part, frozen=True, tag="state"):
    """Opaque provider data, such as a signature, encrypted reasoning or a server-side tool block.

    It is either a part of its own or the `state` of another part.

    Attributes:
        origin: The provider that produced it. It is sent back to that provider only.
        data: The provider's JSON data.
    """

    origin: str
    data: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        self._freeze("origin", "data")


class _TextPart(_Part, frozen=True):
    text: str
    state: ProviderState | None = None

    def __post_init__(self) -> None:
        if type(self.text) is not str:
            self._convert_strings()


class Text(_TextPart, frozen=True, tag="text"):
    """A text part of a message.

    Attributes:
        text: The text, or one delta of it.
        state: Provider data. In a stream, it ends a sequence of text deltas and applies to all of them.
    """


class Reasoning(_TextPart, frozen=True, tag="reasoning"):
    """The model's reasoning, or a summary of it.

    Attributes:
        text: The reasoning, or one delta of it.
        state: Provider data, as for `Text`.
    """


class Refusal(_TextPart, frozen=True, tag="refusal"):
    """The model's explanation of why it declined to answer.

    Attributes:
        text: The explanation, or one delta of it.
        state: Provider data, as for `Text`.
    """


class ToolCall(_Part, frozen=True, eq=False, tag="tool_call"):
    """A complete tool call for the client to execute.

    Attributes:
        id: The identifier that the result's `tool_call_id` refers to.
        type: Always "function".
        name: The name of the tool.
        arguments: The arguments, as a JSON string.
        state: Provider data to send back with the call.
        binding: On a call that may need approval, an opaque token that ties a decision to this call of this
            turn. It is part of the JSON, is never sent to a provider, and does not count in comparisons.
    """

    id: str
    type: str = "function"
    name: str = ""
    arguments: str = "{}"
    state: ProviderState | None = None
    binding: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.type != "function" or not isinstance(self.arguments, str):
            raise ConfigurationError("ToolCall requires type='function' and arguments as a JSON string")
        is_exact = type(self.id) is type(self.type) is type(self.name) is type(self.arguments) is str
        if not is_exact or self.binding is not UNSET:
            self._convert_strings()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ToolCall) and astuple(self)[:-1] == astuple(other)[:-1]

    def __hash__(self) -> int:
        return hash((self.id, self.name, self.arguments))

    def _get_repr_fields(self) -> dict[str, Any]:
        return {name: item for name, item in super()._get_repr_fields().items() if name != "binding"}


class ToolCallDelta(_Part, frozen=True, tag="tool_call_delta"):
    """A fragment of a tool call that is still streaming.

    Attributes:
        index: The call's position in the message. All fragments of one call have the same index.
        id: The call's id, if known.
        name: The tool's name, if known.
        arguments: The next fragment of the JSON arguments.
    """

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    def __post_init__(self) -> None:
        if not type(self.id) is type(self.name) is type(self.arguments) is str:
            self._convert_strings()


Part = Text | Reasoning | Refusal | ToolCall | ToolCallDelta | Media | ProviderState
