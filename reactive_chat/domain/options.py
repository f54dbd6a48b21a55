"""Provider-independent request options."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Literal, Self, TypedDict, Unpack, cast

import msgspec
from msgspec.structs import asdict, force_setattr, replace

from reactive_chat._internal.validation import check_timeout
from reactive_chat.domain.errors import ConfigurationError, build_unknown_name_error
from reactive_chat.domain.frozen import FrozenDict, freeze, merge_deep
from reactive_chat.domain.value import Value

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
OutputMode = Literal["native", "auto", "prompt"]


class Timeouts(Value, frozen=True):
    """The timeouts of a request, in seconds. None disables one.

    Keep-alive events do not reset a timeout, and time paused by backpressure does not count.

    Attributes:
        connect: The limit for establishing the connection.
        first_content: The limit for the first content. If set, it replaces `idle` until then.
        idle: The longest interval between events.
        total: The limit for the request, including its retries.
    """

    connect: float | None = 10.0
    first_content: float | None = None
    idle: float | None = 900.0
    total: float | None = None

    def __post_init__(self) -> None:
        for name, seconds in asdict(self).items():
            check_timeout(f"The {name} timeout", seconds)


class ToolSpec(Value, frozen=True):
    """The description of a tool that is sent to the model.

    Attributes:
        name: The name by which the model calls the tool.
        description: What the tool does.
        parameters: The JSON schema of the arguments.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = FrozenDict(type="object", properties=FrozenDict())

    def __post_init__(self) -> None:
        self._freeze("name", "description", "parameters")


class RequestOptions(TypedDict, total=False):
    """`Options` without `tools`, which `ChatClient` accepts as functions."""

    temperature: float | None
    max_tokens: int | None
    top_p: float | None
    top_k: int | None
    stop: str | Sequence[str] | None
    n: int | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logprobs: bool | None
    top_logprobs: int | None
    reasoning_effort: ReasoningEffort | None
    reasoning_budget: int | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    output_schema: Mapping[str, Any] | None
    output_mode: OutputMode | None
    cache: bool | None
    citations: bool | None
    web_search: bool | None
    context_size: int | None
    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None
    timeouts: Timeouts | None
    raw: bool | None
    buffered: bool | None
    meters: Sequence[Any] | None


class Options(RequestOptions, total=False):
    """The fields of `ChatOptions`, as keyword arguments."""

    tools: Sequence[ToolSpec] | None


_OPTION_TYPES = Options.__annotations__
# These configure the client. Every other option requires provider support.
CLIENT_OPTIONS = frozenset({"timeouts", "raw", "buffered", "meters", "output_mode"})
_MODEL_ARGUMENTS = "base_url", "api_key", "http_client", "retries"
_MINIMUMS = {"max_tokens": 1, "n": 1, "context_size": 1, "temperature": 0, "top_p": 0, "reasoning_budget": 0}


