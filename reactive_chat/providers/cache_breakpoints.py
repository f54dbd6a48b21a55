"""Selects the positions of prompt cache breakpoints.

A provider reuses a prefix only if it ends at a breakpoint. Any part of a prompt can vary by request, so each
boundary after which it commonly does gets one: the tools, the system prompts, and the earlier turns.
"""

from collections.abc import Sequence
from itertools import islice

from reactive_chat.domain.messages import Message
from reactive_chat.providers.turns import find_turn_start
from reactive_chat.providers.wire import Json, JsonMapping

# Every provider allows four breakpoints, of which one is at the end of the prompt.
MAX_PREFIX_BREAKPOINTS = 3
CACHE_CONTROL: JsonMapping = {"cache_control": {"type": "ephemeral"}}
OPENAI_BREAKPOINT: JsonMapping = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def select_breakpoints[T](
    system: Sequence[T], history_end: T | None, last_tool: T | None, limit: int = MAX_PREFIX_BREAKPOINTS
) -> list[T]:
    """Return the at most `limit` blocks after which a breakpoint is most useful.

    The first system prompt is the application's. Advisors add others, and the last is the likeliest to vary.
    """
    candidates = *system[:1], *system[1:][:-3:-1], history_end, last_tool
    return list(islice((block for block in candidates if block is not None), max(limit, 0)))


def find_history_end(messages: Sequence[Json]) -> int | None:
    """Return the index of the assistant message before the current turn, whose text may be per-request."""
    index = find_turn_start(messages)
    return index - 1 if index and messages[index - 1].get("role") == "assistant" else None


def copy_last_block(messages: list[Json], index: int | None, text_type: str | None = "text") -> Json | None:
    """Replace the last block of `messages[index]`, which other requests may share, with a copy. Return it.

    Text content becomes a block of `text_type`.
    """
    if index is None or not (content := messages[index].get("content")):
        return None
    if isinstance(content, str):
        content = [{"type": text_type, "text": content} if text_type else {"text": content}]
    block = {**content[-1]}
    messages[index] = messages[index] | {"content": [*content[:-1], block]}
    return block


def set_message_breakpoints(
    messages: list[Json],
    prompt_messages: Sequence[Message],
    marker: JsonMapping,
    *,
    text_type: str | None = "text",
    limit: int = MAX_PREFIX_BREAKPOINTS,
    marks_history: bool = True,
    marks_end: bool = False,
) -> None:
    """Set breakpoints for a protocol in which system prompts are messages.

    Args:
        messages: The encoded messages, which are updated.
        prompt_messages: The messages before encoding.
        marker: The fields that make a content block a breakpoint.
        text_type: The `type` of a text block, or None if blocks have no type.
        limit: The maximum number of breakpoints before the end of the prompt.
        marks_history: Whether the earlier turns get a breakpoint.
        marks_end: Whether the end of the prompt gets a breakpoint, because the server does not add one.
    """
    system = _split_system_blocks(messages, prompt_messages, text_type)
    history_end = copy_last_block(messages, find_history_end(messages), text_type) if marks_history else None
    blocks = select_breakpoints(system, history_end, None, limit)
    if marks_end:
        last_blocks = (copy_last_block(messages, i, text_type) for i in reversed(range(len(messages))))
        blocks += islice(filter(None, last_blocks), 1)
    for block in blocks:
        block.update(marker)


def _split_system_blocks(
    messages: list[Json], prompt_messages: Sequence[Message], text_type: str | None
) -> list[Json]:
    """Return one block for each system prompt, after splitting the messages in which several were joined."""
    texts = [message.text for message in prompt_messages if message.role == "system" and message.text.strip()]
    blocks: list[Json] = []
    for index, message in enumerate(messages):
        if message.get("role") != "system" or not (block := copy_last_block(messages, index, text_type)):
            continue
        for text in texts[len(blocks) : -1]:
            head, match, tail = block["text"].partition(text)
            if not match or head.strip() or not tail.strip():
                break
            blocks.append(block | {"text": head + match})
            messages[index]["content"].insert(-1, blocks[-1])
            block["text"] = tail
        blocks.append(block)
    return blocks
