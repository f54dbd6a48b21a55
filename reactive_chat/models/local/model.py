"""A `ChatModel` that generates tokens on this machine."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from reactive_chat._internal.incremental_matcher import IncrementalMatcher
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.frozen import FrozenDict
from reactive_chat.domain.options import ChatOptions, Options
from reactive_chat.domain.parts import Reasoning
from reactive_chat.domain.response import FinishReason
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.exchange import Exchange
from reactive_chat.models.local.loading import load_model
from reactive_chat.models.local.process import Event
from reactive_chat.models.local.request import SAMPLING_OPTIONS, encode_request, validate_prompt
from reactive_chat.models.request_model import UNFORCED_TOOL_CHOICES, RequestModel

_SUPPORTED_OPTIONS = SAMPLING_OPTIONS | {"stop", "output_schema", "tools", "tool_choice"}


class LocalModel(RequestModel):
    """Holds only a name and options. A worker process loads the weights on first use, and keeps them."""

    def __init__(self, name: str, retries: int, options: Options) -> None:
        super().__init__("local", name, _SUPPORTED_OPTIONS, retries, options)

    def enforces(self, schema: Mapping[str, Any], *, with_tools: bool) -> bool:
        return not with_tools

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return True

    def perform(self, exchange: Exchange) -> None:
        exchange.sink.run_producer(self._perform(exchange))

    async def _perform(self, exchange: Exchange) -> None:
        validate_prompt(exchange.prompt)
        matcher = IncrementalMatcher(exchange.prompt.options.stop or ())
        worker = await load_model(self.name)
        request = encode_request(exchange.prompt, worker.loaded.result()["supports_tools"])
        try:
            with exchange.deadlines, worker.send_request(request) as receive_event:
                await _read_answer(receive_event, matcher, exchange)
        except ChatError:
            exchange.flush()
            raise
        exchange.finish()


async def _read_answer(
    receive_event: Callable[[], Awaitable[Event]], matcher: IncrementalMatcher, exchange: Exchange
) -> None:
    out, forced_call, call_count = exchange.out, "", 0
    # The engine passes the tag of a call through as text, if the tokenizer splits it.
    tags = IncrementalMatcher(["<tool_call>\n"] if exchange.prompt.options.tools else [])
    out.set_exact_usage(Usage(*(await receive_event())["usage"]))
    while True:
        event = await receive_event()
        text, calls, reason = event["text"], event["calls"], event["finish_reason"]
        if exchange.prompt.options.tool_choice not in UNFORCED_TOOL_CHOICES:
            forced_call, text = forced_call + text, ""
            if reason == "stop":
                call = json.loads(forced_call)
                calls = [(call["name"], json.dumps(call["arguments"], ensure_ascii=False))]
        else:
            text = "".join((tags.flush(text) if reason else tags.feed(text))[::2])
        text, *after_stop = matcher.flush(text) if reason else matcher.feed(text)
        if event["raw"]:
            out.set_raw_event(FrozenDict(event["raw"]))
        # Updated for every token, because a cancelled stream reports its usage immediately.
        out.set_exact_usage(Usage(*event["usage"]))
        out.part(Reasoning(event["reasoning"] or ""))
        out.text(text)
        for name, arguments in calls:
            out.tool_call(call_count := call_count + 1, None, name, arguments)
        if after_stop or reason:
            reason = "stop_string" if after_stop else "length" if reason == "length" else "eos"
            return out.finish(FinishReason.LENGTH if reason == "length" else FinishReason.STOP, reason)
        exchange.deadlines.record_event(out.has_content)
        if not exchange.flush():
            await exchange.wait_for_demand()
