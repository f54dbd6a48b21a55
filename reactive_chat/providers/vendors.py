"""The built-in providers, by name."""

from typing import Any

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.frozen import freeze
from reactive_chat.providers.endpoints import find_dashscope_url, find_foundry_url
from reactive_chat.providers.wire import Json, Vendor


def _make_vendor(name: str, url: str | None, variables: str, unsupported: str = "", **quirks: Any) -> Vendor:
    """Define a Chat Completions vendor. `ChatCompletions` documents the `quirks`.

    `variables` lists the environment variables for both the API key and the base URL. A keyword that names
    a field of `Vendor` sets that field.
    """
    fields = {field: quirks.pop(field) for field in Vendor.__struct_fields__ if field in quirks}
    url_variables = tuple(item for item in variables.split() if item.endswith(("_URL", "_ENDPOINT")))
    # A vendor has these options only through a quirk, except that Responses has web search.
    extensions = (
        ("reasoning_budget",) if fields.get("wire") == _ROUTER else ("reasoning_budget", "web_search")
    )
    return Vendor(
        name,
        url,
        tuple(item for item in variables.split() if item not in url_variables),
        url_variables,
        key_optional=name == "openai-compatible" or (url or "").startswith("http://localhost"),
        unsupported=(*unsupported.split(), *(option for option in extensions if option not in quirks)),
        quirks=freeze(quirks),
        **fields,
    )


