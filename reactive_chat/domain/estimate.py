"""Token estimates, for requests whose usage the provider did not report."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.identity_cache import cache_by_item_identity
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import Message
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.parts import ProviderState, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.usage import Usage

_CHARACTERS_PER_TOKEN = 4
_CALL_TYPES = ToolCall, ToolCallDelta
_TEXT_TYPES = Text, Reasoning, Refusal
_MAX_TOKEN_BYTES = 10
_SAMPLE_SIZE = 2000
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_MEDIA = 1000
# Each exceeds the most that a provider has added to a recorded request.
_MAX_TEMPLATE_TOKENS, _MAX_TOOL_INSTRUCTION_TOKENS, _MAX_SYSTEM_PROMPT_TOKENS = 100, 600, 1600


def estimate_text(text: str) -> int:
    """Count one token per four ASCII characters, and up to one token for each other character."""
    weight = len(text)
    if not text.isascii():
        sample = text[:: weight // _SAMPLE_SIZE | 1]
        weight += (len(sample.encode(errors="replace")) - len(sample)) * 3 * weight // (2 * len(sample))
    return -(-weight // _CHARACTERS_PER_TOKEN)


def estimate_messages(messages: Iterable[Message]) -> int:
    texts, media_count = [], 0
    for message in messages:
        content: Any = message.content
        if type(content) is str:
            texts.append(content)
            continue
        for part in content:
            if isinstance(part, ToolCall):
                texts.append(part.name)
                texts.append(part.arguments)
            elif isinstance(part, _TEXT_TYPES):
                texts.append(part.text)
            elif isinstance(part, ToolCallDelta):
                texts += part.name, part.arguments
            elif isinstance(part, Media):
                media_count += 1
    return estimate_text("".join(texts)) + media_count * _TOKENS_PER_MEDIA


def estimate_delta(delta: Message) -> int:
    """Most providers stream one token at a time, so a short delta is one token."""
    if not isinstance(text := delta.content, str):
        if not text or isinstance(part := delta.parts[0], (Media, ProviderState)):
            return estimate_messages((delta,))
        text = part.arguments if isinstance(part, _CALL_TYPES) else part.text
    is_one_token = 0 < len(text if text.isascii() else text.encode(errors="replace")) <= _MAX_TOKEN_BYTES
    return 1 if is_one_token else estimate_text(text)


def estimate_prompt(prompt: Prompt) -> int:
    tokens = estimate_messages(prompt.messages) + len(prompt.messages) * _TOKENS_PER_MESSAGE
    if tools := prompt.options.tools:
        tokens += _estimate_tools(tools)
    return tokens + _estimate_json(schema) if (schema := prompt.options.output_schema) else tokens


def _estimate_json(data: object) -> int:
    return len(msgspec.json.encode(data)) // _CHARACTERS_PER_TOKEN


_estimate_tools = cache_by_item_identity(_estimate_json)


def compute_max_prompt_tokens(attempt: Attempt) -> int:
    """An upper bound. No token is shorter than a byte, and providers add instructions of their own."""
    overhead = _MAX_TEMPLATE_TOKENS + _MAX_TOOL_INSTRUCTION_TOKENS * bool(attempt.prompt.options.tools)
    if attempt.provider == "openai-compatible":  # An unknown gateway may add a system prompt.
        overhead += _MAX_SYSTEM_PROMPT_TOKENS
    return attempt.prompt_estimate * _CHARACTERS_PER_TOKEN + overhead


def estimate_usage(response: ChatResponse) -> Usage:
    """Return one request's reported usage if it is complete, and otherwise an estimate from the text."""
    if response.metadata.is_cached:
        return Usage(0, 0)
    reported = response.metadata.usage or Usage()
    if response.is_finishing and None not in (reported.prompt_tokens, reported.completion_tokens):
        return reported
    output_tokens = estimate_messages(g.output for g in response.generations if g.output is not None)
    prompt = response.metadata.prompt_estimate if reported.prompt_tokens is None else reported.prompt_tokens
    completion = max(output_tokens, reported.completion_tokens or 0)
    total = None if prompt is None else prompt + completion
    return replace(
        reported, prompt_tokens=prompt, completion_tokens=completion, total_tokens=total, estimated=True
    )
