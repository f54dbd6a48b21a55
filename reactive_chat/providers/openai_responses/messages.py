"""Encodes a conversation as the `input` of a Responses request.

Provider state has two keys: `item` is the output item without the fields that its part stores, and `place`
is the item's output index.
"""

import mimetypes
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter

import msgspec

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Part, Text, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.history_cache import encode_history
from reactive_chat.providers.history_rules import HistoryRules, StateClass
from reactive_chat.providers.history_workarounds import apply_workarounds
from reactive_chat.providers.tool_encoding import get_custom_input, get_error_prefix, get_result_text
from reactive_chat.providers.wire import Json, JsonMapping, Wire, omit_keys

# The result item type for each type of client-executed call other than a function call.
RESULT_TYPES = {
    "custom_tool_call": "custom_tool_call_output",
    "shell_call": "shell_call_output",
    "local_shell_call": "local_shell_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "computer_call": "computer_call_output",
    "tool_search_call": "tool_search_output",
    "mcp_approval_request": "mcp_approval_response",
}
# The item types that are valid without their id.
_PORTABLE_TYPES = "message", "function_call", "custom_tool_call"
_get_output_index = itemgetter(0)


def _classify_state(data: JsonMapping) -> StateClass:
    item = data.get("item", {})
    item_type = item.get("type")
    if item_type in RESULT_TYPES and item.get("execution") != "server":
        return "client_call", item.get("call_id") or item.get("id", "")
    if item_type in RESULT_TYPES.values() and item.get("execution") != "server":
        return "server_result", item.get("call_id", "")
    if item_type == "image_generation_call" and not item.get("result"):
        return "media_source", ""
    return "reasoning" if item_type == "reasoning" else "content" if item else "metadata", ""


_RULES = HistoryRules(
    call_id="[a-zA-Z0-9_-]{1,64}",
    alternates=False,
    inline_system=True,
    media_roles=("tool",),
    conversation_fields=("previous_response_id", "conversation"),
    classify_state=_classify_state,
    adopt_state=lambda data: [{"type": "custom"}] if data.get("type") == "custom" else [],
)


def encode_input(wire: Wire, prompt: Prompt, workarounds: frozenset[str], *, stored: bool) -> list[Json]:
    rules = apply_workarounds(_RULES, workarounds, prompt.options)
    settings = workarounds, rules.tools_as_text, stored
    items = encode_history(wire, prompt, rules, partial(_encode_turns, wire, stored=stored), settings)
    items = [*_remove_duplicate_ids(items)]
    return [*map(_add_item_type, items)] if "typed_items" in workarounds else items


def _encode_turns(wire: Wire, messages: Sequence[Message], *, stored: bool) -> list[Json]:
    items: list[Json] = []
    result_types: dict[str, str] = {}  # For the calls of the last reply, by id.
    for message in messages:
        if type(message) is ToolMessage:
            items.append(_encode_result(wire, message, result_types.pop(message.tool_call_id, None)))
        elif type(content := message.content) is str:
            items.append({"role": message.role, "content": content})
        elif type(message) is AssistantMessage:
            result_types.clear()
            for item in _drop_invalid_reasoning(_rebuild_output(wire, message), stored):
                items.append(item)
                if result_type := RESULT_TYPES.get(item.get("type", "")):
                    result_types[item.get("call_id") or item.get("id", "")] = result_type
        else:
            parts = [_encode_part(wire, part) for part in message.parts]
            items.append({"role": message.role, "content": parts})
    return items


def _add_item_type(item: Json) -> Json:
    """llama.cpp's server recognizes an assistant message only by its type."""
    if item.get("role") != "assistant" or not isinstance(item["content"], str):
        return item
    return item | {"type": "message", "content": [{"type": "output_text", "text": item["content"]}]}


