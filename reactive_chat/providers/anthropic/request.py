"""Encodes a prompt as a request body for Anthropic's Messages protocol."""

from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.anthropic.messages import encode_messages
from reactive_chat.providers.cache_breakpoints import (
    CACHE_CONTROL,
    MAX_PREFIX_BREAKPOINTS,
    copy_last_block,
    find_history_end,
    select_breakpoints,
)
from reactive_chat.providers.claude import encode_reasoning, encode_tool_choice
from reactive_chat.providers.option_adaptation import adapt_options, is_tool_forced
from reactive_chat.providers.recovery import NO_CACHE, resolve_profile
from reactive_chat.providers.thinking_binding import omit_thinking
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, JsonMapping, Wire, map_options

_FIELDS = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"}
OPTIONS = COMMON_OPTIONS | {*_FIELDS, "max_tokens", "reasoning_effort", "reasoning_budget", "citations"}


def build_body(wire: Wire, prompt: Prompt, workarounds: frozenset[str]) -> Json:
    profile = resolve_profile(wire.target.model, workarounds)
    options = adapt_options(wire, prompt.options, profile)
    body: Json = {"model": wire.target.model, **encode_messages(wire, prompt), "stream": True}
    omit_thinking(body["messages"], options.extra_body, workarounds)
    body |= map_options(options, _FIELDS) | encode_reasoning(wire, options, profile, workarounds)
    body |= _encode_tools(wire, options)
    if options.citations:
        if options.output_schema is not None:
            raise wire.refuse("citations=True combined with output_schema")
        body["messages"] = [*map(_enable_citations, body["messages"])]
    if options.cache and NO_CACHE not in workarounds:
        _set_cache_breakpoints(body, options.extra_body or {})
    if options.output_schema is not None:
        if (schema := schemas.to_claude_schema(options.output_schema)) is None:
            raise wire.refuse("an output_schema with a free-form object, a tuple or an untyped value")
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    return body


def _encode_tools(wire: Wire, options: ChatOptions) -> Json:
    fields: Json = {}
    if options.tools:
        fields["tools"] = [
            {"name": tool.name, "input_schema": tool.parameters}
            | ({"description": tool.description} if tool.description else {})
            for tool in schemas.adapt_tools(wire, options.tools, "anthropic")
        ]
    choice = encode_tool_choice(options)
    has_tools = options.tools or "tools" in (options.extra_body or ())
    if choice != {"type": "auto"} and (has_tools or is_tool_forced(options)):
        fields["tool_choice"] = choice
    return fields


def _set_cache_breakpoints(body: Json, extra_body: JsonMapping) -> None:
    # A breakpoint with a longer lifetime may not follow one with a shorter lifetime.
    body["cache_control"] = {**CACHE_CONTROL["cache_control"], **(extra_body.get("cache_control") or {})}
    history_end = copy_last_block(body["messages"], find_history_end(body["messages"]))
    history_end = history_end if history_end and history_end["type"] == "text" else None
    # The caller's breakpoints count toward the limit, and may have any lifetime.
    caller_count = str([extra_body.get("tools"), extra_body.get("system")]).count("'cache_control'")
    last_tool = None if caller_count else body.get("tools", [None])[-1]
    limit = MAX_PREFIX_BREAKPOINTS - caller_count
    for block in select_breakpoints(body.get("system", ()), history_end, last_tool, limit):
        block["cache_control"] = body["cache_control"]


def _enable_citations(item: Json) -> Json:
    """Enable citations on every document in a turn or block: the API requires one setting for all."""
    if item.get("type") == "document":
        return item | {"citations": {"enabled": True}}
    if isinstance(item.get("content"), list):
        return item | {"content": [*map(_enable_citations, item["content"])]}
    return item
