"""Classifies raw finish reasons. One table serves all protocols, because gateways forward any vendor's."""

from reactive_chat.domain.errors import BadRequestError, ChatError, OverloadedError, ServerError
from reactive_chat.domain.response import FinishReason
from reactive_chat.providers.wire import map_finish_reasons

# `pause_turn` and `compaction` are `other`: the response is incomplete, and resumes when it is sent back.
_FINISH_REASONS = map_finish_reasons(
    stop="stop eos eos_token end_turn stop_sequence complete completed",
    length="length max_tokens max_output_tokens max_messages model_length model_context_window_exceeded "
    "error_limit incomplete continuation reasoning_deadline_exceeded server_timeout",
    tool_calls="tool_calls tool_call function_call tool_use",
    content_filter="content_filter content_filtered sensitive safety refusal guardrail_intervened "
    "recitation language blocklist prohibited_content spii model_armor escalation pup_limited_disabled "
    "image_safety image_prohibited_content image_recitation error_toxic",
)
_FAILURES: dict[str, type[ChatError]] = {
    raw: error_type
    for error_type, values in {
        ServerError: "error network_error failed abort aborted cancelled canceled timeout repetition "
        "schema_enforcement_failed malformed_tool_use malformed_model_output malformed_function_call "
        "malformed_response unexpected_tool_call too_many_tool_calls no_image image_other",
        OverloadedError: "insufficient_system_resource",
        BadRequestError: "missing_thought_signature",
    }.items()
    for raw in values.split()
}


def get_finish_reason(raw: object) -> FinishReason:
    """Normalize `raw`. A failure is `other`, since it is raised only after the usage has been read."""
    return _FINISH_REASONS.get(str(raw).lower(), FinishReason.OTHER)


def select_raw_reason(raw: str, native: object) -> str:
    """Return the upstream reason `native` if a gateway's `raw` hides a failure, a truncation or a block."""
    if native is None:
        return raw
    is_incomplete = get_finish_reason(native) in (FinishReason.LENGTH, FinishReason.CONTENT_FILTER)
    is_hidden = is_incomplete and get_finish_reason(raw) in (FinishReason.STOP, FinishReason.TOOL_CALLS)
    # This library's Chat Completions endpoint reports a deliberate early stop in this form.
    is_failure = str(native).lower() in _FAILURES and (raw, native) != ("length", "cancelled")
    return str(native) if is_hidden or is_failure else raw


def build_generation_error(raw: str, detail: object) -> ChatError | None:
    """Return the error for the finish reason `raw`, or None if it does not mean that generation failed."""
    if (error_type := _FAILURES.get(raw.lower())) is None:
        return None
    suffix = f": {detail!s:.500}" if detail else ""
    return error_type(f"Generation failed with finish reason {raw!r}{suffix}", code=raw)
