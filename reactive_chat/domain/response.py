"""`ChatResponse` and its parts. It represents both a stream's chunks and an aggregated response."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, Self

from msgspec import UNSET, UnsetType, field
from msgspec.structs import force_setattr, replace

from reactive_chat.domain.citations import Citation, read_citations
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.failure import Failure
from reactive_chat.domain.frozen import EMPTY, FrozenDict
from reactive_chat.domain.messages import AssistantMessage, ToolMessage, UserMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.domain.tool_rounds import find_pending_calls
from reactive_chat.domain.usage import Usage
from reactive_chat.domain.value import Value


class FinishReason(StrEnum):
    """Why generation ended, normalized across providers."""

    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    CONTENT_FILTER = "content_filter"
    CANCELLED = "cancelled"
    OTHER = "other"

    # Lowercase aliases, so that `FinishReason.stop` matches its printed form.
    stop = STOP
    length = LENGTH
    tool_calls = TOOL_CALLS
    content_filter = CONTENT_FILTER
    cancelled = CANCELLED
    other = OTHER


class GenerationMetadata(Value, frozen=True):
    """Metadata of one candidate.

    Attributes:
        finish_reason: Why generation ended. It is None until then.
        raw_finish_reason: The provider's original finish reason.
        role: The role of the message's author.
        logprobs: One entry per token, if log probabilities were requested.
        extras: Provider-specific data, such as `safety_ratings`.
    """

    finish_reason: FinishReason | None = None
    raw_finish_reason: str | None = None
    role: str = "assistant"
    logprobs: Sequence[Mapping[str, Any]] = ()
    extras: Mapping[str, Any] = EMPTY

    def __post_init__(self) -> None:
        if self.finish_reason is not None and type(self.finish_reason) is not FinishReason:
            force_setattr(self, "finish_reason", FinishReason(self.finish_reason))
        if self.logprobs != () or self.extras is not EMPTY:
            self._freeze("logprobs", "extras")


DELTA_METADATA = GenerationMetadata()
"""Shared by every plain delta, so that an identity check detects the absence of metadata."""


class Generation(Value, frozen=True):
    """One candidate response, or one delta of it.

    Attributes:
        output: The generated message.
        metadata: The finish reason and other data about the candidate.
        index: The candidate's index, when `n` is more than 1.
    """

    output: AssistantMessage
    metadata: GenerationMetadata = DELTA_METADATA
    index: int = 0


EMPTY_GENERATIONS = (Generation(AssistantMessage()),)
"""The generations of a non-terminal chunk that has no content."""


def build_finish(reason: FinishReason, raw_reason: str | None = None, index: int = 0) -> Generation:
    """A candidate's last delta, which has no content."""
    return Generation(AssistantMessage(), GenerationMetadata(reason, raw_reason), index)


class RateLimit(Value, frozen=True):
    """The rate limit status from the response headers. A value that was not reported is None.

    Attributes:
        requests_limit: The requests allowed per window.
        requests_remaining: The requests remaining in this window.
        requests_reset: The seconds from the response until the request limit resets.
        tokens_limit: The tokens allowed per window.
        tokens_remaining: The tokens remaining in this window.
        tokens_reset: The seconds from the response until the token limit resets.
    """

    requests_limit: int | None = None
    requests_remaining: int | None = None
    requests_reset: float | None = None
    tokens_limit: int | None = None
    tokens_remaining: int | None = None
    tokens_reset: float | None = None


class Timing(Value, frozen=True):
    """The latency of a request, in seconds from its start.

    Attributes:
        first_content: The time until the first content, or None if there was none.
        total: The time until the end of the response.
    """

    first_content: float | None = None
    total: float | None = None


class ChatResponseMetadata(Value, frozen=True):
    """Metadata of a chunk or an aggregated response.

    Attributes:
        id: The provider's response id.
        model: The name of the responding model.
        usage: The token counts so far, if reported.
        provider: The provider's name.
        provider_metadata: Provider-specific data.
        rate_limit: The rate limit status from the response headers.
        timing: The request's latency, once it has ended.
        run_id: Identifies the subscription.
        request_id: Identifies one request of the run.
        prompt_estimate: The estimated number of prompt tokens.
        raw: The provider's event, if the `raw` option is set.
        attached: Data that advisors return to the caller.
    """

    id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    provider: str | None = None
    provider_metadata: Mapping[str, Any] = EMPTY
    rate_limit: RateLimit | None = None
    timing: Timing | None = None
    run_id: str | None = None
    request_id: str | None = None
    prompt_estimate: int | None = None
    raw: Any = None
    attached: Mapping[str, Any] = EMPTY
    # JSON omits UNSET, so a response without an id is stored as before.
    _provider_request_id: str | UnsetType = field(default=UNSET, name="provider_request_id")
    _is_cached: bool | UnsetType = field(default=UNSET, name="is_cached")

    def __post_init__(self) -> None:
        if (
            type(self.provider_metadata) is not FrozenDict
            or self.raw is not None
            or self.attached is not EMPTY
        ):
            self._freeze("provider_metadata", "raw", "attached")

    @property
    def provider_request_id(self) -> str | None:
        """The id that the provider assigned to the HTTP request, or None if it sent none."""
        return self._provider_request_id or None

    @property
    def is_cached(self) -> bool:
        """True if `cached` answered without a request. On an aggregated response, true if it sent none."""
        return self._is_cached is True

    def with_provider_request_id(self, request_id: str | None) -> Self:
        """Return a copy whose `provider_request_id` is `request_id`."""
        return replace(self, _provider_request_id=request_id or UNSET)

    def _get_repr_fields(self) -> dict[str, Any]:
        fields = super()._get_repr_fields()
        fields = {name: item for name, item in fields.items() if name in ("id", "model", "usage")}
        return fields | {"is_cached": True} if self.is_cached else fields


