"""Digests of requests, which are equal in every process for equal content."""

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256

import msgspec

from reactive_chat.domain.messages import Message
from reactive_chat.domain.prompt import Prompt
from reactive_chat.operators._masked_calls import remove_marks


def digest_parts(*parts: object) -> bytes:
    """Digest JSON data and domain values. The order of a dict counts, as it does in a schema."""
    return sha256(msgspec.json.encode(parts)).digest()


def digest_request(identity: object, prompt: Prompt) -> bytes:
    """Digest a model's identity and all that `prompt` sends."""
    return digest_parts(identity, remove_marks(prompt.messages), prompt.options.on_the_wire())


def remove_history(messages: Sequence[Message], history: Sequence[Message]) -> Iterator[Message]:
    """Yield `messages` without one equal message for each one in `history`."""
    counts = Counter(map(msgspec.json.encode, history))
    for message in messages:
        if counts and counts[encoded := msgspec.json.encode(message)]:
            counts[encoded] -= 1
        else:
            yield message
