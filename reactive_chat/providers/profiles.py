"""What each model accepts, as one table for every provider that serves the model."""

import re
from functools import lru_cache
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from reactive_chat.domain.options import ChatOptions, ReasoningEffort

EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
SAMPLING_OPTIONS = "temperature", "top_p", "top_k"
PENALTY_OPTIONS = "frequency_penalty", "presence_penalty"


class ModelProfile(msgspec.Struct, frozen=True):
    """The request constraints of a model. The defaults describe an unknown model, and constrain nothing.

    Attributes:
        family: The model family, or "" if it is unknown.
        max_output_tokens: The highest `max_tokens` that the model accepts, if it is known.
        clamps_max_tokens: Whether a higher `max_tokens` is lowered to `max_output_tokens`.
        stops_at_context_limit: Whether the prompt plus `max_tokens` may exceed the context window.
        efforts: The accepted effort levels in ascending order, with "none" if reasoning can be disabled.
        reasons_by_default: Whether the model reasons when the request has no reasoning option.
        takes_effort: Whether reasoning is set by a level. Otherwise, a level is converted to a budget.
        takes_budget: Whether reasoning can be set by a token budget.
        takes_effort_with_budget: Whether Claude accepts a level in addition to a budget.
        thinking_off: Claude's `thinking.type` that disables reasoning.
        rejects: The options that the model always rejects.
        rejects_while_reasoning: The options that the model rejects while it reasons.
        min_top_p_while_reasoning: The lowest `top_p` that the model accepts while it reasons.
        temperature_excludes_top_p: Whether the model rejects `top_p` combined with `temperature`.
        forces_tools: Whether `tool_choice` may be "required" or a tool name.
        combines_tools: Whether functions can be combined with server tools, an output schema and media.
        has_cache_breakpoints: Whether the model accepts explicit cache breakpoints.
        is_responses_only: Whether OpenAI serves the model only through the Responses protocol.
        chat_tools_exclude_reasoning: Whether OpenAI's Chat Completions rejects tools while the model reasons.
        always_searches: Whether the model searches the web without a tool definition.
        takes_prefix: Whether the model completes a final assistant message, unless it reasons.
    """

    family: Literal["claude", "gpt", "gemini", "grok", "nova", ""] = ""
    max_output_tokens: int | None = None
    clamps_max_tokens: bool = False
    stops_at_context_limit: bool = False
    efforts: tuple[ReasoningEffort, ...] = EFFORTS
    reasons_by_default: bool = False
    takes_effort: bool = True
    takes_budget: bool = True
    takes_effort_with_budget: bool = True
    thinking_off: str = "disabled"
    rejects: tuple[str, ...] = ()
    rejects_while_reasoning: tuple[str, ...] = ()
    min_top_p_while_reasoning: float = 0
    temperature_excludes_top_p: bool = False
    forces_tools: bool = True
    combines_tools: bool = True
    has_cache_breakpoints: bool = False
    is_responses_only: bool = False
    chat_tools_exclude_reasoning: bool = False
    always_searches: bool = False
    takes_prefix: bool = True

    @property
    def can_reason(self) -> bool:
        """Whether the model has any effort level other than "none"."""
        return self.efforts not in ((), ("none",))

    def is_reasoning(self, options: ChatOptions) -> bool:
        """Return whether the model reasons in a request with `options`."""
        if options.reasoning_effort == "none" or options.reasoning_budget == 0:
            return "none" not in self.efforts
        return bool(options.reasoning_effort or options.reasoning_budget) or self.reasons_by_default

    def accepts_prefix(self, options: ChatOptions) -> bool:
        """Return whether the model completes a final assistant message in a request with `options`."""
        return self.takes_prefix and not self.is_reasoning(options)

    def requires_responses(self, options: ChatOptions) -> bool:
        """Return whether OpenAI accepts a request with `options` only on the Responses protocol."""
        has_conflict = self.chat_tools_exclude_reasoning and options.tools and self.is_reasoning(options)
        return self.is_responses_only or bool(has_conflict)


def _derive(base: ModelProfile, efforts: str = "", **changes: Any) -> ModelProfile:
    return replace(base, efforts=tuple(efforts.split()) or base.efforts, **changes)


# fmt: off
_NOVA = _derive(ModelProfile("nova", has_cache_breakpoints=True), "none low medium high")

_CLAUDE_4 = ModelProfile("claude", 64_000, clamps_max_tokens=True, takes_effort=False,
                         takes_effort_with_budget=False, rejects_while_reasoning=("temperature", "top_k"),
                         min_top_p_while_reasoning=0.95, has_cache_breakpoints=True)
