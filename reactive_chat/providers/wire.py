"""The interfaces between a wire protocol and the HTTP model that executes its requests."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import msgspec

from reactive_chat.domain.errors import ChatError, ConfigurationError, UnsupportedMediaError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.parts import Part, ProviderState
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import FinishReason, Generation
from reactive_chat.domain.usage import Usage
from reactive_chat.transport.framing.base import Framer
from reactive_chat.transport.framing.sse import SseFramer

type Json = dict[str, Any]
type JsonMapping = Mapping[str, Any]
type Environment = Mapping[str, str]
type Logprobs = Sequence[JsonMapping]

# The options of every built-in protocol. `cache` needs no request field where prompt caching is automatic.
COMMON_OPTIONS = frozenset({"tools", "tool_choice", "parallel_tool_calls", "output_schema", "cache"})


class Vendor(msgspec.Struct, frozen=True):
    """The configuration of one provider: its protocol, base URL, credentials and deviations.

    Attributes:
        name: The prefix of a model name, as in `chat_model("name:MODEL")`.
        base_url: The default base URL, or None if there is no default.
        key_variables: Environment variables for the API key, in order of precedence. If empty, no key is
            required.
        url_variables: Environment variables that override `base_url`, in order of precedence.
        wire: The `Wire` subclass, as `module:name`. It is imported on first use.
        key_optional: Whether requests may be sent without an API key.
        key_header: The header for the API key. In `authorization`, the key is prefixed with `Bearer`.
        credentials: The class that authorizes requests, as `module:name`.
        unsupported: Options of the protocol that this vendor rejects or ignores.
        quirks: Protocol-specific settings. Each `Wire` subclass documents the keys that it reads. All read
            `url_path`, the path that the vendor's SDK appends to the URL in its environment variable, and
            `token_header`, the header for a token from a callable `api_key`.
        token_variables: Environment variables for a bearer token, which applies if there is no API key.
        header_variables: Request headers, each mapped to the environment variable for its value.
        custom_headers_variable: An environment variable with one `name: value` header per line.
        find_url: A function that builds the base URL from the environment if `url_variables` are not set.

    Example:
        >>> Vendor("acme", "https://api.acme.example", ("ACME_API_KEY",), wire="acme_chat:Acme")
    """

    name: str
    base_url: str | None
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    wire: str = "reactive_chat.providers.openai_chat.adapter:ChatCompletions"
    key_optional: bool = False
    key_header: str = "authorization"
    credentials: str = "reactive_chat.auth.credentials:KeyCredentials"
    unsupported: tuple[str, ...] = ()
    quirks: Mapping[str, Any] = EMPTY
    token_variables: tuple[str, ...] = ()
    header_variables: Mapping[str, str] = EMPTY
    custom_headers_variable: str | None = None
    find_url: Callable[[Vendor, Environment], str | None] | None = None


class Target(msgspec.Struct, frozen=True):
    """The model and endpoint that a `Wire` encodes requests for.

    Attributes:
        vendor: The provider's configuration.
        model: The model name, without the provider prefix.
        origin: The tag for this provider's `ProviderState`, which prevents sending it to another provider.
        base_url: The resolved base URL.
    """

    vendor: Vendor
    model: str
    origin: str
    base_url: str


class WireRequest(msgspec.Struct, frozen=True):
    """An encoded HTTP POST request.

    Attributes:
        path: The percent-encoded path to append to the base URL. It may include a query string.
        body: The request body, which is serialized as JSON.
        headers: Protocol-specific headers, excluding credentials.
    """

    path: str
    body: Json
    headers: Mapping[str, str] = EMPTY


def find_variable(environment: Environment, names: Iterable[str]) -> str | None:
    """Return the first value that is not blank among the variables `names`."""
    return next(filter(None, (environment.get(name, "").strip() for name in names)), None)


def map_options(options: ChatOptions, field_names: Mapping[str, str]) -> Json:
    """Return the options that are set, keyed by the request field that `field_names` maps them to."""
    fields = field_names.items()
    return {field: value for name, field in fields if (value := getattr(options, name, None)) is not None}


def map_finish_reasons(**raw_values: str) -> dict[str, FinishReason]:
    """Build a lookup table. Each keyword is a `FinishReason`, set to its space-separated raw values."""
    return {raw: FinishReason(name) for name, values in raw_values.items() for raw in values.split()}


def omit_keys(data: Mapping[str, Any], keys: Container[str]) -> Json:
    """Return a copy of `data` without `keys`."""
    return {key: value for key, value in data.items() if key not in keys}


def to_json_text(value: object) -> str:
    """Return a string unchanged and serialize any other value. Some servers send JSON strings as objects."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Deltas(Protocol):
    """The sink to which a `Decoder` emits the contents of a response.

    In every method, `index` is the index of the candidate. Empty text is ignored.
    """

    def identify(self, id: str | None, model: str | None) -> None:
        """Set the response id and the model name. The first non-empty value of each is kept.

        Args:
            id: The provider's id for the response.
            model: The model name that the provider reports.
        """

    def text(self, text: str, index: int = 0, logprobs: Logprobs = ()) -> None:
        """Emit a text delta.

        Args:
            text: The new text.
            index: The index of the candidate.
            logprobs: The log probabilities of the tokens in `text`.
        """

    def part(self, part: Part, index: int = 0, logprobs: Logprobs = ()) -> None:
        """Emit reasoning, a refusal, media or provider state.

        Args:
            part: The new part. `Text` or `Reasoning` with a `state` ends the preceding sequence of deltas.
            index: The index of the candidate.
            logprobs: The log probabilities of the tokens in `part`.
        """

    def tool_call(
        self,
        position: Hashable | None,
        id: str | None,
        name: str | None,
        arguments: str | None,
        index: int = 0,
        state: ProviderState | None = None,
    ) -> None:
        """Emit a complete tool call, or a fragment of one.

        Args:
            position: The key by which the protocol distinguishes parallel calls, if it has one.
            id: The call id, if this fragment contains it.
            name: The tool name, if this fragment contains it.
            arguments: The next fragment of the JSON arguments.
            index: The index of the candidate.
            state: Opaque state to send back with the call.
        """

    def usage(self, usage: Usage) -> None:
        """Update the token usage.

        Args:
            usage: Cumulative counts for the request. A count that is None keeps its previous value.
        """

    def finish(self, reason: FinishReason, raw: str | None, index: int = 0) -> None:
        """Set a candidate's finish reason, replacing any previous one.

        Args:
            reason: The normalized reason. `stop` becomes `tool_calls` if the candidate has tool calls.
            raw: The reason as the provider sent it.
            index: The index of the candidate.
        """

    def extras(self, extras: Mapping[str, Any], index: int = 0) -> None:
        """Update a generation's `metadata.extras`.

        Args:
            extras: The entries to set. Each replaces any previous value of its key.
            index: The index of the candidate.
        """

    def provider_metadata(self, data: Mapping[str, Any]) -> None:
        """Update the response's `metadata.provider_metadata`.

        Args:
            data: The entries to set. Each replaces any previous value of its key.
        """

    def keep_alive(self) -> None:
        """Mark the current event as a keep-alive, which does not reset the idle timeout."""

    def end(self) -> None:
        """Mark the current event as the terminal event. Subsequent events are not decoded."""


