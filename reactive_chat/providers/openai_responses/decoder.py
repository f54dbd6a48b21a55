"""Decodes Responses events.

Content can arrive up to four times: in deltas, in the block's done event, in the item's done event, and in
the final response. Servers may omit any of these, so each emits only content that is not yet emitted.
"""

from typing import Any

import msgspec

from reactive_chat.domain.errors import TruncatedStreamError
from reactive_chat.domain.response import FinishReason
from reactive_chat.providers.error_parsing import build_error, is_error
from reactive_chat.providers.finish_reasons import get_finish_reason
from reactive_chat.providers.openai_responses.messages import RESULT_TYPES
from reactive_chat.providers.openai_responses.output_items import OutputTracker
from reactive_chat.providers.openai_responses.usage import parse_usage
from reactive_chat.providers.wire import Decoder, Deltas, Json

_TERMINAL_EVENTS = {f"response.{name}": name for name in ("completed", "incomplete", "failed", "cancelled")}
_TERMINAL_EVENTS["response.done"] = "completed"
# Maps an event type to its item type and content channel.
_CHANNELS_BY_NAME = {
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
    "function_call_arguments": ("function_call", "arguments"),
    "custom_tool_call_input": ("custom_tool_call", "input"),
} | dict.fromkeys(("reasoning", "reasoning_text", "reasoning_summary_text"), ("reasoning", "reasoning"))
_CHANNELS = {f"response.{n}.{end}": c for n, c in _CHANNELS_BY_NAME.items() for end in ("delta", "done")}
_ERROR_KEYS = "error", "message", "detail"
# Response fields that are emitted elsewhere, or that echo the request.
_KNOWN_KEYS = frozenset("id model object output output_text instructions tools text error".split())


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    output_index: int | None = None
    delta: Any = None
    logprobs: list[Any] | None = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


class EventDecoder(Decoder):
    def __init__(self, out: Deltas, origin: str) -> None:
        self._out = out
        self._output = OutputTracker(out, origin)

    def feed(self, event: bytes) -> None:
        if len(event) < 12 and event.strip() in (b"[DONE]", b""):
            return self._handle_done_marker() if event.strip() else self._out.keep_alive()
        parsed = _decode(event)
        channel = _CHANNELS.get(parsed.type or "")
        if channel and type(parsed.delta) is str:
            item = self._output.get_item(channel[0], parsed.output_index)
            return item.add_delta(channel[1], parsed.delta, parsed.logprobs or ())
        return self._read_event(parsed, msgspec.json.decode(event))

    def _handle_done_marker(self) -> None:
        """Handle `[DONE]`, which does not imply success: gateways also send it if the upstream fails."""
        if not self._output.is_complete():
            raise TruncatedStreamError("The stream was truncated: got [DONE] before the output was complete")
        self._output.close_custom_calls()
        self._out.end()

    def _read_event(self, parsed: _Event, data: Json) -> None:
        event_type, index = parsed.type or "", parsed.output_index
        is_untyped_error = not event_type and "output" not in data and any(map(data.get, _ERROR_KEYS))
        if channel := _CHANNELS.get(event_type):
            block = event_type, data.get("content_index"), data.get("summary_index")
            full_text = data.get(channel[1]) or data.get("text")
            item = self._output.get_item(channel[0], index)
            item.end_block(channel[1], block, full_text, parsed.logprobs or ())
        elif event_type == "response.output_item.added" and data.get("item"):
            self._output.start_item(data["item"], index)
        elif event_type == "response.output_item.done" and data.get("item"):
            self._output.end_item(data["item"], index)
        elif event_type == "response.output_text.annotation.added" and data.get("annotation"):
            self._output.get_item("message", index).annotations.append(data["annotation"])
        elif event_type in _TERMINAL_EVENTS:
            self._read_response(data.get("response") or data, _TERMINAL_EVENTS[event_type])
        elif event_type in ("error", "response.error") or is_untyped_error:
            raise build_error(data)
        elif "output" in data and not event_type.startswith("response."):
            self._read_response(data, "completed")
        elif isinstance(response := data.get("response"), dict):
            self._out.identify(response.get("id"), response.get("model"))
            self._out.keep_alive()
        elif not event_type.startswith("response.") or event_type == "response.keep_alive":
            self._out.keep_alive()

    def _read_response(self, response: Json, event_status: str) -> None:
        out, items = self._out, [*filter(None, response.get("output") or ())]
        out.identify(response.get("id"), response.get("model"))
        out.provider_metadata({k: v for k, v in response.items() if k not in _KNOWN_KEYS and v is not None})
        if response.get("usage"):
            out.usage(parse_usage(response, items or [entry.item for entry in self._output.entries]))
        status = (response.get("status") or event_status) if event_status == "completed" else event_status
        error = response.get("error")
        if status == "failed" or is_error(error):
            raise build_error(error or "The response has status 'failed' and no error details")
        self._output.end_items(items)
        incomplete_reason = (response.get("incomplete_details") or {}).get("reason")
        raw = incomplete_reason if incomplete_reason and status != "cancelled" else status
        if (reason := get_finish_reason(raw)) is FinishReason.STOP:
            self._output.close_custom_calls()
            if self._output.awaits_result(RESULT_TYPES):
                # The model expects the result of a call that is not in `tool_calls`.
                reason = FinishReason.OTHER
        out.finish(reason, raw)
        out.end()

    def close(self) -> None:
        if annotations := [item for entry in self._output.entries for item in entry.annotations]:
            self._out.extras({"annotations": annotations})
