"""Finds literal strings and bounded patterns in text that arrives in chunks."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from reactive_chat._internal.compat.regex import compile_prefix_pattern
from reactive_chat.domain.errors import ConfigurationError

_PREFIX_LENGTH = 8


@lru_cache(maxsize=64)
def _compile_literals(strings: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str], list[str]]:
    """Return a pattern for `strings`, a pattern for their prefixes, and the sorted strings."""

    def build_prefix(string: str) -> str:
        first, *rest = map(re.escape, string[:_PREFIX_LENGTH])
        return first + "".join(rf"(?:{char}|\Z)" for char in rest)

    literal_pattern = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
    prefix_pattern = "|".join(sorted(set(map(build_prefix, strings))))
    return re.compile(literal_pattern or "(?!)"), re.compile(prefix_pattern or "(?!)"), sorted(strings)


class IncrementalMatcher:
    """Releases text as soon as it cannot be the start of a match.

    Matching is leftmost-longest, and independent of chunk boundaries. Results have the form of `re.split`:
    text and matches alternate, with possibly empty text at both ends.
    """

    def __init__(self, strings: Iterable[str | re.Pattern[str]]) -> None:
        targets: frozenset[Any] = frozenset(strings)
        if "" in targets:
            raise ConfigurationError("A search string must not be empty")
        patterns = [pattern for pattern in targets if not isinstance(pattern, str)]
        literal, self._literal_prefixes, self._strings = _compile_literals(targets.difference(patterns))
        self._patterns = [literal, *patterns]
        self._prefix_patterns = list(map(compile_prefix_pattern, patterns))
        self._max_literal_length = max(map(len, self._strings), default=0)
        self._lookbehind_size = max((window_size for _, window_size in self._prefix_patterns), default=0)
        # Text already released, kept for lookbehind assertions.
        self._lookbehind = ""
        self.pending_text = ""

    def feed(self, chunk: str) -> list[str]:
        if not (self.pending_text or self._lookbehind_size or self._literal_prefixes.search(chunk)):
            return [chunk]
        return self._release(chunk, is_last=False)

    def flush(self, chunk: str = "") -> list[str]:
        """Process the final `chunk`, and release all buffered text."""
        return self._release(chunk, is_last=True)

    def _release(self, chunk: str, is_last: bool) -> list[str]:
        text, position, parts = self._lookbehind + self.pending_text + chunk, len(self._lookbehind), []
        end = len(text) if is_last else self._find_partial_match(text, position)
        # Each pattern's next match is cached, so that no text is searched twice.
        matches = [match for pattern in self._patterns if (match := pattern.search(text, position))]
        while matches and (first := min(matches, key=lambda m: (m.start(), -m.end()))).start() < end:
            parts += [text[position : first.start()], first[0]]
            position = first.end()
            if position > end:
                end = self._find_partial_match(text, position)
            candidates = (m if m.start() >= position else m.re.search(text, position) for m in matches)
            matches = list(filter(None, candidates))
        self.pending_text, size = text[end:], self._lookbehind_size
        self._lookbehind = "" if is_last else text[end - size if end > size else 0 : end]
        parts.append(text[position:end])
        return parts

    def _find_partial_match(self, text: str, start: int) -> int:
        """Return the first index from `start` at which more text could complete a match."""
        first = size = len(text)
        offset = size - self._max_literal_length + 1
        while prefix := self._literal_prefixes.search(text, offset if offset > start else start):
            suffix = text[prefix.start() :]
            if any(string.startswith(suffix) and string != suffix for string in self._strings):
                first = prefix.start()
                break
            offset = prefix.start() + 1
        for pattern, window_size in self._prefix_patterns:
            partial_match = pattern.search(text, size - window_size if size - window_size > start else start)
            if partial_match and partial_match.start() < first:
                first = partial_match.start()
        return first
