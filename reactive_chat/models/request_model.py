"""The base of models that send their own requests: it resolves options, and starts a run."""

from collections.abc import Mapping
from typing import Any, Unpack

from msgspec.structs import replace
from reactivex import abc
from reactivex.disposable import Disposable

from reactive_chat._internal.validation import check_count
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.estimate import estimate_prompt
from reactive_chat.domain.meter import Attempt
from reactive_chat.domain.options import CLIENT_OPTIONS, NO_OPTIONS, ChatOptions, Options, OutputMode
from reactive_chat.domain.prefix import has_prefix
from reactive_chat.domain.prompt import Prompt, PromptLike, replace_options
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import HAS_RUN_TOOLS, create_run
from reactive_chat.execution.dry_run import get_dry_run
from reactive_chat.execution.run import RequestPerformer, RunSubscription, get_schema_usage
from reactive_chat.execution.schema_prompt import move_schema_to_prompt
from reactive_chat.flux import Flux
from reactive_chat.flux.observer import Observer
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel

# Values that equal every provider's default, and so are accepted for unsupported options.
_NO_OP_VALUES = {
    "n": 1,
    "cache": False,
    "logprobs": False,
    "tools": (),
    "stop": (),
    "tool_choice": "auto",
    "web_search": False,
}
UNFORCED_TOOL_CHOICES = None, "auto", "none"
_GRAMMAR_FIELDS = frozenset({"response_format", "format", "grammar", "json_schema", "structured_outputs"})


class RequestModel(ChatModel, RequestPerformer):
    """Subclasses implement `perform`."""

    calls_meters = True

    def __init__(
        self, provider: str, name: str, supported: frozenset[str], retries: int, options: Options
    ) -> None:
        check_count("retries", retries, 0)
        super().__init__(provider, name, retries)
        self.supported = supported | CLIENT_OPTIONS
        self._unsupported = [name for name in ChatOptions.__struct_fields__ if name not in self.supported]
        self.default_options = self._validate_options(NO_OPTIONS.merge(**options))

    def __repr__(self) -> str:
        return f"chat_model({f'{self.provider}:{self.name}'!r})"

    def identity(self) -> object:
        return [super().identity(), self.default_options.on_the_wire()]

    def get_cache_scope(self) -> list[object]:
        return [self.default_options.output_mode]

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        request, defaults = Prompt.of(prompt, **options), self.default_options
        given_options = request.options
        if not request.messages:
            raise ConfigurationError("The prompt has no messages")
        inherited_choice = None if given_options.tool_choice else defaults.tool_choice
        mode = given_options.output_mode
        if mode in (None, "auto"):  # `.output()` sets "auto", which must not override the model's own mode.
            mode = defaults.output_mode or mode
        request = replace_options(request, given_options.over(defaults))
        request = self._apply_output_mode(request, mode) if mode else request
        request = replace_options(request, self._validate_options(request.options))
        if has_prefix(request) and (
            _is_constrained(request.options) or not self.accepts_prefix(request.options)
        ):
            raise ConfigurationError(f"{self!r} cannot complete an assistant prefix with these options")

        def start(observer: Observer[ChatResponse], scheduler: SubscriptionScheduler) -> abc.DisposableBase:
            is_relaxed = inherited_choice not in UNFORCED_TOOL_CHOICES and scheduler.context.get(
                HAS_RUN_TOOLS
            )
            resolved = Prompt.of(request, tool_choice="auto") if is_relaxed else request
            if dry_run := get_dry_run(scheduler.context):
                dry_run(
                    Attempt(resolved, self.provider, self.name, "", "", estimate_prompt(resolved)), scheduler
                )
                return Disposable()
            return RunSubscription(self, resolved, mode == "auto", observer, scheduler)

        return create_run(
            self.identity,
            request,
            start,
            stream=lambda p: self.stream(Prompt(p.messages, given_options)),
            model=self,
        )

    def enforces(self, schema: Mapping[str, Any], *, with_tools: bool) -> bool:
        """Whether the provider can constrain the answer to `schema`, and still allow tool calls."""
        return "output_schema" in self.supported

    def accepts_prefix(self, options: ChatOptions) -> bool:
        """Whether the model completes a final assistant message in a request with `options`."""
        return False

    def _apply_output_mode(self, prompt: Prompt, mode: OutputMode) -> Prompt:
        options = prompt.options
        prompt = replace_options(prompt, replace(options, output_mode=None))
        if options.output_schema is None or mode == "native":
            return prompt
        schema, with_tools = usage = get_schema_usage(options)
        allows_native = mode == "auto" and usage not in self.rejected_schemas
        is_native = allows_native and self.enforces(schema, with_tools=with_tools)
        return prompt if is_native else move_schema_to_prompt(prompt)

    def _validate_options(self, options: ChatOptions) -> ChatOptions:
        for name in self._unsupported:
            if (value := getattr(options, name)) is None:
                continue
            if value != _NO_OP_VALUES.get(name):
                raise ConfigurationError(f"Option {name!r} is not supported by provider {self.provider!r}")
            options = replace(options, **{name: None})
        return options


def _is_constrained(options: ChatOptions) -> bool:
    """Whether the server applies a grammar, which begins at the first generated token."""
    has_schema = options.output_schema is not None or not _GRAMMAR_FIELDS.isdisjoint(options.extra_body or ())
    return has_schema or options.tool_choice not in UNFORCED_TOOL_CHOICES
