"""Law 4: one rule turns a stream into a value, in a batch row, a tool result and `map_async`."""

import json
import operator

import pytest
import reactivex
from reactivex import operators as ops

from reactive_chat import ChatClient, ChatResponse, ConfigurationError, Flux, ToolCall, ToolError, batch
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel
from tests.contract.composition.harness import call_with_timeout
from tests.contract.composition.tables import OPERATORS, return_item

TEXT = "Red, green. Blue, black."


def create_stream_spec(reply=TEXT, output_type=None):
    request = ChatClient(FakeChatModel(reply)).prompt("Hi")
    return (request.output(output_type) if output_type else request).stream()


def stream_text(reply=TEXT):
    return create_stream_spec(reply).content()


def stream_chunks():
    return FakeChatModel(TEXT).stream("Hi")


def remove_commas(text):
    return text.replace(",", "")


async def convert_to_uppercase(text):
    return text.upper()


# Each entry is a cold stream and its value.
STREAMS = {
    "content": (stream_text(), TEXT),
    "content_of_one_delta": (stream_text("Red"), "Red"),
    "content_of_no_delta": (stream_text(""), ""),
    "content_of_repeated_deltas": (stream_text(("a", "aa", "aaa")), "aaaaaa"),
    "extract_text": (stream_chunks().pipe(chat.extract_text()), TEXT),
    "map_method": (stream_text().map(remove_commas), remove_commas(TEXT)),
    "map": (stream_text().pipe(ops.map(lambda text: text + "|")), "Red,| green.| Blue,| black.|"),
    "filter_method": (stream_text().filter(lambda text: "," in text), "Red, Blue,"),
    "filter": (stream_text().pipe(ops.filter(lambda text: "," not in text)), " green. black."),
    "do_action": (stream_text().pipe(ops.do_action(lambda _: None)), TEXT),
    "map_async": (stream_text().pipe(chat.map_async(convert_to_uppercase)), TEXT.upper()),
    "flat_map_method": (Flux.wrap(reactivex.just(TEXT)).flat_map(stream_text), TEXT),
    "flat_map": (reactivex.just(TEXT).pipe(ops.flat_map(stream_text)), TEXT),
    "flat_map_then_map": (
        stream_text("Red").flat_map(lambda _: stream_text()).map(remove_commas),
        remove_commas(TEXT),
    ),
    "sentences": (stream_text().pipe(chat.sentences()), ["Red, green.", "Blue, black."]),
    "sentences_of_chunks": (stream_chunks().pipe(chat.sentences()), ["Red, green.", "Blue, black."]),
    "one_sentence": (stream_text("Red, green.").pipe(chat.sentences()), ["Red, green."]),
    "no_sentence": (stream_text("").pipe(chat.sentences()), []),
    "items": (create_stream_spec("[1, 2, 3]", list[int]).items(), [1, 2, 3]),
    "string_items": (create_stream_spec('["a", "b"]', list[str]).items(), ["a", "b"]),
    "one_item": (create_stream_spec('["a"]', list[str]).items(), ["a"]),
    "no_item": (create_stream_spec("[]", list[int]).items(), []),
    "entity": (create_stream_spec("[1, 2, 3]", list[int]).entity(), [1, 2, 3]),
    "partials": (create_stream_spec("[1, 2, 3]", list[int]).partials(), [1, 2, 3]),
    "scan_method": (stream_text().scan(operator.add, ""), TEXT),
    "scan": (stream_text().pipe(ops.scan(lambda _, text: text.strip(), "")), "black."),
    "text_mapped_to_numbers": (stream_text().map(len), len(" black.")),
    "numbers": (reactivex.of(1, 2, 3), 3),
    "one_string": (reactivex.just("a"), "a"),
    "reduce": (stream_chunks().map(lambda chunk: chunk.text).reduce(operator.add, ""), TEXT),
    "to_list": (stream_text("a b").to_list(), ["a", " b"]),
    "last": (stream_text().last(), " black."),
    "last_of_unknown_kind": (reactivex.of("a", "b").pipe(ops.last()), "b"),
}
CHUNK_STREAMS = {
    "model": stream_chunks(),
    "client": create_stream_spec().chat_response(),
    "skip_empty": stream_chunks().pipe(chat.skip_empty()),
    "aggregate": stream_chunks().pipe(chat.aggregate()),
    "flat_map": Flux.wrap(reactivex.just("Hi")).flat_map(lambda _: stream_chunks()),
}
AMBIGUOUS_STREAMS = {
    "of": reactivex.of("a", "b"),
    "wrapped_of": Flux.wrap(reactivex.of("a", "b")).map(str.upper),
    "prefixes": reactivex.of("a", "ab", "abc"),
    "chunks_mapped_to_text": stream_chunks().map(lambda chunk: chunk.text),
    "map_async": Flux.wrap(reactivex.of("a", "b")).pipe(chat.map_async(return_item)),
}


