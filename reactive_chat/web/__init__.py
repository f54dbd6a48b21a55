"""FastAPI and Starlette responses that send a stream, and parsers for the requests of front ends."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.web.front_ends import (
        ResponseOptions,
        ag_ui_response,
        ag_ui_resume_response,
        ai_sdk_response,
        ai_sdk_resume_response,
        load_ag_ui_messages,
        load_ai_sdk_messages,
        parse_ag_ui_request,
        parse_ai_sdk_request,
    )
    from reactive_chat.web.request import ApprovalDecision, FrontEndRequest
    from reactive_chat.web.responses import (
        chat_completions_response,
        handle_ai_sdk_error,
        handle_error,
        sse_response,
    )
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "front_ends": [
                "ResponseOptions",
                "ag_ui_response",
                "ag_ui_resume_response",
                "ai_sdk_response",
                "ai_sdk_resume_response",
                "load_ag_ui_messages",
                "load_ai_sdk_messages",
                "parse_ag_ui_request",
                "parse_ai_sdk_request",
            ],
            "request": ["ApprovalDecision", "FrontEndRequest"],
            "responses": ["chat_completions_response", "handle_ai_sdk_error", "handle_error", "sse_response"],
        },
    )

__all__ = [
    "ApprovalDecision",
    "FrontEndRequest",
    "ResponseOptions",
    "ag_ui_response",
    "ag_ui_resume_response",
    "ai_sdk_response",
    "ai_sdk_resume_response",
    "chat_completions_response",
    "handle_ai_sdk_error",
    "handle_error",
    "load_ag_ui_messages",
    "load_ai_sdk_messages",
    "parse_ag_ui_request",
    "parse_ai_sdk_request",
    "sse_response",
]
