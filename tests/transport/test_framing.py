"""Server-sent events, in the framing variants that real servers use."""

import gzip
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reactive_chat import MalformedStreamError, TruncatedStreamError, chat_model
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response
from tests.support.recordings import aggregate_or_error, create_chunked_client, split_randomly
from tests.support.server import TRUNCATE, Reply

TEXTS = [" é\u2028", "\u0085😀\x0b\x0c", "data: [DONE]\r\n\r\n "]
BODY = b"".join(encode_response(*TEXTS)[1:])
FRAMINGS = {
    "LF": BODY,
    "CRLF": BODY.replace(b"\n", b"\r\n"),
    "CR": BODY.replace(b"\n", b"\r"),
    "mixed line ends": BODY.replace(b"\n\n", b"\r\n\n"),
    "BOM": b"\xef\xbb\xbf" + BODY,
    "comments": b": hello\n\n" + BODY.replace(b"\n\n", b"\n:data: {}\n\n:\n\n"),
    "id and retry blocks": b"retry: 300\n\n" + BODY.replace(b"\n\n", b"\n\nid: 7\n\nid\n\n"),
    "named events": b"event: message\n" + BODY.replace(b"\n\n", b"\n\nevent: message\nid: 1\n"),
    "unknown fields": BODY.replace(b"\n\n", b"\ncolour: red\n\n"),
    "multi-line data": BODY.replace(b', "', b',\ndata: "'),
    "multi-line data and CRLF": BODY.replace(b', "', b',\ndata: "').replace(b"\n", b"\r\n"),
    "no space": (b"\n" + BODY).replace(b"\ndata: ", b"\ndata:"),
    "more spaces": (b"\n" + BODY).replace(b"\ndata: ", b"\ndata:  ").replace(b"\n\n", b" \n\n"),
    "empty data": BODY.replace(b"\n\n", b"\n\ndata:\n\ndata\n\ndata: \n\n\n\n"),
    "JSON pings": BODY.replace(b"\n\n", b'\n\nevent: ping\ndata: {"type": "ping"}\n\n'),
    "text pings": BODY.replace(b"\n\n", b"\n\nevent: ping\ndata: 2025-01-01 10:00:00\n\n"),
    "no last blank line": BODY[:-1],
    "no last line end": BODY[:-2],
    "no last line end or DONE": BODY.removesuffix(DONE)[:-2],
    "invalid data after DONE": BODY + b"data: {broken\n\n" + encode_event("late"),
}


def read_response(chunks):
    client = create_chunked_client(chunks)
    model = chat_model("openai:m", base_url="http://127.0.0.1/v1", api_key="", http_client=client, retries=0)
    return aggregate_or_error(model.stream("Hi"))


def encode_escaped_event(delta, index=0):
    return b"data: " + json.dumps({"choices": [{"index": index, "delta": delta}]}).encode() + b"\n\n"


@pytest.mark.parametrize("name", FRAMINGS)
def test_every_framing_yields_the_same_response(server, name):
    body = FRAMINGS[name]
    unsplit = create_mock_model(server.reply(Reply(body))).call("Hi")
    for response in unsplit, *(read_response(split_randomly(body, max_size)) for max_size in (1, 2, 7, 100)):
        assert (response.text, response.metadata.usage.total_tokens) == ("".join(TEXTS), 8)


@given(st.lists(st.text(), max_size=5), st.sampled_from([b"\n", b"\r", b"\r\n"]), st.integers(1, 200))
def test_text_is_independent_of_read_boundaries(texts, line_end, max_size):
    body = b"".join(encode_response(*texts)).replace(b"\n", line_end)
    assert read_response(split_randomly(body, max_size)).text == "".join(texts)


def test_large_read_is_decoded_up_to_its_final_event():
    texts = [f"é{index}" for index in range(1000)]
    body = b"".join(encode_response(*texts)) + encode_event("late") * 1000
    assert read_response([body]).text == "".join(texts)


def test_body_that_ends_before_its_finish_reason_is_truncated():
    body = encode_event("é😀") + encode_event(finish="stop")[:-2]
    outcomes = {end: type(read_response([body[:end]])) for end in [0, *range(len("data:"), len(body))]}
    assert {
        end: error_type for end, error_type in outcomes.items() if error_type is not TruncatedStreamError
    } == {}


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        (["a\ud83d", "\ude00b"], "a😀b"),
        (["\ud83d", "", "\ude00\ud83d", "\ude01"], "😀😁"),
        (["\\ud83d\ud83d", "\ude00"], "\\ud83d😀"),
        (["a\ud83db", "\ude00c"], "a\ufffdb\ufffdc"),
    ],
    ids=["pair", "two pairs", "after a backslash", "unpaired"],
)
def test_surrogate_pair_split_across_events_is_joined(chunks, text):
    assert read_response([*(encode_escaped_event({"content": chunk}) for chunk in chunks), DONE]).text == text


def test_split_surrogate_pairs_are_joined_per_candidate():
    surrogates = [("\ud83d", 0), ("\ud83c", 1), ("\ude00", 0), ("\udf89", 1)]
    response = read_response(
        [*(encode_escaped_event({"content": surrogate}, index) for surrogate, index in surrogates), DONE]
    )
    assert [generation.output.text for generation in response.generations] == ["😀", "🎉"]


def test_surrogate_pair_split_in_tool_arguments_is_joined():
    first = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"x": "\ud83d'}}
    second = {"index": 0, "function": {"arguments": '\ude00"}'}}
    response = read_response(
        [encode_escaped_event({"tool_calls": [first]}), encode_escaped_event({"tool_calls": [second]}), DONE]
    )
    assert json.loads(response.result.output.tool_calls[0].arguments) == {"x": "😀"}


def test_gzip_stream_is_decompressed(server):
    server.reply(Reply(split_randomly(gzip.compress(BODY), 30), headers={"content-encoding": "gzip"}))
    assert create_mock_model(server).call("Hi").text == "".join(TEXTS)


def test_disconnect_after_the_final_event_is_not_an_error(server):
    assert create_mock_model(server.reply(Reply(BODY, TRUNCATE)), retries=0).call("Hi").text == "".join(TEXTS)


def test_large_event_below_the_size_limit_is_accepted(server):
    assert (
        create_mock_model(server.reply(Reply(encode_response("x" * 5_000_000)))).call("Hi").text
        == "x" * 5_000_000
    )


@pytest.mark.parametrize(("prefix", "suffix"), [(b"", b""), (b"data: ", b"\n"), (b"<p>", b"\n")])
def test_unterminated_event_is_rejected_at_the_size_limit(server, prefix, suffix):
    server.reply(Reply(itertools.repeat(prefix + b"x" * 2**20 + suffix)))
    with pytest.raises(MalformedStreamError, match="64 MiB"):
        create_mock_model(server).call("Hi")
    (request,) = server.requests
    assert request.client_disconnected.wait(5) and request.bytes_sent < 100 * 2**20


@pytest.mark.parametrize("depth", [900, 200_000])
@pytest.mark.parametrize(
    "template",
    [
        b'data: {"extra": %b}\n\n',
        b'data: {"choices": [{"delta": {"annotations": %b}}]}\n\n',
        b'{"extra": %b}',
    ],
)
def test_json_beyond_the_nesting_limit_is_rejected(server, template, depth):
    server.reply(Reply(template % (b"[" * depth + b"]" * depth), DONE if template.endswith(b"\n") else b""))
    with pytest.raises(MalformedStreamError, match="deep"):
        create_mock_model(server).call("Hi")
