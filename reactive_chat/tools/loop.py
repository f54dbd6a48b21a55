"""The tool loop: a request for each round, with the requested tools run in between."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import UnsetType
from msgspec.structs import replace
from reactivex.disposable import Disposable

from reactive_chat.domain.errors import ConfigurationError, ToolRoundLimitError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import (
    ChatResponse,
    FinishReason,
)
from reactive_chat.domain.tool_rounds import (
    MANUAL_BINDING_PREFIX,
    apply_decided_results,
    find_unanswered_calls,
)
from reactive_chat.execution.context_keys import HAS_RUN_TOOLS, create_run
from reactive_chat.execution.steering import SteeringInbox
from reactive_chat.execution.turn import TurnRun, create_turn
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.request_model import UNFORCED_TOOL_CHOICES
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._masked_calls import register_pending_calls, remove_marks
from reactive_chat.operators._redact import REDACTORS
from reactive_chat.tools.base import (
    InvalidArgumentsError,
    ToolError,
    describe_invalid_arguments,
    evaluate_needs_approval,
    get_arguments,
)
from reactive_chat.tools.call_runner import CallRunner
from reactive_chat.tools.round import RoundExecution, RoundPlan, RoundResult
from reactive_chat.tools.toolbox import Toolbox, ToolRound, check_unique_names


def create_tool_loop(
    model: ChatModel,
    prompt: Prompt,
    toolbox: Toolbox,
    context: Mapping[str, Any],
    inbox: SteeringInbox | None,
) -> Flux[ChatResponse]:
    specs = [*(prompt.options.tools or ()), *(tool.spec for tool in toolbox.tools)]
    check_unique_names(specs)
    toolbox = toolbox if toolbox.paused_message else toolbox.with_paused_message(prompt.messages)
    prompt = Prompt(apply_decided_results(remove_marks(prompt.messages)), prompt.options.merge(tools=specs))
    if not toolbox.run:
        if toolbox.decisions:
            raise ConfigurationError("approve() and deny() need run=True. With run=False, add ToolMessages")
        stream = partial(_stream_with_bindings, model, bool, MANUAL_BINDING_PREFIX)
        return (
            create_turn(model.identity, stream, prompt, inbox, toolbox.round_hooks)
            if inbox
            else stream(prompt)
        )
    if (prompt.options.n or 1) > 1:
        raise ConfigurationError(f"With tools, n must be 1, got {prompt.options.n}")
    # A checkpoint keys a run by its prompt, and must not replay one decision for another.
    key_prompt = Prompt([*prompt.messages, *toolbox.describe_decisions()], prompt.options)
    start = partial(_ToolLoop, model, prompt, toolbox, context, inbox)
    return create_run(model.identity, key_prompt, start, is_tool_loop=True)


def _stream_with_bindings(
    model: ChatModel, is_pending: Callable[[ToolCall], bool], binding_prefix: str, prompt: Prompt
) -> Flux[ChatResponse]:
    return Flux.wrap(model.stream(prompt)).map(partial(register_pending_calls, is_pending, binding_prefix))


class _ToolLoop(TurnRun):
    def __init__(
        self,
        model: ChatModel,
        prompt: Prompt,
        toolbox: Toolbox,
        context: Mapping[str, Any],
        inbox: SteeringInbox | None,
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._toolbox, self._context = toolbox, context
        self._runner = CallRunner(toolbox, context, prompt.options)
        self._tools = self._runner.tools
        has_approvals = any(tool.needs_approval for tool in toolbox.tools)
        self._round_count = 0
        scheduler.delivery_stage.disable_prefetch()
        scheduler = scheduler.with_value(HAS_RUN_TOOLS, False)
        stream = (
            partial(_stream_with_bindings, model, self._may_need_approval, "")
            if has_approvals
            else model.stream
        )
        super().__init__(stream, prompt, inbox, toolbox.round_hooks, observer, scheduler)

    def _start(self) -> None:
        self._resume() if self._toolbox.decisions else self._prepare_request()

    def _resume(self) -> None:
        """Calls in the history run only when approved, since a history may come from anywhere."""
        message, decisions = self._toolbox.paused_message, self._toolbox.decisions
        pending_ids = [call.id for call in find_unanswered_calls(self._messages)]
        pending = {
            call.id: call for call in (message.tool_calls if message else ()) if call.id in pending_ids
        }
        earlier = [m for m in self._messages if m.role == "assistant"][:-1]
        for id, decision in decisions.items():
            decision.check_matches(pending.get(id), earlier)
        if undecided := [id for id in pending_ids if id not in decisions]:
            raise ConfigurationError(f"The call {undecided[0]!r} is pending too: approve or deny it")
        assert message is not None
        denials = {id: d.denial_reason for id, d in decisions.items() if d.denial_reason is not None}
        edits = {id: decision.get_edited_arguments(pending[id]) for id, decision in decisions.items()}
        calls = [
            c if id in denials else decisions[id].build_approved_call(message, c) for id, c in pending.items()
        ]
        for call in calls:
            if edits[call.id] and call.name in self._tools:
                try:
                    self._tools[call.name].parse_arguments(get_arguments(call))
                except ToolError as error:  # The approver's mistake, so the calls stay pending.
                    raise ConfigurationError(
                        f"{describe_invalid_arguments(call, error)}. Nothing ran"
                    ) from None
        self._run_tools(message, calls, denials, has_pending_calls=False, edited_arguments=edits)

    def _on_answer(self) -> None:
        answer = self._aggregator.build_request().generations[0]
        output, reason = answer.output, answer.metadata.finish_reason
        # After a normal finish, arguments that are not JSON are a mistake that the model can correct.
        malformed = output.tool_call_deltas if reason is FinishReason.TOOL_CALLS else ()
        calls = list(output.tool_calls)
        calls += [ToolCall(d.id, "function", d.name, d.arguments) for d in malformed if d.name]
        if not calls or reason not in (FinishReason.TOOL_CALLS, FinishReason.OTHER):
            return super()._on_answer()
        self._is_generating = False
        if self._round_count >= self._toolbox.max_rounds:
            message = f"The model still calls tools after max_rounds={self._round_count} rounds"
            return self._fail(ToolRoundLimitError(message, provider=self._metadata.provider))
        self._round_count += 1
        self._messages += remove_marks([output])
        errors = {delta.id: "The arguments are not a valid JSON object." for delta in malformed}
        spec_only = {spec.name for spec in self._options.tools or ()} - self._tools.keys()
        pending_ids = {call.id for call in calls if call.name in spec_only}
        guarded = [call for call in calls if self._may_need_approval(call) and call.id not in errors]

        async def evaluate_predicates() -> None:
            for call in guarded:
                try:
                    if await evaluate_needs_approval(self._tools[call.name], call, self._context):
                        pending_ids.add(call.id)
                except InvalidArgumentsError as error:
                    errors[call.id] = describe_invalid_arguments(call, error)

        def run_ready_calls(_: object = None) -> None:
            ready = [call for call in calls if call.id in errors or call.id not in pending_ids]
            self._run_tools(output, ready, errors, has_pending_calls=len(ready) < len(calls))

        if any(callable(self._tools[call.name].needs_approval) for call in guarded):
            self._step.disposable = Disposable(
                self._scheduler.spawn(evaluate_predicates(), run_ready_calls, self._fail)
            )
            return None
        pending_ids.update(call.id for call in guarded)
        return run_ready_calls()

    def _may_need_approval(self, call: ToolCall) -> bool:
        return call.name in self._tools and bool(self._tools[call.name].needs_approval)

    def _run_tools(
        self,
        message: AssistantMessage,
        calls: Sequence[ToolCall],
        errors: Mapping[str, str],
        has_pending_calls: bool,
        edited_arguments: Mapping[str, str | UnsetType] = EMPTY,
    ) -> None:
        """A call whose id is in `errors` does not run, and gets that text as its result."""
        scheduler = self._scheduler = self._scheduler.with_value(HAS_RUN_TOOLS, True)
        self._is_first_request = False
        if self._options.tool_choice not in UNFORCED_TOOL_CHOICES:
            self._options = replace(self._options, tool_choice="auto")
        round = ToolRound(
            message, self._metadata.request_id, scheduler.context.get(REDACTORS), edited_arguments
        )
        # A user message that came with an approval needs the model's answer.
        may_answer = not has_pending_calls and self._messages[-1].role != "user"
        plan = RoundPlan(round, calls, errors, self._metadata, may_answer)
        self._step.disposable = execution = RoundExecution(
            self._runner, plan, scheduler, self._emit, self._fail
        )
        execution.start(self._when_consumer_ready, partial(self._finish_round, has_pending_calls))

    def _finish_round(self, has_pending_calls: bool, result: RoundResult) -> None:
        self._messages = apply_decided_results([*self._messages, *result.messages])
        self._metadata = result.metadata
        if has_pending_calls:
            self._complete()
        elif result.answer:
            super()._on_answer()
        else:
            self._when_consumer_ready(self._send_next_request)

    def _send_next_request(self) -> None:
        if (log := self._toolbox.log) and not (write := log.flush()).done():
            resume = partial(self._when_consumer_ready, self._prepare_request)
            write.add_done_callback(lambda _: self._scheduler.executor.call(resume))
        else:
            self._prepare_request()
