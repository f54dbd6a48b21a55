"""Resolves a name such as `openai:gpt-4o-mini` to a model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Unpack

from reactive_chat import models
from reactive_chat.auth.credentials import ApiKey
from reactive_chat.domain.errors import ConfigurationError, build_unknown_name_error
from reactive_chat.domain.options import Options
from reactive_chat.models.base import ChatModel
from reactive_chat.providers.vendors import VENDORS, select_vendor
from reactive_chat.providers.wire import Vendor

if TYPE_CHECKING:
    from reactive_chat.transport.httpx_client import HttpClient

MODEL_VARIABLE = "REACTIVE_CHAT_MODEL"
DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENTRY_POINT_GROUP = "reactive_chat.providers"


def chat_model(
    name: str | None = None,
    *,
    base_url: str | None = None,
    api_key: ApiKey | None = None,
    http_client: HttpClient | None = None,
    retries: int = 2,
    **options: Unpack[Options],
) -> ChatModel:
    """Create a chat model from its name.

    Args:
        name: `provider:model`. The default is the `REACTIVE_CHAT_MODEL` variable, or else a local model.
        base_url: The API's URL. The default is the provider's environment variable or public endpoint.
        api_key: The key, or a sync or async function that returns one for each request. The default comes
            from the provider's environment variable.
        http_client: An httpx or httpx2 `AsyncClient` to replace the built-in pool. The caller closes it.
        retries: The maximum number of retries for each request.
        **options: Defaults for each request. `ChatOptions` describes them.

    Returns:
        The model. It opens no connection before its first request.

    Raises:
        ConfigurationError: The provider is unknown, or an argument or option is invalid.

    Example:
        >>> model = chat_model("openai:gpt-4o-mini", temperature=0)
        >>> print(model.call("Why is the sky blue?").text)
    """
    provider, separator, model = (name or os.environ.get(MODEL_VARIABLE) or "local:").strip().partition(":")
    if provider == "local":
        if base_url or api_key or http_client:
            raise ConfigurationError("base_url, api_key and http_client are not supported by a local model")
        return models.LocalModel(model or DEFAULT_LOCAL_MODEL, retries, options)
    if not separator and provider not in VENDORS:
        raise ConfigurationError(f"name must have the form 'provider:model', such as 'openai:{provider}'")
    vendor = VENDORS.get(provider) or _load_plugin_vendor(provider)
    if not model:
        raise ConfigurationError(f"name has no model part: expected '{provider}:MODEL'")
    return models.HttpModel(
        select_vendor(vendor, model), model, base_url, api_key, http_client, retries, options
    )


def _load_plugin_vendor(provider: str) -> Vendor:
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if provider not in plugins.names:
        raise build_unknown_name_error("provider", provider, [*VENDORS, "local", *plugins.names])
    vendor = plugins[provider].load()
    if not isinstance(vendor, Vendor):
        raise ConfigurationError(f"The entry point for the provider {provider!r} is not a Vendor")
    return vendor