_CLAUDE_3 = _derive(_CLAUDE_4, "none", max_output_tokens=4096, has_cache_breakpoints=False)
_CLAUDE_4_5 = _derive(_CLAUDE_4, temperature_excludes_top_p=True, stops_at_context_limit=True)
_CLAUDE_4_6 = _derive(_CLAUDE_4_5, "none low medium high max", max_output_tokens=128_000, takes_effort=True,
                      takes_effort_with_budget=True, takes_prefix=False)
_CLAUDE_4_7 = _derive(_CLAUDE_4_6, "none low medium high xhigh max", takes_budget=False,
                      rejects=SAMPLING_OPTIONS)
_CLAUDE_5 = _derive(_CLAUDE_4_7, reasons_by_default=True)
_CLAUDE_5_5 = _derive(_CLAUDE_5, forces_tools=False)
_CLAUDE = _derive(_CLAUDE_5_5, "low medium high xhigh max")

_GPT_4 = _derive(ModelProfile("gpt", 16_384), "none")
_GPT_5 = _derive(_GPT_4, "minimal low medium high", max_output_tokens=128_000, reasons_by_default=True,
                 rejects_while_reasoning=("temperature", "top_p", *PENALTY_OPTIONS))
_O_SERIES = _derive(_GPT_5, "low medium high", max_output_tokens=100_000)
_GPT_5_2 = _derive(_GPT_5, "none low medium high xhigh", reasons_by_default=False)
_GPT = _derive(_GPT_5, "low medium high xhigh max", has_cache_breakpoints=True,
               chat_tools_exclude_reasoning=True)

_GEMINI_2 = ModelProfile("gemini", 65_535, reasons_by_default=True, takes_effort=False, combines_tools=False)
_GEMINI_3 = _derive(_GEMINI_2, "none minimal low medium high", takes_effort=True, combines_tools=True)
_GEMINI = _derive(_GEMINI_3, "low medium high xhigh", rejects=PENALTY_OPTIONS)

