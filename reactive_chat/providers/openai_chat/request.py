"""Encodes a prompt as a Chat Completions request body."""

from typing import Any

from msgspec.structs import replace

from reactive_chat.domain.frozen import merge_deep
from reactive_chat.domain.options import NO_OPTIONS, ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.cache_breakpoints import (
    CACHE_CONTROL,
    OPENAI_BREAKPOINT,
    set_message_breakpoints,
)
from reactive_chat.providers.openai_chat.messages import encode_messages
from reactive_chat.providers.option_adaptation import adapt_options
from reactive_chat.providers.profiles import ModelProfile
from reactive_chat.providers.recovery import NO_CACHE, RENAME_MAX_TOKENS, resolve_profile
from reactive_chat.providers.thinking_binding import omit_thinking
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options

_FIELDS = {
    name: name
    for name in "temperature max_tokens top_p top_k stop n seed frequency_penalty presence_penalty logprobs "
    "top_logprobs reasoning_effort reasoning_budget".split()
}
OPTIONS = COMMON_OPTIONS.union(_FIELDS)
_ALTERNATIVE_FIELDS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def build_body(wire: Wire, prompt: Prompt, workarounds: frozenset[str]) -> Json:
    profile = resolve_profile(wire.target.model, workarounds)
    if profile.family == "gpt" and profile.efforts[-1:] == ("max",):  # Only Responses accepts this level.
        profile = replace(profile, efforts=profile.efforts[:-1])
    options = adapt_options(wire, prompt.options, profile)
    messages = encode_messages(wire, prompt, workarounds)
    omit_thinking(messages, options.extra_body, workarounds)
    if options.cache and NO_CACHE not in workarounds:
        _set_cache_breakpoints(wire, prompt, profile, messages)
    body: Json = {"model": wire.target.model, "messages": messages}
    if options.output_schema is not None:
        schema = schemas.to_openai_format(schemas.adapt_output_schema(wire, options.output_schema))
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if options is not NO_OPTIONS:
        body |= _encode_options(wire, options) | _encode_tools(wire, options)
    if RENAME_MAX_TOKENS in workarounds:
        return {_ALTERNATIVE_FIELDS.get(name, name): value for name, value in body.items()}
    return body


def _set_cache_breakpoints(wire: Wire, prompt: Prompt, profile: ModelProfile, messages: list[Json]) -> None:
    vendor = wire.target.vendor
    is_gpt = profile.family == "gpt" and profile.has_cache_breakpoints
    if is_gpt and vendor.name in ("openai", "azure"):
        set_message_breakpoints(messages, prompt.messages, OPENAI_BREAKPOINT)
    elif profile.family == "claude" and vendor.name == "vercel":  # It adds two breakpoints of its own.
        set_message_breakpoints(messages, prompt.messages, CACHE_CONTROL, limit=2, marks_history=False)
    elif profile.family == "claude" or vendor.name == "qwen" or (is_gpt and vendor.name == "openrouter"):
        set_message_breakpoints(
            messages, prompt.messages, CACHE_CONTROL, marks_end="cache" not in vendor.quirks
        )


def _encode_options(wire: Wire, options: ChatOptions) -> Json:
    quirks = wire.target.vendor.quirks
    values = map_options(options, _FIELDS)
    fields: Json = dict(quirks.get("cache", {})) if options.cache else {}
    if "reasoning_budget" in values and "reasoning_budget" not in quirks:
        raise wire.refuse(f"reasoning_budget={options.reasoning_budget}")
    if "thinking" in quirks and values.keys() & {"reasoning_effort", "reasoning_budget"}:
        is_enabled = options.reasoning_effort != "none" and options.reasoning_budget != 0
        fields |= quirks["thinking"][is_enabled]
        if not is_enabled:
            values = {name: value for name, value in values.items() if not name.startswith("reasoning_")}
    if options.top_logprobs is not None:
        values.setdefault("logprobs", True)
    if quirks.get("counts_logprobs") and values.pop("logprobs", None):
        values["logprobs"] = values.pop("top_logprobs", None) or 1
    for name, value in values.items():
        field, *keys = quirks.get(name, name).split(".")
        for key in reversed(keys):
            value = {key: value}
        fields |= merge_deep(fields, {field: value}) if field in fields else {field: value}
    return fields


def _encode_tools(wire: Wire, options: ChatOptions) -> Json:
    quirks = wire.target.vendor.quirks
    tools = schemas.adapt_tools(wire, options.tools, "openai_chat") if options.tools else ()
    choice: Any = options.tool_choice
    if not tools and "tools" not in (options.extra_body or ()):
        if choice not in (None, "auto", "none"):
            raise wire.refuse(f"tool_choice={choice!r} without tools")
        # Without tools these options have no effect, and OpenAI rejects them.
        return {}
    if choice not in (None, "auto") and not quirks.get("forces_tools", True):
        raise wire.refuse(f"tool_choice={choice!r}; use 'auto'")
    if choice not in (None, "auto", "none", "required"):
        if quirks.get("names_tools", True):
            choice = {"type": "function", "function": {"name": choice}}
        elif tools := [tool for tool in tools if tool.name == choice]:
            choice = "required"
        else:
            raise wire.refuse(f"tool_choice={choice!r}, which matches no tool name")
    definitions = [{"type": "function", "function": tool} for tool in tools] or None
    fields = {"tools": definitions, "tool_choice": choice, "parallel_tool_calls": options.parallel_tool_calls}
    return {name: item for name, item in fields.items() if item is not None}