class ResetCause(Value, frozen=True):
    """Not the exception itself, whose traceback could form a cycle that the collector cannot see."""

    failure: Failure
    partial: ChatResponse | None = None


class ChatResponse(Value, frozen=True):
    """One chunk of a stream, or the aggregated response of a run.

    Attributes:
        generations: The candidates, or their deltas.
        metadata: Identifiers, usage and timing.
        tool_results: The results of executed tool calls.
        messages: On an aggregated response, the assistant, tool and steering messages that the run added.
    """

    generations: Sequence[Generation] = ()
    metadata: ChatResponseMetadata = ChatResponseMetadata()
    tool_results: Sequence[ToolMessage] = ()
    messages: Sequence[AssistantMessage | ToolMessage | UserMessage] = ()
    _reset: ResetCause | UnsetType = field(default=UNSET, name="reset")  # JSON omits UNSET.
    _tool_events: tuple[ToolEvent, ...] | UnsetType = field(default=UNSET, name="tool_events")
    _steering: tuple[UserMessage, ...] | UnsetType = field(default=UNSET, name="steering")

    def __post_init__(self) -> None:
        if not type(self.generations) is type(self.tool_results) is type(self.messages) is tuple:  # type: ignore[comparison-overlap]
            for name in ("generations", "tool_results", "messages"):
                force_setattr(self, name, tuple(getattr(self, name)))
            if not all(isinstance(generation, Generation) for generation in self.generations):
                raise InvalidDataError("generations must be a list of Generation(AssistantMessage(...))")

    @property
    def result(self) -> Generation | None:
        """The first generation, or None if there is none."""
        return self.generations[0] if self.generations else None

    @property
    def text(self) -> str:
        """The text of candidate 0, or "" if there is none."""
        for generation in self.generations:
            if generation.index == 0 and generation.output is not None:
                return generation.output.text
        return ""

    @property
    def is_terminal(self) -> bool:
        """True for the empty chunk that ends a run. It has no generations and no tool results."""
        return not (self.generations or self.tool_results)

    @property
    def is_finishing(self) -> bool:
        """True if a generation has a finish reason, as on the chunk that ends a request."""
        return any(generation.metadata.finish_reason for generation in self.generations)

    @property
    def is_reset(self) -> bool:
        """True if the chunk's request has failed and starts again, so its earlier chunks must be discarded.

        Only `fallback(..., recovery=)` emits such a chunk. It has no content, and the failed request's usage.
        """
        return self._reset is not UNSET

    @property
    def tool_events(self) -> tuple[ToolEvent, ...]:
        """The items that running tools have emitted. Such a chunk has no content."""
        return self._tool_events or ()

    @property
    def steering_messages(self) -> tuple[UserMessage, ...]:
        """The user messages that join the running turn at this point. Such a chunk has no content."""
        return self._steering or ()

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """On an aggregated response, the tool calls that await approval or execution by the caller."""
        return find_pending_calls(self.messages)

    @property
    def citations(self) -> tuple[Citation, ...]:
        """On an aggregated response, the sources of `text`, in the same form for every provider."""
        if (result := self.result) is None or result.output is None:
            return ()
        return read_citations(result.output, result.metadata.extras, self.metadata.provider_metadata)

    def to_serializable(self) -> Self:
        """Return the chunk with JSON data in its `tool_events`. See `ToolEvent.to_serializable`."""
        events = tuple([event.to_serializable() for event in self.tool_events])
        return replace(self, _tool_events=events) if events else self

    def to_dict(self) -> dict[str, Any]:
        """Return the value as plain JSON data, with the format version under "version"."""
        return Value.to_dict(self.to_serializable())

    def _repr_markdown_(self) -> str:
        from reactive_chat.notebook._card import render_response_card

        return render_response_card(self)

    def _get_repr_fields(self) -> dict[str, Any]:
        result = self.result
        if self.is_reset:
            return {"is_reset": True, "model": self.metadata.model, "usage": self.metadata.usage}
        if result is None or len(self.generations) > 1 or result.index or result.output is None:
            return {name: item for name, item in super()._get_repr_fields().items() if name != "messages"}
        fields = {
            "content": result.output.content,
            "tool_results": self.tool_results,
            "tool_events": self.tool_events,
            "steering_messages": self.steering_messages,
            "finish_reason": result.metadata.finish_reason,
            "model": self.metadata.model,
            "usage": self.metadata.usage,
            "is_cached": self.metadata.is_cached,
        }
        return {name: item for name, item in fields.items() if item}
