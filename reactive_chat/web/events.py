"""The format of `sse_response`: named events, each with one line of JSON."""

from typing import Any

import msgspec

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, ToolMessage
from reactive_chat.domain.parts import Part, Reasoning, Refusal, Text, ToolCall
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.domain.tool_rounds import find_pending_calls, is_approval_call
from reactive_chat.web.encoding import Encoder, to_json
from reactive_chat.web.public_data import to_public_data


class EventEncoder(Encoder):
    def __init__(
        self, reasoning: bool, tool_names: bool, tool_calls: bool, tool_results: bool, attachments: bool
    ) -> None:
        super().__init__()
        self._reasoning, self._tool_names = reasoning, tool_names
        self._tool_calls, self._tool_results = tool_calls, tool_results
        self._attachments = attachments
        self._attached: Any = None
        self._approvals: dict[str, ToolCall] = {}
        """The unanswered calls that may need approval. That is certain only when the run ends."""

    def encode_item(self, item: Any) -> str:
        if isinstance(item, ChatResponse):
            return self._encode_chunk(item)
        if isinstance(item, str):
            return _format_text("text", item, 0)
        return _format_event("item", to_public_data(item))

    def encode_end(self) -> str:
        calls = find_pending_calls([AssistantMessage(list(self._approvals.values()))])
        return "".join(map(_format_approval, calls)) + _format_event("done", {})

    def encode_error(self, error: dict[str, Any]) -> str:
        return _format_event("error", error)

    def _encode_chunk(self, chunk: ChatResponse) -> str:
        events = "".join(map(self._encode_tool_result, chunk.tool_results)) if chunk.tool_results else ""
        if self._attachments and (attached := chunk.metadata.attached) and attached != self._attached:
            self._attached = attached
            events += _format_event("attachment", attached)
        # The public properties would cost three calls for each delta.
        if chunk._tool_events or chunk._steering or chunk._reset:
            events += self._encode_signals(chunk)
        for generation in chunk.generations:
            content = () if generation.output is None else generation.output.content
            if isinstance(content, str):
                events += _format_text("text", content, generation.index)
            else:
                events += "".join([self._encode_part(part, generation.index) for part in content])
            if reason := generation.metadata.finish_reason:
                events += _format_event("finish", {"reason": reason, "index": generation.index})
                if reason is FinishReason.CANCELLED:
                    self._approvals.clear()
        if self.update_usage(chunk) and self.usage:
            events += _format_event("usage", msgspec.to_builtins(self.usage))
        return events

    def _encode_signals(self, chunk: ChatResponse) -> str:
        if chunk.is_reset:
            self._approvals.clear()
            return _format_event("reset", {})
        steering = [_format_event("steering", {"text": message.text}) for message in chunk.steering_messages]
        return "".join([*map(self._encode_tool_event, chunk.tool_events), *steering])

    def _encode_part(self, part: str | Part, index: int) -> str:
        if isinstance(part, ToolCall) and is_approval_call(part):
            self._approvals[part.id] = part
        match part:
            case Text():
                return _format_text("text", part.text, index)
            case Refusal():
                return _format_text("refusal", part.text, index)
            case Reasoning() if self._reasoning:
                return _format_text("reasoning", part.text, index)
            case Media():
                media = {"url": part.as_url, "mime_type": part.mime_type, "name": part.name, "index": index}
                return _format_event("media", media)
            case ToolCall() if self._tool_names or self._tool_calls:
                data = {"id": part.id, "name": part.name, "index": index}
                data |= {"arguments": part.arguments} if self._tool_calls else {}
                return _format_event("tool_call", data)
        return ""

    def _encode_tool_event(self, event: ToolEvent) -> str:
        if not (event.is_progress or self._tool_results) or (data := event.to_serializable().data) == "":
            return ""
        name = "progress" if event.is_progress else "tool_output"
        return _format_event(name, {"id": event.call_id, "name": event.name, "data": data})

    def _encode_tool_result(self, result: ToolMessage) -> str:
        self._approvals.pop(result.tool_call_id, None)
        if not (self._tool_names or self._tool_results):
            return ""
        data = {"id": result.tool_call_id, "name": result.name, "is_error": result.is_error}
        return _format_event("tool_result", data | ({"text": result.text} if self._tool_results else {}))


def _format_event(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {to_json(data)}\n\n"


def _format_approval(call: ToolCall) -> str:
    data = {"id": call.id, "name": call.name, "arguments": call.arguments}
    return _format_event("approval", data | {"call": msgspec.structs.replace(call, state=None).to_dict()})


def _format_text(name: str, text: str, index: int) -> str:
    return text and f'event: {name}\ndata: {{"text":{to_json(text)},"index":{index}}}\n\n'
