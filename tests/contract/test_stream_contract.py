"""The ten rules of the stream contract, checked for every protocol adapter."""

import json
import threading
from functools import partial

import pytest

from reactive_chat import ChatError, Meter, TruncatedStreamError, Usage
from reactive_chat import operators as chat
from tests.support.protocols import every_protocol, model_for, reply_in
from tests.support.recordings import create_chunked_client, split_randomly
from tests.support.server import HANG, TRUNCATE, build_json_reply, wait_until
from tests.support.streams import collect_items

TEXTS = " Air", " 散射 ", "\nblue\u2028"
FULL_TEXT = "".join(TEXTS)
CALLS = (
    ("call_1", "weather", {"city": "Oslo"}),
    ("call_2", "weather", {"city": "Lima"}),
    ("call_3", "now", {}),
)
OVERLOADED_REPLY = build_json_reply({"error": {"message": "Busy"}}, 503, {"retry-after-ms": "1"})


@pytest.fixture(params=every_protocol(), ids=lambda protocol: protocol.PREFIX)
def protocol(request):
    return request.param


@pytest.fixture
def make_model(protocol, server):
    return partial(model_for, protocol, server)


@pytest.fixture
def make_reply(protocol):
    return partial(reply_in, protocol)


def collect_chunks_and_error(flux):
    return collect_items(flux, ChatError)


def join_text(chunks):
    return "".join(chunk.text for chunk in chunks)


def get_events_through_first_text(protocol):
    events = protocol.answer("first", "second")
    return events[: 1 + next(n for n, event in enumerate(events) if b"first" in event)]


class RecordingMeter(Meter):
    def __init__(self):
        self.endings = []

    def after(self, attempt, ending):
        self.endings.append(ending)


def test_1_each_subscription_is_one_run(protocol, server, make_model, make_reply):
    server.reply(make_reply(protocol.answer(*TEXTS)))
    flux = make_model().stream("Hi")
    repr(flux.pipe(chat.extract_text()))
    assert not server.requests
    assert flux.run().metadata.run_id != flux.run().metadata.run_id
    assert [request.connection for request in server.requests] == [0, 0]
    protocol.check_request(server.requests[0])


def test_2_text_is_emitted_as_it_is_read(protocol, server, make_model, make_reply):
    first_events, resume = get_events_through_first_text(protocol), threading.Event()
    server.reply(make_reply(*first_events, resume, *protocol.answer("first", "second")[len(first_events) :]))
    texts = iter(make_model().stream("Hi").pipe(chat.extract_text()))
    assert next(texts) == "first"
    resume.set()
    assert list(texts) == ["second"]


def test_3_tool_calls_are_emitted_as_deltas_and_once_complete(protocol, server, make_model, make_reply):
    server.reply(make_reply(protocol.tool_answer(*CALLS)))
    outputs = [chunk.result.output for chunk in make_model().stream("Hi").pipe(chat.skip_empty())]
    calls = [call for output in outputs for call in output.tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [call[1:] for call in CALLS]
    assert len({call.id for call in calls if call.id}) == 3
    assert {delta.index for output in outputs for delta in output.tool_call_deltas} == {0, 1, 2}
    generation = make_model().call("Hi").result
    assert (generation.metadata.finish_reason, generation.output.tool_call_deltas) == ("tool_calls", ())


def test_4_and_5_finishing_chunk_terminal_chunk_and_usage(protocol, server, make_model, make_reply):
    server.reply(make_reply(protocol.answer(*TEXTS)))
    flux = make_model().stream("Hi")
    *deltas, finishing, terminal = flux
    assert [chunk.text for chunk in deltas if chunk.text] == list(TEXTS)
    assert not any(chunk.result.metadata.finish_reason for chunk in deltas)
    assert (finishing.text, finishing.result.metadata.finish_reason) == ("", "stop")
    assert (terminal.result, terminal.metadata) == (None, finishing.metadata)
    for usage in (finishing.metadata.usage, flux.pipe(chat.accumulate_usage()).run()):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 3, 8)


@pytest.mark.parametrize("final_steps", [(), (TRUNCATE,)], ids=["clean EOF", "connection dropped"])
def test_6_truncation_at_any_event_is_an_error(protocol, server, make_model, make_reply, final_steps):
    events = protocol.answer(*TEXTS)
    for event_count in range(len(events) - (0 if final_steps else protocol.ENDS_AT)):
        server.reply(make_reply(*events[:event_count], *final_steps))
        chunks, error = collect_chunks_and_error(make_model(retries=0).stream("Hi"))
        assert isinstance(error, TruncatedStreamError), event_count
        assert error.partial.text == join_text(chunks) and FULL_TEXT.startswith(error.partial.text)
        assert not any(g.metadata.finish_reason for chunk in chunks for g in chunk.generations)


