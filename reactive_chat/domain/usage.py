"""Token counts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import astuple, force_setattr, replace

from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.value import Value

MAX_COUNT = 2**40
_FIELDS_BY_UNIT = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cache_read_tokens": "cached_tokens",
    "cache_write_tokens": "cache_write_tokens",
    "output_reasoning_tokens": "reasoning_tokens",
}


class UsageDetail(Value, frozen=True):
    """A part of a `Usage` that is priced separately. Its tokens are included in the counts of the `Usage`.

    Attributes:
        units: Counts by the unit names of genai-prices, such as `input_tokens`, `cache_write_1h_tokens`,
            `input_audio_tokens` and `web_searches`. A general unit includes the more specific ones.
        conditions: What selects other than the standard rates, such as `{"service_tier": "flex"}`.
        model: The model that is billed, unless it is the response's.
        provider: The provider of `model` if it may not be the response's, or the falsy `msgspec.UNSET`.
    """

    units: Mapping[str, int]
    conditions: Mapping[str, str] = EMPTY
    model: str | None = None
    provider: str | UnsetType = UNSET  # JSON omits it.

    def __post_init__(self) -> None:
        self._freeze("units", "conditions")


class Usage(Value, frozen=True):
    """Token counts. An unknown count is None, never 0. `+` adds the counts of two requests.

    Attributes:
        prompt_tokens: The input tokens, including cache reads and writes.
        completion_tokens: The output tokens, including reasoning.
        total_tokens: The total. The default is the sum of the two, if both are known.
        cached_tokens: The prompt tokens read from the cache.
        cache_write_tokens: The prompt tokens written to the cache.
        reasoning_tokens: The completion tokens used for reasoning.
        estimated: True if a count is an estimate instead of the provider's.
        details: The parts that are billed at other rates than plain tokens, or the falsy `msgspec.UNSET`.
    """

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    estimated: bool = False
    details: tuple[UsageDetail, ...] | UnsetType = UNSET  # JSON omits it, so stored keys stay valid.

    def __post_init__(self) -> None:
        prompt, completion = self.prompt_tokens, self.completion_tokens
        if self.total_tokens is None and prompt is not None and completion is not None:
            force_setattr(self, "total_tokens", prompt + completion)

    def over(self, earlier: Usage | None) -> Usage:
        """Return these counts, with the unknown ones taken from `earlier`, a report of the same request."""
        if earlier is None:
            return self
        prompt = earlier.prompt_tokens if self.prompt_tokens is None else self.prompt_tokens
        completion = earlier.completion_tokens if self.completion_tokens is None else self.completion_tokens
        is_total_unknown = self.total_tokens is None and (prompt is None or completion is None)
        return Usage(
            prompt,
            completion,
            earlier.total_tokens if is_total_unknown else self.total_tokens,
            earlier.cached_tokens if self.cached_tokens is None else self.cached_tokens,
            earlier.cache_write_tokens if self.cache_write_tokens is None else self.cache_write_tokens,
            earlier.reasoning_tokens if self.reasoning_tokens is None else self.reasoning_tokens,
            self.estimated,
            tuple(self.details or earlier.details or ()) or UNSET,
        )

    def get_counts(self) -> tuple[Any, ...]:
        """Return the six token counts, in the order of the fields."""
        return astuple(self)[:6]

    def to_units(self) -> dict[str, int | None]:
        """Return the token counts by the unit names of a `UsageDetail`."""
        return {unit: getattr(self, field) for unit, field in _FIELDS_BY_UNIT.items()}

    @classmethod
    def from_units(cls, units: Mapping[str, Any]) -> Usage:
        """Return the token counts among `units`, the inverse of `to_units`."""
        counts: dict[str, Any] = {field: units.get(unit) for unit, field in _FIELDS_BY_UNIT.items()}
        return cls(**counts)

    def __add__(self, other: Usage | None) -> Usage:
        if other is None:
            return self
        if not isinstance(other, Usage):
            return NotImplemented
        counts = map(add_counts, self.get_counts(), other.get_counts(), strict=True)
        details = (*(self.details or ()), *(other.details or ()))
        return build_usage(counts, self.estimated or other.estimated, details)

    def __radd__(self, other: int | None) -> Usage:
        """Support 0 as the start value of `sum()`, and None as that of a running total."""
        return NotImplemented if other else self


def build_usage(counts: Iterable[Any], estimated: bool, details: Sequence[UsageDetail] | UnsetType) -> Usage:
    return Usage(*counts, estimated, tuple(details) if details else UNSET)  # type: ignore[call-arg]


def get_remaining_units(usage: Usage) -> dict[str, int]:
    """Return the token counts that are in none of the details."""
    return {
        unit: max((count or 0) - sum(detail.units.get(unit, 0) for detail in usage.details or ()), 0)
        for unit, count in usage.to_units().items()
    }


def itemize_usage(usage: Usage) -> Usage:
    """Give a request its own detail, because a price tier depends on the size of one request's prompt."""
    units = {unit: count for unit, count in usage.to_units().items() if count}
    return usage if usage.details or not units else replace(usage, details=(UsageDetail(units),))


def attribute_usage(usage: Usage, provider: str | None, model: str | None) -> Usage:
    """Name the billed model in the details, so that its rates apply within another model's usage."""
    units = {unit: count for unit, count in get_remaining_units(usage).items() if count}
    details = [
        replace(detail, model=detail.model or model, provider=detail.provider or provider or UNSET)
        for detail in (*(usage.details or ()), *([UsageDetail(units)] if units else ()))
    ]
    return build_usage(usage.get_counts(), usage.estimated, details)


def sanitize_count(count: Any) -> int | None:
    """Return a provider's count as an int, or None if it is invalid, such as -1."""
    return int(count) if type(count) in (int, float) and 0 <= count < MAX_COUNT else None


def add_counts(first: int | None, second: int | None) -> int | None:
    """Add two counts, ignoring None. Return None if both are None."""
    return second if first is None else first + (second or 0)
