"""Encodes a conversation for a protocol that has a separate field for the system prompt."""

from collections.abc import Sequence

from reactive_chat.domain.messages import Message
from reactive_chat.domain.parts import Text
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.history_cache import TurnEncoder, encode_history
from reactive_chat.providers.history_parts import is_blank
from reactive_chat.providers.history_rules import HistoryRules
from reactive_chat.providers.wire import Json, Wire


def split_system(
    wire: Wire, prompt: Prompt, rules: HistoryRules, encode: TurnEncoder, settings: object = None
) -> tuple[Sequence[str], list[Json]]:
    """Return the texts of the system prompt, and the other messages as `encode_history` does."""
    if all(m.role == "system" or (m.role == "user" and _is_empty(m)) for m in prompt.messages):
        raise wire.refuse("a prompt with no user message, or only an empty user message")

    def encode_all(messages: Sequence[Message]) -> list[Json]:
        if not messages or messages[0].role != "system":
            return encode(messages)
        return [{"system": [p.text for p in messages[0].parts if type(p) is Text]}, *encode(messages[1:])]

    encoded = encode_history(wire, prompt, rules, encode_all, settings)
    return encoded.pop(0)["system"] if encoded and "system" in encoded[0] else (), encoded


def _is_empty(message: Message) -> bool:
    return is_blank(message.text) and not message.media
