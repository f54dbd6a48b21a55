"""Encodes request options as DashScope's `parameters`."""

from reactive_chat.domain.options import ChatOptions
from reactive_chat.providers import schemas
from reactive_chat.providers.wire import COMMON_OPTIONS, Json, Wire, map_options

_SAMPLING_OPTIONS = "temperature", "top_p", "top_k", "stop", "n", "seed", "presence_penalty"
_PASSTHROUGH_OPTIONS = *_SAMPLING_OPTIONS, "max_tokens", "logprobs", "top_logprobs", "parallel_tool_calls"
_FIELDS = {name: name for name in _PASSTHROUGH_OPTIONS}
OPTIONS = COMMON_OPTIONS | {*_FIELDS, "reasoning_effort", "reasoning_budget"}
_CUMULATIVE_MODELS = "qwen-mt-plus", "qwen-mt-turbo"
# Higher effort levels send no budget, which selects the model's maximum.
_BUDGET_BY_EFFORT = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24576}


def build_parameters(wire: Wire, options: ChatOptions) -> Json:
    incremental = not wire.target.model.startswith(_CUMULATIVE_MODELS)
    parameters: Json = {"result_format": "message", "incremental_output": incremental}
    parameters |= map_options(options, _FIELDS)
    if options.top_logprobs:
        parameters["logprobs"] = True
    if options.tools:
        tools = schemas.adapt_tools(wire, options.tools, "dashscope")
        parameters["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if options.tool_choice:
        parameters["tool_choice"] = _encode_tool_choice(wire, options)
    if options.output_schema is not None:
        schema = schemas.to_openai_format(options.output_schema)
        if not schema["strict"]:
            raise wire.refuse("an output_schema that is not an object with fixed, typed properties")
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return parameters | _encode_thinking(wire, options)


def _encode_tool_choice(wire: Wire, options: ChatOptions) -> str | Json:
    name, tools = options.tool_choice, options.tools or ()
    if name == "required":
        if len(tools) != 1:
            raise wire.refuse(f"tool_choice='required' with {len(tools)} tools; pass a tool name")
        name = tools[0].name
    elif name in ("auto", "none"):
        return name
    return {"type": "function", "function": {"name": name}}


def _encode_thinking(wire: Wire, options: ChatOptions) -> Json:
    effort, budget = options.reasoning_effort, options.reasoning_budget
    if effort is None and budget is None:
        return {}
    if effort == "none" and budget:
        raise wire.refuse(f"reasoning_budget={budget} combined with reasoning_effort='none'")
    if budget is None:
        budget = _BUDGET_BY_EFFORT.get(effort or "")
    return {"enable_thinking": budget != 0} | ({"thinking_budget": budget} if budget else {})
