"""Encodes a prompt as a Responses request body."""

from msgspec.structs import asdict

from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.cache_breakpoints import OPENAI_BREAKPOINT, set_message_breakpoints
from reactive_chat.providers.openai_responses.messages import encode_input
from reactive_chat.providers.option_adaptation import adapt_options
from reactive_chat.providers.recovery import NO_CACHE, resolve_profile
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options

_PASSTHROUGH_OPTIONS = "temperature", "top_p", "top_logprobs", "parallel_tool_calls"
_FIELDS = {"max_tokens": "max_output_tokens"} | {name: name for name in _PASSTHROUGH_OPTIONS}
OPTIONS = COMMON_OPTIONS | {*_FIELDS, "logprobs", "reasoning_effort"}


def build_body(wire: Wire, prompt: Prompt, workarounds: frozenset[str]) -> Json:
    profile = resolve_profile(wire.target.model, workarounds)
    options = adapt_options(wire, prompt.options, profile)
    items = encode_input(wire, prompt, workarounds, stored=bool((options.extra_body or {}).get("store")))
    if (
        options.cache
        and profile.family == "gpt"
        and profile.has_cache_breakpoints
        and NO_CACHE not in workarounds
    ):
        # Output items, with which the history ends, cannot be breakpoints.
        set_message_breakpoints(
            items, prompt.messages, OPENAI_BREAKPOINT, text_type="input_text", marks_history=False
        )
    body: Json = {"model": wire.target.model, "input": items, **map_options(options, _FIELDS)}
    if "no_stream" not in workarounds:
        body["stream"] = True
    if "no_store" not in workarounds:
        body["store"] = False
    include = [] if "no_encrypted_reasoning" in workarounds else ["reasoning.encrypted_content"]
    if options.logprobs or options.top_logprobs:
        include.append("message.output_text.logprobs")
    if include:
        body["include"] = include
    if effort := options.reasoning_effort:
        body["reasoning"] = {"effort": effort}
        if effort != "none" and "no_summary" not in workarounds:
            body["reasoning"]["summary"] = "auto"
    if options.output_schema:
        text_format = schemas.to_openai_format(options.output_schema)
        if not text_format["strict"]:
            raise wire.refuse("an output_schema that is not an object with fixed, typed properties")
        body["text"] = {"format": {"type": "json_schema", **text_format}}
    if options.tools:
        # The server defaults to strict mode, which makes every optional parameter required.
        tools = schemas.adapt_tools(wire, options.tools, "openai_responses")
        body["tools"] = [{"type": "function", **asdict(tool), "strict": False} for tool in tools]
    if choice := options.tool_choice:
        is_mode = choice in ("auto", "none", "required")
        body["tool_choice"] = choice if is_mode else {"type": "function", "name": choice}
    return body
