"""The walk over a run's chunks, for the protocols whose clients build messages from events."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from reactive_chat._internal.ids import generate_id
from reactive_chat._internal.validation import check_type
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.citations import Citation
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import Part, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, FinishReason, Generation
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.web.encoding import Encoder, to_json

type TextKind = Literal["text", "reasoning"]

NO_RESULT = "The call ended without a result."
STEERING_SUFFIX = "-steering"


class Visibility(NamedTuple):
    reasoning: bool = True
    tool_results: bool = True
    attachments: bool = False


class MessageEncoder(Encoder):
    """Divides candidate 0 into steps, one per request, and parts. A subclass writes each as events."""

    allows_ids = False

    def __init__(self, visibility: Visibility) -> None:
        super().__init__()
        self.visibility = visibility
        self.step_id = self.part_id = ""
        self.finish_reason: FinishReason | None = None
        self.open_calls: dict[str, ToolCall | None] = {}
        """The calls without a result. The value is None while the arguments are streaming."""
        self.messages: list[tuple[str, Message]] = []
        """The run's finished messages, with their ids."""
        self.request_id: str | None = None
        self._request = ResponseAggregator()
        self._text_kind: TextKind | None = None
        self._attached: Any = None
        self._events: list[str] = []

    def write(self, event: Any) -> None:
        self._events.append(f"data: {to_json(event)}\n\n")

    def take_events(self) -> str:
        text, self._events = "".join(self._events), []
        return text

    def encode_item(self, item: Any) -> str:
        if isinstance(item, str):
            self._enter_step(None)
            self._add_text("text", item)
        else:
            check_type("An item of flux", item, ChatResponse, "a ChatResponse, a RunEvent or a str")
            self.update_usage(item)
            if len(item.messages) > 1 and item.tool_results:
                self._add_aggregated(item)
            else:
                self.add_chunk(item)
        return self.take_events()

    def encode_end(self) -> str:
        self._end_step(keeps_calls=self.finish_reason is not FinishReason.CANCELLED)
        self.write_finish([call for call in self.open_calls.values() if call])
        return self.take_events()

    def encode_error(self, error: dict[str, Any]) -> str:
        self._end_step(keeps_calls=False)
        self.write_error(error)
        return self.take_events()

    def add_chunk(self, chunk: ChatResponse) -> None:
        request_id, attached = chunk.metadata.request_id, chunk.metadata.attached
        for generation in chunk.generations:
            content = generation.output.content if generation.output else ""
            if generation.index == 0 and (content or generation.metadata.finish_reason):
                self._enter_step(request_id)
                self._request.add(ChatResponse((generation,), chunk.metadata))
                for part in (content,) if isinstance(content, str) else content:
                    self._add_part(part)
                if reason := generation.metadata.finish_reason:
                    self._finish_request(reason)
        if chunk.is_reset and self.step_id and request_id == self.request_id:
            self._set_text_kind(None)
            self.write_reset(chunk)
            self.open_calls, self._attached = {}, None
        if attached and self.visibility.attachments and attached != self._attached:
            self._attached = attached
            self.write_attachment(attached)
        for event in chunk.tool_events:
            is_visible = event.is_progress or self.visibility.tool_results
            if is_visible and (data := event.to_serializable().data) != "":
                self.write_tool_event(event, data)
        for result in chunk.tool_results:
            self._add_result(result)
        for message in chunk.steering_messages:
            self._add_steering(message)

    def _add_aggregated(self, response: ChatResponse) -> None:
        """Only `messages` has the calls that its tool results answer."""
        for message in takewhile(lambda message: message.role != "assistant", response.messages):
            if isinstance(message, ToolMessage):  # It answers a call that an earlier run left pending.
                self._add_result(message)
        self.add_messages(response.messages)
        self.finish_reason = (
            response.result and response.result.metadata.finish_reason
        ) or self.finish_reason

    def add_messages(self, messages: Sequence[Message]) -> None:
        for index, message in enumerate(messages):
            if isinstance(message, AssistantMessage):
                metadata = ChatResponseMetadata(request_id=str(index))
                self.add_chunk(ChatResponse((Generation(message),), metadata))
                self._finish_request(FinishReason.TOOL_CALLS if message.tool_calls else FinishReason.STOP)
            elif isinstance(message, UserMessage):
                self._add_steering(message)
            elif isinstance(message, ToolMessage) and message.tool_call_id in self.open_calls:
                self._add_result(message)

    def _add_steering(self, message: UserMessage) -> None:
        self._set_text_kind(None)
        self.messages.append((message_id := generate_id("msg") + STEERING_SUFFIX, message))
        self.write_steering(message_id, message)

    def _enter_step(self, request_id: str | None) -> None:
        if not self.step_id or request_id not in (None, self.request_id):
            # A streaming `return_direct` tool begins the answer before it has a result.
            self._end_step(keeps_calls=self.finish_reason is FinishReason.TOOL_CALLS)
            self.step_id, self.request_id, self.finish_reason = generate_id("msg"), request_id, None
            self._request = ResponseAggregator()
            self.write_step(is_start=True)

    def _end_step(self, keeps_calls: bool) -> None:
        self._set_text_kind(None)
        for call_id, call in list(self.open_calls.items()):
            if not (call and keeps_calls):
                self._add_result(ToolMessage(NO_RESULT, call_id, is_error=True))
        if self.step_id:
            self.write_step(is_start=False)

    def _finish_request(self, reason: FinishReason) -> None:
        self._set_text_kind(None)
        if self.finish_reason is None:  # A stop during a tool round finishes its request again.
            response = self._request.build_request()
            self.messages.append((self.step_id, response.generations[0].output))
            for source in describe_sources(response.citations):
                self.write_source(source)
        self.finish_reason = reason

    def _add_part(self, part: str | Part) -> None:
        match part:
            case str():
                self._add_text("text", part)
            case Text() | Refusal():
                self._add_text("text", part.text)
            case Reasoning() if self.visibility.reasoning:
                self._add_text("reasoning", part.text)
            case Media():
                self._set_text_kind(None)
                self.write_media(part)
            case ToolCall() | ToolCallDelta() if part.id and (part.name or part.id in self.open_calls):
                self._set_text_kind(None)
                self.write_call(part)
                self.open_calls[part.id] = part if isinstance(part, ToolCall) else None

    def _add_text(self, kind: TextKind, text: str) -> None:
        if text:
            self._set_text_kind(kind)
            self.write_text(kind, text)

    def _set_text_kind(self, kind: TextKind | None) -> None:
        if kind != self._text_kind:
            if self._text_kind:
                self.write_text_boundary(self._text_kind, is_start=False)
            if kind:
                self.part_id = generate_id("part")
                self.write_text_boundary(kind, is_start=True)
            self._text_kind = kind

    def _add_result(self, result: ToolMessage) -> None:
        self.open_calls.pop(result.tool_call_id, None)
        self.messages.append((message_id := generate_id("msg"), result))
        self.write_result(message_id, result)

    @abstractmethod
    def write_step(self, is_start: bool) -> None: ...
    @abstractmethod
    def write_text_boundary(self, kind: TextKind, is_start: bool) -> None: ...
    @abstractmethod
    def write_text(self, kind: TextKind, text: str) -> None: ...
    @abstractmethod
    def write_media(self, media: Media) -> None: ...
    @abstractmethod
    def write_source(self, source: dict[str, str]) -> None: ...
    @abstractmethod
    def write_attachment(self, attached: Any) -> None: ...
    @abstractmethod
    def write_call(self, call: ToolCall | ToolCallDelta) -> None: ...
    @abstractmethod
    def write_tool_event(self, event: ToolEvent, data: Any) -> None: ...
    @abstractmethod
    def write_result(self, message_id: str, result: ToolMessage) -> None: ...
    @abstractmethod
    def write_steering(self, message_id: str, message: UserMessage) -> None: ...
    @abstractmethod
    def write_reset(self, chunk: ChatResponse) -> None: ...
    @abstractmethod
    def write_finish(self, pending_calls: Sequence[ToolCall]) -> None: ...
    @abstractmethod
    def write_error(self, error: dict[str, Any]) -> None: ...


def describe_sources(citations: Sequence[Citation]) -> Iterator[dict[str, str]]:
    """Yield each source once. A page renders `url` as a link, so other schemes than HTTP are omitted."""
    for url, title in dict.fromkeys((citation.url or "", citation.title) for citation in citations):
        if url.lower().startswith(("https://", "http://")):
            yield {"url": url, "title": title or url}
        else:
            yield {"title": title or "Document"}