class Decoder(ABC):
    """Converts the events of one response to calls on a `Deltas` sink."""

    @abstractmethod
    def feed(self, event: bytes) -> None:
        """Decode one event.

        Parse `event` before emitting any delta: if parsing fails, the JSON may be repaired and fed again.

        Args:
            event: The payload of one event. A non-streaming JSON response is a single `Unframed` event.

        Raises:
            ChatError: If `event` reports an error.
        """

    def close(self) -> None:  # noqa: B027
        """Emit any buffered deltas. Called once, after the response has ended without an error."""


class Wire(ABC):
    """A wire protocol: encodes prompts as requests, and creates a `Decoder` for each response.

    Attributes:
        options: The names of the `ChatOptions` that `encode` supports. The HTTP model rejects the others,
            and applies `extra_body` and `extra_headers` itself.
        framer: The factory for the `Framer` that splits a response body into events.
        pause_reasons: The raw finish reasons of a response that `build_continuation` can continue.
        target: The model and endpoint that requests are encoded for.
    """

    options: ClassVar[frozenset[str]]
    framer: ClassVar[Callable[[], Framer]] = SseFramer
    pause_reasons: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, target: Target) -> None:
        self.target = target

    @classmethod
    def locate(cls, vendor: Vendor, model: str, base_url: str | None, environment: Environment) -> str | None:
        """Resolve the base URL.

        Args:
            vendor: The provider's configuration.
            model: The model name.
            base_url: The caller's `base_url` argument, if any.
            environment: The environment variables.

        Returns:
            The first that is set of `base_url`, `vendor.url_variables`, the result of `vendor.find_url` and
            `vendor.base_url`, or None.
        """
        url = base_url or find_variable(environment, vendor.url_variables)
        url = url or (vendor.find_url and vendor.find_url(vendor, environment)) or vendor.base_url
        if not url or not (path := vendor.quirks.get("url_path")):
            return url
        base, separator, query = url.partition("?")
        base = base.rstrip("/")
        has_path = base.count("/") > 2
        if (base_url and has_path) or base.endswith("/v1") or "/deployments/" in base:
            return url
        return f"{base.removesuffix(path.removesuffix('/v1')) if has_path else base}{path}{separator}{query}"

    def key_header(self, *, is_token: bool) -> str:
        """Select the header for the API key.

        Args:
            is_token: Whether `api_key` is a callable, as it is for expiring tokens.

        Returns:
            The header name. The default is `vendor.key_header`.
        """
        vendor = self.target.vendor
        return (is_token and vendor.quirks.get("token_header")) or vendor.key_header

    def select(self, prompt: Prompt, workarounds: frozenset[str]) -> Wire:
        """Select the protocol for one request, if the provider has several.

        Args:
            prompt: The messages and options.
            workarounds: The names that `workaround` has returned for earlier errors.

        Returns:
            The wire that encodes the request, and handles its response or error. The default is this one.
        """
        return self

    @abstractmethod
    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        """Encode a prompt as a request.

        Args:
            prompt: The messages and options.
            workarounds: The names that `workaround` has returned for earlier errors.

        Returns:
            The request to send.

        Raises:
            ConfigurationError: If `prompt` uses an unsupported feature. Create the error with `refuse`.
        """

    @abstractmethod
    def decoder(self, out: Deltas, body: Mapping[str, Any]) -> Decoder:
        """Create the decoder for one response.

        Args:
            out: The sink for the decoded deltas.
            body: The request body as sent, with `extra_body` merged in.

        Returns:
            A new decoder.
        """

    def workaround(self, error: ChatError) -> str | None:
        """Select a change to the request that avoids an error.

        Args:
            error: The error with which the provider rejected the request.

        Returns:
            A name to add to the `workarounds` of `encode` before the request is resent, or None.
        """
        return None

    def encode_web_search(self) -> Json:
        """Encode the `web_search` option. It is called only if `options` contains that name.

        Returns:
            The fields to merge into the request body. A list named `tools` is appended to the others.
        """
        raise self.refuse(f"web_search=True for model {self.target.model!r}")

    def build_continuation(self, prompt: Prompt, paused: Generation) -> Prompt | None:
        """Build the request that continues a response whose raw finish reason is in `pause_reasons`.

        Args:
            prompt: The prompt of the first request.
            paused: The answer so far, joined across requests.

        Returns:
            The prompt to send next, or None to finish the response as it is.
        """
        return None

    def enforces(self, schema: Mapping[str, Any], *, with_tools: bool) -> bool:
        """Check whether the provider can enforce an output schema.

        Args:
            schema: The JSON schema of the output.
            with_tools: Whether the model must also be able to call tools.

        Returns:
            True if the provider constrains the output to `schema`.
        """
        return True

    def accepts_prefix(self, options: ChatOptions) -> bool:
        """Check whether the model completes a final assistant message, for `recovery="continue"`.

        Args:
            options: The options of the request.

        Returns:
            True if the response continues that message's text. By default, `fallback` restarts instead.
        """
        return False

    def own(self, state: object) -> Mapping[str, Any] | None:
        """Return the data of opaque state that this provider created.

        Args:
            state: Any value, typically a part or its `state` attribute.

        Returns:
            `state.data` if `state` is a `ProviderState` whose origin is `target.origin`, otherwise None.
        """
        return state.data if isinstance(state, ProviderState) and state.origin == self.target.origin else None

    def refuse(self, what: str) -> ConfigurationError:
        """Create the error for an unsupported feature.

        Args:
            what: A noun phrase for the feature, such as `"tool_choice='required'"`.

        Returns:
            The error to raise. Its message names the provider and the feature.
        """
        return ConfigurationError(f"Provider {self.target.vendor.name!r} does not support {what}")

    def refuse_media(self, what: str) -> ConfigurationError:
        """Create the error for `what`, an unsupported file. A web response reports it as a client error."""
        return UnsupportedMediaError(self.refuse(what).message)
