"""The AI SDK's UI message stream."""

from collections.abc import Sequence
from typing import Any

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import ToolMessage, UserMessage
from reactive_chat.domain.parts import ToolCall, ToolCallDelta
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.domain.tool_rounds import is_approval_call
from reactive_chat.stores.history.records import Turn, TurnStatus
from reactive_chat.web.ai_sdk import messages
from reactive_chat.web.conversation import get_pending_calls
from reactive_chat.web.message_encoder import NO_RESULT, MessageEncoder, TextKind, Visibility
from reactive_chat.web.request import get_approval_id

_DONE = "data: [DONE]\n\n"
_USAGE_NAMES = {
    "inputTokens": "prompt_tokens",
    "outputTokens": "completion_tokens",
    "totalTokens": "total_tokens",
    "reasoningTokens": "reasoning_tokens",
    "cachedInputTokens": "cached_tokens",
}


class AiSdkEncoder(MessageEncoder):
    """A client that resumes discards its message, so the stored part of `turn` is sent first."""

    has_text_errors = True

    def __init__(self, visibility: Visibility, message_id: str | None, turn: Turn | None = None) -> None:
        super().__init__(visibility)
        self._message_id, self._turn = message_id, turn
        self._is_replaying = False

    def encode_start(self) -> str:
        self.write({"type": "start"} | ({"messageId": self._message_id} if self._message_id else {}))
        if self._turn:
            self._replay(self._turn)
        return self.take_events()

    def _replay(self, turn: Turn) -> None:
        self._is_replaying = True
        self.add_messages(messages.get_answer_messages(turn))
        is_interrupted = turn.status in (TurnStatus.STOPPED, TurnStatus.FAILED)
        self.finish_reason = (
            FinishReason.CANCELLED if is_interrupted else turn.finish_reason or self.finish_reason
        )
        self._is_replaying = False

    def encode_end(self) -> str:
        return super().encode_end() + _DONE

    def encode_error(self, error: dict[str, Any]) -> str:
        return super().encode_error(error) + _DONE

    def write_step(self, is_start: bool) -> None:
        self.write({"type": "start-step" if is_start else "finish-step"})

    def write_text_boundary(self, kind: TextKind, is_start: bool) -> None:
        self.write({"type": f"{kind}-start" if is_start else f"{kind}-end", "id": self.part_id})

    def write_text(self, kind: TextKind, text: str) -> None:
        self.write({"type": f"{kind}-delta", "id": self.part_id, "delta": text})

    def write_media(self, media: Media) -> None:
        self.write(messages.encode_file(media))

    def write_source(self, source: dict[str, str]) -> None:
        self.write(messages.encode_source(source))

    def write_attachment(self, attached: Any) -> None:
        self.write({"type": "data-attachment", "id": "attachment", "data": attached})

    def write_call(self, call: ToolCall | ToolCallDelta) -> None:
        fields: dict[str, Any] = {"toolCallId": call.id, "toolName": call.name}
        if isinstance(call, ToolCall):
            if self._is_replaying and self._turn and call not in get_pending_calls([self._turn]):
                fields["providerExecuted"] = True  # Otherwise `onToolCall` would run it again.
            return self.write({"type": "tool-input-available", "input": messages.decode_input(call)} | fields)
        if call.id not in self.open_calls:
            self.write({"type": "tool-input-start"} | fields)
        if call.arguments:
            self.write({"type": "tool-input-delta", "toolCallId": call.id, "inputTextDelta": call.arguments})

    def write_tool_event(self, event: ToolEvent, data: Any) -> None:
        fields = {"toolCallId": event.call_id, "output": data}
        if event.is_progress:
            self.write({"type": "tool-output-available", "preliminary": True} | fields)
        else:  # A preliminary output replaces the last, so deltas would cost quadratic space.
            self.write({"type": "data-tool-output", "data": fields, "transient": True})

    def write_result(self, message_id: str, result: ToolMessage) -> None:
        fields = messages.encode_result(result, self.visibility)
        fields.pop("approval", None)
        if result.text == NO_RESULT:
            fields["providerExecuted"] = True  # Otherwise the client would submit it as its own result.
        self.write({"type": f"tool-{fields.pop('state')}", "toolCallId": result.tool_call_id} | fields)

    def write_steering(self, message_id: str, message: UserMessage) -> None:
        self.write({"type": "steering-message", "id": message_id, "parts": messages.encode_content(message)})

    def write_reset(self, chunk: ChatResponse) -> None:
        self.write({"type": "reset-step"})

    def write_finish(self, pending_calls: Sequence[ToolCall]) -> None:
        for call in filter(is_approval_call, pending_calls):
            ids = {"approvalId": get_approval_id(call), "toolCallId": call.id}
            self.write({"type": "tool-approval-request"} | ids)
        status = TurnStatus.PAUSED if pending_calls else TurnStatus.COMPLETED
        reason = (self.finish_reason or FinishReason.STOP).replace("_", "-")
        if self.finish_reason is FinishReason.CANCELLED:
            status, reason = TurnStatus.STOPPED, "interrupted"
            self.write({"type": "abort"})
        if self._turn and self._turn.status is TurnStatus.FAILED:
            status = TurnStatus.FAILED
        self.write(
            {"type": "finish", "finishReason": reason, "messageMetadata": self._build_metadata(status)}
        )

    def write_error(self, error: dict[str, Any]) -> None:
        metadata = self._build_metadata(TurnStatus.FAILED) | {"error": error}
        self.write({"type": "message-metadata", "messageMetadata": metadata})
        self.write({"type": "error", "errorText": error["message"]})

    def _build_metadata(self, status: TurnStatus) -> dict[str, Any]:
        counts = {key: getattr(self.usage, name, None) for key, name in _USAGE_NAMES.items()}
        usage = {key: count for key, count in counts.items() if count is not None}
        return {"status": status} | ({"usage": usage} if usage else {})
