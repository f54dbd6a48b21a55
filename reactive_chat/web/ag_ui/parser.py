"""AG-UI's `RunAgentInput`."""

from collections.abc import Collection
from typing import Any

from ag_ui import core
from pydantic import ValidationError

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.parts import ToolCall
from reactive_chat.web.ag_ui.call_ids import get_original_id
from reactive_chat.web.body import build_request_error, build_user_message, check_id, read_media
from reactive_chat.web.message_encoder import STEERING_SUFFIX
from reactive_chat.web.request import ApprovalDecision, FrontEndRequest, pair_calls


def parse_body(data: dict[str, Any], hosts: Collection[str]) -> FrontEndRequest:
    try:
        body = core.RunAgentInput.model_validate(data)
    except ValidationError as error:
        detail = max(error.errors(include_input=False), key=lambda item: len(item["loc"]))
        raise build_request_error(_format_path(data, detail["loc"]), detail["msg"]) from None
    messages: list[Message] = []
    questions: dict[str, UserMessage] = {}
    for index, sent in enumerate(body.messages):
        field = f"messages[{index}]"
        check_id(f"{field}.id", sent.id)
        match sent:
            case core.UserMessage():
                parts = _read_content(field, sent.content, hosts)
                questions[sent.id] = build_user_message(f"{field}.content", parts, sent is body.messages[-1])
                messages.append(questions[sent.id])
                if sent.id.endswith(STEERING_SUFFIX):  # It is part of the stored turn.
                    questions = {}
            case core.AssistantMessage():
                calls = [
                    ToolCall(get_original_id(c.id), name=c.function.name, arguments=c.function.arguments)
                    for c in sent.tool_calls or ()
                ]
                messages.append(AssistantMessage([sent.content or "", *calls]))
                questions = {}
            case core.ToolMessage():
                content = (
                    sent.content
                    if isinstance(sent.content, str)
                    else _read_content(field, sent.content, hosts)
                )
                messages.append(
                    ToolMessage(
                        sent.error or content, get_original_id(sent.tool_call_id), is_error=bool(sent.error)
                    )
                )
            case core.SystemMessage() | core.DeveloperMessage():
                raise build_request_error(f"{field}.role", f"a client cannot send a {sent.role} message")
    decisions = tuple(
        _read_decision(f"resume[{n}].payload", entry) for n, entry in enumerate(body.resume or ())
    )
    tools = tuple(_read_tool(f"tools[{n}]", tool) for n, tool in enumerate(body.tools or ()))
    if not (messages or decisions):
        raise build_request_error("messages", "expected at least one message")
    if not check_id("runId", body.run_id):
        raise build_request_error("runId", "expected a non-empty string")
    chat_id, message_id = check_id("threadId", body.thread_id), body.messages[-1].id if body.messages else ""
    return FrontEndRequest(
        chat_id, message_id, "submit", pair_calls(messages), decisions, data, questions, body.run_id, tools
    )


def _format_path(data: Any, location: tuple[int | str, ...]) -> str:
    """Pydantic's location also has the names of union members, which are not keys of `data`."""
    path = ""
    for index, key in enumerate(location):
        if isinstance(key, int) or (isinstance(data, dict) and key in data):
            path, data = path + (f"[{key}]" if isinstance(key, int) else f".{key}"), data[key]
        elif isinstance(data, dict) and index == len(location) - 1:
            path += f".{key}"
    return path.removeprefix(".")


def _read_content(
    field: str, content: str | list[core.ContentPart], hosts: Collection[str]
) -> list[str | Media]:
    if isinstance(content, str):
        return [content]
    parts: list[str | Media] = []
    for index, part in enumerate(content):
        if isinstance(part, core.TextPart):
            parts.append(part.text)
            continue
        # A provider's file id is refused too: it could name any file of the server's account.
        url = {"data": f"data:;base64,{part.source.value}", "url": part.source.value}.get(
            part.source.type, ""
        )
        mime_type = part.source.mime_type or ("image/*" if part.type == "image" else None)
        parts.append(read_media(f"{field}.content[{index}].source", url, mime_type, hosts))
    return parts


def _read_decision(field: str, entry: core.ResumeEntry) -> ApprovalDecision:
    if entry.status == "cancelled":
        return ApprovalDecision(entry.interrupt_id, False)
    match entry.payload:
        case {"approved": bool(approved), **rest} if rest.keys() <= {"reason"}:
            if isinstance(reason := rest.get("reason"), str | None):
                return ApprovalDecision(entry.interrupt_id, approved, reason)
    raise build_request_error(field, "expected a boolean 'approved', an optional 'reason' and nothing else")


def _read_tool(field: str, tool: core.Tool) -> ToolSpec:
    if not (tool.name and isinstance(tool.parameters, dict | None)):
        raise build_request_error(field, "expected a name, and a JSON schema object as 'parameters'")
    return ToolSpec(tool.name, tool.description, tool.parameters or {"type": "object", "properties": {}})
