"""The four message types."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from msgspec import UNSET, UnsetType
from msgspec.structs import force_setattr

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.lifetime import Watchable
from reactive_chat.domain.media import Media
from reactive_chat.domain.parts import Part, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.value import Value

# Callers may pass any sequence of parts and strings. It is stored as a tuple of parts.
if TYPE_CHECKING:
    type Content = str | Sequence[str | Text | Media]
    type AssistantContent = str | Sequence[str | Part]
else:
    Content = str | tuple[Text | Media, ...]
    AssistantContent = str | tuple[Part, ...]


class _Message(Value, Watchable, frozen=True, tag_field="role"):
    role: ClassVar[str]
    _part_types: ClassVar[frozenset[type]] = frozenset({Text, Media})

    content: AssistantContent

    def __post_init__(self: Any) -> None:
        if type(self.content) is not str:
            self._normalize_content()
        if self.name is not UNSET:
            self._convert_strings()

    def _normalize_content(self) -> None:
        if type(self.content) is tuple and self._part_types.issuperset(map(type, self.content)):
            return
        if isinstance(self.content, str):
            return self._convert_strings()
        items = self.content if isinstance(self.content, (list, tuple)) else [self.content]
        parts = tuple([Text(part) if isinstance(part, str) else part for part in items])
        for part in parts:
            if self._part_types.isdisjoint(type(part).__mro__):
                raise ConfigurationError(f"{type(self).__name__}.content cannot hold a {type(part).__name__}")
        force_setattr(self, "content", parts)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The content as a tuple of parts. A non-empty str is one `Text` part."""
        content: Any = self.content
        return content if type(content) is not str else (Text(content),) if content else ()

    @property
    def text(self) -> str:
        """The concatenated `Text` parts."""
        content = self.content
        if isinstance(content, str):
            return content
        return "".join([part.text for part in content if isinstance(part, Text)])

    @property
    def media(self) -> tuple[Media, ...]:
        """The `Media` parts."""
        return self._filter_parts(Media)

    def _filter_parts[P](self, part_type: type[P]) -> tuple[P, ...]:
        content = self.content
        return () if isinstance(content, str) else tuple([p for p in content if isinstance(p, part_type)])


class SystemMessage(_Message, frozen=True, tag="system"):
    """Instructions for the model.

    Attributes:
        content: A str, or a sequence of strings and `Text` parts.
        name: The name of the participant. It is sent only to protocols that have such a field.
    """

    role = "system"
    _part_types = frozenset({Text})

    content: Content
    name: str | UnsetType = UNSET


class UserMessage(_Message, frozen=True, tag="user"):
    """A message from the user.

    Attributes:
        content: A str, or a sequence of strings, `Text` parts and `Media` parts.
        name: The name of the participant. It is sent only to protocols that have such a field.
    """

    role = "user"

    content: Content
    name: str | UnsetType = UNSET


class ToolMessage(_Message, frozen=True, tag="tool"):
    """The result of a tool call.

    Attributes:
        content: A str, or a sequence of strings, `Text` parts and `Media` parts.
        tool_call_id: The `id` of the `ToolCall`.
        name: The name of the tool.
        is_error: Whether `content` describes a failure.
        detail: The exception that the tool raised, as text. It is never sent to a provider.
        edited_arguments: The JSON arguments that the call was approved with, if they replaced the model's.
    """

    role = "tool"

    content: Content
    tool_call_id: str
    name: str = ""
    is_error: bool = False
    detail: str | None = None
    edited_arguments: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if type(self.content) is not str:
            self._normalize_content()
        is_exact = type(self.tool_call_id) is type(self.name) is str
        if not is_exact or self.detail is not None or self.edited_arguments is not UNSET:
            self._convert_strings()


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """A model's reply, or one delta of it. Pass it back unchanged as conversation history.

    Attributes:
        content: A str, or a sequence of strings and parts of any type.
        properties: Additional JSON data about the message.
        name: The name of the participant. It is sent only to protocols that have such a field.
    """

    role = "assistant"
    _part_types = frozenset(get_args(Part))

    content: AssistantContent = ""
    properties: Mapping[str, Any] = EMPTY
    name: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if type(self.content) is not str:
            self._normalize_content()
        if self.properties is not EMPTY:
            self._freeze("properties")
        if self.name is not UNSET:
            self._convert_strings()

    @property
    def reasoning(self) -> str:
        """The concatenated `Reasoning` parts."""
        return "".join([part.text for part in self._filter_parts(Reasoning)])

    @property
    def refusal(self) -> str | None:
        """The concatenated `Refusal` parts, or None."""
        return "".join([part.text for part in self._filter_parts(Refusal)]) or None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The complete tool calls."""
        return self._filter_parts(ToolCall)

    @property
    def tool_call_deltas(self) -> tuple[ToolCallDelta, ...]:
        """The fragments of tool calls that are still streaming."""
        return self._filter_parts(ToolCallDelta)

    def _repr_markdown_(self) -> str:
        from reactive_chat.notebook._card import render_message_card

        return render_message_card(self)


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage
