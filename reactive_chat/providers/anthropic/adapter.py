"""The `Wire` for Anthropic's Messages protocol."""

from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import Generation
from reactive_chat.providers import schemas
from reactive_chat.providers.anthropic.decoder import EventDecoder
from reactive_chat.providers.anthropic.request import OPTIONS, build_body
from reactive_chat.providers.profiles import get_profile
from reactive_chat.providers.thinking_binding import BINDING_BETA, add_block_binding
from reactive_chat.providers.wire import Decoder, Deltas, Json, JsonMapping, Wire, WireRequest

_HEADERS = {"anthropic-version": "2023-06-01"}


class Messages(Wire):
    """Provider state is a container id, or a raw content block without the fields that its part stores."""

    options = OPTIONS | {"web_search"}
    pause_reasons = frozenset({"pause_turn"})

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        body, headers = build_body(self, prompt, workarounds), _HEADERS
        if workarounds and add_block_binding(body, prompt.options.extra_body or {}, workarounds):
            headers = headers | {"anthropic-beta": BINDING_BETA}
        return WireRequest("/v1/messages", body, headers)

    def encode_web_search(self) -> Json:
        # Later versions also run code, and only some models and hosts support them.
        return {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}

    def build_continuation(self, prompt: Prompt, paused: Generation) -> Prompt | None:
        has_calls = paused.output.tool_calls or paused.output.tool_call_deltas  # They need results first.
        return None if has_calls else Prompt([*prompt.messages, paused.output], prompt.options)

    def enforces(self, schema: JsonMapping, *, with_tools: bool) -> bool:
        return schemas.can_claude_enforce(schema)

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return get_profile(self.target.model).accepts_prefix(options)

    def decoder(self, out: Deltas, body: JsonMapping) -> Decoder:
        return EventDecoder(out, self.target.origin)