# The first row that matches applies. The last row of a family is its newest, and covers unknown names.
# Patterns match the lowercase name in which "." and "_" are replaced with "-", from the start of a word.
# One that starts with a family and "-" must match only that family.
_PROFILES: tuple[tuple[str, ModelProfile], ...] = (
    (r"distill|gguf", ModelProfile()),  # An open-weight model that is named after its teacher.

    (r"claude-3-7", _derive(_CLAUDE_4, clamps_max_tokens=False)),  # A beta raises its limit.
    (r"claude-3-5-(haiku|sonnet-20241022)",
     _derive(_CLAUDE_3, max_output_tokens=8192, has_cache_breakpoints=True)),
    (r"claude-3-5", _derive(_CLAUDE_3, max_output_tokens=8192)),
    (r"claude-(3|v?[12]|instant)\b", _CLAUDE_3),
    (r"claude-(opus-4-1\b|4-1-opus)",
     _derive(_CLAUDE_4, max_output_tokens=32_000, temperature_excludes_top_p=True)),
    (r"claude-(opus-4\b(?!-[1-9]\b)|4-opus)", _derive(_CLAUDE_4, max_output_tokens=32_000)),
    (r"claude-(opus-4-5\b|4-5-opus)", _derive(_CLAUDE_4_5, takes_effort_with_budget=True)),
    (r"claude-([a-z]+-)?4-5\b", _CLAUDE_4_5),
    (r"claude-([a-z]+-)?4-6\b", _CLAUDE_4_6),
    (r"claude-([a-z]+-)?4-[7-9]\b", _CLAUDE_4_7),
    (r"claude-([a-z]+-)?4\b", _CLAUDE_4),
    (r"claude-(opus|sonnet)-5\b(?!-\d\d?\b)", _CLAUDE_5),
    (r"claude-(fable|mythos)-5\b(?!-\d\d?\b)", _derive(_CLAUDE, forces_tools=True)),
    (r"claude-haiku-5-5\b", _derive(_CLAUDE_5_5, forces_tools=True)),
    (r"claude-sonnet-5-5\b", _derive(_CLAUDE_5_5, thinking_off="between_tools")),
    (r"claude\b", _CLAUDE),

    (r"gpt-(oss|audio|realtime|image)", ModelProfile()),
    (r"gpt-(3|4\b(?!-[15]\b)|4o-2024-05)", _derive(_GPT_4, max_output_tokens=4096)),
    (r"gpt-.*-search-(preview|api)", _derive(_GPT_4, always_searches=True)),
    (r"gpt-4-1\b", _derive(_GPT_4, max_output_tokens=32_768)),
    (r"(chat)?gpt-(4|5-chat)", _GPT_4),
    (r"gpt-.*-chat", _derive(_GPT_5, "medium", max_output_tokens=16_384)),
    (r"(?<!-)o[1-9](-mini)?-(pro|deep-research)", _derive(_O_SERIES, is_responses_only=True)),
    (r"(?<!-)o[1-9](-mini|-preview|-\d{4}|$)", _O_SERIES),
    (r"gpt-5-pro", _derive(_GPT_5, "high", is_responses_only=True)),
    (r"gpt-[\d-]+pro", _derive(_GPT_5, "medium high xhigh", is_responses_only=True)),
    (r"gpt-5-3-codex", _derive(_GPT_5_2, is_responses_only=True)),
    (r"gpt-5(-1)?-codex(?!-max)", _derive(_GPT_5, "low medium high", is_responses_only=True)),
    (r"gpt-.*codex", _derive(_GPT_5, "low medium high xhigh", is_responses_only=True)),
    (r"gpt-(.*-healthcare|daybreak|6-2-cyber)", _derive(_GPT, is_responses_only=True)),
    (r"gpt-5\b(?!-\d\d?\b)", _GPT_5),
    (r"gpt-5-1\b", _derive(_GPT_5_2, "none low medium high")),
    (r"gpt-5-[23]\b", _GPT_5_2),
    (r"gpt-5-4\b", _derive(_GPT_5_2, chat_tools_exclude_reasoning=True)),
    (r"gpt-5-5\b", _derive(_GPT_5_2, reasons_by_default=True)),
    (r"gpt-(5-6|6-sol|6-luna|6-1-terra)\b", _derive(_GPT, "none low medium high xhigh max")),
    (r"gpt-([5-9]|[1-9]\d\b|latest)", _GPT),

    (r"gemini-(1-|2-0)", _derive(_GEMINI_2, "none", max_output_tokens=8192, reasons_by_default=False)),
    (r"gemini-2-5-flash-image", _derive(_GEMINI_2, "none", max_output_tokens=32_768)),
    (r"gemini-2-5-pro", _derive(_GEMINI_2, "minimal low medium high")),
    (r"gemini-2-", _derive(_GEMINI_2, "none minimal low medium high")),
    (r"gemini-nano-banana-[3-9]", _derive(_GEMINI, "minimal medium high", max_output_tokens=32_768)),
    (r"gemini-.*(image|banana)", _derive(_GEMINI, "minimal high", max_output_tokens=32_768)),
    (r"gemini-3-pro", _derive(_GEMINI_3, "low high")),
    (r"gemini-3-1-pro", _derive(_GEMINI_3, "low medium high")),
    (r"gemini-(3-5-flash-lite|3-6)", _derive(_GEMINI_3, rejects=PENALTY_OPTIONS)),
    (r"gemini-3(-[15])?-flash", _GEMINI_3),
    (r"gemini-(3|4-argon|4-carbon)\b", _derive(_GEMINI, "low medium high")),
    (r"gemini-helium", _derive(_GEMINI, "none minimal low medium high xhigh")),
    (r"gemini\b", _GEMINI),

    (r"compound(-mini|-beta.*)?$", ModelProfile(always_searches=True)),
    (r"grok-[4-9]", ModelProfile("grok", 32_000, reasons_by_default=True)),
    (r"amazon-nova-(micro|lite|pro|premier)", _NOVA),
    (r"amazon-nova", _derive(_NOVA, takes_prefix=False)),
)
# fmt: on


@lru_cache(maxsize=256)
def get_profile(model: str) -> ModelProfile:
    """Return the profile of a model.

    Args:
        model: The name on any provider, such as "claude-opus-4-5@20251101", "anthropic/claude-opus-4.5",
            or a Bedrock id or ARN.

    Returns:
        The matching profile, or the default `ModelProfile` if the name identifies no known family.
    """
    name = re.sub(r"[._]", "-", model.lower())
    return next((profile for pattern, profile in _PROFILES if _matches(pattern, name)), ModelProfile())


def _matches(pattern: str, name: str) -> bool:
    family = pattern.partition("-")[0]
    if family.isalpha() and family not in name:  # Compiling every pattern would take 4 ms.
        return False
    return bool(re.search(rf"\b(?:{pattern})", name))
