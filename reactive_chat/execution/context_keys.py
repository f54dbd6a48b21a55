"""The subscription context keys through which a subscriber configures upstream models."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from reactivex import abc

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import Message, ToolMessage
from reactive_chat.domain.meter import Meter
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.steering import STEERING_INBOX
from reactive_chat.flux import Flux
from reactive_chat.flux.context import ContextKey
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._guard_context import UNREGISTERED_GUARDS

if TYPE_CHECKING:
    from reactive_chat.operators._secrets import SecretMasker

type RunCall = Callable[[], Awaitable[ToolMessage]]
type StartRun = Callable[[abc.ObserverBase[ChatResponse], SubscriptionScheduler], abc.DisposableBase]


class TurnIdentity(msgspec.Struct, frozen=True):
    """The id of a conversation's turn, which is the same whenever its request is replayed."""

    id: str
    record_cache: dict[object, dict[str, bytes]] | None
    """None if the id is new. Otherwise memory can keep here what it reads to find the turn."""
    is_replayed: Callable[[], bool]
    """Whether nothing has been sent or executed since the turn began."""
    release: Callable[[], None]
    """Give the id to the next equal request, as after a failure."""


class MemoryPrompt(msgspec.Struct, frozen=True):
    own_messages: Sequence[Message] = ()
    history: Sequence[Message] = ()


class RunInterceptor(Protocol):
    """Records and replays the work upstream of a subscriber, as a batch's checkpoint does."""

    def intercept_run(
        self, identity: object, prompt: Prompt, live: Flux[ChatResponse], is_tool_loop: bool
    ) -> Flux[ChatResponse]:
        """Return the stream to use instead of `live`, which is a run of the model with `identity`."""

    async def intercept_hooks(self, call: ToolCall, proceed: RunCall) -> ToolMessage:
        """Return the result of `call`. `proceed` runs its hooks, and through them `intercept_call`."""

    async def intercept_call(self, call: ToolCall, proceed: RunCall, must_finish: bool) -> ToolMessage:
        """Return the result of `call`. `proceed` runs its tool."""

    def add_masker(self, masker: SecretMasker) -> None:
        """Keep the secrets of `masker` out of all that is recorded."""

    def scope_to_item(self, item: object) -> RunInterceptor:
        """Return the interceptor for a row of a nested batch, whose keys also have `item`."""

    def identify_turn(self, prompt: Prompt, context: Mapping[str, Any]) -> TurnIdentity | None:
        """Return the identity of the turn that a request starts, or None if it is not recorded."""


RUN_ID = ContextKey[str | None]("run_id", None)
"""The id of every request's run, where several requests make up one run."""
METERS = ContextKey[tuple[Meter, ...]]("meters", ())
"""Meters for every request, in addition to those in its options."""
REQUEST_CONTEXT = ContextKey[Mapping[str, Any]]("request_context", EMPTY)
"""The values that the request gives to its advisors and tools."""
MEMORY_PROMPT = ContextKey[MemoryPrompt]("memory_prompt", MemoryPrompt())
"""How memory has built the prompt. A key has the request's own messages, but not the stored history."""
RATE_LIMIT_RETRIES = ContextKey("rate_limit_retries", 0)
"""Retries after a rate limit error, in addition to the model's own."""
OUTRACED_CHECKS = ContextKey[tuple[Callable[[], bool], ...]]("outraced_checks", ())
"""One for each enclosing hedge: whether it cancelled the request because another model answered first."""
HAS_RUN_TOOLS = ContextKey("has_run_tools", False)
"""The request follows a tool round, so a model's default `tool_choice` no longer forces a call."""
HAS_CHANGED_PROMPT = ContextKey("has_changed_prompt", False)
"""Steering or a round hook took part, so a tool loop's first prompt does not determine this request."""
RUN_CACHES = ContextKey[Mapping[object, Callable[..., abc.DisposableBase]]]("run_caches", {})
"""By store, the innermost first. Each takes a model, a prompt, a `StartRun` and the arguments for that."""
ANSWER_CHECK = ContextKey[Callable[[ChatResponse], bool]]("answer_check", lambda _: True)
"""Whether the subscriber can use an aggregated answer. A cache neither stores nor replays any other."""
TOKEN_LIMIT_LISTENERS = ContextKey[tuple[Callable[[], object], ...]]("token_limit_listeners", ())
"""Called when a meter lowers a request's `max_tokens`."""


def ensure_run_id(scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
    """Return a scheduler on which all requests have the same run id."""
    return scheduler if scheduler.context.get(RUN_ID) else scheduler.with_value(RUN_ID, generate_id("run"))


def create_run(
    get_identity: Callable[[], object],
    prompt: Prompt,
    start: StartRun,
    *,
    is_tool_loop: bool = False,
    stream: Callable[[Prompt], Flux[ChatResponse]] | None = None,
    model: object = None,
) -> Flux[ChatResponse]:
    """Return the stream of a run that `start` begins, unless the context's interceptor replaces it.

    A model passes its `stream` method, with which a steered run sends its requests, and itself as
    `model`, for the context's caches.
    """

    def subscribe(
        observer: abc.ObserverBase[ChatResponse], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        if scheduler.context.get(UNREGISTERED_GUARDS):
            from reactive_chat.operators._guard_stop import subscribe_stoppable

            run = create_run(
                get_identity, prompt, start, is_tool_loop=is_tool_loop, stream=stream, model=model
            )
            return subscribe_stoppable(run, observer, scheduler)
        if stream and scheduler.context.get(STEERING_INBOX):
            from reactive_chat.execution.steered_stream import subscribe_steered_model

            return subscribe_steered_model(stream, prompt, observer, scheduler)
        start_run = start
        if model is not None and (caches := scheduler.context.get(RUN_CACHES)):
            scheduler = scheduler.with_value(RUN_CACHES, {})
            for cache in caches.values():
                start_run = partial(cache, model, prompt, start_run)
        if interceptor := scheduler.context.get_interceptor():
            run = interceptor.intercept_run(get_identity(), prompt, Flux(start_run), is_tool_loop)
            return run.subscribe(observer, scheduler=scheduler)  # type: ignore[no-any-return]
        return start_run(observer, scheduler)

    return Flux(subscribe)


def with_request_context(stream: Flux[ChatResponse], context: Mapping[str, Any]) -> Flux[ChatResponse]:
    """Return `stream`, with `context` as part of its runs' keys."""
    return map_scheduler(stream, lambda s: s.with_value(REQUEST_CONTEXT, context)) if context else stream