def test_6_truncation_inside_an_event_is_an_error(protocol, server, make_model, make_reply):
    *complete_events, last_event = get_events_through_first_text(protocol)
    server.reply(make_reply(*complete_events, last_event[: last_event.index(b"first") + 2]))
    assert isinstance(collect_chunks_and_error(make_model(retries=0).stream("Hi"))[1], TruncatedStreamError)


def test_6_finish_reason_followed_by_clean_eof_completes_the_stream(protocol, server, make_model, make_reply):
    events = protocol.answer(*TEXTS)
    server.reply(make_reply(events[: len(events) - protocol.ENDS_AT]))
    assert make_model(retries=0).call("Hi").text == FULL_TEXT


def test_6_error_event_at_any_index_fails_the_stream(protocol, server, make_model, make_reply):
    events = protocol.answer(*TEXTS)
    for event_count in range(len(events)):
        server.reply(make_reply(*events[:event_count], protocol.ERROR_EVENT, *events[event_count:]))
        chunks, error = collect_chunks_and_error(make_model(retries=0).stream("Hi"))
        assert "It broke" in str(error), event_count
        assert (error.partial.text, error.provider) == (join_text(chunks), protocol.PREFIX)


def test_6_html_response_is_reported_as_an_error(server, make_model, make_reply):
    server.reply(make_reply(b"<!DOCTYPE html>\n<html><body><h1>Please log in</h1></body></html>\n"))
    with pytest.raises(ChatError, match=r"HTML page.*Please log in"):
        make_model(retries=0).call("Hi")


@pytest.mark.parametrize("phase", ["no headers", "no content", "mid-stream"])
def test_7_disposal_closes_an_idle_connection(protocol, server, make_model, make_reply, phase):
    first_events = get_events_through_first_text(protocol) if phase == "mid-stream" else []
    server.reply(make_reply(*first_events, HANG, status=None if phase == "no headers" else 200))
    endings = []
    with make_model().stream("Hi").subscribe(endings.append):
        wait_until(lambda: server.requests and (endings or not first_events))
    assert server.requests[0].client_disconnected.wait(30)


def test_8_a_retry_never_repeats_text(protocol, server, make_model, make_reply):
    first_events, complete_reply = (
        get_events_through_first_text(protocol),
        make_reply(protocol.answer(*TEXTS)),
    )
    server.reply(OVERLOADED_REPLY, make_reply(*first_events[:-1], TRUNCATE), complete_reply)
    assert join_text(make_model().stream("Hi")) == FULL_TEXT
    server.reply(make_reply(*first_events, TRUNCATE), complete_reply)
    chunks, error = collect_chunks_and_error(make_model().stream("Hi"))
    assert (join_text(chunks), type(error), len(server.requests)) == ("first", TruncatedStreamError, 4)
    server.reply(make_reply(*first_events, TRUNCATE), complete_reply)
    assert make_model().call("Hi").text == FULL_TEXT


@pytest.mark.parametrize("max_fragment_size", [1, 7, 200])
def test_9_output_is_independent_of_byte_boundaries(protocol, make_model, max_fragment_size):
    def decode_texts(fragments):
        return [chunk.text for chunk in make_model(http_client=create_chunked_client(fragments)).stream("Hi")]

    body = b"".join(protocol.answer(*TEXTS))
    assert decode_texts(split_randomly(body, max_fragment_size)) == decode_texts([body])


def test_10_rejected_and_cancelled_requests_are_metered(protocol, server, make_model, make_reply):
    server.reply(OVERLOADED_REPLY, make_reply(*get_events_through_first_text(protocol), HANG))
    recorder = RecordingMeter()
    assert make_model(meters=[recorder]).stream("Hi").pipe(chat.extract_text()).first().run() == "first"
    rejected, cancelled = recorder.endings
    assert (rejected.status, rejected.usage) == ("error", Usage(0, 0))
    assert (cancelled.status, cancelled.usage.estimated) == ("cancelled", True)
    assert cancelled.usage.prompt_tokens > 0 and cancelled.usage.completion_tokens > 0
