"""Removes from the start of a continuation the text that the subscriber already has."""

from itertools import takewhile
from operator import eq

from reactive_chat.domain.errors import BadRequestError

# A continuation that repeats this many characters of the prefix, and then differs, is a new answer.
_NEW_ANSWER_LENGTH = 16


class EchoFilter:
    """Some servers echo the prefix. The whitespace after it is not sent, so the model may repeat that too."""

    def __init__(self, prefix: str, whitespace: str, *, may_echo: bool) -> None:
        self._echoes = (prefix, prefix.lstrip()) if may_echo else ()
        self._whitespace, self._withheld = whitespace, ""

    @property
    def is_done(self) -> bool:
        """Whether `feed` returns every further delta unchanged."""
        return not (self._echoes or self._whitespace)

    def feed(self, delta: str, *, is_last: bool = False) -> str:
        """Return the new text in `delta`. Raises `BadRequestError` if the model ignored the prefix."""
        if self._echoes:
            delta = self._remove_echo(self._withheld + delta, is_last)
        if self._whitespace and delta:
            length = len([*takewhile(bool, map(eq, delta, self._whitespace, strict=False))])
            delta, remainder = delta[length:], self._whitespace[length:]
            self._whitespace = "" if delta else remainder
            return delta.lstrip(" ") if remainder else delta
        return delta

    def _may_be_echo(self, text: str) -> bool:
        return any(echo.startswith(text) for echo in self._echoes)

    def _remove_echo(self, text: str, is_last: bool) -> str:
        echo = next(filter(text.startswith, self._echoes), "")
        if not echo:
            if not is_last and self._may_be_echo(text):
                self._withheld = text
                return ""
            if len(start := text[:_NEW_ANSWER_LENGTH]) == _NEW_ANSWER_LENGTH and self._may_be_echo(start):
                raise BadRequestError("The model began a new answer instead of completing the prefix")
        self._echoes = ()
        return text[len(echo) :]
