"""The result of a batch row."""

from decimal import Decimal
from typing import Any

from msgspec import Struct

from reactive_chat.domain.response import FinishReason
from reactive_chat.domain.usage import Usage


class BatchResult[Item = Any, Value = Any](Struct, frozen=True):
    """The outcome of one row.

    Attributes:
        index: The item's index in the input.
        item: The input item.
        value: The row's stream, reduced to one value, or None if the row failed.
        usage: The total usage of the row's requests, including those of its sub-agents.
        error: The error that ended the row's stream, if any.
        resumed: Whether every response came from the checkpoint.
        cost: The cost of `usage`, each request at its own model's price, or None if one is unknown.
        model: The model of the row's last response.
        finish_reason: The finish reason of that response.
    """

    index: int
    item: Item
    value: Value | None = None
    usage: Usage = Usage()
    error: Exception | None = None
    resumed: bool = False
    cost: Decimal | None = None
    model: str | None = None
    finish_reason: FinishReason | None = None