def reduce_in_batch(stream):
    (row,) = batch(["item"], lambda _: stream, progress=False)
    if row.error:
        raise row.error
    return row.value


def reduce_in_map_async(stream):
    (value,) = Flux.wrap(reactivex.just("item")).pipe(chat.map_async(lambda _: stream))
    return value


def get_tool_result(function):
    model = FakeChatModel(ToolCall("1", "function", "get_value", "{}"), "Done")
    (result,) = ChatClient(model, tools=[function]).prompt("Hi").call().chat_response().tool_results
    if result.is_error:
        raise ToolError(result.detail)
    return result.text


def reduce_in_tool(stream):
    def get_value():
        return stream

    return get_tool_result(get_value)


def reduce_in_async_tool(stream):
    async def get_value():
        return stream

    return get_tool_result(get_value)


TOOL_REDUCERS = (reduce_in_tool, reduce_in_async_tool)
pytestmark = pytest.mark.parametrize("reducer", [reduce_in_batch, reduce_in_map_async, *TOOL_REDUCERS])


def assert_value(reducer, stream, expected):
    value = call_with_timeout(reducer, stream)
    is_json = reducer in TOOL_REDUCERS and not isinstance(expected, str)
    assert (json.loads(value) if is_json else value) == expected


def assert_aggregated(reducer, stream):
    value = call_with_timeout(reducer, stream)
    if reducer in TOOL_REDUCERS:
        assert value == TEXT
    else:
        assert isinstance(value, ChatResponse)
        assert (value.text, value.metadata.usage.completion_tokens) == (TEXT, 4)
        assert value.result.metadata.finish_reason == "stop"


@pytest.mark.parametrize("name", STREAMS)
def test_kind_of_stream_determines_the_value(reducer, name):
    assert_value(reducer, *STREAMS[name])


@pytest.mark.parametrize("name", CHUNK_STREAMS)
def test_chunks_are_aggregated(reducer, name):
    assert_aggregated(reducer, CHUNK_STREAMS[name])


@pytest.mark.parametrize("name", OPERATORS)
def test_chunks_are_aggregated_after_an_operator(reducer, name, resources):
    assert_aggregated(reducer, OPERATORS[name].apply(stream_chunks(), resources))


@pytest.mark.parametrize("name", OPERATORS)
def test_text_is_joined_after_an_operator(reducer, name, resources):
    stream = OPERATORS[name].apply(stream_text(), resources)
    assert_value(reducer, stream.map(remove_commas), remove_commas(TEXT))


@pytest.mark.parametrize("name", [name for name, entry in OPERATORS.items() if not entry.merges_items])
@pytest.mark.parametrize("source", ["sentences", "no_item", "scan_method"])
def test_operator_preserves_the_kind_of_stream(reducer, source, name, resources):
    stream, expected = STREAMS[source]
    assert_value(reducer, OPERATORS[name].apply(stream, resources), expected)


@pytest.mark.parametrize("name", AMBIGUOUS_STREAMS)
def test_several_strings_of_unknown_kind_are_an_error(reducer, name):
    # A tool's exception becomes an error result, whose `detail` has the message.
    with pytest.raises(ToolError if reducer in TOOL_REDUCERS else ConfigurationError) as caught:
        call_with_timeout(reducer, AMBIGUOUS_STREAMS[name])
    assert [word for word in ("reduce", "to_list", "last") if word not in str(caught.value)] == []
