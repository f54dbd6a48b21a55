"""OpenTelemetry spans and metrics for runs, requests and tools."""

from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from time import perf_counter
from typing import Any

from reactivex import abc

from reactive_chat._internal.extras import import_extra
from reactive_chat._internal.validation import check_type
from reactive_chat.advisors._observability import conventions
from reactive_chat.advisors._observability.conventions import Attributes, drop_none, get_model_attributes
from reactive_chat.advisors._observability.metrics import Metrics, get_failure_labels
from reactive_chat.advisors.chain import Advisor, Next
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.meter import Attempt, Ending, Status
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.metering import ScopedMeter, is_meter_rejection
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators import on_end
from reactive_chat.tools.base import keep_result


def telemetry(
    *,
    content: bool = False,
    estimated_tokens: bool = False,
    tracer_provider: Any = None,
    meter_provider: Any = None,
) -> Advisor:
    """Report spans and metrics to OpenTelemetry, following its GenAI conventions.

    Args:
        content: Whether to include prompts, responses, tool arguments and error messages.
        estimated_tokens: Whether estimated usage counts in the token metrics.
        tracer_provider: The tracer provider. By default, the global one.
        meter_provider: The meter provider. By default, the global one.

    Returns:
        An advisor.

    Raises:
        ConfigurationError: If `content` is not a bool, or the `telemetry` extra is not installed.
    """
    check_type("content", content, bool, "a bool")
    return _Telemetry(content, estimated_tokens, tracer_provider, meter_provider)


