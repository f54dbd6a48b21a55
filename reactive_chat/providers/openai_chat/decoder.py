"""Decodes Chat Completions events. Vendor variants are detected by content, as gateways proxy any vendor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from reactive_chat.domain.media import Media
from reactive_chat.domain.parts import ProviderState, Reasoning, Refusal
from reactive_chat.domain.response import FinishReason
from reactive_chat.providers.error_parsing import build_error, is_error
from reactive_chat.providers.finish_reasons import get_finish_reason, select_raw_reason
from reactive_chat.providers.narrowing import MAX_MISS_COUNT
from reactive_chat.providers.openai_chat.calls import Call, CallDecoder
from reactive_chat.providers.openai_chat.events import Choice, Delta, decode_event, decode_text_event
from reactive_chat.providers.openai_chat.reasoning import ReasoningState
from reactive_chat.providers.openai_chat.usage import parse_usage
from reactive_chat.providers.usage_details import get_field
from reactive_chat.providers.wire import Decoder, Deltas, Json
from reactive_chat.transport.framing.base import Unframed

_OPAQUE_KEYS = "reasoning_opaque", "encrypted_content", "extra_content", "reasoning_signature"
_KNOWN_CHUNK_KEYS = frozenset({"id", "model", "choices", "object", "obfuscation", "error"})
_KNOWN_CHOICE_KEYS = frozenset(Choice.__struct_fields__) | {"usage"}
_KNOWN_DELTA_KEYS = frozenset(Delta.__struct_fields__) - {"provider_specific_fields"} | {"role", "index"}


class _Candidate(msgspec.Struct):
    """The buffered state of one choice, which `close` emits."""

    reasoning: ReasoningState | None = None
    calls: CallDecoder | None = None
    extras: dict[str, list[Any]] = {}
    is_truncated: bool = False
    native_finish_reason: object = None
    """The upstream reason, which OpenRouter and LiteLLM report next to their own."""


class ChunkDecoder(Decoder):
    def __init__(self, out: Deltas, origin: str) -> None:
        self._out = out
        self._origin = origin
        self._identified = False
        self._expects_text, self._miss_count = False, 0
        self._service_tier: object = None
        self._started: set[int] = set()
        self._candidates: defaultdict[int, _Candidate] = defaultdict(_Candidate)

    def feed(self, event: bytes) -> None:
        if self._expects_text:
            try:
                [choice] = decode_text_event(event).choices
            except msgspec.DecodeError:
                self._expects_text, self._miss_count = False, self._miss_count + 1
            else:
                self._started.add(choice.index)
                return self._out.text(choice.delta.content, choice.index)
        self._read_event(event)

    def _read_event(self, event: bytes) -> None:
        if len(event) < 12 and event.strip() in (b"[DONE]", b""):
            return self._out.end() if event.strip() else self._out.keep_alive()
        chunk = decode_event(event)
        choices = chunk.choices or ()
        # Fast path: a mid-stream event with only content skips the second, untyped parse.
        is_fast_path = (
            self._identified and choices and not (chunk.error or chunk.citations or chunk.web_search)
        )
        for choice in choices:
            if choice is None or choice.finish_reason or choice.error or not choice.delta:
                is_fast_path = False
        if not is_fast_path:
            self._read_metadata(event)
        elif chunk.usage:
            self._out.usage(parse_usage(chunk.usage, self._service_tier))

        has_content = False
        for choice in choices:
            if choice is None:
                continue
            index = choice.index or 0
            if (choice.delta and self._read_delta(choice.delta, index, choice.logprobs)) or (
                choice.message and self._read_message(choice, choice.message, event)
            ):
                has_content = True
                self._started.add(index)
            if choice.error and is_error(choice.error):
                raise build_error(choice.error)
            if (raw := choice.finish_reason) and raw != "null":
                self._finish(raw, index)
                has_content = True
        if chunk.error and is_error(chunk.error):
            raise build_error(msgspec.json.decode(event))
        if not has_content:
            if is_fast_path:
                self._read_metadata(event)
            self._out.keep_alive()

    def _finish(self, raw: str, index: int) -> None:
        candidate = self._candidates[index]
        reason = get_finish_reason(raw := select_raw_reason(raw, candidate.native_finish_reason))
        self._out.finish(reason, raw, index)
        candidate.is_truncated = reason not in (FinishReason.STOP, FinishReason.TOOL_CALLS)

    def _read_message(self, choice: Choice, message: Delta, event: bytes) -> bool:
        """Read `message` unless deltas supply the content. Perplexity sends both fields in either mode."""
        index = choice.index or 0
        if index in self._started or (choice.delta and not (choice.finish_reason or type(event) is Unframed)):
            return False
        for call_index, call in enumerate(filter(None, message.tool_calls or ())):
            call.index = call_index  # Each entry is a separate, complete call.
        return self._read_delta(message, index, choice.logprobs)

    def _read_delta(self, delta: Delta, index: int, raw_logprobs: Any) -> bool:
        out, content, has_content = self._out, delta.content, False
        logprobs = () if raw_logprobs is None else _parse_logprobs(raw_logprobs, delta)
        if delta.provider_specific_fields or delta.reasoning_items:
            self._read_litellm_fields(delta, index)
        if (
            delta.reasoning_content
            or delta.reasoning
            or delta.reasoning_details
            or delta.reasoning_text
            or delta.thinking_blocks
        ):
            out.part(Reasoning(self._read_reasoning(delta, index)), index, () if content else logprobs)
            logprobs, has_content = logprobs if content else (), True
        if delta.refusal:
            out.part(Refusal(delta.refusal), index, logprobs)
            logprobs, has_content = (), True
        if type(content) is not str:
            has_content = has_content or bool(content)
            content = "" if content is None else self._read_content(content, index)
        if content or logprobs:
            out.text(content, index, logprobs)
            has_content = True
            self._expects_text = self._identified and self._miss_count < MAX_MISS_COUNT
        if delta.tool_calls or delta.function_call:
            candidate = self._candidates[index]
            calls = candidate.calls = candidate.calls or CallDecoder(out, self._origin, index)
            for call in delta.tool_calls or [Call(0, None, delta.function_call)]:
                has_content |= call is not None and calls.read_call(call)
        if (
            delta.reasoning_opaque
            or delta.encrypted_content
            or delta.extra_content
            or delta.reasoning_signature
        ):
            fields = {key: value for key in _OPAQUE_KEYS if (value := getattr(delta, key))}
            self._get_reasoning(index).opaque_fields |= fields
        if delta.annotations or delta.images:
            self._extend_extras(index, "annotations", delta.annotations or [])
            for image in filter(None, delta.images or ()):
                out.part(Media.image_url(image["image_url"]["url"]), index)
            has_content = True
        return has_content

    def _get_reasoning(self, index: int) -> ReasoningState:
        candidate = self._candidates[index]
        candidate.reasoning = candidate.reasoning or ReasoningState()
        return candidate.reasoning

    def _read_litellm_fields(self, delta: Delta, index: int) -> None:
        state, fields = self._get_reasoning(index), delta.provider_specific_fields or {}
        state.add_provider_fields(fields)
        state.add_items(delta.reasoning_items or ())
        delta.thinking_blocks = delta.thinking_blocks or fields.get("thinking_blocks")

    def _read_reasoning(self, delta: Delta, index: int) -> str:
        """Return the reasoning text once, even if several fields duplicate it."""
        state, details, blocks = self._get_reasoning(index), delta.reasoning_details, delta.thinking_blocks
        detail_text = state.details.add_fragments(details) if details else ""
        block_text = state.thinking_blocks.add_fragments(blocks) if blocks else ""
        for field in ("reasoning_content", "reasoning", "reasoning_text"):
            if (text := getattr(delta, field)) and isinstance(text, str):
                state.text_field = state.text_field or field
                return text
        return detail_text or block_text

    def _read_content(self, content: Any, index: int) -> str:
        """Read non-string content: an array of parts, or a token that the server parsed as JSON."""
        if not isinstance(content, list):
            return msgspec.json.encode(content).decode()
        text = ""
        for part in filter(None, content):
            if isinstance(part, str) or part.get("type") in ("text", "output_text"):
                text += _join_text([part])
                continue
            self._out.text(text, index)
            text = ""
            if part.get("type") in ("thinking", "reasoning"):
                self._out.part(Reasoning(self._read_reasoning_part(part, index)), index)
            elif part.get("type") == "refusal":
                self._out.part(Refusal(_join_text(part.get("refusal"))), index)
            else:
                self._extend_extras(index, "content", [part])
        return text

    def _read_reasoning_part(self, part: Json, index: int) -> str:
        state, text_key = self._get_reasoning(index), "text"
        if part["type"] == "thinking":
            state.text_field, text_key = "content", "thinking"
        fragments = part.get("summary") or part.get(text_key)
        signed = [part, *fragments] if isinstance(fragments, list) else [part]
        signature = next(
            (s for item in signed if isinstance(item, dict) and (s := item.get("signature"))), None
        )
        block = {"type": part["type"], text_key: _join_text(fragments), "signature": signature}
        return state.content_blocks.add_fragments([block])

    def _read_metadata(self, event: bytes) -> None:
        """Read the id, the model, the usage and all vendor-specific fields."""
        out, data = self._out, msgspec.json.decode(event)
        if not data.get("choices") and not data.get("error") and _is_top_level_error(data):
            raise build_error(data)
        self._identified = bool(self._started or data.get("id"))
        out.identify(str(data.get("id") or ""), str(data.get("model") or ""))
        out.provider_metadata(
            {
                key: item
                for key, item in data.items()
                if key not in _KNOWN_CHUNK_KEYS and item not in (None, "")
            }
        )
        self._service_tier = data.get("service_tier") or self._service_tier
        groq = data.get("x_groq") or {}
        usage = data.get("usage") or groq.get("usage")
        for choice in filter(None, data.get("choices") or ()):
            index, usage = choice.get("index") or 0, usage or choice.get("usage")
            out.extras(self._read_vendor_fields(choice, index), index)
            if choice.get("finish_reason"):
                litellm_reason = get_field(choice, "provider_specific_fields", "native_finish_reason")
                self._candidates[index].native_finish_reason = (
                    choice.get("native_finish_reason") or litellm_reason
                )
        if usage:
            out.usage(parse_usage(usage, self._service_tier))
        if groq.get("error"):
            raise build_error(groq["error"])

    def _read_vendor_fields(self, choice: Json, index: int) -> Json:
        """Return the unknown fields of `choice` and its delta. The delta's lists accumulate until `close`."""
        delta = choice.get("delta") or choice.get("message") or {}
        if choice.keys() <= _KNOWN_CHOICE_KEYS and delta.keys() <= _KNOWN_DELTA_KEYS:
            return {}
        extras = {key: item for key, item in choice.items() if item and key not in _KNOWN_CHOICE_KEYS}
        for key, item in delta.items():
            if not item or key in _KNOWN_DELTA_KEYS:
                continue
            if isinstance(item, list):
                self._extend_extras(index, key, item)
            elif key == "audio":  # Each event contains one audio fragment.
                self._extend_extras(index, key, [item])
            else:
                extras[key] = item
        return extras

    def _extend_extras(self, index: int, key: str, items: list[Any]) -> None:
        if items := [item for item in items if item is not None]:
            self._candidates[index].extras.setdefault(key, []).extend(items)

    def close(self) -> None:
        for index, candidate in self._candidates.items():
            if candidate.calls and not candidate.is_truncated:
                candidate.calls.close_custom_calls()
            self._out.extras(candidate.extras, index)
            if data := candidate.reasoning and candidate.reasoning.build_data():
                self._out.part(ProviderState(self._origin, data), index)


def _join_text(fragments: Any) -> str:
    if isinstance(fragments, str):
        return fragments
    items = filter(None, fragments or ())
    return "".join([item if isinstance(item, str) else item.get("text") or "" for item in items])


def _parse_logprobs(raw: Any, delta: Delta) -> Sequence[Json]:
    # Together sends one number per streamed token, and two lists in a non-streaming response.
    if not isinstance(raw, dict):
        token = delta.content or delta.reasoning
        return ({"token": token, "logprob": raw},) if token and type(raw) in (int, float) else ()
    if raw.get("token_logprobs") and not raw.get("content"):
        pairs = zip(raw.get("tokens") or (), raw["token_logprobs"], strict=False)
        return [{"token": token, "logprob": logprob} for token, logprob in pairs]
    return [token for key in ("reasoning_content", "content", "refusal") for token in raw.get(key) or ()]


def _is_top_level_error(data: Json) -> bool:
    if (data.get("base_resp") or {}).get("status_code") or data.get("object") == "error":
        return True
    messages = map(data.get, ("message", "detail", "msg", "errors"))
    return not data.get("usage") and any(item and isinstance(item, (str, list)) for item in messages)
