"""The part of history normalization that concerns the content of one message."""

import re
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, cast, get_args

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.surrogates import escape_surrogates
from reactive_chat.domain.message_dicts import DICT_ORIGIN
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.tool_arguments import normalize_tool_arguments
from reactive_chat.providers.history_reader import HistoryReader
from reactive_chat.providers.history_rules import HistoryRules, StateKind

_BASE_TYPES = frozenset(get_args(Message | Part))
_TYPES_WITH_STATE = frozenset({Text, Reasoning, Refusal, ToolCall})
_match_tool_name = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}").fullmatch


class ContentCleaner:
    """Removes the content that a provider rejects from the messages of `reader`, as they are read.

    Attributes:
        has_media: Whether a message so far had media.
        has_mutable_value: Whether a message or part so far was of a subclass with `frozen=False`.
        has_unanswered_call: Whether the provider's state had a call that a later turn could answer.
        server_call_ids: The ids of the calls in the provider's state so far.
    """

    def __init__(self, reader: HistoryReader, origin: str, rules: HistoryRules) -> None:
        self._reader, self._origin, self._rules = reader, origin, rules
        self.server_call_ids: set[str] = set()
        self.has_media = self.has_mutable_value = self.has_unanswered_call = False

    def clean[M: Message](self, message: M) -> M:
        """Return `message` with its valid content, which is "" if there is none."""
        content: Any = message.content
        if type(content) is str:
            return replace(message, content="") if content.isspace() else message
        parts: list[Part] = []
        has_delta = has_blank_text = False
        for part in content:
            if type(part) not in _BASE_TYPES:
                part, content = self._convert_subclass(part), None  # A subclass can equal its replacement.
            if type(part) in _TYPES_WITH_STATE:
                if part.state is not None and part.state.origin != self._origin:
                    part = replace(part, state=next(iter(self._adopt_state(part.state)), None))
                if type(part) is Refusal:
                    part = Text(part.text, part.state)
                if type(part) is Text and is_blank(part.text):
                    has_blank_text = True
            elif type(part) is ProviderState:
                states = [part] if part.origin == self._origin else self._adopt_state(part)
                parts += [state for state in states if self._is_paired(state)]
                continue
            elif type(part) is ToolCallDelta:
                has_delta = True
            else:
                self.has_media = True
            parts.append(part)
        if has_delta:
            parts = [*_complete_calls(parts, self._reader.extract_results())]
        if has_blank_text:
            parts = _remove_blank_text(parts, self._rules)
        cleaned = trim_reply(parts, self._rules) if type(message) is AssistantMessage else tuple(parts)
        return message if cleaned and cleaned == content else replace(message, content=cleaned or "")

    def to_base_types(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Convert the instances of subclasses, since normalization and the encoders compare exact types."""
        is_exact = _BASE_TYPES.issuperset(map(type, messages))
        return messages if is_exact else [*map(self._convert_subclass, messages)]

    def _convert_subclass[T: msgspec.Struct](self, value: T) -> T:
        self.has_mutable_value |= not value.__struct_config__.frozen
        return _to_base_type(value)

    def _adopt_state(self, state: ProviderState) -> list[ProviderState]:
        """Convert the state of a message dict to the provider's own. That of another provider is removed."""
        adopted = self._rules.adopt_state(state.data) if state.origin == DICT_ORIGIN else ()
        return [ProviderState(self._origin, data) for data in adopted]

    def _is_paired(self, state: ProviderState) -> bool:
        """Whether `state` is valid: a call needs its result, and a result its call."""
        kind, call_id = self._rules.classify_state(state.data)
        if kind not in ("server_call", "server_result", "client_call"):
            return True
        if self._rules.tools_as_text or kind == "server_result":
            return call_id in self.server_call_ids
        self.server_call_ids.add(call_id)
        if call_id in self._server_result_ids or (
            kind == "client_call" and call_id in self._reader.extract_results()
        ):
            return True
        self.has_unanswered_call = True
        # The server resumes its own call if the turn is sent back before the next user message.
        return kind == "server_call" and self._reader.is_open()

    @cached_property
    def _server_result_ids(self) -> set[str]:
        states = (p for m in self._reader.messages for p in m.parts if isinstance(p, ProviderState))
        classes = (self._rules.classify_state(p.data) for p in states if p.origin == self._origin)
        return {call_id for kind, call_id in classes if kind == "server_result"}


def _to_base_type[T](value: T) -> T:
    if type(value) in _BASE_TYPES:
        return value
    base: Any = next(filter(_BASE_TYPES.__contains__, type(value).__mro__))
    return cast(T, base(**{name: getattr(value, name) for name in base.__struct_fields__}))


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def classify_part(part: Part, rules: HistoryRules) -> StateKind:
    if type(part) is ProviderState:
        return rules.classify_state(part.data)[0]
    if type(part) is Text and is_blank(part.text):
        return "metadata"
    return "reasoning" if type(part) is Reasoning else "content"


def _remove_blank_text(parts: Sequence[Part], rules: HistoryRules) -> list[Part]:
    """Remove blank text, unless it carries state that the provider needs."""

    def is_removable(part: Part) -> bool:
        if type(part) is not Text or not is_blank(part.text):
            return False
        return not part.state or rules.classify_state(part.state.data)[0] == "metadata"

    kept: list[Part] = []
    for is_removed, group in groupby(parts, is_removable):
        if not is_removed:
            kept += group
        elif kept and type(previous := kept[-1]) is Text:
            # Whitespace may be the only separator between two passages.
            whitespace = "".join([part.text for part in group if type(part) is Text])
            kept[-1] = replace(previous, text=previous.text + whitespace)
    return kept


def _complete_calls(parts: Sequence[Part], result_ids: Container[str]) -> Iterator[Part]:
    """Remove truncated calls, except that one with a result becomes a call without arguments."""
    call_ids = {part.id for part in parts if type(part) is ToolCall}
    for part in parts:
        if type(part) is not ToolCallDelta:
            yield part
        elif part.id in result_ids and part.id not in call_ids:
            call_ids.add(part.id)
            yield ToolCall(part.id, "function", part.name)


def trim_reply(parts: list[Part], rules: HistoryRules) -> tuple[Part, ...]:
    """Return the `parts` of a reply with a valid end, or none if they have no content."""
    end = len(parts)
    while end and classify_part(parts[end - 1], rules) in ("metadata", "reasoning"):
        end -= 1
    return tuple(parts[:end] if rules.strict_reply or not end else parts)


def repair_tool_name(name: str) -> str:
    """Return `name` in a form that every protocol accepts."""
    if _match_tool_name(name):
        return name
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    return (name if _match_tool_name(name[:64]) else f"_{name}")[:64]


def repair_arguments(text: str) -> str:
    """Return the text of a JSON object. Arguments that have no such meaning become its "value"."""
    if arguments := normalize_tool_arguments(text):
        return arguments
    try:
        return msgspec.json.encode({"value": msgspec.json.decode(text)}).decode()
    except ValueError, RecursionError:
        return msgspec.json.encode({"value": escape_surrogates(text)}).decode()
