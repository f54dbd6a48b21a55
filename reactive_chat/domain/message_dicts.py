"""Parses the message dicts that front ends and SDKs send. They are untrusted, so no file is read."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from reactive_chat._internal.json_text import dump_json
from reactive_chat.domain.errors import ChatError, ConfigurationError, build_unknown_name_error
from reactive_chat.domain.media import Media, decode_base64, infer_mime_type, is_data_url
from reactive_chat.domain.messages import AssistantMessage, Message, SystemMessage, ToolMessage
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Refusal, Text, ToolCall
from reactive_chat.domain.tool_arguments import CUSTOM_INPUT_KEY

type _Json = dict[str, Any]

DICT_ORIGIN = "message-dict"
"""The origin of a dict's reasoning and signatures, whose provider is unknown. The data has the form of a
Chat Completions provider's state."""

_ROLES: dict[str, type[Message]] = {cls.role: cls for cls in get_args(Message)}
_ROLES |= {"developer": SystemMessage, "function": ToolMessage}
_REASONING_KEYS = "reasoning_content", "reasoning", "reasoning_text", "thinking"
_BLOCK_KEYS = "reasoning_details", "thinking_blocks", "reasoning_items"
_CALL_STATE_KEYS = "extra_content", "provider_specific_fields", "thought_signature"
_STATE_KEYS = *_BLOCK_KEYS, *_CALL_STATE_KEYS, "reasoning_opaque", "reasoning_signature", "encrypted_content"
# Keys that hold content, in lower case and without underscores. Any other unread key is bookkeeping.
_CONTENT_KEYS = frozenset(
    "attachment attachments audio audios content contents document documents experimentalattachments file "
    "files fileids functioncall image images imageurl imageurls media message parts text toolcalls "
    "toolinvocations toolresults video videos".split()
)
_SPELL_CHECKED_KEYS = "content", "tool_calls", "function_call", "images", "reasoning", "reasoning_content"
_READ_KEYS = frozenset({"role", "tool_call_id"})
_COMMON_KEYS = _READ_KEYS.union(_SPELL_CHECKED_KEYS)
_THINKING_KEYS = frozenset(_REASONING_KEYS + _STATE_KEYS)
_TEXT_TYPES = "text", "input_text", "output_text"
_URL_TYPES = {"image_url": "image", "input_image": "image", "audio_url": "audio", "video_url": "video"}
_FILE_TYPES = "file", "input_file"
_PART_TYPES = *_TEXT_TYPES, *_URL_TYPES, *_FILE_TYPES, "input_audio", "refusal", "reasoning", "thinking"


def parse_message_dict(item: Mapping[str, Any]) -> Message:
    """Parse a Chat Completions message, or the output of `to_dict()`.

    Raises:
        ConfigurationError: `item` has an invalid structure, or content that no message type can hold.
    """
    role, content = item.get("role"), item.get("content")
    if len(item) == 2 and type(content) is str and role in ("user", "assistant", "system"):
        return _ROLES[role](content)  # type: ignore[call-arg]
    data = _omit_nulls(item)
    for key in data.keys() - _COMMON_KEYS:
        if (intended_key := _find_intended_key(str(key)[:32])) and intended_key not in item:
            raise ConfigurationError(f"Unknown key {key!r} in a message dict. Did you mean {intended_key!r}?")
    if "content" in item:
        data.setdefault("content", "")
    try:
        message = _parse_message(data)
    except ChatError:
        raise
    except KeyError as error:
        raise ConfigurationError(f"A message dict is missing the key {error}") from None
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"A message dict has an invalid structure: {error}") from None
    for key, value in data.items():
        if key not in _READ_KEYS and value and str(key).lower().replace("_", "") in _CONTENT_KEYS:
            raise ConfigurationError(f"Unsupported key {key!r} in a message dict with role {message.role!r}")
    return message


@lru_cache(maxsize=256)
def _find_intended_key(key: str) -> str | None:
    """Return the content key of which `key` is a misspelling, or None."""
    from difflib import get_close_matches

    candidates = [name for name in _SPELL_CHECKED_KEYS if abs(len(name) - len(key)) <= 1]
    return next(iter(get_close_matches(key, candidates, cutoff=0.83)), None)


