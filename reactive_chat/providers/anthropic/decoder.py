"""Decodes the events of Anthropic's Messages protocol."""

from typing import Any

import msgspec

from reactive_chat.domain.parts import ProviderState, Reasoning, Text
from reactive_chat.providers.anthropic.usage import INPUT_KEYS, parse_usage
from reactive_chat.providers.error_parsing import build_error
from reactive_chat.providers.finish_reasons import get_finish_reason
from reactive_chat.providers.wire import Decoder, Deltas, Json, omit_keys

_EXTRA_KEYS = ("stop_sequence", "stop_details")
_KNOWN_KEYS = {"type", "id", "model", "role", "content", "delta", "usage", "stop_reason", *_EXTRA_KEYS}


class _Delta(msgspec.Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class _Event(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta = msgspec.field(default_factory=_Delta)


_decode = msgspec.json.Decoder(_Event, strict=False).decode
_TYPED_DELTAS = ("text_delta", "thinking_delta", "input_json_delta")


class _Block(msgspec.Struct, eq=False):
    """The state of a content block between its start and stop events. It is also a tool call's position."""

    type: str | None
    data: Json
    input: list[str] = []


class EventDecoder(Decoder):
    def __init__(self, out: Deltas, origin: str) -> None:
        self._out = out
        self._origin = origin
        self._open_blocks: dict[int, _Block] = {}
        self._after_plain_text = False
        self._citations: list[Any] = []
        self._usage: Json = {}
        self._is_usage_final = False
        self._model: str | None = None
        self._container: str | None = None
        self._stop_reason: str | None = None

    def feed(self, event: bytes) -> None:
        try:
            parsed = _decode(event)
        except msgspec.DecodeError:
            if event.strip() in (b"[DONE]", b""):  # Gateways append [DONE].
                return self._out.keep_alive()
            # An unknown event type may use the same field names with other types.
            return self._read_event(msgspec.json.decode(event))
        delta = parsed.delta
        if delta.type == "text_delta":
            self._out.text(delta.text or "")
        elif delta.type == "thinking_delta":
            self._out.part(Reasoning(delta.thinking or ""))
        elif delta.type != "input_json_delta":
            self._read_event(msgspec.json.decode(event))
        elif delta.partial_json:
            block = self._open_blocks[parsed.index]
            block.input.append(delta.partial_json)
            if block.type == "tool_use":
                self._out.tool_call(block, None, None, delta.partial_json)

    def _read_event(self, event: Json) -> None:
        event_type, index = event.get("type"), int(event.get("index") or 0)
        if event_type == "content_block_start":
            self._start_block(index, event["content_block"])
        elif event_type == "content_block_delta":
            self._update_block(index, event["delta"] or {})
        elif event_type == "content_block_stop":
            self._stop_block(index, is_truncated=bool(event.get("incomplete")))
        elif event_type == "message_start":
            self._read_message(event["message"])
        elif event_type == "message_delta":
            self._read_metadata(event | (event.get("delta") or {}))
        elif event_type == "message_stop":
            self._out.end()
        elif event_type == "message":
            self._read_message(event)
            self._out.end()
        elif event_type == "error" or event.get("error") or (event_type is None and event.get("message")):
            raise build_error(event)
        else:
            self._out.keep_alive()

    def _read_message(self, message: Json) -> None:
        self._model = message.get("model")
        self._out.identify(message.get("id"), self._model)
        for index, block in enumerate(filter(None, message.get("content") or ())):
            self._start_block(index, block)
            self._stop_block(index)
        self._read_metadata(message)

    def _read_metadata(self, data: Json) -> None:
        out = self._out
        out.provider_metadata({key: item for key, item in data.items() if item and key not in _KNOWN_KEYS})
        out.extras({key: data[key] for key in _EXTRA_KEYS if data.get(key)})
        self._container = (data.get("container") or {}).get("id") or self._container
        if raw := data.get("stop_reason"):
            self._stop_reason = raw
            out.finish(get_finish_reason(raw), raw)
        if usage := data.get("usage"):
            if not any(map(usage.get, (*INPUT_KEYS, "iterations"))):
                # Gateways send zero input counts in the final event, so keep the initial counts.
                usage = usage | {key: self._usage[key] for key in self._usage.keys() & INPUT_KEYS}
            self._usage |= {key: item for key, item in usage.items() if item is not None}
            # The initial output count is 1 or 2, which would understate the usage of a cancelled stream.
            self._is_usage_final = is_final = bool(raw) or "delta" in data
            out.usage(parse_usage(self._usage if is_final else usage | {"output_tokens": None}, self._model))

    def _start_block(self, index: int, data: Json) -> None:
        self._stop_block(index)
        block = self._open_blocks[index] = _Block(data.get("type"), data)
        if block.type == "text":
            if self._after_plain_text:  # Otherwise this block's citations would also apply to that text.
                self._out.part(Text("", ProviderState(self._origin, {"type": "text"})))
            self._out.text(data.get("text") or "")
        elif block.type == "thinking":
            self._out.part(Reasoning(data.pop("thinking", None) or ""))
        elif block.type == "tool_use":
            fields = {k: v for k, v in data.items() if v and k not in ("type", "id", "name", "input")}
            is_default = fields in ({}, {"caller": {"type": "direct"}})
            state = None if is_default else ProviderState(self._origin, fields)
            self._out.tool_call(block, data.get("id"), data.get("name"), None, 0, state)
        self._after_plain_text = False

    def _update_block(self, index: int, delta: Json) -> None:
        delta_type = delta.pop("type", None)
        if delta_type in _TYPED_DELTAS:
            raise ValueError(f"invalid field type in a delta of type {delta_type!r}")
        if (block := self._open_blocks.get(index)) is None:
            return
        if delta_type == "citations_delta":
            block.data["citations"] = block.data.get("citations") or []
            block.data["citations"].append(delta["citation"])
        elif delta_type in ("signature_delta", "compaction_delta"):
            block.data |= {key: item for key, item in delta.items() if item}

    def _stop_block(self, index: int, *, is_truncated: bool = False) -> None:
        if (block := self._open_blocks.pop(index, None)) is None:
            return
        out, data = self._out, block.data
        if block.type == "text":
            citations = [*filter(None, data.get("citations") or ())]
            self._after_plain_text = not citations
            if citations:
                self._citations += citations
                # `file_id` is invalid in the citations of a request.
                stripped = [omit_keys(citation, ["file_id"]) for citation in citations]
                out.part(Text("", ProviderState(self._origin, {"type": "text", "citations": stripped})))
        elif block.type == "thinking":
            out.part(Reasoning("", ProviderState(self._origin, data)))
        elif block.type == "tool_use":
            if data.get("input") and not block.input:
                out.tool_call(block, None, None, msgspec.json.encode(data["input"]).decode())
        elif not is_truncated:
            try:
                data |= {"input": msgspec.json.decode("".join(block.input))} if block.input else {}
            except msgspec.DecodeError:
                return  # A truncated server-side call was never executed, and is invalid as input.
            out.part(ProviderState(self._origin, data))

    def close(self) -> None:
        for index in list(self._open_blocks):
            self._stop_block(index)
        if self._citations:
            self._out.extras({"citations": self._citations})
        if self._usage:
            if not self._is_usage_final:
                self._out.usage(parse_usage(self._usage, self._model))
            self._out.provider_metadata({"usage": self._usage})
        if self._container and self._stop_reason in ("tool_use", "pause_turn"):
            self._out.part(ProviderState(self._origin, {"container": self._container}))
