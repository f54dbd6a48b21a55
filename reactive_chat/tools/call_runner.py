"""Runs one tool call inside its log, interceptors and hooks."""

from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.parts import ToolCall
from reactive_chat.execution.context_keys import RunCall
from reactive_chat.execution.dry_run import get_dry_run, skip_tool
from reactive_chat.flux.context import INTERCEPTOR, ambient_interceptor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.tools.base import build_error_result, execute_tool
from reactive_chat.tools.channel import ToolChannel, active_channel
from reactive_chat.tools.threads import abandoned_threads, wait_for_threads
from reactive_chat.tools.toolbox import Toolbox, ToolRound

# How long a tool that must run alone waits for a blocking one that has timed out.
OVERLAP_WAIT_SECONDS = 10.0


class CallRunner:
    """Shared by the rounds of a run."""

    def __init__(
        self, toolbox: Toolbox, context: Mapping[str, Any], options: ChatOptions | None = None
    ) -> None:
        self.toolbox, self._context, self.options = toolbox, context, options or ChatOptions()
        self.tools = {tool.spec.name: tool for tool in toolbox.tools}
        self._abandoned_threads: list[Future[Any]] = []

    async def run_call(
        self,
        round: ToolRound,
        call: ToolCall,
        error: str | None,
        scheduler: SubscriptionScheduler,
        channel: ToolChannel,
    ) -> ToolMessage:
        tool, dry_run = self.tools.get(call.name), get_dry_run(scheduler.context)
        skip = dry_run and partial(skip_tool, dry_run, scheduler)

        async def execute() -> ToolMessage:
            if error is not None or tool is None:
                unknown = f"There is no tool {call.name!r}. The tools are: {', '.join(self.tools)}."
                return build_error_result(call, unknown if error is None else error)
            if not self.toolbox.parallel:
                if not await wait_for_threads(self._abandoned_threads, OVERLAP_WAIT_SECONDS):
                    reason = "This was not run, because a tool that timed out is still running."
                    return build_error_result(call, reason)
                self._abandoned_threads.clear()
                abandoned_threads.set(self._abandoned_threads)
            run = skip or partial(execute_tool, tool, call, self._context, channel, self.options.meters or ())
            recorder = ambient_interceptor.get() if interceptor else None  # Inside the hooks' step, if any.
            return await (recorder.intercept_call(call, run, tool.must_finish) if recorder else run())

        async def execute_with_hooks() -> ToolMessage:
            proceed: Callable[[], Awaitable[ToolMessage]] = execute
            for hook in reversed(self.toolbox.hooks):
                proceed = partial(hook, call, proceed)
            result = await proceed()
            if not isinstance(result, ToolMessage) or result.tool_call_id != call.id:
                message = f"A tool hook must return a ToolMessage with tool_call_id={call.id!r}"
                raise ConfigurationError(message)
            return round.annotate_result(result)

        log, interceptor = self.toolbox.log, scheduler.context.get(INTERCEPTOR)
        active_channel.set(channel)
        proceed: RunCall = skip if skip and self.toolbox.hooks else execute_with_hooks
        if interceptor and self.toolbox.hooks:
            proceed = partial(interceptor.intercept_hooks, call, proceed)
        return await (log.record(round, call, proceed) if log else proceed())
