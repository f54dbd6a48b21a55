"""What a protocol requires of a conversation. `history.Normalizer` applies these rules."""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from reactive_chat.domain.messages import Message
from reactive_chat.providers.wire import JsonMapping

type StateKind = Literal[
    "metadata", "reasoning", "content", "media_source", "server_call", "server_result", "client_call"
]
type StateClass = tuple[StateKind, str]
"""The kind of a provider's state, and the call id if it is a call or a result. A "media_source" is
content that the `Media` part after it belongs to."""


class HistoryRules(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are the rules of a strict chat template.

    Attributes:
        call_id: A regular expression for call ids. It must match nine alphanumeric characters.
        alternates: Whether the first message must be the user's, and adjacent roles must differ.
        inline_system: Whether system messages may follow a reply. Otherwise one may be at index 0.
        separator: The text between merged messages, or "" if each remains a separate block.
        separates_results: Returns whether a reply must separate tool results from the given user message.
        tools_as_text: Whether the request cannot contain tool calls and results.
        media_roles: The roles that may have media, besides "user".
        named_roles: The roles whose `name` is sent.
        strict_reply: Claude's rules for an assistant message: it cannot end with reasoning, or precede
            its first reasoning with text, and the final one cannot end with whitespace.
        conversation_fields: The fields of `extra_body` that refer to earlier messages on the server.
        classify_state: Classifies the data of the provider's own state.
        adopt_state: Converts the data of a message dict's state to that of the provider's own states.
    """

    call_id: str = ".+"
    alternates: bool = True
    inline_system: bool = False
    separator: str = "\n\n"
    separates_results: Callable[[Message], bool] | None = None
    tools_as_text: bool = False
    media_roles: tuple[str, ...] = ("assistant", "tool")
    named_roles: tuple[str, ...] = ()
    strict_reply: bool = False
    conversation_fields: tuple[str, ...] = ()
    classify_state: Callable[[JsonMapping], StateClass] = lambda data: ("metadata", "")
    adopt_state: Callable[[JsonMapping], Sequence[JsonMapping]] = lambda data: ()
