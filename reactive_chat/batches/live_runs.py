"""Observes how a run that is not replayed ends."""

from collections.abc import Callable

from reactivex import abc
from reactivex.disposable import CompositeDisposable, Disposable

from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.execution.replay import StoredRun, build_stored_run
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver


def record_run(
    live: Flux[ChatResponse],
    on_end: Callable[[StoredRun | None], None],
    unfinished: dict[object, Callable[[], None]],
) -> Flux[ChatResponse]:
    """`on_end` gets None after an error or with no chunk. Until then, `unfinished` has a way to call it."""

    def subscribe(observer: ChunkObserver, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
        chunks: list[ChatResponse] = []

        def end_run() -> None:
            if unfinished.pop(end_run, None):
                on_end(build_stored_run(chunks, is_partial=not chunks[-1].is_terminal) if chunks else None)

        def on_next(chunk: ChatResponse) -> None:
            chunks.append(chunk)
            if chunk.is_terminal:
                end_run()
            observer.on_next(chunk)

        def on_error(error: Exception) -> None:
            chunks.clear()
            end_run()
            observer.on_error(error)

        unfinished[end_run] = end_run
        subscription = live.subscribe(on_next, on_error, observer.on_completed, scheduler=scheduler)
        return CompositeDisposable(subscription, Disposable(end_run))

    return Flux(subscribe)


def watch_tool_loop(loop: Flux[ChatResponse], on_unanswered: Callable[[], None]) -> Flux[ChatResponse]:
    """Call `on_unanswered` once if `loop` fails, or is disposed while it waits for a tool or an answer."""

    def subscribe(observer: ChunkObserver, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
        is_answered, failure = False, Disposable(on_unanswered)

        def on_next(chunk: ChatResponse) -> None:
            nonlocal is_answered
            calls_tools = chunk.result and chunk.result.metadata.finish_reason is FinishReason.TOOL_CALLS
            is_answered = not (calls_tools or chunk.tool_results or chunk.tool_events)
            observer.on_next(chunk)

        def on_error(error: Exception) -> None:
            failure.dispose()
            observer.on_error(error)

        subscription = loop.subscribe(on_next, on_error, observer.on_completed, scheduler=scheduler)
        on_dispose = Disposable(lambda: None if is_answered else failure.dispose())
        return CompositeDisposable(subscription, on_dispose)

    return Flux(subscribe)