def _rebuild_output(wire: Wire, message: AssistantMessage) -> list[Json]:
    """Rebuild the output items in output index order, which can differ from completion order."""
    indexed: list[tuple[int, Json]] = []
    index = 0
    for part in message.parts:
        if type(part) is Media:
            # Normalization keeps only media that follows the item that generated it.
            indexed[-1][1]["result"] = part.base64
            continue
        state = wire.own(getattr(part, "state", part)) or {}
        index, item = state.get("place", index), {**state.get("item", {})}
        if type(part) is ToolCall:
            item["call_id"], item["name"] = part.id, part.name
            if not state or (text := get_custom_input(part, state)) is None:
                item["type"], item["arguments"] = "function_call", part.arguments
            else:
                item["type"], item["input"] = "custom_tool_call", text
        elif type(part) is Text:
            item = _rebuild_message(part.text, item) if part.text else {}
        elif item.get("type") == "image_generation_call":
            # The other fields describe the image, and are invalid as input.
            item = {key: item.get(key) for key in ("type", "id", "status", "result")}
        elif item.get("type") == "reasoning":
            item.setdefault("summary", ())
            if state.get("replaces"):
                indexed = [(i, old) for i, old in indexed if i != index or old.get("type") != "reasoning"]
        if item:
            indexed.append((index, item))
    indexed.sort(key=_get_output_index)
    return [item for _, item in indexed]


def _rebuild_message(text: str, item: Json) -> Json:
    """Rebuild a message item. State stores only block lengths, so edits to `text` are preserved."""
    blocks: Sequence[JsonMapping] = item.get("content", ())
    if not item.get("id") or sum(block["length"] for block in blocks) != len(text):
        return {"role": "assistant", "content": text} | ({"phase": item["phase"]} if "phase" in item else {})
    content, end = [], 0
    for block in blocks:
        block_text = text[end : (end := end + block["length"])]
        if block_text and block["type"] == "refusal":
            content.append({"type": "refusal", "refusal": block_text})
        elif block_text:
            content.append({"type": "output_text", "text": block_text, "annotations": block["annotations"]})
    return {"role": "assistant", "status": "completed"} | item | {"content": content}


def _drop_invalid_reasoning(items: list[Json], stored: bool) -> list[Json]:
    """Drop reasoning that the server rejects: trailing items, and references to items that are not stored."""
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    valid = [item for item in items if stored or _is_self_contained(item)]
    # An item's id references the reasoning that was dropped.
    return [*map(_remove_id, valid)] if len(valid) < len(items) else valid


def _remove_duplicate_ids(items: Iterable[Json]) -> Iterator[Json]:
    """The server rejects a repeated id, as in a reply that the history contains twice."""
    by_id: dict[str, Json] = {}
    for item in items:
        if not item.get("id") or (first := by_id.setdefault(item["id"], item)) is item:
            yield item
        elif item != first or item.get("type") in _PORTABLE_TYPES:
            yield _remove_id(item)


def _remove_id(item: Json) -> Json:
    if item.get("type") not in _PORTABLE_TYPES:
        return item
    item = omit_keys(item, ["id"])
    if item["type"] == "message":
        del item["status"]
        item["content"] = "".join([block.get("text") or block["refusal"] for block in item["content"]])
    return item


def _is_self_contained(item: Json) -> bool:
    return item.get("type") != "reasoning" or bool(item.get("encrypted_content") or item.get("content"))


def _encode_result(wire: Wire, message: ToolMessage, result_type: str | None) -> Json:
    if result_type in (None, "custom_tool_call_output"):
        output: str | list[Json] = get_result_text(message)
        if type(message.content) is not str and message.media:
            prefix = get_error_prefix(message)
            parts = (Text(prefix), *message.parts) if prefix else message.parts
            output = [_encode_part(wire, part) for part in parts]
        item_type = result_type or "function_call_output"
        return {"type": item_type, "call_id": message.tool_call_id, "output": output}
    try:
        fields = msgspec.json.decode(message.text, type=Json)
    except msgspec.DecodeError, RecursionError:
        fields = None
    if fields is None or message.media:
        raise wire.refuse(f"tool result {message.tool_call_id!r}; expected a {result_type} as a JSON object")
    id_field = "approval_request_id" if result_type == "mcp_approval_response" else "call_id"
    return fields | {"type": result_type, id_field: message.tool_call_id}


def _encode_part(wire: Wire, part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if not isinstance(part, Media) or part.mime_type.startswith(("audio/", "video/")):
        raise wire.refuse_media("audio or video input")
    if part.mime_type.startswith("image/"):
        return {"type": "input_image", "image_url": part.as_url, "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    name = part.name or "document" + (mimetypes.guess_extension(part.mime_type) or "")
    return {"type": "input_file", "filename": name, "file_data": part.as_url}