_LIMIT_FIELD = "max_completion_tokens"
_LOGPROBS = "logprobs top_logprobs"
_PENALTIES = "frequency_penalty presence_penalty"
_OPENAI_MEDIA = {"pdf": "file", "audio": "input_audio"}
_OPENAI: Json = {"max_tokens": _LIMIT_FIELD, "call_id": ".{1,40}", "alternates": False, **_OPENAI_MEDIA}
_THINKING_TYPE = {"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}
_ENABLE_THINKING = {"enable_thinking": False}, {"enable_thinking": True}
_PREFIX: tuple[Json, Json] = {"prefix": True}, {}
_PARTIAL: tuple[Json, Json] = {"partial": True}, {}
_GLM_UNSUPPORTED = f"top_k n output_schema parallel_tool_calls {_LOGPROBS} {_PENALTIES}"
_GLM: Json = {"thinking": _THINKING_TYPE, "stream_options": False, "forces_tools": False}
_GLM["web_search"] = {"tools": [{"type": "web_search", "web_search": {"search_result": True}}]}

_PACKAGE = "reactive_chat.providers."
_ROUTER = _PACKAGE + "openai_routing:OpenAIRouter"
_OPENAI_HEADERS: Json = {
    "header_variables": freeze(
        {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
    ),
    "custom_headers_variable": "OPENAI_CUSTOM_HEADERS",
}
_AZURE_AUTH: Json = {"key_header": "api-key", "token_variables": ("AZURE_OPENAI_AD_TOKEN",)}
_AZURE_QUIRKS: Json = {"token_header": "authorization", "url_path": "/openai/v1"}
_GOOGLE_AUTH: Json = {"key_optional": True, "credentials": "reactive_chat.auth.google:GoogleCredentials"}
_CLAUDE_ON_VERTEX = compile_lazily("(anthropic/|publishers/anthropic/models/)?claude[^/]*")

# fmt: off
_NATIVE_VENDORS = (
    Vendor("openai-responses", "https://api.openai.com/v1", ("OPENAI_API_KEY",), ("OPENAI_BASE_URL",),
           _PACKAGE + "openai_responses.adapter:Responses", **_OPENAI_HEADERS),
    Vendor("azure-responses", None, ("AZURE_OPENAI_API_KEY",), ("AZURE_OPENAI_ENDPOINT",),
           _PACKAGE + "openai_responses.azure:AzureResponses", quirks=freeze(_AZURE_QUIRKS), **_AZURE_AUTH),
    Vendor("perplexity", "https://api.perplexity.ai", ("PERPLEXITY_API_KEY",), ("PERPLEXITY_BASE_URL",),
           _PACKAGE + "openai_responses.perplexity:PerplexityResponses",
           unsupported=("logprobs", "top_logprobs"), custom_headers_variable="PERPLEXITY_CUSTOM_HEADERS"),
    Vendor("anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), ("ANTHROPIC_BASE_URL",),
           _PACKAGE + "anthropic.adapter:Messages", key_header="x-api-key",
           token_variables=("ANTHROPIC_AUTH_TOKEN",), custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS"),
    Vendor("foundry", None, ("ANTHROPIC_FOUNDRY_API_KEY",), ("ANTHROPIC_FOUNDRY_BASE_URL",),
           _PACKAGE + "anthropic.adapter:Messages", key_header="x-api-key",
           quirks=freeze({"token_header": "authorization"}), find_url=find_foundry_url),
    Vendor("gemini", "https://generativelanguage.googleapis.com", ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
           ("GOOGLE_GEMINI_BASE_URL",), _PACKAGE + "gemini.adapter:Gemini", key_header="x-goog-api-key"),
    Vendor("vertex", None, ("GOOGLE_API_KEY",), ("GOOGLE_VERTEX_BASE_URL",),
           _PACKAGE + "gemini.adapter:Gemini", key_header="x-goog-api-key", **_GOOGLE_AUTH,
           quirks=freeze({"project_variables": ["GOOGLE_CLOUD_PROJECT"],
                          "location_variables": ["GOOGLE_CLOUD_LOCATION"]})),
    Vendor("bedrock", None, ("AWS_BEARER_TOKEN_BEDROCK",),
           ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"), _PACKAGE + "bedrock.adapter:Converse",
           key_optional=True, credentials="reactive_chat.auth.aws:AwsCredentials"),
    Vendor("dashscope", "https://dashscope.aliyuncs.com/api/v1", ("DASHSCOPE_API_KEY",),
           ("DASHSCOPE_HTTP_BASE_URL",), _PACKAGE + "dashscope.adapter:DashScope",
           find_url=find_dashscope_url),
    Vendor("ollama", "http://127.0.0.1:11434", ("OLLAMA_API_KEY",), ("OLLAMA_HOST",),
           _PACKAGE + "ollama.adapter:Ollama", key_optional=True),
)
_VERTEX_CLAUDE = Vendor(
    "vertex", None, (), ("ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_VERTEX_BASE_URL"),
    _PACKAGE + "anthropic.vertex:VertexMessages", **_GOOGLE_AUTH,
    quirks=freeze({"project_variables": ["ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"],
                   "location_variables": ["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"],
                   "requires_project": True}))

CHAT_COMPLETIONS_VENDORS = (
    _make_vendor("openai", "https://api.openai.com/v1", "OPENAI_API_KEY OPENAI_BASE_URL", "top_k",
                 wire=_ROUTER, **_OPENAI_HEADERS, **_OPENAI),
    _make_vendor("azure", None, "AZURE_OPENAI_API_KEY AZURE_OPENAI_ENDPOINT", "top_k",
                 wire=_ROUTER, **_AZURE_AUTH, **_AZURE_QUIRKS, **_OPENAI),

    # Model developers
    _make_vendor("cohere", "https://api.cohere.ai/compatibility/v1", "CO_API_KEY COHERE_API_KEY",
                 f"top_k n parallel_tool_calls {_LOGPROBS}"),
    _make_vendor("deepseek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY DEEPSEEK_BASE_URL",
                 "top_k n seed output_schema parallel_tool_calls", thinking=_THINKING_TYPE,
                 prefix=_PREFIX, prefix_path="/beta"),
    _make_vendor("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY",
                 seed="random_seed", stream_options=False, call_id="[a-zA-Z0-9]{9}",
                 pdf="document_url", audio="bare", prefix=_PREFIX, echoes_prefix=True),
    _make_vendor("moonshot", "https://api.moonshot.ai/v1", "MOONSHOT_API_KEY", "top_k seed",
                 max_tokens=_LIMIT_FIELD, thinking=_THINKING_TYPE, prefix=_PARTIAL),
    _make_vendor("qwen", "https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE_API_KEY",
                 thinking=_ENABLE_THINKING, reasoning_budget="thinking_budget", audio="input_audio_url",
                 web_search={"enable_search": True}, find_url=find_dashscope_url, prefix=_PARTIAL),
    _make_vendor("xai", "https://api.x.ai/v1", "XAI_API_KEY", "top_k", wire=_ROUTER, max_tokens=_LIMIT_FIELD),
    _make_vendor("zai", "https://api.z.ai/api/paas/v4", "ZAI_API_KEY ZAI_BASE_URL", _GLM_UNSUPPORTED, **_GLM),
    _make_vendor("zhipu", "https://open.bigmodel.cn/api/paas/v4",
                 "ZHIPUAI_API_KEY ZAI_API_KEY ZHIPUAI_BASE_URL", _GLM_UNSUPPORTED, **_GLM),

    # Inference providers for open-weight models
    _make_vendor("baseten", "https://inference.baseten.co/v1", "BASETEN_API_KEY"),
    _make_vendor("cerebras", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY CEREBRAS_BASE_URL", "top_k",
                 max_tokens=_LIMIT_FIELD, url_path="/v1"),
    _make_vendor("deepinfra", "https://api.deepinfra.com/v1/openai", "DEEPINFRA_API_KEY DEEPINFRA_TOKEN"),
    _make_vendor("fireworks", "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    _make_vendor("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY GROQ_BASE_URL",
                 f"top_k n {_LOGPROBS} {_PENALTIES}", max_tokens=_LIMIT_FIELD, stream_options=False,
                 url_path="/openai/v1", web_search={"tools": [{"type": "browser_search"}]}),
    _make_vendor("nebius", "https://api.tokenfactory.nebius.com/v1", "NEBIUS_API_KEY"),
    _make_vendor("nvidia", "https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    _make_vendor("sambanova", "https://api.sambanova.ai/v1", "SAMBANOVA_API_KEY SAMBA_NOVA_BASE_URL"),
    _make_vendor("siliconflow", "https://api.siliconflow.cn/v1", "SILICONFLOW_API_KEY",
                 thinking=_ENABLE_THINKING, reasoning_budget="thinking_budget", audio="audio_url"),
    _make_vendor("together", "https://api-inference.together.ai/v1", "TOGETHER_API_KEY TOGETHER_BASE_URL",
                 "parallel_tool_calls", stream_options=False, counts_logprobs=True, url_path="/v1"),

    # Gateways
    _make_vendor("huggingface", "https://router.huggingface.co/v1", "HF_TOKEN", "top_k n"),
    _make_vendor("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "n",
                 reasoning_effort="reasoning.effort", reasoning_budget="reasoning.max_tokens",
                 cache={"cache_control": {"type": "ephemeral"}}, pdf="file_or_url", audio="input_audio",
                 web_search={"tools": [{"type": "openrouter:web_search"}]}),
    _make_vendor("vercel", "https://ai-gateway.vercel.sh/v1", "AI_GATEWAY_API_KEY", "n",
                 reasoning_effort="reasoning.effort", reasoning_budget="reasoning.max_tokens",
                 cache={"providerOptions": {"gateway": {"caching": "auto"}}}, pdf="file"),

    # Self-hosted
    _make_vendor("openai-compatible", None, "OPENAI_COMPATIBLE_API_KEY OPENAI_COMPATIBLE_BASE_URL"),
    # llama.cpp announces keep-alive but closes after a stream, which fails a request that reuses the socket.
    _make_vendor("llamacpp", "http://localhost:8080/v1", "LLAMA_API_KEY", names_tools=False,
                 headers={"connection": "close"},
                 audio="input_audio", prefix=({}, {})),
    _make_vendor("lmstudio", "http://localhost:1234/v1", "LM_API_TOKEN", "n", names_tools=False),
    _make_vendor("vllm", "http://localhost:8000/v1", "VLLM_API_KEY",
                 reasoning_budget="thinking_token_budget", audio="audio_url",
                 prefix=({}, {"continue_final_message": True, "add_generation_prompt": False})),
)
# fmt: on

VENDORS = {vendor.name: vendor for vendor in (*_NATIVE_VENDORS, *CHAT_COMPLETIONS_VENDORS)}


def select_vendor(vendor: Vendor, model: str) -> Vendor:
    """Return the configuration for `model`, since Vertex AI has one for each publisher's protocol."""
    return _VERTEX_CLAUDE if vendor.name == "vertex" and _CLAUDE_ON_VERTEX.fullmatch(model) else vendor
