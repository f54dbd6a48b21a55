"""The result of `Batch.estimate`."""

from collections.abc import Mapping
from decimal import Decimal
from html import escape

import msgspec


class BatchEstimate(msgspec.Struct, frozen=True):
    """What a batch would send, and the most that those requests can cost.

    Attributes:
        request_count: The requests that rows start before their first new answer.
        prompt_tokens: Their estimated prompt tokens.
        max_cost: Their cost at the highest rates that can apply, if each prompt takes a token for each
            byte and each answer reaches its output limit. It is None if a price or a limit is unknown.
        row_count: The number of items.
        resumed_count: The rows that the checkpoint replays in full.
        missing_count: The missing items.
        errors: By row index, the error of each row that failed before it had a request.
        unknowns: What the numbers leave out, as a sentence for each kind, such as "tool_rounds".
    """

    request_count: int
    prompt_tokens: int
    max_cost: Decimal | None
    row_count: int
    resumed_count: int
    missing_count: int
    errors: Mapping[int, Exception]
    unknowns: Mapping[str, str]

    def __repr__(self) -> str:
        return "\n- ".join([self._format_summary(), *self.unknowns.values()])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(text)}</li>" for text in self.unknowns.values())
        return f"<div><p><b>{self._format_summary()}</b></p><ul>{items}</ul></div>"

    def _format_summary(self) -> str:
        cost = "unknown" if self.max_cost is None else f"{self.max_cost.normalize():,f}"
        return (
            f"Requests: {self.request_count:,}. Prompt tokens: about {self.prompt_tokens:,}. Maximum cost: "
            f"{cost}. Rows: {self.row_count:,} ({self.resumed_count:,} checkpointed, "
            f"{self.missing_count:,} missing, {len(self.errors):,} failed)."
        )
