"""Runs a request through its advisors, the first outermost."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any

import msgspec
from msgspec.structs import replace
from reactivex import Observable, abc
from reactivex.disposable import CompositeDisposable, Disposable

from reactive_chat._internal.validation import check_type
from reactive_chat.advisors.request import ChatRequest
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import freeze
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.steering import SteeringEntry
from reactive_chat.flux.context import ContextKey
from reactive_chat.flux.flux import Flux, subscribe_directly
from reactive_chat.flux.operators.base import Operator, create_item_operator
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver

type Next = Callable[[ChatRequest], Flux[ChatResponse]]
type Advisor = Callable[[ChatRequest, Next], Observable[ChatResponse] | Awaitable[Observable[ChatResponse]]]


def build_chain(advisors: Sequence[Advisor], send: Next) -> Next:
    """The streams are cold: each subscription calls the advisors again."""
    for advisor in reversed(advisors):
        send = partial(_create_advised_stream, advisor, send)
    return send


def _create_advised_stream(advisor: Advisor, send: Next, request: ChatRequest) -> Flux[ChatResponse]:
    return Flux(partial(_subscribe_advisor, advisor, send, request))


def _subscribe_advisor(
    advisor: Advisor,
    send: Next,
    request: ChatRequest,
    observer: ChunkObserver,
    scheduler: SubscriptionScheduler,
) -> Any:
    is_in_chain = ContextKey("is_in_chain", False)

    def call_next(inner_request: ChatRequest) -> Flux[ChatResponse]:
        check_type("The argument of an advisor's next()", inner_request, ChatRequest, "a ChatRequest")
        stream = awaited_stream = send(inner_request)
        if inner_request.steering and inner_request.user_text != request.user_text:
            awaited_stream = _send_side_request(send, inner_request)

        def subscribe(observer: ChunkObserver, inner: SubscriptionScheduler) -> Any:
            if inner.context.get(is_in_chain):
                return subscribe_directly(stream, observer, inner)
            # An advisor that awaits or iterates the stream subscribes with an empty context.
            return subscribe_directly(awaited_stream, observer, inner.inherit(scheduler))

        return Flux(subscribe)

    result = advisor(request, call_next)
    stream = (
        Flux.wrap(result) if isinstance(result, Observable) else Flux(partial(_await_stream, advisor, result))
    )
    return subscribe_directly(stream, observer, scheduler.with_value(is_in_chain, True))


def _send_side_request(send: Next, request: ChatRequest) -> Flux[ChatResponse]:
    """It is not steered. It may be the advisor's only request, so a message must wait for a steered one."""
    entry, request = request.steering, replace(request, steering=None)
    if not isinstance(entry, SteeringEntry):
        return send(request)

    async def wait_for_turn(request: ChatRequest, next: Next) -> Flux[ChatResponse]:
        await asyncio.shield(asyncio.wrap_future(entry.turn_start))
        return next(request)

    return _create_advised_stream(wait_for_turn, send, request)


def _await_stream(
    advisor: Advisor, result: object, observer: ChunkObserver, scheduler: SubscriptionScheduler
) -> abc.DisposableBase:
    """Subscribe to the stream that an async advisor's `result` resolves to."""

    def subscribe_to_result(stream: object) -> abc.DisposableBase:
        if isinstance(stream, Observable):
            return Flux.wrap(stream).subscribe(observer, scheduler=scheduler)
        problem = f"The advisor {advisor!r} must return a stream, such as next(request)"
        observer.on_error(ConfigurationError(f"{problem}, got {type(stream).__name__}"))
        return Disposable()

    if not isawaitable(result):
        return subscribe_to_result(result)

    async def await_result() -> object:
        return await result

    resources, on_error = CompositeDisposable(), observer.on_error
    cancel = scheduler.spawn(await_result(), lambda item: resources.add(subscribe_to_result(item)), on_error)
    resources.add(Disposable(cancel))
    return resources


def attach(**data: Any) -> Operator[ChatResponse, ChatResponse]:
    """Pass JSON data to the caller, as `metadata.attached`.

    It is on the aggregated response, and in a stream on each request's first chunk and closing chunks.

    Args:
        **data: JSON data. A dataclass becomes a dict.

    Returns:
        An operator on chunks.

    Raises:
        ConfigurationError: If `data` cannot be encoded as JSON.
    """
    try:
        frozen = freeze(msgspec.json.decode(msgspec.json.encode(data)))
    except (TypeError, UnicodeError) as error:
        raise ConfigurationError(f"attach() takes JSON data and dataclasses: {error}") from None

    def create_handler(emit: Callable[[ChatResponse], None]) -> Callable[[ChatResponse], None]:
        request_id: str | None = ""

        def on_next(chunk: ChatResponse) -> None:
            nonlocal request_id
            if chunk.metadata.request_id != request_id or chunk.is_terminal or chunk.is_finishing:
                request_id = chunk.metadata.request_id
                metadata = replace(chunk.metadata, attached={**chunk.metadata.attached, **frozen})
                chunk = replace(chunk, metadata=metadata)
            emit(chunk)

        return on_next

    return create_item_operator(create_handler)
