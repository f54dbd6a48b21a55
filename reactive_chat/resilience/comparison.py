"""Sends one prompt to several models concurrently."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Unpack

import reactivex
from reactivex import Observable

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux import Flux
from reactive_chat.models.base import ChatModel
from reactive_chat.models.custom import adapt_model


class Labelled(NamedTuple):
    """One item of `compare`.

    Attributes:
        label: The model's label.
        chunk: The model's chunk, which is empty if `error` is set.
        error: The error that ended this model's stream, on its last item.
    """

    label: str
    chunk: ChatResponse
    error: Exception | None = None


def compare(
    models: Mapping[str, ChatModel] | Iterable[ChatModel], prompt: PromptLike, **options: Unpack[Options]
) -> Flux[Labelled]:
    """Send one prompt to several models concurrently, and merge their streams.

    Args:
        models: A mapping from labels to models, or models that are labelled `provider:name`.
        prompt: Text, messages or a `Prompt`.
        **options: Options for every model.

    Returns:
        A cold stream of `Labelled` chunks. One model's failure does not end it.

    Raises:
        ConfigurationError: If `models` is empty, or is not a collection of models.
    """
    request, models_by_label = Prompt.of(prompt, **options), label_models(models)
    if not models_by_label:
        raise ConfigurationError("'models' must contain at least one model")

    def create_stream(label: str, model: ChatModel) -> Observable[Labelled]:
        chunks = reactivex.defer(lambda _: model.stream(request)).map(lambda chunk: Labelled(label, chunk))
        return chunks.catch(lambda error, _: reactivex.just(Labelled(label, ChatResponse(), error)))

    streams = [create_stream(label, model) for label, model in models_by_label.items()]
    return Flux.wrap(reactivex.merge(*streams))


def label_models(models: Mapping[str, ChatModel] | Iterable[ChatModel]) -> dict[str, ChatModel]:
    if isinstance(models, Mapping):
        return {label: adapt_model(model) for label, model in models.items()}
    if isinstance(models, str) or not isinstance(models, Iterable):
        raise ConfigurationError(f"'models' must be a list or dict of models, got {type(models).__name__}")
    models_by_label: dict[str, ChatModel] = {}
    for model in map(adapt_model, models):
        label = f"{model.provider}:{model.name}"
        models_by_label[f"{label} #{len(models_by_label) + 1}" if label in models_by_label else label] = model
    return models_by_label
