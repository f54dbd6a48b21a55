"""The request body of the AI SDK's `DefaultChatTransport`."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.tools.approval import DENIAL
from reactive_chat.web.body import build_request_error, build_user_message, check_id, read_media
from reactive_chat.web.request import ApprovalDecision, FrontEndRequest, pair_calls


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str | None = None
    url: str = ""
    media_type: str | None = None
    filename: str | None = None
    parts: list[_Part] = []
    tool_call_id: str = ""
    tool_name: str = ""
    state: str = ""
    input: Any = None
    output: Any = None
    preliminary: bool | None = None
    error_text: str | None = None
    approval: _Approval | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant"]
    parts: list[_Part]
    id: str = ""


class _Body(msgspec.Struct, rename="camel"):
    id: str = ""
    messages: list[_Message] = []
    message: _Message | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


def parse_body(data: dict[str, Any], hosts: Collection[str]) -> FrontEndRequest:
    try:
        body = msgspec.convert(data, _Body)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$.")
        raise build_request_error(path.rstrip("`"), problem) from None
    sent = {f"messages[{index}]": message for index, message in enumerate(body.messages)}
    if not (sent := sent or ({"message": body.message} if body.message else {})):
        raise build_request_error("messages", "expected at least one message")
    messages: list[Message] = []
    for field, last in sent.items():
        if last.role == "user":
            content = _read_user_parts(f"{field}.parts", last.parts, hosts)
            messages.append(build_user_message(f"{field}.parts", content, field == next(reversed(sent))))
        else:
            messages += _read_assistant_parts(f"{field}.parts", last.parts, hosts)
        if last.id == body.message_id and last.role == "assistant":
            break  # The client continues this message.
    message_id = check_id(f"{field}.id", last.id) or generate_id("msg")
    trigger: Any = body.trigger.removesuffix("-message")
    if trigger == "submit" and last.role == "user" and body.message_id == message_id:
        trigger = "edit"
    questions: dict[str, Any] = {message_id: messages[-1]} if last.role == "user" else {}
    decisions = tuple(_read_decisions(f"{field}.parts", last.parts))
    chat_id = check_id("id", body.id)
    return FrontEndRequest(chat_id, message_id, trigger, pair_calls(messages), decisions, data, questions)


def _read_user_parts(field: str, parts: list[_Part], hosts: Collection[str]) -> list[str | Media]:
    content: list[str | Media] = []
    for index, part in enumerate(parts):
        if part.type == "text" and part.text is not None:
            content.append(part.text)
        elif part.type == "file":
            media = read_media(f"{field}[{index}].url", part.url, part.media_type, hosts)
            content.append(replace(media, name=part.filename))
        elif not part.type.startswith("data-"):
            raise build_request_error(f"{field}[{index}]", "expected a text part with 'text', or a file part")
    return content


def _read_assistant_parts(field: str, parts: list[_Part], hosts: Collection[str]) -> Iterator[Message]:
    content: list[str | ToolCall] = []
    results: list[ToolMessage] = []
    for index, part in enumerate([*parts, _Part("step-start")]):
        if part.type == "text":
            content.append(part.text or "")
        elif part.type.startswith("tool-") or part.type == "dynamic-tool":
            if not part.tool_call_id:
                raise build_request_error(f"{field}[{index}].toolCallId", "expected a non-empty string")
            name = part.tool_name or part.type.removeprefix("tool-")
            arguments = _encode_value(part.input) if isinstance(part.input, dict) else "{}"
            content.append(ToolCall(part.tool_call_id, name=name, arguments=arguments))
            if part.state == "output-available" and not part.preliminary:
                results.append(ToolMessage(_encode_value(part.output), part.tool_call_id))
            elif part.state in ("output-error", "output-denied"):
                results.append(ToolMessage(part.error_text or DENIAL, part.tool_call_id, is_error=True))
        elif part.type in ("step-start", "steering-message"):
            yield AssistantMessage(content)
            yield from results
            content, results = [], []
            if part.type == "steering-message":
                yield UserMessage(_read_user_parts(f"{field}[{index}].parts", part.parts, hosts))


def _read_decisions(field: str, parts: list[_Part]) -> Iterator[ApprovalDecision]:
    for index, part in enumerate(parts):
        if part.state == "approval-responded":
            if part.approval is None or part.approval.approved is None:
                raise build_request_error(f"{field}[{index}].approval", "expected 'id' and 'approved'")
            yield ApprovalDecision(part.approval.id, part.approval.approved, part.approval.reason)


def _encode_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
