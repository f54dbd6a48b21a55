"""The `Wire` for OpenAI's Responses protocol, in stateless mode."""

import re

from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.openai_responses.decoder import EventDecoder
from reactive_chat.providers.openai_responses.request import OPTIONS, build_body
from reactive_chat.providers.wire import Decoder, Deltas, Json, JsonMapping, Wire, WireRequest


def _build_pattern(name: str) -> str:
    """Match an error that rejects the field `name`, but not one that only echoes the request body."""
    quoted = rf"""['"`]{name}(\[\d\])?['"`](?!: ?(true|false|\[|['"]auto))"""
    return rf"{quoted}|(parameter|argument|field|body):? ?\.?{name}\b"


# For each field that is sent by default: the workaround that omits it, and the error that triggers it.
_WORKAROUNDS = {
    "no_encrypted_reasoning": _build_pattern("include") + r"|encrypted.content\W+(is )?(not |un)supported",
    "no_summary": _build_pattern("summary") + r"|reasoning\.summary|reasoning summaries",
    "no_store": _build_pattern("store"),
    "no_stream": _build_pattern("stream") + r"|verified to stream|streaming is not supported",
}


class Responses(Wire):
    options = OPTIONS | {"web_search"}

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        return WireRequest("/responses", build_body(self, prompt, workarounds))

    def encode_web_search(self) -> Json:
        return {"tools": [{"type": "web_search"}]}

    def enforces(self, schema: JsonMapping, *, with_tools: bool) -> bool:
        return bool(schemas.to_openai_format(schema)["strict"])

    def decoder(self, out: Deltas, body: JsonMapping) -> Decoder:
        return EventDecoder(out, self.target.origin)

    def workaround(self, error: ChatError) -> str | None:
        # The error for a missing item mentions `store`, but must not enable server-side storage.
        if error.status in (401, 429) or "not persisted" in error.message:
            return None
        matches = (name for name, pattern in _WORKAROUNDS.items() if re.search(pattern, error.message, re.I))
        return next(matches, None)
