"""Chat models as reactive streams: one `Observable[ChatResponse]` for every provider."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat import advisors, operators
    from reactive_chat import stores as stores
    from reactive_chat.advisors import BudgetExceededError
    from reactive_chat.advisors.request import ChatRequest
    from reactive_chat.batches import Batch, BatchResult, batch
    from reactive_chat.client import ChatClient
    from reactive_chat.domain.citations import Citation
    from reactive_chat.domain.errors import (
        AllModelsFailedError,
        AuthenticationError,
        BadRequestError,
        ChatConnectionError,
        ChatError,
        ChatTimeoutError,
        ConfigurationError,
        ContextTooLongError,
        InvalidDataError,
        InvalidOutputError,
        MalformedStreamError,
        OutputCutOffError,
        OutputError,
        OutputRefusedError,
        OverloadedError,
        PendingCallsError,
        QuotaExceededError,
        RateLimitError,
        ServerError,
        StoreError,
        ToolRoundLimitError,
        TruncatedStreamError,
    )
    from reactive_chat.domain.media import Media
    from reactive_chat.domain.messages import (
        AssistantMessage,
        Message,
        SystemMessage,
        ToolMessage,
        UserMessage,
    )
    from reactive_chat.domain.meter import Attempt, Ending, Meter, Status
    from reactive_chat.domain.options import ChatOptions, Options, Timeouts, ToolSpec
    from reactive_chat.domain.parts import ProviderState, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
    from reactive_chat.domain.prices import Price
    from reactive_chat.domain.prompt import Prompt, PromptLike
    from reactive_chat.domain.response import (
        ChatResponse,
        ChatResponseMetadata,
        FinishReason,
        Generation,
        GenerationMetadata,
        RateLimit,
        Timing,
    )
    from reactive_chat.domain.tool_events import ToolEvent, ToolProgress
    from reactive_chat.domain.usage import Usage, UsageDetail
    from reactive_chat.flux import Flux, FluxSink
    from reactive_chat.flux.operators.combining.errors import BufferOverflowError
    from reactive_chat.models.base import ChatModel
    from reactive_chat.models.delegating import DelegatingChatModel
    from reactive_chat.models.registry import chat_model
    from reactive_chat.resilience.cache import cached
    from reactive_chat.resilience.comparison import Labelled, compare
    from reactive_chat.resilience.failover import fallback, hedge
    from reactive_chat.resilience.rate_limit import rate_limited
    from reactive_chat.tools import Tool, ToolContext, ToolError, tool
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "advisors": ["BudgetExceededError"],
            "advisors.request": ["ChatRequest"],
            "batches": ["Batch", "BatchResult", "batch"],
            "client": ["ChatClient"],
            "domain.citations": ["Citation"],
            "domain.errors": [
                "AllModelsFailedError",
                "AuthenticationError",
                "BadRequestError",
                "ChatConnectionError",
                "ChatError",
                "ChatTimeoutError",
                "ConfigurationError",
                "ContextTooLongError",
                "InvalidDataError",
                "InvalidOutputError",
                "MalformedStreamError",
                "OutputCutOffError",
                "OutputError",
                "OutputRefusedError",
                "OverloadedError",
                "PendingCallsError",
                "QuotaExceededError",
                "RateLimitError",
                "ServerError",
                "StoreError",
                "ToolRoundLimitError",
                "TruncatedStreamError",
            ],
            "domain.media": ["Media"],
            "domain.messages": ["AssistantMessage", "Message", "SystemMessage", "ToolMessage", "UserMessage"],
            "domain.meter": ["Attempt", "Ending", "Meter", "Status"],
            "domain.options": ["ChatOptions", "Options", "Timeouts", "ToolSpec"],
            "domain.parts": ["ProviderState", "Reasoning", "Refusal", "Text", "ToolCall", "ToolCallDelta"],
            "domain.prices": ["Price"],
            "domain.prompt": ["Prompt", "PromptLike"],
            "domain.response": [
                "ChatResponse",
                "ChatResponseMetadata",
                "FinishReason",
                "Generation",
                "GenerationMetadata",
                "RateLimit",
                "Timing",
            ],
            "domain.tool_events": ["ToolEvent", "ToolProgress"],
            "domain.usage": ["Usage", "UsageDetail"],
            "flux": ["Flux", "FluxSink"],
            "flux.operators.combining.errors": ["BufferOverflowError"],
            "models.base": ["ChatModel"],
            "models.delegating": ["DelegatingChatModel"],
            "models.registry": ["chat_model"],
            "operators": [],
            "resilience.cache": ["cached"],
            "resilience.comparison": ["Labelled", "compare"],
            "resilience.failover": ["fallback", "hedge"],
            "resilience.rate_limit": ["rate_limited"],
            "stores": [],
            "tools": ["Tool", "ToolContext", "ToolError", "tool"],
        },
    )

__all__ = [
    "AllModelsFailedError",
    "AssistantMessage",
    "Attempt",
    "AuthenticationError",
    "BadRequestError",
    "Batch",
    "BatchResult",
    "BudgetExceededError",
    "BufferOverflowError",
    "ChatClient",
    "ChatConnectionError",
    "ChatError",
    "ChatModel",
    "ChatOptions",
    "ChatRequest",
    "ChatResponse",
    "ChatResponseMetadata",
    "ChatTimeoutError",
    "Citation",
    "ConfigurationError",
    "ContextTooLongError",
    "DelegatingChatModel",
    "Ending",
    "FinishReason",
    "Flux",
    "FluxSink",
    "Generation",
    "GenerationMetadata",
    "InvalidDataError",
    "InvalidOutputError",
    "Labelled",
    "MalformedStreamError",
    "Media",
    "Message",
    "Meter",
    "Options",
    "OutputCutOffError",
    "OutputError",
    "OutputRefusedError",
    "OverloadedError",
    "PendingCallsError",
    "Price",
    "Prompt",
    "PromptLike",
    "ProviderState",
    "QuotaExceededError",
    "RateLimit",
    "RateLimitError",
    "Reasoning",
    "Refusal",
    "ServerError",
    "Status",
    "StoreError",
    "SystemMessage",
    "Text",
    "Timeouts",
    "Timing",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolContext",
    "ToolError",
    "ToolEvent",
    "ToolMessage",
    "ToolProgress",
    "ToolRoundLimitError",
    "ToolSpec",
    "TruncatedStreamError",
    "Usage",
    "UsageDetail",
    "UserMessage",
    "advisors",
    "batch",
    "cached",
    "chat_model",
    "compare",
    "fallback",
    "hedge",
    "operators",
    "rate_limited",
    "tool",
]
