"""Maps an exception to the error that the HTTP client receives. The details go only to the server log."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from reactive_chat.advisors import BudgetExceededError
from reactive_chat.domain import errors
from reactive_chat.flux.runtime.executors import ShutdownError
from reactive_chat.web.encoding import to_json

_logger = logging.getLogger("reactive_chat")


class Failure(NamedTuple):
    status: int
    code: str
    message: str
    retryable: bool = False
    retry_after: int | None = None
    extra_headers: Mapping[str, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        data = self._asdict()
        del data["extra_headers"]
        return data | {"type": "server_error" if self.status >= 500 else "invalid_request_error"}

    def build_response(self, is_text: bool = False) -> Response:
        # The model has already retried. Retries by OpenAI's SDKs would multiply the requests and the cost.
        headers = {} if self is SHUTDOWN else {"x-should-retry": "false"}
        if self.retry_after is not None:
            headers["retry-after"] = str(self.retry_after)
        headers.update(self.extra_headers or {})
        if is_text:
            return Response(str(self.message), self.status, headers, "text/plain")
        return Response(to_json({"error": self.to_dict()}), self.status, headers, "application/json")


SHUTDOWN = Failure(503, "shutting_down", "The server is shutting down.", retryable=True)
_INTERNAL_ERROR = Failure(500, "internal_error", "Internal server error.")
# The first class in the MRO applies. A provider's authentication or quota error is not a client error.
_FAILURES: dict[type, Failure] = {
    BudgetExceededError: Failure(429, "budget_exceeded", "The budget is exhausted."),
    errors.RateLimitError: Failure(429, "rate_limit_exceeded", "The rate limit is exceeded."),
    errors.ContextTooLongError: Failure(400, "context_length_exceeded", "The conversation is too long."),
    errors.UnsupportedMediaError: Failure(400, "unsupported_media", "The model does not accept this file."),
    errors.OverloadedError: Failure(503, "overloaded", "The model is overloaded."),
    errors.ChatTimeoutError: Failure(504, "timeout", "The model request timed out."),
    errors.OutputError: Failure(502, "invalid_output", "The model returned invalid output."),
    errors.RunNotFoundError: Failure(404, "run_not_found", "The run does not exist, or has expired."),
    errors.RunConflictError: Failure(409, "run_conflict", "Another run is in progress."),
    errors.RunEndedError: Failure(409, "run_ended", "The run has ended."),
    errors.RunLeaseExpiredError: Failure(503, "run_interrupted", "The server of this run has failed."),
    errors.RunLogLimitError: _INTERNAL_ERROR,
    errors.ConfigurationError: _INTERNAL_ERROR,
    errors.InvalidDataError: _INTERNAL_ERROR,
    errors.StoreError: _INTERNAL_ERROR,
    errors.ChatError: Failure(502, "model_error", "The model failed to answer."),
    object: _INTERNAL_ERROR,
}


def describe_failure(error: BaseException, error_message: Callable[[Any], str | None] | None) -> Failure:
    if isinstance(error, HTTPException):  # Raised by the application for its client.
        return Failure(error.status_code, "refused", error.detail, extra_headers=error.headers)
    if isinstance(error, ShutdownError):
        return SHUTDOWN
    failure = next(_FAILURES[error_class] for error_class in type(error).__mro__ if error_class in _FAILURES)
    if isinstance(error, errors.ChatError):
        delay = error.retry_after
        seconds = math.ceil(delay) if delay is not None and 0 <= delay < math.inf else None
        failure = failure._replace(retryable=error.retryable, retry_after=seconds)
    level = logging.ERROR if failure.status >= 500 else logging.WARNING
    _logger.log(level, "A response failed: %s", error, exc_info=error if failure.status == 500 else None)
    try:
        return failure._replace(message=str((error_message and error_message(error)) or failure.message))
    except Exception:
        _logger.exception("The error_message callback raised an exception")
        return failure
