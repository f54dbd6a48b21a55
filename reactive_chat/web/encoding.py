"""The base class of the response formats."""

from abc import ABC, abstractmethod
from json import JSONEncoder
from typing import Any

from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.usage import Usage
from reactive_chat.operators._final_output import FinalOutput
from reactive_chat.operators._usage import UsageTotal

# ASCII only: some clients split lines at U+2028, and a lone surrogate cannot be encoded as UTF-8.
to_json = JSONEncoder(separators=(",", ":")).encode


class Encoder(ABC):
    """Encodes the signals of one subscription as the text of a response body."""

    is_streamed = True
    has_text_errors = False
    """Whether the client shows the body of an HTTP error to the user."""
    allows_ids = True
    """Whether the format's clients accept event ids, and so reconnect by themselves."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.final_output = FinalOutput()
        """The requests whose output was sent in a format that has no reset."""
        self._total = UsageTotal()

    def encode_start(self) -> str:
        """What follows the headers. It is called first, and is not sent if the response is an HTTP error."""
        return ""

    @abstractmethod
    def encode_item(self, item: Any) -> str: ...

    @abstractmethod
    def encode_end(self) -> str: ...

    @abstractmethod
    def encode_error(self, error: dict[str, Any]) -> str: ...

    def update_usage(self, chunk: ChatResponse) -> bool:
        """Add the usage of `chunk` to `usage`, the total of all requests. Return whether it changed."""
        if not self._total.add_chunk(chunk):
            return False
        self.usage = self._total.usage
        return True
