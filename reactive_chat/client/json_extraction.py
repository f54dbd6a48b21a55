"""Locates the JSON in a model's text, among reasoning, prose and code fences."""

import re

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.frozen import MAX_DEPTH

_TAG_NAME = r"(?:seed:|mm:)?(?:think|thinking|thought|reasoning|reflection|scratchpad)"
_TAG = rf"(?i:<(/?){_TAG_NAME}>|\[(/?)think\]|◁(/?)think▷)"
_MAX_TAG_LENGTH = 20
_STRING = r'"(?:[^"\\]++|\\.)*+"'

_ANY_TAG = compile_lazily(_TAG)
_FENCE = compile_lazily(r'`{3,12}(?:\w{1,20}(?=[\s{\["])(?!\s*```))?')
_PROSE_TOKEN = compile_lazily(rf"{_TAG}|```|[\[{{]")
# Without a delimiter after it, a quote is prose, and does not hide the tags that follow it.
_NESTED_TOKEN = compile_lazily(rf"(?<!\\){_STRING}(?=\s*+[,:\]}}])|{_TAG}|```|[\[\]{{}}]", re.DOTALL)
_STRING_VALUE = compile_lazily(rf"\s*+({_STRING})\s*+(?=```|\Z)", re.DOTALL)
_LINE_END = compile_lazily(r"[ \t.`*]*+(?:[\r\n]|\Z)")
_VALUE_PREFIX = compile_lazily(r"(?:\A|[\r\n:])[ \t`*]*\Z")
_OBJECT_START = compile_lazily(r'\{\s*+"')
_HEADING = compile_lazily(r"\[(?!true|false|null)[^\W\d][\w ]*\]")
# Unlike a citation or a placeholder, data starts with a string, a container, or a scalar and a comma.
_DATA_START = compile_lazily(r'\{\s*+"|\[\s*+(?:["\[{]|(?:-?\d[\d.eE+-]*+|true|false|null)\s*+,)')
_INCOMPLETE_START = compile_lazily(r"[\[{]\s*+/?[\w.+-]*+\s*+")
_MAX_START_LENGTH = 100
# A longer preamble may be reasoning whose opening tag is in the chat template.
_MAX_PREAMBLE_LENGTH = 300
_REASONING_END = re.compile(rf"(?i:</{_TAG_NAME}>|\[/think\]|◁/think▷)[\r\n]")
_WHITESPACE = "\ufeff \t\r\n"
_LEADING_WHITESPACE = compile_lazily(f"[{_WHITESPACE}]*")


class PreambleSkipper:
    """Passes on the JSON of a streamed answer, after reasoning, a code fence or a short preamble.

    JSON within a sentence or after long prose is not passed on, since only the complete text tells the answer
    from a draft or an example.
    """

    def __init__(self) -> None:
        self._state = "start"
        self._buffer = self._closing_tag = self._preamble = ""

    def feed(self, text: str) -> str:
        if self._state == "json":
            return text
        text, self._buffer = self._buffer + text, ""
        index = 0
        while self._state not in ("fence", "json"):
            if self._state in ("reasoning", "deferred"):
                pattern = re.escape(self._closing_tag) if self._state == "reasoning" else _REASONING_END
                if not (tag := re.compile(pattern).search(text, index)):
                    return self._buffer_text(text[index:][-_MAX_TAG_LENGTH:])
                self._state, index = "start", tag.end()
            elif self._state == "start":
                index = _LEADING_WHITESPACE.match(text, index).end()  # type: ignore[union-attr]
                if index == len(text):
                    return ""
                self._state, self._preamble = "json" if text[index] in '{"' else "prose", ""
            else:
                token = _PROSE_TOKEN.search(text, index)
                start = token.start() if token else max(index, len(text) - _MAX_TAG_LENGTH)
                self._preamble = (self._preamble + text[index:start])[-_MAX_PREAMBLE_LENGTH:]
                is_near_end = len(text) - start <= _MAX_START_LENGTH
                if not token or (is_near_end and _INCOMPLETE_START.fullmatch(text, start)):
                    return self._buffer_text(text[start:])
                index = self._read_token(token)
        text = text[index:]
        if self._state == "fence":
            if re.fullmatch(r"`{3,12}\w{0,20}", text):
                return self._buffer_text(text)
            self._state, text = "json", _FENCE.sub("", text, count=1)
        return text

    def _read_token(self, token: re.Match[str]) -> int:
        """Update the state for a tag, fence or bracket in prose. Return the index of the unread text."""
        if token.lastindex:
            self._state = "start" if token[token.lastindex] else "reasoning"
            self._closing_tag = _get_closing_tag(token[0])
            return token.end()
        if token[0] == "```":
            self._state = "fence"
        elif _DATA_START.match(token.string, token.start()):
            is_answer = len(self._preamble) < _MAX_PREAMBLE_LENGTH and _VALUE_PREFIX.search(self._preamble)
            self._state = "json" if is_answer else "deferred"
        else:
            self._preamble += token[0]
            return token.end()
        return token.start()

    def _buffer_text(self, text: str) -> str:
        self._buffer = text
        return ""


