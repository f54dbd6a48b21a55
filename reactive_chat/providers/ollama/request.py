"""Encodes a prompt as an /api/chat request body."""

from urllib.parse import urlsplit

from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.ollama.messages import encode_messages
from reactive_chat.providers.option_adaptation import adapt_options
from reactive_chat.providers.profiles import ModelProfile
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options

_SAMPLING_OPTIONS = "temperature", "top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty"
_FIELDS = {"max_tokens": "num_predict", "context_size": "num_ctx"} | {key: key for key in _SAMPLING_OPTIONS}
OPTIONS = COMMON_OPTIONS | {*_FIELDS, "n", "logprobs", "top_logprobs", "reasoning_effort"}
_PROFILE = ModelProfile(efforts=("none", "low", "medium", "high", "max"), forces_tools=False)


def build_body(wire: Wire, prompt: Prompt) -> Json:
    options = adapt_options(wire, prompt.options, _PROFILE)
    _validate_options(wire, options)
    messages = encode_messages(wire, prompt)
    body: Json = {"model": wire.target.model, "messages": messages, "stream": True}
    # Otherwise the server silently truncates input that exceeds the context window.
    body |= {"truncate": False, "shift": False}
    if model_options := map_options(options, _FIELDS):
        body["options"] = model_options
    if options.tools and options.tool_choice != "none":
        tools = schemas.adapt_tools(wire, options.tools, "ollama")
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if options.output_schema is not None:
        body["format"] = schemas.adapt_output_schema(wire, options.output_schema) or "json"
    if options.reasoning_effort:
        body["think"] = False if options.reasoning_effort == "none" else options.reasoning_effort
    if options.logprobs or options.top_logprobs:
        body["logprobs"] = True
    if options.top_logprobs:
        body["top_logprobs"] = options.top_logprobs
    return body


def is_cloud(wire: Wire) -> bool:
    target = wire.target
    return target.model.endswith((":cloud", "-cloud")) or urlsplit(target.base_url).hostname == "ollama.com"


def _validate_options(wire: Wire, options: ChatOptions) -> None:
    if options.n not in (None, 1):
        raise wire.refuse(f"n={options.n}; the maximum is 1")
    if options.parallel_tool_calls is False:
        raise wire.refuse("parallel_tool_calls=False")
    if options.output_schema is not None and is_cloud(wire):
        raise wire.refuse(f"output_schema for cloud model {wire.target.model!r}, which ignores it")
