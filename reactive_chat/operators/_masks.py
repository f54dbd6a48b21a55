"""Masks secrets in values that are streamed as deltas: text, JSON tool arguments and logprobs."""

import codecs
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from reactive_chat._internal.incremental_matcher import IncrementalMatcher
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Refusal, Text

type _TextPartType = type[Text | Reasoning | Refusal]
type _Logprob = Mapping[str, Any]

# At the end of a truncated stream, a shorter prefix of a secret is treated as ordinary text.
_MIN_PREFIX = 4
_MAX_BUFFERED = 1024
_JSON_TOKEN = re.compile(
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|(?P<open>(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z)"
    r'|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|\\|"|[^"\\]+'
)


def _feed_matcher(matcher: IncrementalMatcher, piece: str, is_last: bool, is_truncated: bool) -> list[str]:
    """Like `IncrementalMatcher.feed`, but at the end of a truncated stream a prefix of a secret matches."""
    if not is_truncated:
        return matcher.flush(piece) if is_last else matcher.feed(piece)
    pieces = matcher.feed(piece)
    pending, rest = matcher.pending_text, matcher.flush()
    if len(pending) >= _MIN_PREFIX:
        return [*pieces, pending, ""]
    return [*pieces[:-1], pieces[-1] + rest[0], *rest[1:]]


class TextMask:
    """Masks parts of one type. Provider state keeps its offset, and is dropped if its text is changed."""

    def __init__(self, matcher: IncrementalMatcher, mask: str, kind: _TextPartType) -> None:
        self.matcher, self._mask, self._part_type = matcher, mask, kind
        self.states: deque[tuple[int, ProviderState]] = deque()
        self._offset = 0
        self._has_changed = False
        self.emitted_length = 0
        """The number of characters in the matcher's buffer that were already emitted."""

    def emit_buffered_suffix(self) -> list[Part]:
        """Before a part of another type, emit a short buffered suffix early. It can still start a match."""
        if self.states and self._part_type is Reasoning:
            # Signed reasoning must be sent back to the provider as one block, before the text.
            return self.feed("", None, True, False)
        pending = self.matcher.pending_text
        is_short = self.emitted_length < len(pending) < _MIN_PREFIX
        if not is_short or self.states or len(copy(self.matcher).flush()) > 1:
            return []
        text, self.emitted_length = pending[self.emitted_length :], len(pending)
        return [self._part_type(text)]

    def feed(self, text: str, state: ProviderState | None, is_last: bool, is_truncated: bool) -> list[Part]:
        if state:
            self.states.append((self._offset + len(self.matcher.pending_text) + len(text), state))
            is_last |= len(self.states) > _MAX_BUFFERED
        return self.build_parts(_feed_matcher(self.matcher, text, is_last, is_truncated))

    def build_parts(self, pieces: list[str]) -> list[Part]:
        parts: list[Part] = []
        for index, piece in enumerate(pieces):
            start, end = self._offset + self.emitted_length, self._offset + len(piece)
            self.emitted_length = max(0, start - end)
            if index % 2:
                parts.append(self._part_type(self._mask))
                while self.states and self.states[0][0] < end:
                    self.states.popleft()
                self._has_changed = True
            else:
                while self.states and self.states[0][0] <= end:
                    state_offset, state = self.states.popleft()
                    text = piece[start - self._offset : state_offset - self._offset]
                    parts.append(self._part_type(text, None if self._has_changed else state))
                    start, self._has_changed = max(start, state_offset), False
                if start < end:
                    parts.append(self._part_type(piece[start - self._offset :]))
            self._offset = end
        return parts


class ArgumentsMask:
    """Masks JSON text. Strings are matched in decoded form, and emitted with their original escapes."""

    def __init__(self, matcher: IncrementalMatcher, mask: str) -> None:
        self._matcher, self._mask = matcher, json.dumps(mask)[1:-1]
        self._is_in_string = False
        self._partial_escape = ""
        self._source_characters: list[str] = []
        self._scalar = ""
        self._scalar_has_secret = False

    def feed(self, piece: str, is_last: bool, is_truncated: bool) -> str:
        output: list[str] = []
        text, self._partial_escape = self._partial_escape + piece, ""
        for match in _JSON_TOKEN.finditer(text):
            if not (token := match[0]):
                break
            if match.lastgroup and not is_last:
                self._partial_escape += token
            elif token == '"':
                self._write(self._matcher.flush(), output)
                output += self._flush_scalar(), token
                self._is_in_string = not self._is_in_string
            else:
                if token[0] == "\\" and len(token) > 1 and not match.lastgroup:
                    self._source_characters.append(token)
                    token = json.loads(f'"{token}"')
                else:
                    self._source_characters += token
                self._write(self._matcher.feed(token), output)
        if is_last:
            self._write(_feed_matcher(self._matcher, "", True, is_truncated), output)
            output.append(self._flush_scalar())
        return "".join(output)

    def _write(self, pieces: list[str], output: list[str]) -> None:
        offset = 0
        for index, piece in enumerate(pieces):
            source = self._source_characters[offset : offset + len(piece)]
            offset += len(piece)
            if self._is_in_string:
                output += [self._mask] if index % 2 else source
            elif index % 2:
                self._scalar_has_secret = True
            else:
                for char in source:
                    if (char.isalnum() or char in "+-.") and len(self._scalar) < _MAX_BUFFERED:
                        self._scalar += char
                    else:
                        output += self._flush_scalar(), char
        del self._source_characters[:offset]

    def _flush_scalar(self) -> str:
        """A number that contains a secret becomes a string, so that the JSON stays valid."""
        scalar = f'"{self._mask}"' if self._scalar_has_secret else self._scalar
        self._scalar, self._scalar_has_secret = "", False
        return scalar


class LogprobsMask:
    """Drops the tokens that overlap a secret."""

    def __init__(self, matcher: IncrementalMatcher) -> None:
        self._matcher = matcher
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending: deque[tuple[int, int, _Logprob]] = deque()
        self._input_offset = self._output_offset = 0

    def feed(self, entries: Sequence[_Logprob], is_last: bool, is_truncated: bool) -> list[_Logprob]:
        texts, kept = [], []
        for entry in entries:
            text = str(entry.get("token", ""))
            if isinstance(data := entry.get("bytes"), tuple) and data:
                text = self._decoder.decode(bytes(b % 256 for b in data if isinstance(b, int)))
            start, self._input_offset = self._input_offset, self._input_offset + len(text)
            # A token that ends inside a character belongs to that character too.
            self._pending.append((start, self._input_offset + bool(self._decoder.getstate()[0]), entry))
            texts.append(text)
        for index, piece in enumerate(_feed_matcher(self._matcher, "".join(texts), is_last, is_truncated)):
            self._output_offset += len(piece)
            while index % 2 and self._pending and self._pending[0][0] < self._output_offset:
                self._pending.popleft()
            while self._pending and self._pending[0][1] <= self._output_offset:
                kept.append(self._pending.popleft()[2])
        return kept + [entry for *_, entry in self._pending if is_last and not is_truncated]
