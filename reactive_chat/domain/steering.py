"""How a steering message appears in a stream and in a conversation."""

from collections.abc import Sequence

from msgspec.structs import replace

from reactive_chat.domain.messages import AssistantMessage, UserMessage
from reactive_chat.domain.response import (
    EMPTY_GENERATIONS,
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
)

STEERED = "steered"
"""The raw finish reason of a request that a steering message has interrupted."""


def build_steering_chunk(messages: Sequence[UserMessage], metadata: ChatResponseMetadata) -> ChatResponse:
    return ChatResponse(EMPTY_GENERATIONS, replace(metadata, usage=None, raw=None), _steering=tuple(messages))


def select_kept_output(answer: Generation | None) -> list[AssistantMessage]:
    """The message that precedes a steering message. Providers reject partial reasoning, and blank text."""
    if answer is None:
        return []
    output = answer.output
    if not output.tool_calls and answer.metadata.finish_reason is not FinishReason.STOP:
        output = AssistantMessage(output.text)
    return [output] if output.text.strip() or output.tool_calls or output.media or output.refusal else []