def _parse_message(data: _Json) -> Message:
    """Parse `data`, and remove the keys that were read."""
    role = data["role"]
    if role not in _ROLES:
        raise build_unknown_name_error("role", str(role), _ROLES)
    message_type = _ROLES[role]
    if _is_stored_form(data):
        keys = "version", *message_type.__struct_fields__
        return message_type.from_dict({key: data.pop(key) for key in keys if key in data})
    if parts := data.pop("parts", None):  # A front end that sends `parts` repeats their text in `content`.
        if not data.get("content") or any(part["type"] == "text" for part in parts):
            data["content"] = parts
        else:
            data["content"] = [*_to_list(data["content"]), *parts]
    content = data.pop("content", "") if role == "assistant" else data.pop("content")
    if message_type is ToolMessage and type(content) is not str and _is_json_result(content):
        content = dump_json(content)
    if images := data.pop("images", None):
        content = [*_to_list(content), *map(_parse_image, images)]
    if not isinstance(content, str):
        signed_blocks: list[Any] = []
        content = [part for item in _to_list(content) for part in _parse_part(item, signed_blocks)]
        data.setdefault("thinking_blocks", signed_blocks)
    name = _get_string(data, "name")
    if message_type is ToolMessage:
        call_id = data["name" if role == "function" else "tool_call_id"]
        return ToolMessage(content, str(call_id), name, bool(data.get("is_error")))
    if message_type is AssistantMessage:
        content = _parse_reply(content, data)
    return message_type(content, name=name or msgspec.UNSET)  # type: ignore[call-arg, arg-type]


def _is_stored_form(data: _Json) -> bool:
    content = data.get("content", "")
    if type(content) is not str and (parts := [p for p in _to_list(content) if isinstance(p, Mapping)]):
        return any("kind" in part for part in parts)
    has_stored_key = type(data.get("version")) is int or "properties" in data or "is_error" in data
    return has_stored_key and "tool_calls" not in data and _THINKING_KEYS.isdisjoint(data)


def _is_json_result(content: object) -> bool:
    """Whether `content` is a tool's return value that the front end did not serialize."""
    if isinstance(content, Mapping):
        return content.get("type") not in _PART_TYPES
    items = _to_list(content)
    return any("type" not in i if isinstance(i, Mapping) else isinstance(i, (int, float)) for i in items)


def _parse_reply(content: Any, data: _Json) -> Any:
    """Return the content of an assistant message, with the parts that its other keys hold."""
    parts = AssistantMessage(content).parts if content else ()
    before = [] if _THINKING_KEYS.isdisjoint(data) else _parse_thinking(data, parts)
    after: list[Any] = []
    if transcript := (data.get("audio") or {}).get("transcript"):
        del data["audio"]
        after += [] if content else [Text(str(transcript))]
    if refusal := _get_string(data, "refusal"):
        after.append(Refusal(refusal))
    if function := data.pop("function_call", None):  # The result of this deprecated form has only a name.
        after.append(_parse_call({"id": function["name"], "function": function}))
    after += map(_parse_call, filter(None, data.pop("tool_calls", ())))
    return (*before, *parts, *after) if before or after else content


def _parse_thinking(data: _Json, parts: Sequence[Part]) -> list[Part]:
    """Return the provider's state in `data`, and its reasoning unless `parts` have that."""
    fields = {key: data[key] for key in _STATE_KEYS if data.get(key)}
    for key in fields.keys() & _BLOCK_KEYS:
        fields[key] = [*map(_omit_nulls, filter(None, fields[key]))]
    state = [ProviderState(DICT_ORIGIN, {"echo": fields})] if fields else []
    return [*state] if Reasoning in map(type, parts) else [*state, *_parse_reasoning(data, fields)]


def _parse_reasoning(data: _Json, fields: _Json) -> list[Reasoning]:
    """Return the reasoning text once, even if several fields duplicate it."""
    for key in _REASONING_KEYS:
        if isinstance(text := data.get(key), str) and text:
            return [_make_reasoning(text, key)]
    blocks = fields.get("reasoning_details") or fields.get("thinking_blocks") or ()
    text = "".join([b.get("text") or b.get("summary") or b.get("thinking") or "" for b in blocks])
    return [Reasoning(text, ProviderState(DICT_ORIGIN))] if text else []


def _make_reasoning(text: str, field: str) -> Reasoning:
    return Reasoning(text, ProviderState(DICT_ORIGIN, {"reasoning_field": field}))