class ChatOptions(Value, frozen=True, omit_defaults=True, gc=True):
    """The options of a request. None selects the default.

    An invalid value, or an option that the provider does not support, raises `ConfigurationError`.

    Attributes:
        temperature: The sampling temperature.
        max_tokens: The limit on output tokens.
        top_p: The probability mass for nucleus sampling.
        top_k: The number of most likely tokens to sample from.
        stop: One or more sequences that end generation.
        n: The number of candidates.
        seed: The sampling seed.
        frequency_penalty: The penalty on a token for each earlier occurrence.
        presence_penalty: The penalty on a token that has already occurred.
        logprobs: Whether to return the log probability of each token.
        top_logprobs: The number of alternative tokens to return with each.
        reasoning_effort: The amount of reasoning, from "none" to "max".
        reasoning_budget: The limit on reasoning tokens.
        tools: The tools that the model may call.
        tool_choice: "auto", "none", "required", or the name of a tool.
        parallel_tool_calls: Whether one response may contain several tool calls.
        output_schema: The JSON schema of the output.
        cache: Whether to request prompt caching, for providers where it is opt-in.
        citations: Whether the model should cite the documents in the prompt.
        context_size: The size of the context window, for providers that allow setting it.
        extra_body: Fields to merge into the request body.
        extra_headers: HTTP headers to add.
        timeouts: The request's timeouts.
        raw: Whether to put each provider event in its chunk's `metadata.raw`.
        buffered: Whether to buffer each request's chunks until it succeeds.
        meters: `Meter` objects that observe each request.
        output_mode: How to send `output_schema`: "native" as a request field, "prompt" in the prompt, or
            "auto" in the prompt only if the provider cannot enforce it.
        web_search: Whether the model may use the provider's web search.
    """

    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: str | Sequence[str] | None = None
    n: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning_budget: int | None = None
    tools: Sequence[ToolSpec] | None = None
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    output_schema: Mapping[str, Any] | None = None
    cache: bool | None = None
    citations: bool | None = None
    context_size: int | None = None
    extra_body: Mapping[str, Any] | None = None
    extra_headers: Mapping[str, str] | None = None
    timeouts: Timeouts | None = None
    raw: bool | None = None
    buffered: bool | None = None
    meters: Sequence[Any] | None = None
    output_mode: OutputMode | None = None
    web_search: bool | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                force_setattr(self, name, _parse_option(name, value))

    def given(self) -> dict[str, Any]:
        """Return the options that are not None, by name."""
        if self == NO_OPTIONS:
            return {}
        return {name: value for name, value in asdict(self).items() if value is not None}

    def on_the_wire(self) -> dict[str, Any]:
        """Return the options that are not None and are sent to the provider, by name."""
        return {name: value for name, value in self.given().items() if name not in CLIENT_OPTIONS}

    def merge(self, **over: Unpack[Options]) -> Self:
        """Return a copy with some options overridden.

        Args:
            **over: The overrides. `extra_body` and `extra_headers` are merged recursively, and `meters`
                are appended. None keeps the current value.

        Raises:
            ConfigurationError: A name is unknown or a value is invalid.
        """
        changes = {}
        for name, value in over.items():
            if name not in _OPTION_TYPES:
                raise build_unknown_name_error("option", name, {*_OPTION_TYPES, *_MODEL_ARGUMENTS} - {name})
            if value is not None:
                changes[name] = _parse_option(name, value)
        return self._override(changes)

    def over(self, base: ChatOptions) -> Self:
        """Return `base` with these options as overrides, by the rules of `merge`."""
        return self if base == NO_OPTIONS else cast(Self, base._override(self.given()))

    def _override(self, changes: dict[str, Any]) -> Self:
        """Apply parsed `changes`. Unlike `replace`, this does not validate every option again."""
        if not changes:
            return self
        merged = copy(self)
        for name, value in changes.items():
            if name in ("extra_body", "extra_headers") and (base := getattr(self, name)):
                value = freeze(merge_deep(base, value))
            elif name == "meters" and value and self.meters:
                value = (*self.meters, *(meter for meter in value if meter not in self.meters))
            force_setattr(merged, name, value)
        # Meters can be in reference cycles. `replace` starts garbage collector tracking, unlike `copy`.
        return replace(merged) if "meters" in changes else merged

    def _get_repr_fields(self) -> dict[str, Any]:
        # Show only the header names, because the values may be API keys.
        return self.given() | ({"extra_headers": tuple(self.extra_headers)} if self.extra_headers else {})


NO_OPTIONS = ChatOptions()


def _parse_option(name: str, given_value: Any) -> Any:
    """Validate `given_value`, and return its immutable form."""
    try:
        value = msgspec.convert(given_value, _OPTION_TYPES[name])
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"Invalid value for option {name}: {error}") from None
    if name == "meters" and not all(hasattr(meter, "before") and hasattr(meter, "after") for meter in value):
        raise ConfigurationError("Invalid value for option meters: each item must be a Meter")
    if name in _MINIMUMS and not value >= _MINIMUMS[name]:
        raise ConfigurationError(f"The option {name} must be >= {_MINIMUMS[name]}, got {value!r}")
    if name in ("tools", "meters"):
        return tuple(value)
    if name == "stop" and isinstance(value, str):
        value = (value,)
    # Schemas are cached by identity, so a frozen one is not copied.
    return given_value if name == "output_schema" and type(given_value) is FrozenDict else freeze(value)
