"""Encodes a conversation as the `system` and `messages` of a ConverseStream request."""

import re
from collections.abc import Sequence
from typing import Any

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Text, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.dict_state import find_claude_blocks
from reactive_chat.providers.history_roles import PLACEHOLDER_TEXT
from reactive_chat.providers.history_rules import HistoryRules, StateClass
from reactive_chat.providers.history_system import split_system
from reactive_chat.providers.tool_encoding import parse_arguments
from reactive_chat.providers.wire import Json, JsonMapping, Wire

_CALL_ID_PATTERN = "[a-zA-Z0-9_-]{1,64}"

# The supported MIME subtypes by block type, as `subtype=format` where the format name differs.
_SUBTYPES = {
    "image": "png jpeg jpg=jpeg gif webp",
    "audio": "mp3 mpeg=mp3 opus wav x-wav=wav aac x-aac flac x-flac=flac mp4 m4a x-m4a=m4a ogg pcm webm",
    "video": "mp4 webm mpeg quicktime=mov x-matroska=mkv x-flv=flv x-ms-wmv=wmv 3gpp=three_gp",
    "document": "pdf csv html plain=txt markdown=md msword=doc vnd.ms-excel=xls "
    "vnd.openxmlformats-officedocument.wordprocessingml.document=docx "
    "vnd.openxmlformats-officedocument.spreadsheetml.sheet=xlsx",
}
_FORMATS = {
    (block_type, entry.partition("=")[0]): entry.rpartition("=")[2]
    for block_type, entries in _SUBTYPES.items()
    for entry in entries.split()
}
# The models of these publishers reject any other block in a turn with tool results.
_SEPARATE_RESULT_PUBLISHERS = "meta", "mistral", "writer"
# The models of other publishers reject images in a tool result.
_RESULT_MEDIA_PUBLISHERS = "anthropic", "amazon", "meta", ""
_PUBLISHER = re.compile(r"(?:^|/)(?:(?:[a-z]{2}|us-gov|apac|global)\.)?([a-z0-9]+)\.")


