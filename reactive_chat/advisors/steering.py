"""Passes a steering message through a request's advisors, so that their guards and masks apply to it."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.advisors.chain import Advisor, Next, build_chain
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.messages import Message
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.steering import SteeringEntry
from reactive_chat.flux import Flux
from reactive_chat.flux.context import ContextKey, SubscriptionContext, ambient_context
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators import aggregate

_ADVISED_ENTRY = ContextKey[SteeringEntry | None]("advised_entry", None, is_inherited=True)


def is_advising(context: SubscriptionContext) -> bool:
    """Whether an advisor of a pending steering message started the subscription of `context`."""
    entry = context.get(_ADVISED_ENTRY)
    return entry is not None and not entry.advised.done()


def advise_entry(
    advisors: Sequence[Advisor],
    send: Next,
    request: ChatRequest,
    parent: SubscriptionScheduler,
    entry: SteeringEntry,
) -> None:
    """Resolve `entry.advised`. The turn's disposal does not cancel this, since memory stores the result."""
    subscription = SingleAssignmentDisposable()

    def resolve(result: Sequence[Message] | Exception) -> None:
        if not subscription.is_disposed:
            subscription.dispose()
            if isinstance(result, Exception):
                entry.advised.set_exception(result)
            else:
                entry.advised.set_result(result)

    def capture(advised: ChatRequest) -> Flux[ChatResponse]:
        if not advised.is_steering:  # An advisor's side request.
            return send(advised)
        result = select_question(advised) or ChatError("An advisor removed a steering message")
        return Flux(lambda *_: resolve(result))

    def on_answer(response: ChatResponse) -> None:
        resolve(ChatError(f"An advisor answered a steering message instead of the model: {response.text!r}"))

    system = [message for message in request.messages if message.role == "system"]
    request = replace(request.with_messages([*system, entry.message]), steering=entry)
    scheduler = SubscriptionScheduler(parent.executor).inherit(parent).with_value(_ADVISED_ENTRY, entry)
    chain = build_chain([_MarkedAdvisor(advisor, entry) for advisor in advisors], capture)
    stream = Flux.defer(lambda: chain(request)).pipe(aggregate())
    subscription.disposable = stream.subscribe(on_answer, resolve, scheduler=scheduler)


class _MarkedAdvisor(msgspec.Struct):
    """Passes `entry` to the streams that a synchronous advisor blocks on. A coroutine inherits it anyway."""

    advisor: Advisor
    entry: SteeringEntry

    def __call__(self, request: ChatRequest, next: Next) -> Any:
        with ambient_context.set(ambient_context.get().put(_ADVISED_ENTRY, self.entry)):
            return self.advisor(request, next)

    def __repr__(self) -> str:
        return repr(self.advisor)


def select_question(request: ChatRequest) -> list[Message]:
    """The user messages that end the prompt. An advisor may have added history or examples before them."""
    messages = (message for message in reversed(request.messages) if message.role != "system")
    return list(takewhile(lambda message: message.role == "user", messages))[::-1]
