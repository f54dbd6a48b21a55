"""The chunks of an answer for which the subscriber has sent no request."""

from collections import defaultdict
from functools import partial

from msgspec import UNSET
from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.response import ChatResponse, Timing
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.context_keys import RUN_ID
from reactive_chat.execution.replay import rebuild_chunks
from reactive_chat.execution.run_reports import CACHE_HIT_LISTENERS
from reactive_chat.flux.context import SubscriptionContext
from reactive_chat.flux.sink import BufferedSink

_NO_USAGE, _NO_TIME = Usage(0, 0), Timing(0.0, 0.0)


class CacheMarker:
    """Gives chunks `is_cached`, zero usage, and the ids of one subscriber's run."""

    def __init__(self, context: SubscriptionContext) -> None:
        self._run_id = context.get(RUN_ID) or generate_id("run")
        self._request_ids = defaultdict[str | None, str](partial(generate_id, "req"))
        self._listeners = context.get(CACHE_HIT_LISTENERS)

    def mark_chunk(self, chunk: ChatResponse) -> ChatResponse:
        old = chunk.metadata
        is_closing = chunk.is_finishing or chunk.is_terminal
        metadata = replace(
            old,
            usage=_NO_USAGE if old.usage or is_closing else None,
            timing=_NO_TIME if is_closing else None,
            rate_limit=None,
            run_id=self._run_id,
            request_id=self._request_ids[old.request_id],
            _provider_request_id=UNSET,
            _is_cached=True,
        )
        chunk = replace(chunk, metadata=metadata)
        for listener in self._listeners:
            listener(chunk)
        return chunk


def remove_request_data(answer: ChatResponse) -> ChatResponse:
    """Return `answer` without the fields that a replay replaces or rebuilds."""
    metadata = replace(answer.metadata, usage=None, timing=None, rate_limit=None, _provider_request_id=UNSET)
    return replace(answer, metadata=replace(metadata, run_id=None, request_id=None), messages=())


def replay_answer(answer: ChatResponse, sink: BufferedSink[ChatResponse]) -> None:
    """Emit a stored answer, and complete."""

    def emit_chunks() -> None:
        marked = CacheMarker(sink.downstream.context).mark_chunk(answer)
        sink.emit_all(rebuild_chunks([marked]), is_final=True)
        sink.on_completed()

    # An operator that ends early can dispose the run only after `subscribe` has returned.
    # A posted task costs less than a timer, but it would run outside virtual time.
    executor, task = sink.downstream.executor, partial(sink.call_handler, emit_chunks)
    executor.call_later(0, task) if executor.clock else executor.post(task)
