"""A request's messages and options, and conversion from strings and dicts."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Unpack, get_args

from msgspec.structs import force_setattr

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.message_dicts import parse_message_dict
from reactive_chat.domain.messages import Message, UserMessage
from reactive_chat.domain.options import NO_OPTIONS, ChatOptions, Options
from reactive_chat.domain.value import Value

type MessageLike = str | Message | Mapping[str, Any]

_MESSAGE_TYPES = frozenset(get_args(Message))


class Prompt(Value, frozen=True, gc=True):
    """The input of one request.

    Attributes:
        messages: The conversation, oldest first. Strings and dicts are converted to messages.
        options: The request's options.
    """

    messages: Sequence[Message]
    options: ChatOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        force_setattr(self, "messages", as_messages(self.messages))

    @classmethod
    def of(cls, prompt: PromptLike, **options: Unpack[Options]) -> Prompt:
        """Convert any supported form of prompt to a `Prompt`.

        Args:
            prompt: A `Prompt`, a str, a message, a Chat Completions dict, or a list of the last three.
            **options: Overrides for the prompt's options.

        Raises:
            ConfigurationError: A message or an option is invalid.
        """
        if not isinstance(prompt, Prompt):
            return cls(prompt, NO_OPTIONS.merge(**options) if options else NO_OPTIONS)  # type: ignore[arg-type]
        return replace_options(prompt, prompt.options.merge(**options)) if options else prompt


type PromptLike = Prompt | MessageLike | Sequence[MessageLike]


def replace_options(prompt: Prompt, options: ChatOptions) -> Prompt:
    """Return `prompt` with `options`. Unlike `replace`, this does not check every message again."""
    if options is not prompt.options:
        force_setattr(prompt := copy(prompt), "options", options)
    return prompt


def as_messages(messages: MessageLike | Sequence[MessageLike]) -> tuple[Message, ...]:
    items: Any = messages if isinstance(messages, (list, tuple)) else (messages,)
    if _MESSAGE_TYPES.issuperset(map(type, items)):
        return tuple(items)
    return tuple([item if type(item) in _MESSAGE_TYPES else _as_message(item) for item in items])


def _as_message(item: object) -> Message:
    if isinstance(item, str):
        return UserMessage(item)
    if isinstance(item, (dict, Mapping)):  # The check for a dict is much faster than that for its ABC.
        return parse_message_dict(item)
    if not isinstance(item, Message):
        raise ConfigurationError(f"A prompt item must be a str, message or dict, got {type(item).__name__}")
    return item