class MessageEncoder:
    """Encodes the messages of one request."""

    def __init__(self, wire: Wire, *, tools_as_text: bool) -> None:
        self._wire = wire
        self._publisher = get_publisher(wire.target.model)
        self._rules = HistoryRules(
            call_id=_CALL_ID_PATTERN,
            separator="",
            separates_results=self._separates_results,
            tools_as_text=tools_as_text,
            media_roles=("tool",) if self._publisher in _RESULT_MEDIA_PUBLISHERS else (),
            strict_reply=True,
            classify_state=self._classify_state,
            adopt_state=self._adopt_state,
        )
        self._document_names: set[str] = set()

    def encode(self, prompt: Prompt) -> Json:
        """Return the request field `messages`, and `system` if there is a system prompt."""
        rules = self._rules
        system, turns = split_system(self._wire, prompt, rules, self._encode_turns, rules.tools_as_text)
        fields: Json = {"messages": turns}
        return fields | {"system": [{"text": text} for text in system]} if system else fields

    def _encode_turns(self, conversation: Sequence[Message]) -> list[Json]:
        """Tool results and the user message that follows them are one turn."""
        turns: list[Json] = []
        blocks: list[JsonMapping] = []
        turn_role = ""
        for message in conversation:
            if (role := "assistant" if type(message) is AssistantMessage else "user") != turn_role:
                turn_role, blocks = role, []
                turns.append({"role": role, "content": blocks})
            if type(message) is ToolMessage:
                blocks.append(self._encode_result(message))
            else:
                blocks += self._encode_content(message.content)
        for turn in turns if self._document_names else ():
            block_types = {key for block in turn["content"] for key in block}
            if "document" in block_types and "text" not in block_types:
                turn["content"].append({"text": PLACEHOLDER_TEXT})
        return turns

    def _encode_content(self, content: Any) -> list[JsonMapping]:
        if type(content) is str:
            return [{"text": content}] if content else []
        return [block for part in content if (block := self._encode_part(part))]

    def _separates_results(self, message: Message) -> bool:
        if self._publisher in ("anthropic", ""):  # Claude accepts only text and images next to a result.
            return not all(media.mime_type.startswith("image/") for media in message.media)
        return self._publisher in _SEPARATE_RESULT_PUBLISHERS

    def _classify_state(self, data: JsonMapping) -> StateClass:
        block = data.get("block", {}) if self._is_compatible(data) else {}
        if tool_block := block.get("toolUse") or block.get("toolResult"):
            return "server_call" if "toolUse" in block else "server_result", tool_block.get("toolUseId", "")
        return "reasoning" if "reasoningContent" in block else "content" if block else "metadata", ""

    def _adopt_state(self, data: JsonMapping) -> list[Json]:
        blocks = find_claude_blocks(data) if self._publisher == "anthropic" else ()
        contents = [
            {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}
            if "signature" in block
            else {"redactedContent": block["data"]}
            for block in blocks
        ]
        return [{"block": {"reasoningContent": content}} for content in contents]

    def _encode_part(self, part: Part) -> JsonMapping | None:
        if type(part) is Media:
            return self._encode_media(part)
        if type(part) is ToolCall:
            return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": parse_arguments(part)}}
        if type(part) is Text:
            if citations := self._get_state(part.state).get("citations"):
                return {"citationsContent": {"content": [{"text": part.text}], "citations": citations}}
            return {"text": part.text}
        # Models that do not sign their reasoning may reject it as input.
        if isinstance(part, Reasoning) and (signature := self._get_state(part.state).get("signature")):
            return {"reasoningContent": {"reasoningText": {"text": part.text, "signature": signature}}}
        return self._get_state(part).get("block") if isinstance(part, ProviderState) else None

    def _get_state(self, state: ProviderState | None) -> JsonMapping:
        data = self._wire.own(state) or {}
        return data if self._is_compatible(data) else {}

    def _is_compatible(self, data: JsonMapping) -> bool:
        """A model cannot read the state of another publisher's model."""
        return not self._publisher or data.get("maker") in (None, "", self._publisher)

    def _encode_result(self, message: ToolMessage) -> Json:
        blocks = self._encode_content(message.content) or [{"text": "(no output)"}]
        if type(message.content) is not str and any("audio" in block for block in blocks):
            raise self._wire.refuse("audio in a tool result")
        result: Json = {"toolUseId": message.tool_call_id, "content": blocks}
        if message.is_error and self._publisher in ("anthropic", "amazon", ""):
            result["status"] = "error"
        elif message.is_error:
            blocks.insert(0, {"text": "The tool failed."})
        return {"toolResult": result}

    def _encode_media(self, media: Media) -> JsonMapping:
        if media.url and not media.url.startswith("s3://"):
            raise self._wire.refuse_media("a media URL whose scheme is not s3; pass the data as bytes")
        main_type, _, subtype = media.mime_type.partition(";")[0].strip().lower().partition("/")
        block_type = main_type if main_type in _SUBTYPES else "document"
        is_text = main_type == "text" or subtype == "json"
        format = _FORMATS.get((block_type, subtype), "txt" if is_text else None)
        if format is None:
            raise self._wire.refuse_media(f"media type {media.mime_type!r}")
        source = {"s3Location": {"uri": media.url}} if media.url else {"bytes": media.data}
        name_field = {"name": self._assign_document_name(media)} if block_type == "document" else {}
        return {block_type: {"format": format, "source": source, **name_field}}

    def _assign_document_name(self, media: Media) -> str:
        """Return a unique document name that contains only the characters that Converse allows."""
        name = " ".join(re.findall(r"[a-zA-Z0-9()\[\]-]+", (media.name or "")[:150])) or "document"
        while name in self._document_names:
            name += f" ({len(self._document_names) + 1})"
        self._document_names.add(name)
        return name


def get_publisher(model: str) -> str:
    """Return the model's publisher, such as "anthropic", or "" if `model` is an opaque ARN or id."""
    return match[1] if (match := _PUBLISHER.search(model)) else ""
