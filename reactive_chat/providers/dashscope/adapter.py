"""The `Wire` for Alibaba's native DashScope protocol."""

from functools import partial

from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prefix import has_prefix
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.cache_breakpoints import CACHE_CONTROL, set_message_breakpoints
from reactive_chat.providers.dashscope.decoder import GenerationDecoder
from reactive_chat.providers.dashscope.messages import HISTORY_RULES, build_messages
from reactive_chat.providers.dashscope.request import OPTIONS, build_parameters
from reactive_chat.providers.history_cache import encode_history
from reactive_chat.providers.recovery import NO_CACHE
from reactive_chat.providers.wire import Decoder, Deltas, Json, JsonMapping, Wire, WireRequest


class DashScope(Wire):
    options = OPTIONS | {"web_search"}

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        media = [item for m in prompt.messages if type(m.content) is not str for item in m.media]
        multimodal = bool(media) or "multimodal" in workarounds
        encode = partial(build_messages, self, multimodal=multimodal)
        encoded = encode_history(self, prompt, HISTORY_RULES, encode, multimodal)
        if has_prefix(prompt):
            encoded[-1] = encoded[-1] | {"partial": True}
        if prompt.options.cache and NO_CACHE not in workarounds:
            set_message_breakpoints(encoded, prompt.messages, CACHE_CONTROL, text_type=None, marks_end=True)
        body = {
            "model": self.target.model,
            "input": {"messages": encoded},
            "parameters": build_parameters(self, prompt.options),
        }
        headers = {"x-dashscope-sse": "enable"}
        if any(item.url and item.url.startswith("oss://") for item in media):
            headers["x-dashscope-ossresourceresolve"] = "enable"
        task = "multimodal" if multimodal else "text"
        return WireRequest(f"/services/aigc/{task}-generation/generation", body, headers)

    def encode_web_search(self) -> Json:
        return {"parameters": {"enable_search": True, "search_options": {"enable_source": True}}}

    def enforces(self, schema: JsonMapping, *, with_tools: bool) -> bool:
        return not with_tools and bool(schemas.to_openai_format(schema)["strict"])

    def accepts_prefix(self, options: ChatOptions) -> bool:
        return True

    def decoder(self, out: Deltas, body: JsonMapping) -> Decoder:
        incremental = (body.get("parameters") or {}).get("incremental_output")
        return GenerationDecoder(out, self.target.origin, cumulative=not incremental)

    def workaround(self, error: ChatError) -> str | None:
        # The model name does not identify its endpoint. The wrong endpoint returns this error.
        return "multimodal" if "url error" in error.message.lower() else None