def _parse_call(call: Mapping[str, Any]) -> ToolCall:
    sources = call.get("function") or {}, call
    state = {key: source[key] for source in sources for key in _CALL_STATE_KEYS if source.get(key)}
    if call.get("type") == "custom":
        function, state["type"] = call["custom"], "custom"
        arguments: Any = {CUSTOM_INPUT_KEY: _get_string(function, "input")}
    else:
        function = call["function"]
        arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = dump_json(arguments)
    call_id = "" if call.get("id") is None else str(call["id"])
    name = _get_string(function, "name")
    return ToolCall(
        call_id, "function", name, arguments, ProviderState(DICT_ORIGIN, state) if state else None
    )


def _parse_part(part: Any, signed_blocks: list[Any]) -> Iterator[Any]:
    """Yield the part that `part` holds, if any, and append it to `signed_blocks` if it has a signature."""
    if not isinstance(part, Mapping):
        yield from () if part is None else (part,)
    elif (part_type := part["type"]) in _TEXT_TYPES:
        yield text if isinstance(text := part["text"], str) else "" if text is None else str(text)
    elif part_type in _URL_TYPES:
        kind = _URL_TYPES[part_type]
        source = part[f"{kind}_url"]
        url = source if isinstance(source, str) else source["url"]
        yield Media.image_url(url) if kind == "image" else _parse_source(url, f"{kind}/*", "")
    elif part_type in _FILE_TYPES:
        yield _parse_file(part.get("file") or part)
    elif part_type == "input_audio":
        subtype = _get_string(part["input_audio"], "format").lower().replace("mp3", "mpeg")
        yield _parse_source(part["input_audio"]["data"], subtype and f"audio/{subtype}", "")
    elif part_type == "refusal":
        yield Refusal(_get_string(part, "refusal"))
    elif part_type in ("reasoning", "thinking", "redacted_thinking"):
        if part.get("signature") or part.get("data"):
            signed_blocks.append(part)
        # Mistral's thinking is a list of text parts.
        fragments = _to_list(part.get("thinking") or part.get("text") or part.get("reasoning"))
        text = "".join([item if isinstance(item, str) else item["text"] for item in fragments])
        is_mistral = isinstance(part.get("thinking"), list)
        yield _make_reasoning(text, "content" if is_mistral else "reasoning_content")
    elif part_type != "step-start":
        raise build_unknown_name_error("content type", str(part_type), _PART_TYPES)


def _parse_file(file: Mapping[str, Any]) -> Media:
    source = next(filter(None, map(file.get, ("file_data", "file_url", "url", "data"))), None)
    if source is None and "://" in _get_string(file, "file_id"):
        source = file["file_id"]
    if source is None:
        # An id would let the sender read any file of the account that the server uses.
        raise ConfigurationError("A file part requires 'file_data' or a URL; 'file_id' is not supported")
    name = _get_string(file, "filename").replace("\\", "/").rpartition("/")[2]
    return _parse_source(source, _get_string(file, "mediaType") or _get_string(file, "format"), name)


def _parse_image(image: Any) -> Any:
    """Parse an entry of `images`, which is a content part, a URL or base64."""
    if not isinstance(image, str):
        return image
    try:
        return _parse_source(image, "image/*", "")
    except ConfigurationError as error:
        raise ConfigurationError(f"Invalid entry in 'images': {error.message}") from None


def _parse_source(source: str, mime_type: str, name: str) -> Media:
    """Parse a data URL, a remote URL or base64."""
    if is_data_url(source):
        # A data URL's own type takes precedence.
        media = Media.of(source, mime_type if source[5:6] in (";", ",") else None)
        if media.mime_type == "application/octet-stream" and name:
            media = replace(media, mime_type=mime_type or infer_mime_type(name))
    elif "://" in source:
        # A provider would read another scheme, such as file or s3, with the permissions of the server.
        if (scheme := urlsplit(source).scheme) not in ("http", "https"):
            raise ConfigurationError(f"A URL in a message dict must be http or https, got scheme {scheme!r}")
        media = Media(mime_type or infer_mime_type(name or urlsplit(source).path), url=source)
    else:
        try:
            data = decode_base64(source)
        except ValueError as error:
            raise ConfigurationError(f"Media data must be base64, a data URL or a URL: {error}") from None
        media = Media(mime_type or infer_mime_type(name or "the data", data), data)
    return replace(media, name=name or None)


def _get_string(data: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := data.get(key) or "", str):
        raise TypeError(f"{key!r} must be a string, got {type(value).__name__}")
    return value


def _omit_nulls(data: Mapping[str, Any]) -> _Json:
    return {key: value for key, value in data.items() if value is not None}


def _to_list(content: Any) -> list[Any]:
    return [*content] if isinstance(content, (list, tuple)) else [] if content in (None, "") else [content]
