"""The events of AG-UI."""

from collections.abc import Sequence
from typing import Any

from ag_ui import core

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import ToolMessage, UserMessage
from reactive_chat.domain.parts import ToolCall, ToolCallDelta
from reactive_chat.domain.reset import build_reset_error
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.domain.tool_rounds import is_approval_call
from reactive_chat.stores.history.records import Turn, TurnStatus
from reactive_chat.web.ag_ui.call_ids import CallIds
from reactive_chat.web.ag_ui.messages import dump_model, encode_media, encode_message, encode_turns
from reactive_chat.web.conversation import get_pending_calls
from reactive_chat.web.message_encoder import MessageEncoder, TextKind, Visibility
from reactive_chat.web.request import get_approval_id

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class AgUiEncoder(MessageEncoder):
    """`history` is what the client has. Stored `turns` replace it, in a snapshot."""

    def __init__(
        self,
        visibility: Visibility,
        thread_id: str,
        run_id: str,
        history: Sequence[Any] | None,
        turns: Sequence[Turn] | None = None,
    ) -> None:
        super().__init__(visibility)
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}
        self._history, self._turns = history, turns
        self._call_ids = CallIds()
        self._call_ids.add_messages(history or ())
        self._arguments: dict[str, list[str]] = {}
        """The fragments of the calls that have started and not ended."""

    def encode_start(self) -> str:
        self._send(core.RunStartedEvent(**self._ids, protocol_version=core.PROTOCOL_VERSION))
        if self._turns is not None:
            self._history = list(encode_turns(self._turns, self.visibility))
            self._write_snapshot()
            self.open_calls = {call.id: call for call in get_pending_calls(self._turns)}
            if self._turns and self._turns[-1].status is TurnStatus.STOPPED:
                self.finish_reason = FinishReason.CANCELLED
        return self.take_events()

    def add_chunk(self, chunk: ChatResponse) -> None:
        super().add_chunk(chunk)
        if self._history is None and self.step_id and self.finish_reason is None:
            self.final_output.add_request(self.request_id)

    def write_step(self, is_start: bool) -> None:
        self._send((core.StepStartedEvent if is_start else core.StepFinishedEvent)(step_name=self.step_id))

    def write_text_boundary(self, kind: TextKind, is_start: bool) -> None:
        reasoning_id = f"{self.step_id}-reasoning"
        if kind == "text" and is_start:
            self._send(core.TextMessageStartEvent(message_id=self.step_id, role="assistant"))
        elif kind == "text":
            self._send(core.TextMessageEndEvent(message_id=self.step_id))
        elif is_start:
            self._send(core.ReasoningStartEvent(message_id=reasoning_id))
            self._send(core.ReasoningMessageStartEvent(message_id=reasoning_id))
        else:
            self._send(core.ReasoningMessageEndEvent(message_id=reasoning_id))
            self._send(core.ReasoningEndEvent(message_id=reasoning_id))

    def write_text(self, kind: TextKind, text: str) -> None:
        # Not a model, which would triple the cost of a delta.
        if kind == "text":
            self.write({"type": "TEXT_MESSAGE_CONTENT", "messageId": self.step_id, "delta": text})
        else:
            self.write(
                {"type": "REASONING_MESSAGE_CONTENT", "messageId": f"{self.step_id}-reasoning", "delta": text}
            )

    def write_media(self, media: Media) -> None:
        self._send(core.CustomEvent(name="media", value=encode_media(media)))

    def write_source(self, source: dict[str, str]) -> None:
        self._send(core.CustomEvent(name="source", value=source))

    def write_attachment(self, attached: Any) -> None:
        self._send(core.CustomEvent(name="attachment", value=attached))

    def write_call(self, call: ToolCall | ToolCallDelta) -> None:
        text = call.arguments
        is_new = call.id not in self.open_calls
        call_id = self._call_ids.add_call(call.id) if is_new else self._call_ids.get_latest(call.id)
        if isinstance(call, ToolCall):
            if not text.startswith(sent := "".join(self._arguments.get(call.id, ()))):
                self._end_call(call.id)  # The arguments were repaired. A second start replaces them.
                sent = ""
            text = text.removeprefix(sent)
        if call.id not in self._arguments:
            self._arguments[call.id] = []
            self._send(
                core.ToolCallStartEvent(
                    tool_call_id=call_id, tool_call_name=call.name, parent_message_id=self.step_id
                )
            )
        if text:
            self._arguments[call.id].append(text)
            self.write({"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": text})
        if isinstance(call, ToolCall):
            self._end_call(call.id)

    def write_tool_event(self, event: ToolEvent, data: Any) -> None:
        content = {"toolCallId": self._call_ids.get_latest(event.call_id), "name": event.name, "data": data}
        if event.is_progress:
            message_id = f"{self.step_id or self._ids['run_id']}-{event.call_id}"
            self._send(
                core.ActivitySnapshotEvent(
                    message_id=message_id, activity_type="tool_progress", content=content
                )
            )
        else:
            self._send(core.CustomEvent(name="tool_output", value=content))

    def write_result(self, message_id: str, result: ToolMessage) -> None:
        self._end_call(result.tool_call_id)
        text = result.text if self.visibility.tool_results else ""
        call_id = self._call_ids.get_latest(result.tool_call_id)
        metadata = {"isError": True} if result.is_error else None
        self._send(
            core.ToolCallResultEvent(
                message_id=message_id, tool_call_id=call_id, content=text, metadata=metadata
            )
        )

    def write_steering(self, message_id: str, message: UserMessage) -> None:
        self._send(core.TextMessageStartEvent(message_id=message_id, role="user"))
        self._send(core.TextMessageContentEvent(message_id=message_id, delta=message.text))
        self._send(core.TextMessageEndEvent(message_id=message_id))

    def write_reset(self, chunk: ChatResponse) -> None:
        if self._history is None:  # Only a snapshot of all messages can remove one.
            raise build_reset_error(chunk)
        for call_id in list(self._arguments):
            self._end_call(call_id)
        self._write_snapshot()

    def write_finish(self, pending_calls: Sequence[ToolCall]) -> None:
        interrupts = [
            core.Interrupt(
                id=get_approval_id(call),
                reason="tool_call",
                tool_call_id=self._call_ids.get_latest(call.id),
                response_schema=_APPROVAL_SCHEMA,
            )
            for call in filter(is_approval_call, pending_calls)
        ]
        outcome: core.RunFinishedOutcome
        if self.finish_reason is FinishReason.CANCELLED:
            outcome = core.RunFinishedCancelledOutcome()
        elif interrupts:
            outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
        else:
            pending_ids = [self._call_ids.get_latest(call.id) for call in pending_calls]
            outcome = core.RunFinishedSuccessOutcome(pending_tool_call_ids=pending_ids or None)
        self._send(core.RunFinishedEvent(**self._ids, outcome=outcome, usage=self._encode_usage()))

    def write_error(self, error: dict[str, Any]) -> None:
        self._send(
            core.RunErrorEvent(message=error["message"], code=error["code"], usage=self._encode_usage())
        )

    def _send(self, event: core.BaseEvent) -> None:
        self.write(dump_model(event))

    def _end_call(self, call_id: str) -> None:
        if self._arguments.pop(call_id, None) is not None:
            self._send(core.ToolCallEndEvent(tool_call_id=self._call_ids.get_latest(call_id)))

    def _write_snapshot(self) -> None:
        added = [m for id, message in self.messages for m in encode_message(id, message, self.visibility)]
        self._call_ids = CallIds()
        messages = self._call_ids.add_messages([*(self._history or ()), *added])
        self.write({"type": "MESSAGES_SNAPSHOT", "messages": messages})

    def _encode_usage(self) -> list[core.TokenUsage] | None:
        if (usage := self.usage) is None:
            return None
        total = core.TokenUsage(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cached_input_tokens=usage.cached_tokens,
        )
        return [total]