class _Telemetry:
    def __init__(
        self, content: bool, estimated_tokens: bool, tracer_provider: Any, meter_provider: Any
    ) -> None:
        self.content, self.estimated_tokens = content, estimated_tokens
        self.trace = import_extra("opentelemetry.trace", "telemetry")
        self.tracer_provider = tracer_provider or self.trace.get_tracer_provider()
        # By default, OpenTelemetry would record an exception's message.
        self.use_span = partial(self.trace.use_span, record_exception=False, set_status_on_exception=False)
        scope = {"schema_url": conventions.SCHEMA_URL}
        self.tracer = self.trace.get_tracer("reactive_chat", tracer_provider=tracer_provider, **scope)
        metrics = import_extra("opentelemetry.metrics", "telemetry")
        meter = metrics.get_meter("reactive_chat", meter_provider=meter_provider, **scope)
        self.metrics = Metrics(meter, estimated_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        # Providers are process-local, so an unpickled copy uses the global providers of its process.
        return _Telemetry, (self.content, self.estimated_tokens, None, None)

    def __call__(self, request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        def subscribe(
            observer: abc.ObserverBase[ChatResponse], scheduler: SubscriptionScheduler
        ) -> abc.DisposableBase:
            run = _TracedRun(self, request)
            traced_request = request.with_options(meters=[run]).with_tool_hook(run.trace_tool)
            stream = next(traced_request).pipe(on_end(run.end_run))
            # The spans of inner advisors, such as a retrieval's, become children of the run's.
            with self.use_span(run.span):
                return stream.subscribe(observer, scheduler=scheduler)

        return next(request) if request.is_steering or get_dry_run() else Flux(subscribe)


class _TracedRun(ScopedMeter):
    def __init__(self, telemetry: _Telemetry, request: ChatRequest) -> None:
        self._telemetry = telemetry
        conversation_id = request.context.get("conversation_id")
        self._conversation_id = None if conversation_id is None else str(conversation_id)
        self._tool_names = {tool.spec.name for tool in request.toolbox.tools}
        self._request_spans: dict[str, Any] = {}
        self._context, self._start_time = None, perf_counter()
        self._run_labels = {"gen_ai.operation.name": "invoke_agent"}
        self.span = self._start_span("invoke_agent", None, {})
        self._context = telemetry.trace.set_span_in_context(self.span)

    def get_target(self) -> object:
        return _Telemetry, self._telemetry.tracer_provider

    def get_sub_agent_meter(self) -> _TracedRun:
        """Its requests are children of the current span, which is the tool's, and do not label this run."""
        meter, trace = copy(self), self._telemetry.trace
        meter._context, meter._request_spans = trace.set_span_in_context(trace.get_current_span()), {}
        meter.span, meter._tool_names = trace.INVALID_SPAN, set()
        return meter

    def before(self, attempt: Attempt) -> None:
        self._tool_names.update(spec.name for spec in attempt.prompt.options.tools or ())
        attributes = {
            **get_model_attributes(attempt),
            "gen_ai.request.stream": True,
            "reactive_chat.run_id": attempt.run_id,
            "reactive_chat.request_id": attempt.request_id,
            "reactive_chat.retries": attempt.retries or None,
        }
        if not self._request_spans:  # The run may end before this request does, on another executor.
            self._set_run_model(attempt)
        self._request_spans[attempt.request_id] = self._start_span("chat", attempt.model, attributes)

    def create_scope(self, attempt: Attempt) -> Any:
        return self._telemetry.use_span(self._request_spans[attempt.request_id])

    def after(self, attempt: Attempt, ending: Ending) -> None:
        span = self._request_spans.pop(attempt.request_id)
        if not ending.outraced:
            self._set_run_model(attempt)
        if not is_meter_rejection(ending.error):
            self._telemetry.metrics.record_request(
                attempt, ending, self._telemetry.trace.set_span_in_context(span)
            )
        attributes = {
            # Read at the end, since a budget may have lowered `max_tokens`.
            **conventions.get_options_attributes(attempt.prompt.options),
            **conventions.get_response_attributes(ending),
            **conventions.get_usage_attributes(ending.usage),
            "reactive_chat.outraced": ending.outraced or None,
        }
        if self._telemetry.content and span.is_recording():
            attributes |= conventions.get_content_attributes(attempt, ending)
        span.set_attributes(drop_none(attributes))
        self._end_span(span, ending.status, ending.error)

    @keep_result
    async def trace_tool(self, call: ToolCall, proceed: Callable[[], Awaitable[ToolMessage]]) -> ToolMessage:
        content = self._telemetry.content
        # An unknown tool name is model output, so it counts as content.
        name = call.name if call.name in self._tool_names else None
        attributes = {
            "gen_ai.tool.name": call.name if content else name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.call.arguments": conventions.encode_tool_data(call.arguments) if content else None,
        }
        span, start_time = self._start_span("execute_tool", name, attributes), perf_counter()
        labels = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
        }
        try:
            with self._telemetry.use_span(span):
                result = await proceed()
            labels["error.type"] = "tool_error" if result.is_error else None
        except Exception as error:
            labels |= get_failure_labels(error)
            self._end_span(span, Status.ERROR, error)
            raise
        except BaseException:
            self._end_span(span, Status.CANCELLED)
            raise
        finally:
            self._telemetry.metrics.tool_duration.record(perf_counter() - start_time, drop_none(labels))
        if result.is_error:
            self._mark_failed(span, "tool_error", result.detail or result.text)
        elif content:
            span.set_attribute("gen_ai.tool.call.result", conventions.encode_tool_data(result.text))
        self._end_span(span, Status.ERROR if result.is_error else Status.COMPLETED)
        return result

    def end_run(self, ending: Ending) -> None:
        labels = self._run_labels | get_failure_labels(ending.error)
        self._telemetry.metrics.run_duration.record(perf_counter() - self._start_time, labels, self._context)
        self.span.set_attributes(drop_none(conventions.get_run_usage_attributes(ending.usage)))
        self._end_span(self.span, ending.status, ending.error)

    def _set_run_model(self, attempt: Attempt) -> None:
        self._run_labels = self._run_labels | {"gen_ai.request.model": attempt.model}
        self.span.set_attributes(self._run_labels | {"reactive_chat.run_id": attempt.run_id})

    def _start_span(self, operation: str, subject: str | None, attributes: Attributes) -> Any:
        name, kinds = f"{operation} {subject}" if subject else operation, self._telemetry.trace.SpanKind
        kind = kinds.CLIENT if operation == "chat" else kinds.INTERNAL
        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._conversation_id}
        return self._telemetry.tracer.start_span(name, self._context, kind, drop_none(common | attributes))

    def _end_span(self, span: Any, status: Status, error: BaseException | None = None) -> None:
        span.set_attribute("reactive_chat.status", status.value)
        if error is not None:
            self._mark_failed(span, type(error).__name__, str(error))
        span.end()

    def _mark_failed(self, span: Any, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        # An error message can include the prompt or a tool's arguments.
        span.set_status(self._telemetry.trace.StatusCode.ERROR, message if self._telemetry.content else None)
