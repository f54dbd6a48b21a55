"""Responses, for the requests of `openai:`, `azure:` and `xai:` that need it."""

import re

from msgspec.structs import replace

from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.openai_responses.adapter import Responses
from reactive_chat.providers.openai_responses.azure import to_azure_responses
from reactive_chat.providers.wire import Target, WireRequest

_MISSING_RESOURCE = re.compile(r"\b(item|model|deployment)\b", re.IGNORECASE)
_CHAT_ONLY_DEFAULTS = {"stop": (), "n": 1, "seed": None, "frequency_penalty": 0, "presence_penalty": 0}


class RoutedResponses(Responses):
    """Responses, for a prompt whose options were validated for Chat Completions."""

    def __init__(self, target: Target) -> None:
        name = target.vendor.name
        # Provider state has the origin of `openai-responses:`, so neither protocol receives the other's.
        renamed = replace(target, origin=target.origin.replace(name, f"{name}-responses", 1))
        super().__init__(to_azure_responses(target) if name == "azure" else renamed)

    def encode(self, prompt: Prompt, workarounds: frozenset[str]) -> WireRequest:
        for name, default in _CHAT_ONLY_DEFAULTS.items():
            if getattr(prompt.options, name) not in (None, default):
                raise ConfigurationError(
                    f"Option {name!r} is not supported by the Responses API, which model "
                    f"{self.target.model!r} requires for this request. Omit the option, or set "
                    "reasoning_effort='none' if the model accepts tools on Chat Completions without reasoning"
                )
        return super().encode(prompt, workarounds)

    def workaround(self, error: ChatError) -> str | None:
        if error.status in (404, 405, 501) and not _MISSING_RESOURCE.search(error.message):
            return "no_responses"
        return super().workaround(error)
