"""Views of incomplete structured output: the partial value, or a list's complete elements."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from reactive_chat._internal.extras import import_extra
from reactive_chat.client.json_extraction import PreambleSkipper
from reactive_chat.client.json_scanning import WRAPPER_KEY, ArraySplitter, DepthTracker
from reactive_chat.client.output import Output, build_invalid_output_error
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.commentary import CommentaryFilter
from reactive_chat.domain.response import ChatResponse
from reactive_chat.domain.tool_arguments import escape_control_characters
from reactive_chat.flux.flux import Flux, map_scheduler, with_kind
from reactive_chat.flux.kind import StreamKind
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink
from reactive_chat.operators._final_output import FinalOutput

# Each parse starts at offset 0. Above this length, the text must grow by _GROWTH_FACTOR between parses.
_SHORT_TEXT_LENGTH = 2048
_GROWTH_FACTOR = 1.125
_NO_VALUE = object()

type View = PartialsView | ItemsView
"""The state of one subscription. If the output is invalid, `finish` raises `OutputError`, and the other
methods raise ValueError."""


class PartialsView:
    def __init__(self, output: Output[Any]) -> None:
        self._output = output
        self._from_json = import_extra("jiter", "tools").from_json
        self._last_value: Any = _NO_VALUE

    def begin_round(self) -> None:
        """Reset the state, since only the last round's text is the output."""
        self._depth_tracker = DepthTracker()
        self._text = bytearray()
        self._parsed_length = 0

    def feed(self, text: str) -> Iterator[Any]:
        self._text += self._depth_tracker.feed(text)[0].encode()
        size = len(self._text)
        if size > self._parsed_length * (1 if size <= _SHORT_TEXT_LENGTH else _GROWTH_FACTOR):
            self._parsed_length = size
            try:
                value = self._parse_prefix()
            except ValueError:
                return  # More text may make it valid. If not, `finish` raises.
            if self._output.is_wrapped and isinstance(value, dict):
                value = value.get(WRAPPER_KEY, self._last_value)
            yield from self._emit_if_changed(value)

    def finish(self, response: ChatResponse) -> Iterator[Any]:
        yield from self._emit_if_changed(self._output.parse_response(response, self._validate_and_parse))

    def _parse_prefix(self) -> Any:
        parse = partial(self._from_json, partial_mode="trailing-strings")
        try:
            return parse(bytes(self._text))
        except ValueError:
            return parse(escape_control_characters(self._text.decode()).encode())

    def _validate_and_parse(self, text: str) -> Any:
        self._output.validate(text)
        return self._from_json(text.encode())

    def _emit_if_changed(self, value: Any) -> Iterator[Any]:
        if value != self._last_value:
            self._last_value = value
            yield value


class ItemsView:
    """An item cannot be retracted, so with tools or steering `is_deferred` emits all items at the end."""

    def __init__(self, output: Output[Any], is_deferred: bool) -> None:
        self._output, self._is_deferred = output, is_deferred
        self._element, self._is_constrained = output.get_element_output()
        self._emitted: list[str] = []

    def begin_round(self) -> None:
        if self._emitted:
            raise ValueError("the model started another round after items had been delivered")
        self._splitter = ArraySplitter()

    def feed(self, text: str) -> Iterator[Any]:
        for element in () if self._is_deferred else self._splitter.feed(text):
            self._emitted.append(element if element.isprintable() else escape_control_characters(element))
            yield self._element.validate(self._emitted[-1])

    def finish(self, response: ChatResponse) -> Iterator[Any]:
        yield from self._output.parse_response(response, self._parse_remaining_items)

    def _parse_remaining_items(self, text: str) -> Any:
        count, elements = len(self._emitted), msgspec.json.decode(text, type=list[msgspec.Raw])
        if [bytes(element).decode() for element in elements[:count]] != self._emitted:
            raise ValueError("the delivered items were a draft, which the model then replaced")
        is_validated = count == len(elements) and not self._is_constrained
        return () if is_validated else self._output.validate(text)[count:]


def create_view_stream(
    chunks: Flux[ChatResponse], create_view: Callable[[], View], kind: StreamKind
) -> Flux[Any]:
    create_view()  # Raises a configuration error now, not on subscription.

    def subscribe(observer: Any, scheduler: SubscriptionScheduler) -> BufferedSink[Any]:
        sink: BufferedSink[Any] = BufferedSink(observer, scheduler)  # One chunk may hold many items.
        view, aggregator, preamble = create_view(), ResponseAggregator(), PreambleSkipper()
        commentary, final_output = CommentaryFilter(), FinalOutput()
        view.begin_round()

        def read_chunk(chunk: ChatResponse) -> Iterator[Any]:
            nonlocal preamble, commentary
            request_id = aggregator.metadata.request_id
            if chunk.is_reset and (reset_error := final_output.find_error(chunk)):
                raise reset_error
            try:
                aggregator.add(chunk)
                if chunk.is_reset or request_id not in (None, aggregator.metadata.request_id):
                    preamble, commentary = PreambleSkipper(), CommentaryFilter()
                    view.begin_round()
                if (result := chunk.result) and (text := preamble.feed(commentary.feed(result.output))):
                    yield from view.feed(text)
            except ValueError as error:
                raise build_invalid_output_error(aggregator.build(), error) from error

        def emit_values(values: Iterator[Any]) -> None:
            for value in values:
                if kind is StreamKind.ELEMENTS:  # A snapshot is replaced by the next one.
                    final_output.add_request(aggregator.metadata.request_id)
                sink.on_next(value)

        def on_completed() -> None:
            emit_values(view.finish(aggregator.build()))
            sink.on_completed()

        source = map_scheduler(chunks, final_output.register)
        return sink.subscribe_to(source, lambda chunk: emit_values(read_chunk(chunk)), on_completed)

    return with_kind(Flux(subscribe), kind)
