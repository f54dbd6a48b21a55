"""Inserts `cachePoint` blocks into a ConverseStream request."""

from reactive_chat.providers.cache_breakpoints import find_history_end, select_breakpoints
from reactive_chat.providers.wire import Json

_CACHE_POINT = {"cachePoint": {"type": "default"}}

type _Position = tuple[list[Json], int]


def insert_cache_points(body: Json, *, is_claude: bool) -> None:
    system, messages = body.get("system", []), body["messages"]
    tools = body.get("toolConfig", {}).get("tools") if is_claude else None
    history_end = find_history_end(messages)
    positions = select_breakpoints(
        [(system, index + 1) for index in range(len(system))],
        None if history_end is None else _find_position(messages, history_end, is_claude),
        (tools, len(tools)) if tools else None,
    )
    if messages and (prompt_end := _find_position(messages, -1, is_claude)):
        positions.append(prompt_end)
    for blocks, index in sorted(positions, key=lambda position: -position[1]):
        blocks.insert(index, _CACHE_POINT)


def _find_position(messages: list[Json], message_index: int, is_claude: bool) -> _Position | None:
    """Return the last position in a message at which Bedrock accepts a cache point."""
    blocks: list[Json] = [*messages[message_index]["content"]]  # Other requests may share the original.
    messages[message_index] = messages[message_index] | {"content": blocks}
    index = len(blocks)
    while index and not _accepts_cache_point(blocks[index - 1], is_claude):
        index -= 1
    if is_claude and index and "text" in blocks[index - 1] and "document" in blocks[-1]:
        # Bedrock moves text documents to the front for Claude, so this caches them without another effect.
        blocks.append(blocks.pop(index - 1))
        index = len(blocks)
    return (blocks, index) if index else None


def _accepts_cache_point(block: Json, is_claude: bool) -> bool:
    if "document" in block:
        return is_claude and block["document"]["format"] == "pdf"
    return "video" not in block and "reasoningContent" not in block
