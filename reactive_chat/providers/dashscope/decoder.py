"""Decodes DashScope events. There is no terminal event: a stream ends with a finish reason and EOF."""

from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from reactive_chat.domain.errors import MalformedStreamError
from reactive_chat.domain.media import Media
from reactive_chat.domain.parts import ProviderState, Reasoning
from reactive_chat.domain.usage import Usage, add_counts
from reactive_chat.providers.dashscope.events import (
    ABSENT,
    Choice,
    Message,
    Output,
    decode_event,
    decode_text_event,
)
from reactive_chat.providers.error_parsing import parse_error_body
from reactive_chat.providers.finish_reasons import get_finish_reason
from reactive_chat.providers.narrowing import MAX_MISS_COUNT
from reactive_chat.providers.usage_details import add_detail, get_field
from reactive_chat.providers.wire import Decoder, Deltas, Json, omit_keys, to_json_text

_NULL = Raw(b"null")
_decode_object = msgspec.json.Decoder(Json).decode


class GenerationDecoder(Decoder):
    def __init__(self, out: Deltas, origin: str, *, cumulative: bool) -> None:
        self._out = out
        self._cumulative = cumulative
        self._end_of_reasoning = Reasoning("", ProviderState(origin))
        self._has_started = False
        self._expects_text, self._miss_count = False, 0
        self._open_reasoning: set[int] = set()
        self._previous: dict[Hashable, Any] = {}
        # Every event repeats its candidate's token counts, so they are parsed lazily.
        self._raw_usage: dict[int, Raw] = {}
        self._reported_usage: dict[int, Raw] = {}
        self._search_info = self._tool_info = ABSENT
        self._search_results: dict[str, dict[bytes, Any]] = {}
        self._extras: dict[int, dict[str, list[Any]]] = {}

    def feed(self, event: bytes) -> None:
        if self._expects_text:
            try:
                parsed = decode_text_event(event)
            except msgspec.DecodeError:
                self._expects_text, self._miss_count = False, self._miss_count + 1
            else:
                [choice] = parsed.output.choices
                if parsed.usage != _NULL:
                    self._raw_usage[choice.index] = parsed.usage
                return self._out.text(choice.message.content, choice.index)
        self._read_event(event)

    def _read_event(self, event: bytes) -> None:
        if len(event) < 12 and event.strip() == b"[DONE]":  # Gateways append it.
            return self._out.end()
        parsed = decode_event(event)
        output = parsed.output
        if (parsed.code and str(parsed.code) not in ("200", "Success")) or (parsed.message and not output):
            raise parse_error_body(event)
        choices = ([*filter(None, output.choices or ())] or _wrap_as_choices(output)) if output else ()
        if parsed.usage and parsed.usage != _NULL:
            self._raw_usage[choices[0].index or 0 if choices else 0] = parsed.usage
        if not self._has_started:
            self._read_metadata(event)
            self._has_started = bool(choices)
        has_progress = output and (output.search_info or output.tool_info) and self._read_server_tools(output)
        for index, choice in enumerate(choices):
            if choice.index is not None:
                index = choice.index
            if choice.message and self._read_message(choice.message, index, choice.logprobs):
                has_progress = True
            if (raw := choice.finish_reason) != "null" and raw:
                self._out.finish(get_finish_reason(raw), raw, index)
                self._read_metadata(event)
                has_progress = True
        if choices and not (self._cumulative or self._open_reasoning):
            self._expects_text = self._miss_count < MAX_MISS_COUNT
        return None if has_progress else self._out.keep_alive()

    def _read_message(self, message: Message, index: int, raw_logprobs: Json | None) -> bool:
        text, reasoning, calls = message.content or "", message.reasoning_content, message.tool_calls
        logprobs = raw_logprobs.get("content") or () if raw_logprobs else ()
        blocks: Sequence[Json] = ()
        if not isinstance(text, str):
            blocks = [{"text": block} if isinstance(block, str) else block for block in text if block]
            text = "".join([block.pop("text", None) or "" for block in blocks])
        if self._cumulative:
            text = self._diff_text((index, "text"), text)
            reasoning = self._diff_text((index, "reasoning"), reasoning or "")
            logprobs = self._diff_items((index, "logprobs"), logprobs)
            blocks = self._diff_items((index, "blocks"), [block for block in blocks if block])
        if reasoning:
            self._open_reasoning.add(index)
            self._out.part(Reasoning(reasoning), index)
        if self._open_reasoning and (text or calls) and index in self._open_reasoning:
            self._open_reasoning.remove(index)
            self._out.part(self._end_of_reasoning, index)
        self._out.text(text, index, logprobs)
        for block in blocks:
            self._read_block(block, index)
        if calls:
            self._read_calls([*filter(None, calls)], index)
        if message.annotations or message.extra:
            self._extend_extras(index, "annotations", [*filter(None, message.annotations or ())])
            self._extend_extras(index, "extra", [message.extra] if message.extra else ())
            return True
        return bool(text or reasoning or calls or any(blocks))

    def _read_block(self, block: Json, index: int) -> None:
        """Read the non-text fields of a block, such as a generated image or an OCR result."""
        for key, item in block.items():
            if key == "image" and item and isinstance(item, str):
                self._out.part(Media.image_url(item), index)
            elif item and key != "type":
                self._extend_extras(index, key, [item])

    def _read_calls(self, calls: list[Json], index: int) -> None:
        for call_index, call in enumerate(calls):
            function, position = call.get("function") or {}, call.get("index")
            if position is None and (self._cumulative or len(calls) > 1):
                position = call_index
            name, arguments = function.get("name") or "", to_json_text(function.get("arguments") or "")
            if self._cumulative:
                name = self._diff_text((index, position, "name"), name)
                arguments = self._diff_text((index, position, "arguments"), arguments)
            self._out.tool_call(position, call.get("id"), name, arguments, index)

    def _diff_text(self, key: Hashable, text: str) -> str:
        """Return the suffix that the cumulative `text` adds to the previous value for `key`."""
        previous = self._previous.get(key, "")
        if previous.startswith(text):
            return ""
        if not text.startswith(previous):
            raise MalformedStreamError("An event modified earlier text with incremental_output=False")
        self._previous[key] = text
        return text[len(previous) :]

    def _diff_items(self, key: Hashable, items: Sequence[Any]) -> Sequence[Any]:
        previous = self._previous.get(key, ())
        if items:
            self._previous[key] = items
        return items[len(previous) :] if items[: len(previous)] == previous else items

    def _read_server_tools(self, output: Output) -> bool:
        """Read server-side tool output. Later events repeat it or leave it empty."""
        if output.search_info == self._search_info and output.tool_info == self._tool_info:
            return False
        self._search_info, self._tool_info = output.search_info, output.tool_info
        if output.tool_info and (tool_info := msgspec.json.decode(output.tool_info)):
            self._out.provider_metadata({"tool_info": tool_info})
        for key, items in (msgspec.json.decode(output.search_info or _NULL) or {}).items():
            for item in items if isinstance(items, list) else filter(None, [items]):
                self._search_results.setdefault(key, {})[msgspec.json.encode(item)] = item
        return True

    def _extend_extras(self, index: int, key: str, items: Sequence[Any]) -> None:
        if items:
            self._extras.setdefault(index, {}).setdefault(key, []).extend(items)

    def _read_metadata(self, event: bytes) -> None:
        data = msgspec.json.decode(event)
        self._out.identify(data.get("request_id"), data.get("model"))
        self._out.provider_metadata(omit_keys(data.get("output") or {}, Output.__struct_fields__))
        self._report_usage()

    def _report_usage(self) -> None:
        if self._raw_usage != self._reported_usage:
            self._reported_usage = self._raw_usage.copy()
            self._out.usage(self._sum_usage())

    def _sum_usage(self) -> Usage:
        """Sum the candidates' output tokens. The prompt is shared, so it is counted once."""
        prompt = completion = reasoning = cached = cache_write = searches = None
        for raw in self._raw_usage.values():
            counts = _decode_object(raw)
            details = counts | (counts.get("input_tokens_details") or {})
            details |= counts.get("prompt_tokens_details") or {}
            prompt = counts.get("input_tokens", prompt)
            cached = details.get("cached_tokens", cached)
            cache_write = details.get("cache_creation_input_tokens", cache_write)
            searches = get_field(counts, "plugins", "search", "count") or searches
            completion = add_counts(completion, counts.get("output_tokens"))
            reasoning_count = (counts.get("output_tokens_details") or {}).get("reasoning_tokens")
            reasoning = add_counts(reasoning, reasoning_count)
        return add_detail(
            Usage(prompt, completion, None, cached, cache_write, reasoning), {"web_searches": searches}
        )

    def close(self) -> None:
        out = self._out
        for index in sorted(self._open_reasoning):
            out.part(self._end_of_reasoning, index)
        for index, extras in self._extras.items():
            out.extras(extras, index)
        if self._search_results:
            search_info = {key: [*items.values()] for key, items in self._search_results.items()}
            out.provider_metadata({"search_info": search_info})
        for counts in self._raw_usage.values():
            out.provider_metadata({"usage": msgspec.json.decode(counts)})
        self._report_usage()


def _wrap_as_choices(output: Output) -> list[Choice]:
    reason = output.finish_reason or output.fininshed_reason
    if output.message is None and output.text is None and not reason:
        return []
    return [Choice(output.message or Message(output.text), reason)]
