"""Sends a request of `openai:`, `azure:` or `xai:` by Chat Completions, or by Responses if it needs that."""

import re
from functools import cached_property
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.errors import BadRequestError, ChatError
from reactive_chat.domain.options import ChatOptions
from reactive_chat.domain.prompt import Prompt
from reactive_chat.providers.openai_chat.adapter import ChatCompletions
from reactive_chat.providers.profiles import get_profile
from reactive_chat.providers.wire import Environment, Target, Vendor, Wire

_OPENAI_HOST = re.compile(r"(^|\.)(api\.openai|(openai|cognitiveservices|services\.ai)\.azure)\.com$")
_RESPONSES_REQUIRED = compile_lazily(
    r"(use|only (supported|available) (in|on|via|through|with)) (the )?\W?(/?v1/responses|responses\W? api)"
    r"|not supported in the v1/chat/completions|chatCompletion operation does not work"
    r"|^The requested operation is unsupported",
    re.IGNORECASE,
)


class OpenAIRouter(ChatCompletions):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._profile = get_profile(target.model)
        # Another server may lack Responses, or accept what OpenAI rejects. It must first reject a request.
        host = urlsplit(target.base_url).hostname or ""
        self._follows_profile = target.vendor.name == "azure" or bool(_OPENAI_HOST.search(host))

    @cached_property
    def _responses(self) -> Wire:
        from reactive_chat.providers.openai_responses.routed import RoutedResponses

        return RoutedResponses(self.target)

    @classmethod
    def locate(cls, vendor: Vendor, model: str, base_url: str | None, environment: Environment) -> str | None:
        url = super().locate(vendor, model, base_url, environment)
        # On Azure, only the URL of a deployment takes a version.
        if url and vendor.name == "azure" and "/deployments/" in url and "api-version=" not in url:
            version = environment.get("OPENAI_API_VERSION", "").strip()
            url += f"{'&' if '?' in url else '?'}api-version={quote(version)}" if version else ""
        return url

    def select(self, prompt: Prompt, workarounds: frozenset[str]) -> Wire:
        return self._responses if self._requires_responses(prompt.options, workarounds) else self

    def _requires_responses(self, options: ChatOptions, workarounds: frozenset[str]) -> bool:
        """Decide the protocol of a request."""
        if options.web_search and not self._profile.always_searches:
            return True
        if "no_responses" in workarounds:
            return False
        if "use_responses" in workarounds:
            return True
        if options.extra_body and options.extra_body.get("reasoning_effort") == "none":
            options = replace(options, reasoning_effort="none")
        return self._follows_profile and self._profile.requires_responses(options)

    def workaround(self, error: ChatError) -> str | None:
        if isinstance(error, BadRequestError) and _RESPONSES_REQUIRED.search(error.message):
            return "use_responses"
        return super().workaround(error)
