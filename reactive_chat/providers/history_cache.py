"""Encodes only the new messages of a conversation that repeats the message objects of its last request.

An entry references no message, and is removed as soon as one of its messages is freed. The ids in it are
therefore never those of other objects, and it retains no content that the program has dropped.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import msgspec

from reactive_chat.domain.lifetime import watch_lifetimes
from reactive_chat.domain.messages import Message
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.history import Checkpoint, Normalizer
from reactive_chat.providers.history_rules import HistoryRules
from reactive_chat.providers.wire import Json, Wire

type TurnEncoder = Callable[[Sequence[Message]], list[Json]]
"""Encodes normalized messages. The result for a turn without media must not depend on another turn."""

_MIN_MESSAGES = 32
_MAX_ENTRIES = 128


class _Entry(msgspec.Struct, frozen=True):
    """The messages of a request. Many are never sent again, so a first entry has only the last one's id."""

    settings: object
    message_count: int
    last_ids: list[int]
    watchers: list[object]
    checkpoint: Checkpoint | None = None
    encoded: Sequence[Json] = ()

    def is_prefix(self, messages: Sequence[Message]) -> bool:
        start = self.message_count - len(self.last_ids)
        return self.last_ids == [*map(id, messages[start : self.message_count])]


_entries: dict[Hashable, _Entry] = {}


def encode_history(
    wire: Wire,
    prompt: Prompt,
    rules: HistoryRules,
    encode: TurnEncoder,
    settings: object = None,
) -> list[Json]:
    """Normalize and encode the messages of `prompt`.

    Args:
        wire: The protocol and its target.
        prompt: The messages and options.
        rules: The protocol's rules.
        encode: The protocol's encoder.
        settings: All that `rules` and `encode` depend on, besides `wire`.

    Returns:
        A new list. Its items are shared with other requests, so copy one to change it.
    """
    messages, target = prompt.messages, wire.target
    normalizer = Normalizer(prompt, target.origin, rules)
    if len(messages) < _MIN_MESSAGES:
        return encode(normalizer.normalize())
    # The first messages may be common to many conversations.
    key = target.origin, target.model, id(messages[_MIN_MESSAGES - 1])
    settings = type(wire), target, normalizer.settings, settings
    on_freed = partial(_entries.pop, key)  # The weak reference becomes the default value.
    entry = _entries.get(key)
    if entry is None or entry.settings != settings or not entry.is_prefix(messages):
        if len(_entries) >= _MAX_ENTRIES:
            _entries.clear()  # Unlike eviction of the oldest entry, this needs no lock.
        if watchers := watch_lifetimes(messages[-1:], on_freed):
            _entries[key] = _Entry(settings, len(messages), [id(messages[-1])], watchers)
        return encode(normalizer.normalize())
    if not entry.checkpoint or (added := normalizer.resume(entry.checkpoint, entry.message_count)) is None:
        entry, normalizer = _Entry(settings, 0, [], []), Normalizer(prompt, target.origin, rules)
        added = normalizer.normalize()
    encoded = [*entry.encoded, *encode(added)]
    new_messages = messages[entry.message_count :]
    checkpoint = normalizer.create_checkpoint() if added and normalizer.is_cacheable() else None
    if checkpoint and (watchers := watch_lifetimes(new_messages, on_freed)):
        ids = [*entry.last_ids, *map(id, new_messages)]
        watchers += entry.watchers
        _entries[key] = _Entry(settings, len(messages), ids, watchers, checkpoint, tuple(encoded))
    return encoded
