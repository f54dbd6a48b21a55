"""The results of `call()` and `stream()`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from reactivex import operators as ops

from reactive_chat.client.output import Output
from reactive_chat.client.partial_output import ItemsView, PartialsView, create_view_stream
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.run_reports import OUTPUT_TYPES
from reactive_chat.flux import Flux
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators import extract_text


class CallResult[T](msgspec.Struct, frozen=True):
    """The result of a completed run."""

    _response: ChatResponse
    _output: Output[T] | None = None

    def chat_response(self) -> ChatResponse:
        """Return the aggregated response."""
        return self._response

    def content(self) -> str:
        """Return the answer's text."""
        return self._response.text

    def entity(self) -> T:
        """Return the answer as the type given to `.output()`. Raises `OutputError` if it is not valid."""
        return _require_output(self._output).parse_entity(self._response)

    def __repr__(self) -> str:
        return f"CallResult({self._response!r})"

    def _repr_markdown_(self) -> str:
        from reactive_chat.notebook._card import render_response_card

        return render_response_card(self._response, is_json=self._output is not None)


class StreamSpec[T](msgspec.Struct, frozen=True):
    """Views of a request. Each is a cold `Flux`, and each subscription is a run of its own."""

    _chunks: Flux[ChatResponse]
    _aggregate: Callable[[], Flux[ChatResponse]]
    _output: Output[T] | None
    _has_rounds: bool

    def chat_response(self) -> Flux[ChatResponse]:
        """Return the stream of chunks."""
        return self._chunks

    def content(self) -> Flux[str]:
        """Return the stream of text deltas."""
        return self._chunks.pipe(extract_text())

    def entity(self) -> Flux[T]:
        """Return a stream of one item, the validated answer. It fails with `OutputError` otherwise."""
        output = _require_output(self._output)

        def declare_type(scheduler: SubscriptionScheduler) -> SubscriptionScheduler:
            if (types := scheduler.context.get(OUTPUT_TYPES)) is not None:
                types[id(output.type)] = output.type
            return scheduler

        return map_scheduler(self._aggregate(), declare_type).pipe(ops.map(output.parse_entity))

    def partials(self) -> Flux[Any]:
        """Return a stream of the answer so far, as JSON data. It completes only if the answer is valid."""
        view = partial(PartialsView, _require_output(self._output))
        return create_view_stream(self._chunks, view, StreamKind.SNAPSHOTS)

    def items[U](self: StreamSpec[list[U]]) -> Flux[U]:
        """Return a stream of a list's elements, each validated and emitted as soon as it is complete."""
        view = partial(ItemsView, _require_output(self._output), self._has_rounds)
        return create_view_stream(self._chunks, view, StreamKind.ELEMENTS)


def _require_output[T](output: Output[T] | None) -> Output[T]:
    if output is None:
        raise ConfigurationError("The request has no output type. Call .output(Type) first")
    return output