def extract_json(text: str) -> tuple[str, str]:
    """Return the JSON in `text`, and all of `text` after its reasoning, which is also the default JSON.

    Raises:
        ValueError: `text` has several different values, or one that is nested deeper than `MAX_DEPTH`.
    """
    scanner = _Scanner(text)
    scanner.scan_text()
    answer = text[scanner.answer_start :].strip(_WHITESPACE)
    containers = [block for block in scanner.blocks if block.startswith(("{", "["))]
    values = containers or scanner.blocks or scanner.values
    if len(set(values)) > 1:
        raise ValueError("it contains several different values, where one was asked for")
    return values[0] if values and (scanner.blocks or scanner.has_final_value) else answer, answer


class _Scanner:
    """Finds the fenced blocks and the outermost bracketed values after the reasoning, in one pass."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._start_answer(0)

    def _start_answer(self, index: int) -> None:
        index = _LEADING_WHITESPACE.match(self._text, index).end()  # type: ignore[union-attr]
        self.blocks: list[str] = []
        self.values: list[str] = []
        self.has_final_value = False
        self.answer_start = self._index = self._value_start = self._line_start = index
        self._block_start: int | None = None
        self._depth = 0
        self._skip_string_value()

    def scan_text(self) -> None:
        text = self._text
        while token := (_NESTED_TOKEN if self._depth else _PROSE_TOKEN).search(text, self._index):
            self._index, first = token.end(), text[token.start()]
            if first == '"':
                continue
            if token.lastindex:
                self._skip_tag(token[0], is_closing=bool(token[token.lastindex]))
            elif first == "`":
                self._toggle_fence(token.start())
            elif first in "[{":
                self._value_start = self._value_start if self._depth else token.start()
                self._depth += 1
                if self._depth > MAX_DEPTH:
                    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
            else:
                self._depth -= 1
                if not self._depth:
                    self._add_value(self._index)
        if self._depth:
            self._add_value(len(text))
        if self._block_start is not None:
            self._toggle_fence(len(text))

    def _skip_string_value(self) -> None:
        if string := _STRING_VALUE.match(self._text, self._index):
            self._index = string.end()

    def _skip_tag(self, tag: str, is_closing: bool) -> None:
        if is_closing:  # The chat template opened the block, so all of the text so far is reasoning.
            return self._start_answer(self._index)
        is_leading = self._index - len(tag) == self.answer_start
        end = self._text.find(closing_tag := _get_closing_tag(tag), self._index)
        self._index = self._line_start = len(self._text) if end < 0 else end + len(closing_tag)
        if is_leading:
            self._start_answer(self._index)

    def _toggle_fence(self, index: int) -> None:
        self._depth = 0
        if self._block_start is None:
            fence = _FENCE.match(self._text, index)
            self._block_start = self._index = fence.end() if fence else index
            self._skip_string_value()
        else:
            if block := self._text[self._block_start : index].strip():
                self.blocks.append(block)
            self._block_start = None

    def _add_value(self, end: int) -> None:
        """Within a sentence, brackets are a citation or a placeholder, and an object is only an example."""
        text, start = self._text, self._value_start
        if not self.values and _HEADING.fullmatch(text, start, end):
            return
        is_object, ends_line = _OBJECT_START.match(text, start), _LINE_END.match(text, end)
        prefix = text[max(self._line_start, start - _MAX_TAG_LENGTH) : start]
        if is_object or (ends_line and _VALUE_PREFIX.search(prefix)):
            self.values.append(text[start:end])
            self.has_final_value |= bool(ends_line)


def _get_closing_tag(opening_tag: str) -> str:
    return f"{opening_tag[0]}/{opening_tag[1:]}"
