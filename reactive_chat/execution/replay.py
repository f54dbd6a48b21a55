"""The stored form of a run, and its replay as a stream."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from reactivex import abc

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.aggregation import aggregate_chunks
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.response import EMPTY_GENERATIONS, ChatResponse, Generation, GenerationMetadata
from reactive_chat.execution.context_keys import RUN_ID
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink


class StoredRun(msgspec.Struct, frozen=True, omit_defaults=True):
    """An aggregated response for each request or, if the subscriber disposed the run early, its chunks."""

    responses: list[ChatResponse] = []
    is_partial: bool = msgspec.field(default=False, name="left_early")


def build_stored_run(chunks: Sequence[ChatResponse], is_partial: bool) -> StoredRun:
    serializable = [chunk.to_serializable() for chunk in chunks]
    return StoredRun(serializable if is_partial else aggregate_requests(serializable), is_partial)


def group_by_request(chunks: Sequence[ChatResponse]) -> list[list[ChatResponse]]:
    return [list(request) for _, request in groupby(chunks, lambda chunk: chunk.metadata.request_id)]


def aggregate_requests(chunks: Sequence[ChatResponse]) -> list[ChatResponse]:
    return list(map(_aggregate_request, group_by_request(chunks)))


def _aggregate_request(chunks: list[ChatResponse]) -> ChatResponse:
    """Of a request that was reset, only the usage and the error remain."""
    if reset := chunks[-1]._reset:
        return replace(chunks[-1], _reset=replace(reset, partial=None))
    events = tuple([event for chunk in chunks for event in chunk.tool_events]) or UNSET
    steering = tuple([message for chunk in chunks for message in chunk.steering_messages]) or UNSET
    return replace(aggregate_chunks(chunks), messages=(), _tool_events=events, _steering=steering)


def replay_run(run: StoredRun, on_exhausted: Callable[[], Exception]) -> Flux[ChatResponse]:
    """If the subscriber reads past the end of a partial `run`, it gets the error from `on_exhausted`."""

    def subscribe(
        observer: abc.ObserverBase[ChatResponse], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        run_id = scheduler.context.get(RUN_ID) or generate_id("run")
        sink = BufferedSink(observer, scheduler)

        def defer(action: Callable[[], None]) -> None:
            sink.on_dispose(scheduler.executor.call_later(0, lambda: None if sink.is_disposed else action()))

        def emit_chunks() -> None:
            chunks = run.responses if run.is_partial else rebuild_chunks(run.responses)
            sink.emit_all([replace(c, metadata=replace(c.metadata, run_id=run_id)) for c in chunks])
            if run.is_partial:
                sink.when_delivered(lambda: defer(lambda: sink.on_error(on_exhausted())))
            else:
                sink.on_completed()

        # An operator that ends early can dispose the run only after `subscribe` has returned.
        defer(emit_chunks)
        return sink

    return Flux(subscribe)


def rebuild_chunks(responses: list[ChatResponse]) -> Iterator[ChatResponse]:
    for response in responses:
        if response.is_reset:
            yield response
            continue
        content_metadata, finishing = replace(response.metadata, usage=None, timing=None), []
        for generation in response.generations:
            output, rest = _split_at_first_call(generation.output)
            if output.content or output.properties:
                metadata = GenerationMetadata(logprobs=generation.metadata.logprobs)
                yield ChatResponse((Generation(output, metadata, generation.index),), content_metadata)
                generation = replace(generation, metadata=replace(generation.metadata, logprobs=()))
            finishing.append(replace(generation, output=rest))
        yield ChatResponse(
            tuple(finishing), response.metadata, () if response.tool_events else response.tool_results
        )
        empty = ChatResponse(EMPTY_GENERATIONS, content_metadata)
        yield from (replace(empty, _tool_events=(event,)) for event in response.tool_events)
        if response.tool_events and response.tool_results:
            yield replace(empty, tool_results=response.tool_results)
        if response.steering_messages:
            yield replace(empty, _steering=response.steering_messages)
    for last in responses[-1:]:
        yield ChatResponse((), last.metadata)


def _split_at_first_call(output: AssistantMessage) -> tuple[AssistantMessage, AssistantMessage]:
    """As in a live stream, the complete tool calls belong in the finishing chunk."""
    if not output.tool_calls:
        return output, AssistantMessage()
    index = output.parts.index(output.tool_calls[0])
    return replace(output, content=output.parts[:index]), AssistantMessage(output.parts[index:])
