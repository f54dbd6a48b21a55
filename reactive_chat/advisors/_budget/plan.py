"""What a request can be charged: its rates, and the range of its output."""

from decimal import Decimal
from itertools import product

import msgspec

from reactive_chat.advisors._budget.units import to_units
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.prices import EXACT_ARITHMETIC, Price
from reactive_chat.domain.usage import UsageDetail
from reactive_chat.providers.claude import DEFAULT_MAX_TOKENS, MIN_BUDGET
from reactive_chat.providers.profiles import get_profile
from reactive_chat.stores.ledger.records import Rate

MIN_OUTPUT_TOKENS = 16  # The lowest `max_tokens` that the Responses API accepts.
INITIAL_OUTPUT_TOKENS = 4096
_REASONING_MODEL_LIMIT = 32_000
_MAX_TOKENS_EXCLUDES_REASONING = frozenset({"dashscope", "qwen", "siliconflow"})
_HIDES_REASONING = frozenset(
    {"openai", "openai-responses", "azure", "azure-responses", "gemini", "vertex", "xai"}
)


class OutputPlan(msgspec.Struct, frozen=True):
    """The output tokens of each candidate.

    Attributes:
        min_tokens: The request is refused if the balance covers fewer.
        max_tokens: If the balance covers fewer, the request carries that number as its limit.
        initial_tokens: The most to reserve at first. The reservation grows with the output.
        firm_tokens: The most that stays charged if the process dies before the output grows past it.
        default_limit: The limit to send if the balance covers `max_tokens`.
    """

    min_tokens: int
    max_tokens: int
    initial_tokens: int
    firm_tokens: int
    default_limit: int | None


def plan_output(
    attempt: Attempt, default_max_tokens: int | None, *, is_limit_fixed: bool, has_reasoned: bool
) -> OutputPlan:
    """`is_limit_fixed` means that the caller set `max_tokens`, and `has_reasoned` that the model once did."""
    options, profile = attempt.prompt.options, get_profile(attempt.model)
    if is_limit_fixed and (limit := options.max_tokens):
        return OutputPlan(limit, limit, limit, limit, limit)
    has_effort = options.reasoning_effort not in (None, "none")
    reasoning = 0 if attempt.provider in _MAX_TOKENS_EXCLUDES_REASONING else options.reasoning_budget or 0
    is_claude, limit = profile.family == "claude", profile.max_output_tokens or INITIAL_OUTPUT_TOKENS
    if is_claude:
        reasoning, limit = reasoning or has_effort * MIN_BUDGET, min(limit, DEFAULT_MAX_TOKENS)
    # No known family streams its reasoning by default, and GPT models never do.
    is_hidden = profile.reasons_by_default or (profile.family == "gpt" and profile.can_reason)
    if options.reasoning_effort == "none" and not profile.is_reasoning(options):
        is_hidden = False
    elif has_reasoned or ((has_effort or reasoning) and (attempt.provider in _HIDES_REASONING or is_claude)):
        limit, is_hidden = max(limit, _REASONING_MODEL_LIMIT), True
    firm_tokens = reasoning + (default_max_tokens or INITIAL_OUTPUT_TOKENS)
    limit = firm_tokens if default_max_tokens else max(limit, firm_tokens)
    limit = min(limit, options.max_tokens or limit)
    # Hidden reasoning is reported only at the end, so a reservation cannot grow with it.
    initial_tokens = limit if is_hidden else firm_tokens
    min_tokens = min(limit, reasoning + MIN_OUTPUT_TOKENS)
    default_limit = limit if default_max_tokens else options.max_tokens
    return OutputPlan(min_tokens, limit, min(initial_tokens, limit), firm_tokens, default_limit)


def find_output_limit(attempt: Attempt, default_max_tokens: int | None) -> int | None:
    """Return the most output tokens of each candidate if no balance limits them, or None if unknown."""
    options, profile = attempt.prompt.options, get_profile(attempt.model)
    is_reasoning_limited = options.reasoning_budget is not None or options.reasoning_effort == "none"
    if attempt.provider in _MAX_TOKENS_EXCLUDES_REASONING and not is_reasoning_limited:
        return None
    plan = plan_output(attempt, default_max_tokens, is_limit_fixed=True, has_reasoned=False)
    if plan.default_limit or not profile.max_output_tokens or profile.family == "grok":
        return plan.default_limit  # Grok's profile has a limit that it accepts, but none that it enforces.
    sends_default = attempt.provider == "anthropic" and not options.reasoning_budget
    return min(plan.max_tokens, profile.max_output_tokens) if sends_default else profile.max_output_tokens


def build_rates(attempt: Attempt, price: Price | None) -> tuple[Rate, Rate | None]:
    """Return the request's rate in tokens, and its highest rate in money if it has a `price`."""
    options, candidates = attempt.prompt.options, attempt.prompt.options.n or 1
    is_reasoning_extra = attempt.provider in _MAX_TOKENS_EXCLUDES_REASONING
    extra_tokens = (options.reasoning_budget or 0) * candidates if is_reasoning_extra else 0
    tokens = Rate(attempt.prompt_estimate + extra_tokens, candidates)
    if price is None:
        return tokens, None
    prompt, per_token = map(to_units, _compute_ceiling(attempt, price))
    return tokens, Rate(prompt + per_token * extra_tokens, per_token * candidates)


def _compute_ceiling(attempt: Attempt, price: Price) -> tuple[Decimal, Decimal]:
    """Return the cost of the prompt and of one output token, at the highest rates that can apply."""
    options, size = attempt.prompt.options, attempt.prompt_estimate
    body = options.extra_body or {}
    # Claude writes to its cache only on request. Other models may do so implicitly.
    caches = bool(options.cache or body) or get_profile(attempt.model).family != "claude"
    prompt, per_token = price.ceiling(size, caches=caches)
    media = (part for m in attempt.prompt.messages if not isinstance(m.content, str) for part in m.parts)
    modalities = {getattr(part, "mime_type", "").partition("/")[0] for part in media} & {
        "audio",
        "image",
        "video",
    }
    inputs = [(f"input_{modality}_tokens",) for modality in modalities]
    outputs = [f"output_{modality}_tokens" for modality in ("audio", "image") if modality in attempt.model]
    conditions = {key: body[key] for key in ("service_tier", "speed") if isinstance(body.get(key), str)}
    if not (inputs or outputs or body):
        return prompt, per_token
    one_hour = [("cache_write_tokens", "cache_write_1h_tokens")] if "'1h'" in str(body) else []
    for input_units, output_unit in product(
        [(), *inputs, *[("cache_write_tokens",)] * caches, *one_hour], ["output_tokens", *outputs]
    ):
        units = dict.fromkeys(("input_tokens", *input_units), size)
        base = price.compute_detail_cost(UsageDetail(units, conditions)).minimum
        total = price.compute_detail_cost(
            UsageDetail(units | {"output_tokens": 1, output_unit: 1}, conditions)
        )
        prompt, per_token = max(prompt, base), max(per_token, EXACT_ARITHMETIC.subtract(total.minimum, base))
    return prompt, per_token
