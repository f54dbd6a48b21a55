"""Encodes a prompt as a ConverseStream request body."""

from msgspec.structs import replace

from reactive_chat.domain.options import ChatOptions, ToolSpec
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers import schemas
from reactive_chat.providers.bedrock.cache_points import insert_cache_points
from reactive_chat.providers.bedrock.messages import MessageEncoder, get_publisher
from reactive_chat.providers.claude import DEFAULT_MAX_TOKENS, encode_reasoning, encode_tool_choice
from reactive_chat.providers.option_adaptation import adapt_options
from reactive_chat.providers.profiles import SAMPLING_OPTIONS, ModelProfile
from reactive_chat.providers.recovery import NO_CACHE, NO_DEFAULT_MAX_TOKENS, resolve_profile
from reactive_chat.providers.thinking_binding import BINDING_BETA, add_block_binding, omit_thinking
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options, to_json_text

_FIELDS = {"max_tokens": "maxTokens", "temperature": "temperature", "top_p": "topP", "stop": "stopSequences"}
OPTIONS = COMMON_OPTIONS | {*_FIELDS, "top_k", "reasoning_effort", "reasoning_budget"}
_MODEL_FIELDS = "additionalModelRequestFields"


def build_body(wire: Wire, prompt: Prompt, workarounds: frozenset[str]) -> Json:
    publisher, profile = get_publisher(wire.target.model), resolve_profile(wire.target.model, workarounds)
    if profile.family == "gpt":
        profile = replace(profile, rejects=(*profile.rejects, *SAMPLING_OPTIONS))
    elif profile.family == "claude":
        publisher = "anthropic"
    options = adapt_options(wire, prompt.options, profile)
    # Converse has no tool choice "none", and accepts tool blocks only if the request defines tools.
    tools_as_text = options.tool_choice == "none" and publisher != "anthropic"
    body: Json = MessageEncoder(wire, tools_as_text=tools_as_text).encode(prompt)
    if inference := map_options(options, _FIELDS):
        body["inferenceConfig"] = inference
    if not tools_as_text and (config := _encode_tool_config(wire, options, body["messages"])):
        body["toolConfig"] = config
    if options.output_schema:
        # Bedrock supports the same JSON Schema subset for every model.
        if (schema := schemas.to_claude_schema(options.output_schema)) is None:
            raise wire.refuse("an output_schema with a free-form object, a tuple or an untyped value")
        structure = {"jsonSchema": {"name": "output", "schema": to_json_text(schema)}}
        body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    if publisher == "anthropic":
        fields = _encode_claude_fields(wire, options, profile, workarounds, body)
    else:
        fields = _encode_model_fields(wire, options, publisher)
        # This ARN may name Claude, which stops at 4,096 tokens unless the request has a limit.
        if (
            ":application-inference-profile/" in wire.target.model
            and NO_DEFAULT_MAX_TOKENS not in workarounds
        ):
            limit = min(DEFAULT_MAX_TOKENS, profile.max_output_tokens or DEFAULT_MAX_TOKENS)
            body.setdefault("inferenceConfig", {}).setdefault("maxTokens", limit)
    extra_fields = (options.extra_body or {}).get(_MODEL_FIELDS) or {}
    omit_thinking(body["messages"], extra_fields, workarounds)
    if add_block_binding(fields, extra_fields, workarounds):
        fields["anthropic_beta"] = [BINDING_BETA]
    # GPT models cache automatically on Bedrock. An opaque ARN may name any model.
    has_cache_points = (profile.has_cache_breakpoints and profile.family != "gpt") or not publisher
    if options.cache and has_cache_points and NO_CACHE not in workarounds:
        insert_cache_points(body, is_claude=publisher == "anthropic")
    if fields:
        body[_MODEL_FIELDS] = fields
    return body


def _create_stub_tools(messages: list[Json]) -> list[ToolSpec]:
    names = {block["toolUse"]["name"] for turn in messages for block in turn["content"] if "toolUse" in block}
    return [ToolSpec(name, "No longer available. Do not call it.") for name in sorted(names)]


def _encode_tool_config(wire: Wire, options: ChatOptions, messages: list[Json]) -> Json:
    config: Json = {}
    has_tools = options.tools or "toolConfig" in (options.extra_body or ())
    if (choice := options.tool_choice) not in (None, "auto", "none"):
        if not has_tools:
            raise wire.refuse(f"tool_choice={choice!r} without tools")
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    specs = (
        schemas.adapt_tools(wire, options.tools or (), "bedrock")
        if has_tools
        else _create_stub_tools(messages)
    )
    if tools := [_encode_tool(tool) for tool in specs]:
        config["tools"] = tools
    return config


def _encode_tool(tool: ToolSpec) -> Json:
    spec = {"name": tool.name, "inputSchema": {"json": tool.parameters}}
    return {"toolSpec": spec | {"description": tool.description} if tool.description else spec}


def _encode_claude_fields(
    wire: Wire, options: ChatOptions, profile: ModelProfile, workarounds: frozenset[str], body: Json
) -> Json:
    """Return the fields that Converse passes to Claude, and set those that it has its own names for."""
    fields = encode_reasoning(wire, options, profile, workarounds)
    if options.top_k is not None:
        fields["top_k"] = options.top_k
    body.setdefault("inferenceConfig", {})["maxTokens"] = fields.pop("max_tokens")
    if "output_config" in fields:
        body.setdefault("outputConfig", {}).update(fields.pop("output_config"))
    has_tools = "toolConfig" in body or "toolConfig" in (options.extra_body or ())
    if has_tools and (options.tool_choice == "none" or options.parallel_tool_calls is False):
        body.get("toolConfig", {}).pop("toolChoice", None)
        fields["tool_choice"] = encode_tool_choice(options)
    return fields


def _encode_model_fields(wire: Wire, options: ChatOptions, publisher: str) -> Json:
    if options.reasoning_budget is not None:
        raise _build_option_error(wire, "reasoning_budget")
    if options.parallel_tool_calls is False and options.tools and options.tool_choice != "none":
        raise _build_option_error(wire, "parallel_tool_calls=False")
    fields = _encode_effort(wire, publisher, options.reasoning_effort) if options.reasoning_effort else {}
    if options.top_k is not None:
        if publisher not in ("mistral", "amazon"):
            raise _build_option_error(wire, "top_k")
        nova_fields = {"inferenceConfig": {"topK": options.top_k}}
        fields |= nova_fields if publisher == "amazon" else {"top_k": options.top_k}
    return fields


def _encode_effort(wire: Wire, publisher: str, effort: str) -> Json:
    if publisher == "amazon":
        enabled = {"type": "enabled", "maxReasoningEffort": effort}
        return {"reasoningConfig": {"type": "disabled"} if effort == "none" else enabled}
    if publisher == "openai":
        is_open_weight = "gpt-oss" in wire.target.model
        return {"reasoning_effort": effort} if is_open_weight else {"reasoning": {"effort": effort}}
    raise _build_option_error(wire, "reasoning_effort")


def _build_option_error(wire: Wire, option: str) -> Exception:
    hint = "If the model has an equivalent field, set it in extra_body={'additionalModelRequestFields': ...}"
    return wire.refuse(f"{option} for model {wire.target.model!r}. {hint}")
