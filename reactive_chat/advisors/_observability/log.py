"""An advisor that logs one line for each request, tool call and run."""

import logging
from collections.abc import Awaitable, Callable
from time import perf_counter

import msgspec

from reactive_chat._internal.validation import check_type
from reactive_chat.advisors.chain import Advisor, Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.meter import Attempt, Ending, Status
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.response import ChatResponse, Timing
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.inherited_meters import RunMeter
from reactive_chat.flux import Flux
from reactive_chat.operators import on_end
from reactive_chat.tools.base import keep_result


def log(
    logger: logging.Logger | str = "reactive_chat", *, level: int = logging.INFO, content: bool = False
) -> Advisor:
    """Create an advisor that logs one line for each request, tool call and run.

    Args:
        logger: A logger, or the name of one.
        level: The log level. Failures are logged at `logging.WARNING` or `level`, whichever is higher.
        content: Whether to include prompts, responses, tool arguments and results, and error messages.

    Returns:
        The advisor. Each record's `chat` attribute holds the logged fields as a dict.

    Raises:
        ConfigurationError: An argument has the wrong type.
    """
    check_type("logger", logger, logging.Logger | logging.LoggerAdapter | str, "a Logger or a logger name")
    if type(level) is not int:
        raise ConfigurationError(f"'level' must be an int such as logging.INFO, got {level!r}")
    check_type("content", content, bool, "a bool")
    return _LogAdvisor(logging.getLogger(logger) if isinstance(logger, str) else logger, level, content)


class _LogAdvisor(msgspec.Struct, frozen=True):
    logger: logging.Logger
    level: int
    content: bool

    def __call__(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        if request.is_steering or get_dry_run():
            return next(request)
        run = _RunLogger(self, request)
        request = request.with_options(meters=[run]).with_tool_hook(run.log_tool)
        return next(request).pipe(on_end(run.log_end))

    def write(self, event: str, status: Status, fields: dict[str, object]) -> None:
        level = max(self.level, logging.WARNING) if status is Status.ERROR else self.level
        if self.logger.isEnabledFor(level):
            present = {name: item for name, item in fields.items() if item is not None}
            # repr() escapes newlines, quotes and control characters, which prevents log injection.
            text = " ".join([f"{name}={item!r}" for name, item in present.items()])
            extra = {"chat": {"event": event, "status": status.value, **present}}
            self.logger.log(level, "%s %s %s", event, status.value, text, extra=extra)


class _RunLogger(RunMeter):
    def __init__(self, log: _LogAdvisor, request: ChatRequest) -> None:
        self._log = log
        self._start_time = perf_counter()
        self._run_id: str | None = None
        self._tool_names = {tool.spec.name for tool in request.toolbox.tools}

    def get_sub_agent_meter(self) -> None:
        return None

    def before(self, attempt: Attempt) -> None:
        self._run_id = attempt.run_id
        self._tool_names.update(spec.name for spec in attempt.prompt.options.tools or ())

    def after(self, attempt: Attempt, ending: Ending) -> None:
        timing, result = ending.response.metadata.timing or Timing(), ending.response.result
        reason = result and result.metadata.finish_reason
        fields = {
            "run_id": attempt.run_id,
            "request_id": attempt.request_id,
            "provider": attempt.provider,
            "model": attempt.model,
            "retries": attempt.retries or None,
            "outraced": ending.outraced or None,
            "finish_reason": reason.value if reason else None,
            "seconds": _round_seconds(timing.total),
            "first_content": _round_seconds(timing.first_content),
            **self._get_outcome_fields(ending),
        }
        if self._log.content:
            fields["prompt"] = [(message.role, message.text) for message in attempt.prompt.messages]
            fields["answer"] = ending.response.text
        self._log.write("request", ending.status, fields)

    @keep_result
    async def log_tool(self, call: ToolCall, proceed: Callable[[], Awaitable[ToolMessage]]) -> ToolMessage:
        start_time, content, status = perf_counter(), self._log.content, Status.CANCELLED
        fields: dict[str, object] = {
            "run_id": self._run_id,
            "call_id": call.id,
            # An unknown tool name is model output, so it counts as content.
            "name": call.name if content or call.name in self._tool_names else None,
            "arguments": call.arguments if content else None,
        }
        try:
            result = await proceed()
            status = Status.ERROR if result.is_error else Status.COMPLETED
            if content:
                fields |= {"result": result.text, "message": result.detail}
            return result
        except Exception as error:
            status = Status.ERROR
            fields |= self._get_error_fields(error)
            raise
        finally:
            self._log.write("tool", status, fields | {"seconds": _round_seconds(perf_counter() - start_time)})

    def log_end(self, ending: Ending) -> None:
        run_id, seconds = ending.response.metadata.run_id or self._run_id, perf_counter() - self._start_time
        fields = {"run_id": run_id, "seconds": _round_seconds(seconds), **self._get_outcome_fields(ending)}
        self._log.write("run", ending.status, fields)

    def _get_outcome_fields(self, ending: Ending) -> dict[str, object]:
        return {
            "prompt_tokens": ending.usage.prompt_tokens,
            "completion_tokens": ending.usage.completion_tokens,
            "estimated": ending.usage.estimated or None,
            **(self._get_error_fields(ending.error) if ending.error else {}),
        }

    def _get_error_fields(self, error: BaseException) -> dict[str, object]:
        return {
            "error": type(error).__name__,
            "http_status": code if type(code := getattr(error, "status", None)) is int else None,
            # A provider's error message can include the prompt.
            "message": str(error) if self._log.content else None,
        }


def _round_seconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
