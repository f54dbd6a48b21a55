"""Displays responses in a cell while they stream: one with `show`, several with `side_by_side`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from msgspec.structs import replace
from reactivex import Observable

from reactive_chat._internal.validation import check_type
from reactive_chat.client import StreamSpec
from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import ChatError, InvalidDataError
from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.meter import Ending
from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import PromptLike
from reactive_chat.domain.response import EMPTY_GENERATIONS, ChatResponse, FinishReason, Generation
from reactive_chat.domain.usage import Usage
from reactive_chat.flux import Flux
from reactive_chat.models.base import ChatModel
from reactive_chat.notebook._card import render_columns, render_response_card
from reactive_chat.notebook._output import CellOutput
from reactive_chat.operators import on_end
from reactive_chat.resilience.comparison import Labelled, compare, label_models


class Answers(dict[str, ChatResponse]):
    """The result of `side_by_side`: a dict from each model's label to its aggregated response.

    Args:
        responses: The aggregated responses, by label.
        errors: The exceptions, by label.

    Attributes:
        errors: The exception of each model that failed, by label. Its response holds the partial output.
    """

    def __init__(self, responses: Mapping[str, ChatResponse], errors: Mapping[str, Exception]) -> None:
        super().__init__(responses)
        self.errors = dict(errors)

    def _repr_markdown_(self) -> str:
        cards = {label: render_response_card(self[label], error=self.errors.get(label)) for label in self}
        return render_columns(cards)


def show(stream: Observable[ChatResponse] | Observable[str] | StreamSpec[Any]) -> ChatResponse:
    """Subscribe to a stream, display its output as it arrives, and return the aggregated response.

    Args:
        stream: The result of `client.prompt(...).stream()`, or an observable of chunks or strings.

    Returns:
        The aggregated response. A `KeyboardInterrupt` cancels the request, and the partial response is
        returned with the finish reason `cancelled`.

    Raises:
        ConfigurationError: `stream` is not a stream.
        InvalidDataError: An item is neither a `ChatResponse` nor a `str`.
        ChatError: The stream failed. Its `partial` holds the output received so far.
    """
    source: Any = stream.chat_response() if hasattr(stream, "chat_response") else stream
    check_type("stream", source, Observable, "an Observable or StreamSpec")
    live = _LiveResponse()
    output = CellOutput(live.render)
    try:
        output.consume_stream(Flux.wrap(source).map(_to_chunk).pipe(on_end(live.record_ending)).map(live.add))
        live.is_live = False
    except KeyboardInterrupt:
        live.cancel()
    except Exception as error:
        live.fail(error)
        if isinstance(error, ChatError) and error.partial is None:
            error.partial = live.build_response()
        output.show_result(live.build_response())
        raise
    return output.show_result(live.build_response())


def side_by_side(
    models: Mapping[str, ChatModel] | Iterable[ChatModel], prompt: PromptLike, **options: Unpack[Options]
) -> Answers:
    """Send a prompt to several models concurrently, and stream each response into its own column.

    Args:
        models: The models, either as an iterable or as a mapping from label to model.
        prompt: The prompt to send to every model.
        **options: Request options for every model.

    Returns:
        The responses by label. A model's failure is stored in `errors` and does not affect the others.
        A `KeyboardInterrupt` cancels the unfinished requests.
    """
    models_by_label = label_models(models)
    source = compare(models_by_label, prompt, **options)
    columns = {label: _LiveResponse() for label in models_by_label}

    def dispatch(item: Labelled) -> None:
        if item.error:
            columns[item.label].fail(item.error)
        else:
            columns[item.label].add(item.chunk)

    output = CellOutput(lambda: render_columns({label: live.render() for label, live in columns.items()}))
    try:
        output.consume_stream(source.map(dispatch))
    except KeyboardInterrupt:
        for live in columns.values():
            live.cancel()
    for live in columns.values():
        live.is_live = False
    responses = {label: live.build_response() for label, live in columns.items()}
    errors = {label: live.error for label, live in columns.items() if live.error}
    return output.show_result(Answers(responses, errors))


def _to_chunk(item: object) -> ChatResponse:
    if isinstance(item, str):
        return ChatResponse((Generation(AssistantMessage(item)),))
    if not isinstance(item, ChatResponse):
        raise InvalidDataError(f"Items of 'stream' must be ChatResponse or str, got {type(item).__name__}")
    return item


class _LiveResponse:
    def __init__(self) -> None:
        self.is_live = True
        self.error: Exception | None = None
        self._aggregator = ResponseAggregator()
        self._final_usage: Usage | None = None
        self._partial_response: ChatResponse | None = None

    def record_ending(self, ending: Ending) -> None:
        """`ending.usage` also covers a request that has not emitted a chunk yet."""
        self._final_usage = ending.usage if ending.usage.total_tokens else None

    def add(self, item: ChatResponse) -> None:
        self._aggregator.add(item)
        self.is_live = bool(item.generations) or not self._aggregator.has_finished

    def fail(self, error: Exception) -> None:
        self.is_live, self.error = False, error
        if isinstance(error, ChatError) and not self._aggregator.build_request().generations:
            self._partial_response = error.partial

    def cancel(self) -> None:
        if not self.is_live:
            return
        self.is_live = False
        request = self._aggregator.build_request()
        usage = estimate_usage(request) if request.metadata.request_id else request.metadata.usage
        generations = list(request.generations or EMPTY_GENERATIONS)
        for index, generation in enumerate(generations):
            if generation.metadata.finish_reason in (None, FinishReason.TOOL_CALLS):
                cancelled = replace(generation.metadata, finish_reason=FinishReason.CANCELLED)
                generations[index] = replace(generation, metadata=cancelled)
        response = self._aggregator.build(ChatResponse(generations, replace(request.metadata, usage=usage)))
        metadata = replace(response.metadata, usage=self._final_usage or response.metadata.usage)
        self._partial_response = replace(response, metadata=metadata)

    def build_response(self) -> ChatResponse:
        return self._partial_response or self._aggregator.build()

    def render(self) -> str:
        return render_response_card(self.build_response(), is_live=self.is_live, error=self.error)
