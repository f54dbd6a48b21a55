"""The base of models that wrap another model."""

from typing import TYPE_CHECKING, Unpack

from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux import Flux
from reactive_chat.models.base import ChatModel, is_built_in
from reactive_chat.models.custom import adapt_model


class DelegatingChatModel(ChatModel):
    """A wrapper that forwards everything that its subclass does not override.

    Args:
        model: The wrapped model, which is kept as the attribute `model`.

    Raises:
        ConfigurationError: If `model` has no `stream` method.
    """

    calls_meters = True

    def __init__(self, model: ChatModel) -> None:
        self.model = model = adapt_model(model)
        self.provider, self.name, self.default_options = model.provider, model.name, model.default_options

    def identity(self) -> object:
        """Return the wrapped model's identity."""
        return self.model.identity()

    def get_cache_scope(self) -> list[object]:
        """Return the wrapped model's scope, and for your own subclass also a digest of its attributes."""
        return self.model.get_cache_scope() if is_built_in(self) else super().get_cache_scope()

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        """Return the wrapped model's stream for `prompt` and `options`."""
        return self.model.stream(prompt, **options)

    if not TYPE_CHECKING:  # Type checkers would accept every misspelled attribute.

        def __getattr__(self, name):
            if name.startswith("_") or name == "model":
                raise AttributeError(name)
            return getattr(self.model, name)
