"""The `Wire` for OpenAI's Chat Completions protocol."""

import re
from urllib.parse import urlsplit

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prefix import has_prefix
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.openai_chat.decoder import ChunkDecoder
from reactive_chat.providers.openai_chat.request import OPTIONS, build_body
from reactive_chat.providers.wire import Decoder, Deltas, Json, JsonMapping, Wire, WireRequest

_STREAM_UNSUPPORTED = compile_lazily(
    r"""['"`]stream['"`]|verified to stream"""
    r"|\bstream(ing)?( mode)? (is )?(currently )?(not|un) ?(support|avail|allow)"
    r"|(not|n't) support (for )?stream|only supports? non-stream|unsupported (\w+:? )?stream",
    re.IGNORECASE,
)
_ECHOED_FIELD = compile_lazily(r"""['"](stream|stream_options|include_usage)['"]: ?(true|True|\{)""")
_REASONING_REQUIRED = compile_lazily(
    r"missing \W?reasoning_content|reasoning_content\W? (is missing|in the thinking mode must)", re.IGNORECASE
)


class ChatCompletions(Wire):
    """The Chat Completions protocol, configured by `Vendor.quirks`.

    A quirk named after an option gives that option's request field, with dots for nesting. The others are:

    stream_options=False  the vendor rejects the `stream_options` field
    headers               the headers of every request
    call_id               a regular expression that tool call ids must match
    thinking              a pair of the fields that disable reasoning and the fields that enable it
    cache                 the fields that enable prompt caching, if it is not automatic
    web_search            the fields that enable web search, which is unsupported if absent
    counts_logprobs=True  `logprobs` is the number of alternative tokens, not a boolean
    forces_tools=False    `tool_choice` supports only "auto"
    names_tools=False     `tool_choice` does not support a tool name
    alternates=False      adjacent user messages are accepted, and so are not joined
    prefix                a pair of the message's and the request's fields that make a final assistant
                          message a prefix, which is unsupported if absent
    prefix_path           what replaces "/v1" in the URL of a request with a prefix
    echoes_prefix=True    the response repeats the prefix
    pdf, audio            the content part format for that media type, which is unsupported if absent
    """

    options = OPTIONS | {"web_search"}

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        body, quirks = build_body(self, prompt, workarounds), self.target.vendor.quirks
        if "blank_reasoning" in workarounds:
            # DeepSeek and Kimi require reasoning with every tool call, including another model's.
            for index, message in enumerate(body["messages"]):
                if message["role"] == "assistant" and "reasoning_content" not in message:
                    body["messages"][index] = message | {"reasoning_content": " "}
        if "no_stream" not in workarounds:
            body["stream"] = True
            if quirks.get("stream_options", True) and "no_stream_options" not in workarounds:
                body["stream_options"] = {"include_usage": True}
        headers = quirks.get("headers", EMPTY)
        if not has_prefix(prompt):
            return WireRequest("/chat/completions", body, headers)
        message_fields, body_fields = quirks["prefix"]
        body["messages"][-1] = body["messages"][-1] | message_fields
        return WireRequest(f"{self._get_prefix_path()}/chat/completions", body | body_fields, headers)

    def _get_prefix_path(self) -> str:
        """Return the vendor's `prefix_path`, relative to the base URL."""
        path: str = self.target.vendor.quirks.get("prefix_path", "")
        base_path = urlsplit(self.target.base_url).path.rstrip("/")
        return f"/..{path}" if path and base_path.endswith(("/v1", path)) else path

    def encode_web_search(self) -> Json:
        return dict(self.target.vendor.quirks["web_search"])

    def enforces(self, schema: JsonMapping, *, with_tools: bool) -> bool:
        # Other vendors may reject a schema combined with tools, or let it suppress tool calls.
        supports_both = self.target.vendor.name in ("openai", "azure")
        return (supports_both or not with_tools) and bool(schemas.to_openai_format(schema)["strict"])

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return "prefix" in self.target.vendor.quirks

    def decoder(self, out: Deltas, body: JsonMapping) -> Decoder:
        return ChunkDecoder(out, self.target.origin)

    def workaround(self, error: ChatError) -> str | None:
        # Some servers echo the request body in every validation error.
        message = _ECHOED_FIELD.sub("", error.message)
        if error.status in (401, 429):
            return None
        if _REASONING_REQUIRED.search(message):
            return "blank_reasoning"
        if "stream_options" in message or "include_usage" in message:
            return "no_stream_options"
        return "no_stream" if _STREAM_UNSUPPORTED.search(message) else None
