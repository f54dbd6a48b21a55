"""Encodes a prompt as a generateContent request body."""

from msgspec.structs import replace

from reactive_chat.domain.options import ChatOptions
from reactive_chat.providers import schemas
from reactive_chat.providers.option_adaptation import adapt_options
from reactive_chat.providers.profiles import PENALTY_OPTIONS, ModelProfile
from reactive_chat.providers.recovery import resolve_profile
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options

_GENERATION_FIELDS = {
    "temperature": "temperature",
    "max_tokens": "maxOutputTokens",
    "top_p": "topP",
    "top_k": "topK",
    "stop": "stopSequences",
    "n": "candidateCount",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "logprobs": "responseLogprobs",
    "top_logprobs": "logprobs",
}
OPTIONS = COMMON_OPTIONS | {*_GENERATION_FIELDS, "reasoning_effort", "reasoning_budget"}
_TOOL_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
# The mapping that Google's OpenAI-compatible endpoint uses.
_BUDGET_BY_EFFORT = {"none": 0, "minimal": 1024, "low": 1024, "medium": 8192, "high": 24576}


def build_config(wire: Wire, options: ChatOptions, workarounds: frozenset[str], *, is_vertex: bool) -> Json:
    profile = resolve_profile(wire.target.model, workarounds)
    if options.reasoning_effort and options.reasoning_budget is not None:
        effort, budget = options.reasoning_effort, options.reasoning_budget
        raise wire.refuse(f"reasoning_effort={effort!r} combined with reasoning_budget={budget}")
    if profile.family == "gemini" and profile.reasons_by_default and not is_vertex:
        profile = replace(profile, rejects=(*profile.rejects, *PENALTY_OPTIONS))
    options = adapt_options(wire, options, profile)
    config = map_options(options, _GENERATION_FIELDS)
    if options.top_logprobs:
        config["responseLogprobs"] = True
    if options.reasoning_effort or options.reasoning_budget is not None:
        config["thinkingConfig"] = _encode_thinking(options, profile)
    if options.output_schema is not None:
        config["responseMimeType"] = "application/json"
        config["responseJsonSchema"] = schemas.to_gemini_schema(options.output_schema)
    fields = ({"generationConfig": config} if config else {}) | _encode_tools(wire, options)
    # The Gemini API requires this field to combine functions with server tools. Vertex AI rejects it.
    if options.tools and profile.combines_tools and not is_vertex and _has_server_tools(options):
        fields.setdefault("toolConfig", {})["includeServerSideToolInvocations"] = True
    return fields


def _encode_thinking(options: ChatOptions, profile: ModelProfile) -> Json:
    effort, budget = options.reasoning_effort, options.reasoning_budget
    if effort:
        if profile.takes_effort and effort != "none":
            return {"thinkingLevel": "HIGH" if effort == "max" else effort.upper(), "includeThoughts": True}
        budget = _BUDGET_BY_EFFORT.get(effort, _BUDGET_BY_EFFORT["high"])
    return {"thinkingBudget": budget} | ({"includeThoughts": True} if budget else {})


def _has_server_tools(options: ChatOptions) -> bool:
    names = {name for tool in (options.extra_body or {}).get("tools") or () for name in tool}
    return bool(names - {"functionDeclarations", "function_declarations"})


def _encode_tools(wire: Wire, options: ChatOptions) -> Json:
    fields: Json = {}
    if options.tools:
        if options.parallel_tool_calls is False:
            raise wire.refuse("parallel_tool_calls=False")
        declarations = [
            {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
            for tool in schemas.adapt_tools(wire, options.tools, "gemini")
        ]
        fields["tools"] = [{"functionDeclarations": declarations}]
    if (choice := options.tool_choice) and (options.tools or choice not in ("auto", "none")):
        named_tool = {"mode": "ANY", "allowedFunctionNames": [choice]}
        config = {"mode": _TOOL_MODES[choice]} if choice in _TOOL_MODES else named_tool
        fields["toolConfig"] = {"functionCallingConfig": config}
    return fields
