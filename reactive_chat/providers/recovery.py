"""Recovers from a rejection that shows a model to differ from its profile.

Each workaround is a name, or `name=value`. `resolve_profile` applies it to the profile, and `WorkaroundCache`
stores it for later requests.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.errors import BadRequestError, ChatError, ConfigurationError
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.history_workarounds import match_history_workarounds
from reactive_chat.providers.option_adaptation import select_effort
from reactive_chat.providers.profiles import EFFORTS, PENALTY_OPTIONS, ModelProfile, get_profile
from reactive_chat.providers.thinking_binding import DROP_STALE, OMIT_ALL, OMIT_EARLIER
from reactive_chat.providers.wire import Wire

NO_CACHE = "no_cache_breakpoints"
NO_DISPLAY = "no_thinking_display"
NO_DEFAULT_MAX_TOKENS = "no_default_max_tokens"
RENAME_MAX_TOKENS = "rename_max_tokens"
# Its value depends on the size of one prompt, so it is never stored.
CONTEXT_MAX_TOKENS = "context_max_tokens"

_REJECTED = r"(deprecated|unsupported|not (supported|permitted|allowed|enabled))"
_PROFILE_CHANGES: dict[str, dict[str, Any]] = {
    "no_budget": {"takes_budget": False, "takes_effort": True},
    "no_effort": {"takes_effort": False, "takes_effort_with_budget": False, "takes_budget": True},
    "between_tools": {"thinking_off": "between_tools"},
    "no_top_p_with_temperature": {"temperature_excludes_top_p": True},
}


def _build_field_pattern(field: str) -> str:
    """Match an error that rejects `field` itself, but not one that rejects its range or echoes the body."""
    return (
        rf"\b({field})\W* (is |are |Extra inputs are )?{_REJECTED}"
        rf"|(unsupported|unknown|unrecognized) (parameter|value|field|request argument \w+)s?\W+({field})\b"
        rf"|(not|n't) support (the )?(parameters?:? )?\W*({field})\b"
        rf"|argument not supported on this model: ({field})\b"
    )


# Each error pattern, with the workarounds to try in order.
_WORKAROUNDS = {
    "bound to a different conversation": (DROP_STALE, OMIT_EARLIER, OMIT_ALL),
    "block_binding|thinking-binding-controls|invalid beta flag": (OMIT_EARLIER, OMIT_ALL),
    r"invalid \W?signature\W? in \W?thinking": (OMIT_EARLIER, OMIT_ALL),
    r"thinking\.type\.disabled.*between_tools": ("between_tools",),
    _build_field_pattern(r"thinking\.type\.(disabled|between_tools)")
    + "|only works in thinking mode|reasoning is mandatory|thinking_budget to 0": ("no_level=none",),
    _build_field_pattern(r"thinking\.type\.enabled|budget_tokens|thinking budget"): ("no_budget",),
    _build_field_pattern(r"thinking\.type\.adaptive|adaptive thinking|thinking.level|effort parameter")
    + "|tag 'adaptive' found": ("no_effort",),
    _build_field_pattern("display"): (NO_DISPLAY,),
    r"temperature\W+and\W+top_p\W+cannot both": ("no_top_p_with_temperature",),
    _build_field_pattern("temperature") + r"|temperature\W+(may only be set to 1|only [\d.]+ is allowed)": (
        "no_option=temperature",
    ),
    _build_field_pattern("top_?p") + r"|top_p\W+(must be .* when thinking|only [\d.]+ is allowed)": (
        "no_option=top_p",
    ),
    _build_field_pattern("top_?k") + r"|top_k\W+must be unset": ("no_option=top_k",),
    _build_field_pattern(r"(frequency_?|presence_?)?penalty"): (f"no_option={','.join(PENALTY_OPTIONS)}",),
    _build_field_pattern("cache_control|cachePoint|prompt_cache_breakpoint")
    + r"|\[cachePoint\] is not permitted|did not allow prompt caching": (NO_CACHE,),
    # A rejection that names Responses is resolved by changing the protocol instead.
    r"^(?!.*responses).*(un(supported|known) parameter|not support parameter|argument supplied)"
    r"\W+reasoning.?effort": ("no_option=reasoning_effort",),
    r"use \W?max_completion_tokens\W? instead|" + _build_field_pattern("max_completion_tokens"): (
        RENAME_MAX_TOKENS,
    ),
    r"max_?(new_?)?token|max_gen_len|maximum tokens": (NO_DEFAULT_MAX_TOKENS,),
}
_MIN_DEFAULT_MAX_TOKENS = 4096
_CONTEXT_LIMIT = compile_lazily(
    r"exceed context limit: (\d+) \+\s\d+ > (\d+)|input is too long|maximum context length", re.IGNORECASE
)
_OUTPUT_LIMIT = compile_lazily(
    r"max_tokens: \d+ > (\d+)|supports at most (\d+) completion tokens|tokens .* the model limit of (\d+)"
)
_LEVEL_REJECTED = (
    r"(effort|level|value)\W+{0}\W+(is )?(not supported|unsupported)"
    r"|(not support|unsupported)( \w+){{0,2}}\W+(thinking_level_)?{0}\b"
)


def find_shared_workaround(
    wire: Wire, prompt: Prompt, active: frozenset[str], error: ChatError
) -> str | None:
    """Return a protocol-independent workaround for `error` that changes the request, or None.

    Args:
        wire: The protocol that encoded the request.
        prompt: The prompt of the request.
        active: The workarounds that the request already had.
        error: The error with which the provider rejected the request.
    """
    names = [*match_history_workarounds(error.message)]  # llama.cpp reports these with status 500.
    if isinstance(error, BadRequestError):
        names += _match_workarounds(error.message, prompt, resolve_profile(wire.target.model, active))
    for name in names:
        with suppress(ConfigurationError):
            if wire.encode(prompt, active | {name}) != wire.encode(prompt, active):
                return name
    return None


def _match_workarounds(message: str, prompt: Prompt, profile: ModelProfile) -> Iterator[str]:
    if match := _OUTPUT_LIMIT.search(message):
        yield f"max_tokens={''.join(match.groups(''))}"
    is_default_limit_counted = prompt.options.max_tokens is None and not profile.stops_at_context_limit
    if is_default_limit_counted and (match := _CONTEXT_LIMIT.search(message)):
        limit = int(match[2]) - int(match[1]) if match[1] else _MIN_DEFAULT_MAX_TOKENS
        if limit >= _MIN_DEFAULT_MAX_TOKENS:
            yield f"{CONTEXT_MAX_TOKENS}={limit}"
    level = prompt.options.reasoning_effort and select_effort(prompt.options.reasoning_effort, profile)
    if level and re.search(_LEVEL_REJECTED.format(level), message, re.IGNORECASE):
        _, _, listing = message.lower().rpartition("supported values")
        accepted = [name for name in EFFORTS if re.search(rf"\b{name}\b", listing)]
        rejected = [name for name in EFFORTS if name not in accepted]
        yield f"no_level={','.join(rejected) if level in rejected and accepted else level}"
    for pattern, names in _WORKAROUNDS.items():
        if re.search(pattern, message, re.IGNORECASE):
            yield from names


@lru_cache(maxsize=256)
def resolve_profile(model: str, workarounds: frozenset[str]) -> ModelProfile:
    """Return the profile of `model`, corrected by `workarounds`."""
    profile = get_profile(model)
    for name, _, value in sorted(workaround.partition("=") for workaround in workarounds):
        match name:
            case "no_option":
                profile = replace(profile, rejects=(*profile.rejects, *value.split(",")))
            case "no_level":
                efforts = tuple(level for level in profile.efforts if level not in value.split(","))
                profile = replace(profile, efforts=efforts)
            case "max_tokens" | "context_max_tokens":
                limit = min(int(value), profile.max_output_tokens or int(value))
                profile = replace(profile, max_output_tokens=limit, clamps_max_tokens=True)
            case _:
                profile = replace(profile, **_PROFILE_CHANGES.get(name, {}))
    return profile
