"""The one primitive: a model turns a prompt into a cold stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from types import FunctionType
from typing import Any, ClassVar, Unpack

from reactive_chat.domain.options import ChatOptions, Options
from reactive_chat.domain.prompt import PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.flux import Flux
from reactive_chat.operators import aggregate


class ChatModel(ABC):
    """The base of every model. A custom model implements only `stream`.

    Attributes:
        provider: The provider's name, for metadata and prices.
        name: The model's name.
        default_options: The options that apply unless a request overrides them.
        calls_meters: Set it if `stream` passes its prompt to a built-in model, which calls the meters.
            Otherwise the client calls them for this model.
    """

    calls_meters: ClassVar[bool] = False
    provider: str = "custom"
    name: str = ""
    default_options: ChatOptions = ChatOptions()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "stream" in vars(base))
        is_new = owner is cls or not issubclass(owner, ChatModel)
        if is_new and not cls.calls_meters and isinstance(stream := vars(owner)["stream"], FunctionType):
            cls.stream = _skip_in_dry_run(stream)  # type: ignore[method-assign]

    def identity(self) -> object:
        """Identify the model in checkpoint keys.

        Returns:
            JSON data, without secrets, that differs between models whose answers may differ.
        """
        return [type(self).__qualname__, self.provider, self.name]

    def get_cache_scope(self) -> list[object]:
        """List what separates the entries of `cached` in addition to `identity`, such as credentials.

        Returns:
            JSON data, or async functions that return it. Only a digest is stored. The default describes the
            model's attributes, the code of its `stream`, and the scopes of the models that it references.
        """
        from reactive_chat.execution.object_digest import digest_and_collect

        digest, models = digest_and_collect((self, getattr(unwrap(self.stream), "__code__", None)), ChatModel)
        return [digest, *(item for model in models if is_built_in(model) for item in model.get_cache_scope())]

    @abstractmethod
    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        """Create the stream of an answer. Nothing is sent until it is subscribed to.

        Args:
            prompt: Text, messages or a `Prompt`.
            **options: Overrides of the prompt's options and of `default_options`.

        Returns:
            A cold stream of chunks. Each subscription is one run.

        Raises:
            ConfigurationError: If the prompt is empty, or an option is invalid or not supported.
        """

    def call(self, prompt: PromptLike, **options: Unpack[Options]) -> ChatResponse:
        """Send the prompt, and block until the answer is complete.

        Args:
            prompt: Text, messages or a `Prompt`.
            **options: Overrides of the prompt's options and of `default_options`.

        Returns:
            The aggregated response.

        Raises:
            ChatError: If the run fails. Its `partial` holds what had arrived.
        """
        return self._aggregate(prompt, options).run()

    async def acall(self, prompt: PromptLike, **options: Unpack[Options]) -> ChatResponse:
        """Send the prompt, and wait until the answer is complete.

        Args:
            prompt: Text, messages or a `Prompt`.
            **options: Overrides of the prompt's options and of `default_options`.

        Returns:
            The aggregated response.

        Raises:
            ChatError: If the run fails. Its `partial` holds what had arrived.
        """
        return await self._aggregate(prompt, options)

    def _aggregate(self, prompt: PromptLike, options: Options) -> Flux[ChatResponse]:
        options["buffered"] = True
        return aggregate()(self.stream(prompt, **options))


def _skip_in_dry_run(stream: Callable[..., Any]) -> Callable[..., Any]:
    """A custom model sends its own requests, so `estimate()` must not reach its `stream` by any route."""

    @wraps(stream)
    def call_stream(self: ChatModel, *args: Any, **options: Any) -> Any:
        if self.calls_meters or not get_dry_run():
            return stream(self, *args, **options)
        from reactive_chat.models.custom import adapt_model

        return adapt_model(self).stream(*args, **options)

    return call_stream


def is_built_in(model: object) -> bool:
    return type(model).__module__.startswith("reactive_chat.")
