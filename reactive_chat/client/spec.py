"""The client, and the builder of its requests."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, overload

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from reactivex import Observable

from reactive_chat._internal.json_text import dump_json
from reactive_chat._internal.validation import check_count, check_type
from reactive_chat.advisors.chain import Advisor, build_chain
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.client.output import Output, get_output
from reactive_chat.client.output_retry import OutputRetryModel
from reactive_chat.client.results import CallResult, StreamSpec
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import EMPTY, FrozenDict
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import Message, SystemMessage, UserMessage
from reactive_chat.domain.options import ChatOptions, Options, RequestOptions, ToolSpec
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import MessageLike, Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import ANSWER_CHECK, METERS, with_request_context
from reactive_chat.execution.dry_run import DRY_RUN
from reactive_chat.execution.inherited_meters import INHERITED_METERS
from reactive_chat.execution.steering import STEERING_INBOX, SteeringInbox
from reactive_chat.execution.turn import create_turn
from reactive_chat.flux.flux import Flux, defer_stream, map_scheduler, subscribe_directly
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.custom import adapt_model
from reactive_chat.operators import aggregate
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._masked_calls import mark_masked_calls
from reactive_chat.tools.approval import DENIAL, Decision
from reactive_chat.tools.base import Tool
from reactive_chat.tools.function import as_tool
from reactive_chat.tools.loop import create_tool_loop
from reactive_chat.tools.toolbox import Toolbox, check_unique_names

if TYPE_CHECKING:
    from typing_extensions import TypeForm

type ToolLike = Tool | ToolSpec | Callable[..., Any]


class ChatClient:
    """A model with defaults. It is immutable, so one client can serve a whole application.

    Args:
        model: The model that answers.
        system: The default system prompt.
        advisors: Advisors for every request, the first outermost.
        tools: Tools for every request.
        **options: Default options for every request.

    Raises:
        ConfigurationError: If `model` has no `stream` method, or an advisor, tool or option is invalid.
    """

    def __init__(
        self,
        model: ChatModel,
        *,
        system: str | None = None,
        advisors: Sequence[Advisor] = (),
        tools: Sequence[ToolLike] = (),
        **options: Unpack[RequestOptions],
    ) -> None:
        adapt_model(model)  # Validates it.
        self.model = model
        self._defaults = RequestSpec[Any](model, system).options(**options).advisors(*advisors).tools(*tools)

    def prompt(self, prompt: PromptLike | None = None) -> RequestSpec[Any]:
        """Start a request with this client's defaults.

        Args:
            prompt: Text, messages or a `Prompt` to start with.

        Returns:
            An immutable request builder.
        """
        return self._defaults if prompt is None else self._defaults.messages(prompt)

    def __repr__(self) -> str:
        return f"ChatClient({self.model!r})"


class RequestSpec[T](msgspec.Struct, frozen=True):
    """An immutable request builder. Each method returns a new one. Text is never a template."""

    _model: ChatModel
    _system: str | None
    _messages: tuple[Message, ...] = ()
    _options: ChatOptions = ChatOptions()
    _advisors: tuple[Advisor, ...] = ()
    _toolbox: Toolbox = Toolbox()
    _context: Mapping[str, Any] = EMPTY
    _output: Output[T] | None = None
    _output_retries: int = 0
    _steering_sources: tuple[Observable[MessageLike | Media], ...] = ()

    def system(self, text: str | None) -> RequestSpec[T]:
        """Return a request with `text` as its system prompt, or with none if `text` is None."""
        return replace(self, _system=text)

    def user(self, *content: str | Media) -> RequestSpec[T]:
        """Return a request with one more user message, whose `content` is text and media."""
        is_text_only = len(content) == 1 and isinstance(content[0], str)
        return self.messages(UserMessage(content[0] if is_text_only else content))  # type: ignore[arg-type]

    def messages(self, *messages: PromptLike) -> RequestSpec[T]:
        """Return a request with `messages` added. Each may be text, a message, a list or a `Prompt`."""
        spec = self
        for prompt in map(Prompt.of, messages):
            added, options = (*spec._messages, *prompt.messages), prompt.options.over(spec._options)
            spec = replace(spec, _messages=added, _options=options)
        return spec

    def options(self, options: ChatOptions | None = None, /, **named: Unpack[Options]) -> RequestSpec[T]:
        """Override options, field by field.

        Args:
            options: Options to apply first.
            **named: Options to apply after those.

        Returns:
            A new request.

        Raises:
            ConfigurationError: If an option is unknown or invalid.
        """
        check_type("options", options, ChatOptions | None, "keyword arguments or a ChatOptions")
        base_options = options.over(self._options) if options else self._options
        return replace(self, _options=base_options.merge(**named))

    def advisors(self, *advisors: Advisor) -> RequestSpec[T]:
        """Return a request with `advisors` added inside the existing ones. Each must be callable."""
        if not all(map(callable, advisors)):
            raise ConfigurationError(f"Each advisor must be a function of (request, next), got {advisors!r}")
        return replace(self, _advisors=(*self._advisors, *advisors))

    def context(self, values: Mapping[str, Any] = EMPTY, /, **named: Any) -> RequestSpec[T]:
        """Return a request with `values` and `named` added, for advisors and tools. They are never sent."""
        return replace(self, _context=FrozenDict({**self._context, **values, **named}))

    def tools(
        self,
        *tools: ToolLike,
        run: bool | None = None,
        parallel: bool | None = None,
        max_rounds: int | None = None,
    ) -> RequestSpec[T]:
        """Add tools, and configure the tool loop.

        Args:
            *tools: Functions or `Tool`s. A `ToolSpec` is only declared, and its calls are left pending.
            run: If False, no tool runs, and the calls are returned as `pending_calls`.
            parallel: If False, the calls of a round run one at a time.
            max_rounds: The maximum number of tool rounds, 20 by default.

        Returns:
            A new request.

        Raises:
            ConfigurationError: If a tool is invalid, or two have the same name.
        """
        declared = [tool for tool in tools if isinstance(tool, ToolSpec)]
        added = [as_tool(tool) for tool in tools if not isinstance(tool, ToolSpec)]
        all_tools = tuple(dict.fromkeys([*self._toolbox.tools, *added]))
        check_unique_names([tool.spec for tool in all_tools])
        settings = {"tools": all_tools, "run": run, "parallel": parallel, "max_rounds": max_rounds}
        toolbox = replace(self._toolbox, **{key: item for key, item in settings.items() if item is not None})
        spec = self.options(tools=[*(self._options.tools or ()), *declared]) if declared else self
        return replace(spec, _toolbox=toolbox)

    @overload
    def output[U](self, kind: type[U], /, *, retries: int = 1) -> RequestSpec[U]: ...
    @overload
    def output[U](self, kind: TypeForm[U], /, *, retries: int = 1) -> RequestSpec[U]: ...
    @overload
    def output(self, kind: object, /, *, retries: int = 1) -> RequestSpec[Any]: ...
    def output(self, kind: object, /, *, retries: int = 1) -> RequestSpec[Any]:
        """Request structured output.

        Args:
            kind: The type of the answer, such as a dataclass, a pydantic model or a list of those.
            retries: How often to ask again after an invalid answer that has not been emitted.

        Returns:
            A new request, whose `entity()` has that type.

        Raises:
            ConfigurationError: If `kind` has no JSON schema, or `retries` is negative.
        """
        check_count("retries", retries, 0)
        output = get_output(kind)
        spec = self.options(output_schema=output.schema, output_mode=self._options.output_mode or "auto")
        return replace(spec, _output=output, _output_retries=retries)

    def approve(
        self, *calls: ToolCall | str, arguments: Mapping[str, Any] | str | None = None
    ) -> RequestSpec[T]:
        """Run pending calls, and then continue. A decision on a call that is no longer pending runs nothing.

        Args:
            *calls: Items of `pending_calls`. An id is enough unless the conversation has reused it.
            arguments: For one call, the arguments to run it with instead, as a mapping or as JSON text.

        Returns:
            A new request.

        Raises:
            ConfigurationError: If `arguments` is not JSON data, or is given without exactly one call.
        """
        if arguments is None:
            return self._add_decisions(calls, None)
        check_type("arguments", arguments, Mapping | str, "a mapping or JSON text")
        if len(calls) != 1:
            raise ConfigurationError(f"approve(arguments=) takes one call, got {len(calls)}")
        try:
            text = arguments if isinstance(arguments, str) else dump_json(dict(arguments))
        except (TypeError, UnicodeError) as error:
            raise ConfigurationError(f"arguments must be JSON data: {error}") from None
        return self._add_decisions(calls, None, text or "{}")

    def deny(self, *calls: ToolCall | str, reason: str = DENIAL) -> RequestSpec[T]:
        """Return a request that answers the pending `calls` with `reason` as an error, and then continues."""
        check_type("reason", reason, str, "a str")
        return self._add_decisions(calls, reason)

    def _add_decisions(
        self, calls: Sequence[ToolCall | str], reason: str | None, arguments: str | UnsetType = UNSET
    ) -> RequestSpec[T]:
        decisions = dict(self._toolbox.decisions)
        for given in calls:
            check_type("A call to decide on", given, ToolCall | str, "a ToolCall or its id")
            call = ToolCall(given) if isinstance(given, str) else given
            decisions[call.id] = Decision(call, reason, arguments)
        return replace(self, _toolbox=replace(self._toolbox, decisions=FrozenDict(decisions)))

    def steer(self, messages: Observable[MessageLike | Media]) -> RequestSpec[T]:
        """Add user messages to the turn while it runs. Generation is interrupted, and a tool finishes first.

        Args:
            messages: Emits text, `Media` or user messages, on any thread. Each run subscribes to it until
                the turn ends. Its error, or an item with another role, fails the run.

        Returns:
            A new request.

        Raises:
            ConfigurationError: If `messages` is not an Observable.
        """
        check_type("messages", messages, Observable, "an Observable of user messages")
        return replace(self, _steering_sources=(*self._steering_sources, messages))

    def stream(self) -> StreamSpec[T]:
        """Return the request's streams. Nothing is sent until one is subscribed to."""
        has_rounds = bool(self._toolbox.tools or self._steering_sources)
        return StreamSpec(self._create_stream(), self._aggregate, self._output, has_rounds)

    def call(self) -> CallResult[T]:
        """Send the request, block, and return the result. Raises `ChatError` if the run fails."""
        return CallResult(self._aggregate().run(), self._output)

    async def acall(self) -> CallResult[T]:
        """Send the request, wait, and return the result. Raises `ChatError` if the run fails."""
        return CallResult(await self._aggregate(), self._output)

    def _aggregate(self) -> Flux[ChatResponse]:
        return self.options(buffered=True)._create_stream().pipe(aggregate())

    def _create_stream(self) -> Flux[ChatResponse]:
        system = (SystemMessage(self._system),) if self._system else ()
        toolbox = self._toolbox.with_paused_message(self._messages)
        request = ChatRequest(Prompt(system + self._messages, self._options), self._context, toolbox)
        return Flux(partial(self._subscribe, request, self._advise(request)))

    def _subscribe(
        self,
        request: ChatRequest,
        unsteered: Flux[ChatResponse],
        observer: ChunkObserver,
        scheduler: SubscriptionScheduler,
    ) -> Any:
        if not self._steering_sources and scheduler.context.get(STEERING_INBOX) is None:
            return subscribe_directly(unsteered, observer, scheduler)
        from reactive_chat.advisors.steering import advise_entry
        from reactive_chat.execution.steered_stream import subscribe_steered

        return subscribe_steered(
            lambda inbox: self._advise(replace(request, steering=inbox)),
            partial(advise_entry, self._advisors, self._send_with_context, request),
            self._steering_sources,
            observer,
            scheduler,
        )

    def _advise(self, request: ChatRequest) -> Flux[ChatResponse]:
        chunks, toolbox = build_chain(self._advisors, self._send_with_context)(request), request.toolbox
        if self._advisors and any(tool.needs_approval or not toolbox.run for tool in toolbox.tools):
            return chunks.map(mark_masked_calls)  # An advisor may mask the arguments of a pending call.
        return chunks

    def _send_with_context(self, request: ChatRequest) -> Flux[ChatResponse]:
        stream, output = self._send(request), self._output
        if output and request.prompt.options.output_schema is not None:
            stream = map_scheduler(
                stream, lambda scheduler: scheduler.with_value(ANSWER_CHECK, output.is_usable)
            )
        return with_request_context(stream, request.context)

    def _send(self, request: ChatRequest) -> Flux[ChatResponse]:
        prompt, toolbox, output = request.prompt, request.toolbox, self._output
        adapted, has_tools = adapt_model(self._model), bool(toolbox.tools or toolbox.decisions)
        inbox = request.steering if isinstance(request.steering, SteeringInbox) else None

        def send_to(model: ChatModel) -> Flux[ChatResponse]:
            model = request.wrap_model(model) if request.wrap_model else model
            if has_tools:
                return create_tool_loop(model, prompt, toolbox, request.context, inbox)
            if inbox:
                return create_turn(model.identity, model.stream, prompt, inbox, toolbox.round_hooks)
            return Flux.wrap(model.stream(prompt))

        if output and self._output_retries and prompt.options.buffered:
            # The model counts its retries, so each subscription needs its own.
            return defer_stream(lambda _: send_to(OutputRetryModel(adapted, output, self._output_retries)))
        if adapted is self._model or output or has_tools or inbox or self._advisors or prompt.options.meters:
            return send_to(adapted)
        # A user's own model is adapted only if the subscriber, such as a batch, has meters, or in a dry run.
        keys = METERS, INHERITED_METERS, DRY_RUN
        return defer_stream(lambda context: send_to(adapted if any(map(context.get, keys)) else self._model))

    def __repr__(self) -> str:
        return f"<request to {self._model!r}: nothing is sent until call(), acall() or a subscription>"
