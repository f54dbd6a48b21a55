"""The exception hierarchy. The class depends on the cause, not on how the provider reported it."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from collections.abc import Iterable

    from reactive_chat.domain.response import ChatResponse


class ChatError(Exception):
    """The base class of this library's errors.

    Attributes:
        message: The description, without the provider and status that `str()` appends.
        provider: The name of the provider, if known.
        status: The HTTP status, if there was a response. It is 200 for an error inside a stream.
        code: The provider's error code.
        retryable: Whether the same request may succeed if repeated. The default depends on the class.
        retry_after: The seconds to wait before a retry, if known.
        partial: The response received before the failure.
        provider_request_id: The provider's id for the request, if it sent one.
    """

    retryable_by_default: ClassVar[bool] = False
    _provider_request_id: str | None = None

    def __init__(
        self,
        message: str = "",
        *,
        provider: str | None = None,
        status: int | None = None,
        code: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        partial: ChatResponse | None = None,
        provider_request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.provider = provider
        self.status = status
        self.code = code
        self.retryable = self.retryable_by_default if retryable is None else retryable
        self.retry_after = retry_after
        self.partial = partial
        self._provider_request_id = provider_request_id

    @property
    def provider_request_id(self) -> str | None:
        """The provider's id for the failed request, or else for the request that `partial` ends with."""
        partial_id = self.partial.metadata.provider_request_id if self.partial else None
        return self._provider_request_id or partial_id

    @provider_request_id.setter
    def provider_request_id(self, request_id: str | None) -> None:
        self._provider_request_id = request_id

    @property
    def message(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        status = f"HTTP {self.status}" if self.status not in (None, 200) else None
        source = ", ".join(filter(None, (self.provider, status)))
        return f"{self.message} ({source})" if source else self.message


class ConfigurationError(ChatError, ValueError):
    """The model, its options or the prompt are invalid. No request was sent."""


class UnsupportedMediaError(ConfigurationError):
    """The provider does not accept the type or the location of a file in the prompt."""


class InvalidDataError(ChatError, ValueError):
    """Stored or supplied data does not have the expected format."""


class AuthenticationError(ChatError):
    """The API key is missing, is invalid, or lacks the required permission."""


class RateLimitError(ChatError):
    """The provider's request or token rate limit was exceeded. Retryable."""

    retryable_by_default = True


class QuotaExceededError(ChatError):
    """The account's credit or quota is exhausted. Not retryable."""


class BudgetExceededError(QuotaExceededError):
    """The balance of a budget cannot cover the request. If the answer was cut, `partial` has its beginning.

    `retry_after` is the number of seconds until the next period, or None if the budget never resets.
    """


class BadRequestError(ChatError):
    """The provider rejected the request as invalid."""


class ContextTooLongError(BadRequestError):
    """The prompt exceeds the model's context window."""


class ServerError(ChatError):
    """The provider reported an internal error. Retryable."""

    retryable_by_default = True


class OverloadedError(ServerError):
    """The provider is temporarily overloaded. Retryable."""


class ChatTimeoutError(ChatError, TimeoutError):
    """A timeout expired. Retryable, except for the `total` timeout."""

    retryable_by_default = True


class ChatConnectionError(ChatError, ConnectionError):
    """The connection failed, or was closed before the response headers arrived."""

    retryable_by_default = True


class TruncatedStreamError(ChatError):
    """The stream ended before the provider signaled completion. Retryable."""

    retryable_by_default = True


class MalformedStreamError(ChatError):
    """The response violates the provider's protocol, or exceeds a size or nesting limit."""


class AllModelsFailedError(ChatError):
    """Every model of a `fallback` or a `hedge` failed.

    Attributes:
        errors: The error of each model.
    """

    errors: tuple[Exception, ...] = ()


class ToolRoundLimitError(ChatError):
    """The run exceeded its limit of tool rounds. `partial.messages` has the completed rounds."""


class PendingCallsError(ChatError):
    """An entity was requested from a run that ended with the tool calls in `partial.pending_calls`."""


class OutputError(ChatError):
    """The model's output cannot be converted to the requested type.

    Attributes:
        text: The model's raw output.
    """

    text: str = ""


class OutputRefusedError(OutputError):
    """The model refused, or the provider's content filter blocked the output."""


class OutputCutOffError(OutputError):
    """The output is truncated, usually by the token limit."""


class InvalidOutputError(OutputError):
    """The output is not valid JSON, or fails validation against the requested type."""


class StoreError(ChatError):
    """A conversation store, budget ledger or run log is unreachable, or its data cannot be read."""


class RunNotFoundError(ChatError, LookupError):
    """No run has the id, or the run's retention period has passed."""


class RunConflictError(ChatError):
    """Another run with the same key is running.

    Attributes:
        run_id: The id of that run.
    """

    run_id: str = ""


class RunEndedError(ChatError):
    """The run ended before it could accept a steering message."""


class RunLeaseExpiredError(ChatError):
    """The run's producer died, or could not reach the store for the lease timeout. Retryable."""

    retryable_by_default = True


class RunLogLimitError(ChatError):
    """The run's log reached the `max_log_size` of its `RunManager`."""


class ShutdownError(RuntimeError):
    """The event loop, window or process that a stream ran on is shutting down."""


def build_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> ConfigurationError:
    """Return the error for an unknown `name`, suggesting the closest of `valid_names`."""
    from difflib import get_close_matches

    matches = get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0)
    return ConfigurationError(f"Unknown {kind} {name!r}." + "".join(f" Did you mean {n!r}?" for n in matches))
