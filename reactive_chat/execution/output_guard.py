"""Lets a meter pause or end a request, depending on the size of its output."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any


class OutputGuard(ABC):
    """Either method raises to end the request with an error."""

    @abstractmethod
    def check_output(self, token_count: int) -> Coroutine[Any, Any, None] | None:
        """Gets the estimated tokens per candidate after each read. A returned coroutine pauses reading."""

    @abstractmethod
    def check_truncation(self, completion_tokens: int | None) -> None:
        """Called before a response finishes with `length`, with the provider's count if there is one."""
