"""Encodes a conversation as the `systemInstruction` and `contents` of a generateContent request."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import ProviderState, Reasoning, Text, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.dict_state import find_gemini_signature
from reactive_chat.providers.history_rules import HistoryRules, StateClass
from reactive_chat.providers.history_system import split_system
from reactive_chat.providers.tool_encoding import parse_arguments
from reactive_chat.providers.wire import Json, JsonMapping, Wire

_SIGNATURE = "thoughtSignature"
# Gemini 3 rejects unsigned calls. Google documents this value for calls that Gemini did not generate.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_RESULT_MEDIA_TYPES = "image/png", "image/jpeg", "image/webp", "application/pdf", "text/plain"


def _classify_state(data: JsonMapping) -> StateClass:
    return "content" if "part" in data else "reasoning" if _SIGNATURE in data else "metadata", ""


def _adopt_state(data: JsonMapping) -> list[Json]:
    return [{_SIGNATURE: signature}] if (signature := find_gemini_signature(data)) else []


_RULES = HistoryRules(
    separator="",
    conversation_fields=("cachedContent",),
    classify_state=_classify_state,
    adopt_state=_adopt_state,
)


class MessageEncoder:
    """Encodes the messages of one request."""

    def __init__(self, wire: Wire, *, is_vertex: bool, is_legacy: bool) -> None:
        self._wire = wire
        self._is_vertex = is_vertex
        self._is_legacy = is_legacy
        self._sent_ids: set[str] = set()

    def encode(self, prompt: Prompt) -> Json:
        settings = self._is_vertex, self._is_legacy
        system, contents = split_system(self._wire, prompt, _RULES, self._encode_turns, settings)
        instruction = {"systemInstruction": {"parts": [{"text": text} for text in system]}} if system else {}
        return {"contents": contents, **instruction}

    def _encode_turns(self, conversation: Sequence[Message]) -> list[Json]:
        contents: list[Json] = []
        # Tool results need a separate content entry, with exactly one part per call.
        results: list[ToolMessage] = []
        for message in conversation:
            if type(message) is ToolMessage:
                results.append(message)
                continue
            if results:
                contents += self._encode_results(results)
                results = []
            role = "user" if type(message) is UserMessage else "model"
            contents.append({"role": role, "parts": self._encode_parts(message)})
        return contents + self._encode_results(results)

    def _encode_parts(self, message: Message) -> list[Json]:
        if type(message.content) is str:
            return [{"text": message.content}]
        parts: list[Json] = []
        for part in message.parts:
            if type(part) is Text:
                parts.append({"text": part.text, **(self._wire.own(part.state) or {})})
            elif type(part) is Reasoning:
                # Gemini resumes from the signature. Unsigned reasoning may be from another model.
                if state := self._wire.own(part.state):
                    parts.append({"text": part.text, "thought": True, **state})
            elif type(part) is ToolCall:
                parts.append(self._encode_call(part))
            elif type(part) is Media:
                parts.append(self._encode_media(part))
            elif type(part) is ProviderState:
                if "part" in part.data:
                    parts.append(dict(part.data["part"]))
                elif parts:
                    parts[-1].update(part.data.get("of_previous", {}))
        for encoded in () if self._is_legacy else parts:
            if "functionCall" in encoded:
                encoded.setdefault(_SIGNATURE, _PLACEHOLDER_SIGNATURE)
                break
        return parts

    def _encode_call(self, call: ToolCall) -> Json:
        state = self._wire.own(call.state) or {}
        encoded = {"name": call.name, "args": parse_arguments(call)}
        # Vertex has rejected `id` on calls for which it did not generate one.
        if state.get("has_id") or not self._is_vertex:
            encoded["id"] = call.id
            self._sent_ids.add(call.id)
        if _SIGNATURE in state:
            return {"functionCall": encoded, _SIGNATURE: state[_SIGNATURE]}
        return {"functionCall": encoded}

    def _encode_results(self, results: list[ToolMessage]) -> list[Json]:
        responses, attachments = [], []
        for result in results:
            if not result.name:
                raise self._wire.refuse(f"tool result {result.tool_call_id!r} with no matching call or name")
            payload = {"error" if result.is_error else "output": result.text}
            response: Json = {"name": result.name, "response": payload}
            if result.tool_call_id in self._sent_ids:
                response["id"] = result.tool_call_id
            for media in result.media:
                is_supported = media.mime_type in _RESULT_MEDIA_TYPES and not self._is_legacy
                if is_supported and (self._is_vertex or media.url is None):
                    response.setdefault("parts", []).append(self._encode_media(media))
                else:
                    attachments += [{"text": f"From the result of {result.name}:"}, self._encode_media(media)]
            responses.append({"functionResponse": response})
        return [{"role": "user", "parts": parts} for parts in (responses, attachments) if parts]

    def _encode_media(self, media: Media) -> Json:
        if media.url is None:
            return {"inlineData": {"mimeType": media.mime_type, "data": media.base64}}
        mime_type: str | None = media.mime_type
        if media.mime_type.endswith("/*"):
            import mimetypes

            mime_type = mimetypes.guess_type(urlsplit(media.url).path)[0]
        if not mime_type and self._is_vertex:
            raise self._wire.refuse_media("a media URL of unknown type; use Media.of(url, mime_type)")
        return {"fileData": {"fileUri": media.url} | ({"mimeType": mime_type} if mime_type else {})}
