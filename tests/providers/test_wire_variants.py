"""Valid responses that the recordings do not cover: vendor-specific formats and gateway variants."""

import re

import pytest

import reactive_chat as rc
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_sse, encode_usage
from tests.support.protocols import anthropic, bedrock, every_protocol, gemini, model_for, reply_in
from tests.support.protocols import openai_chat as chat
from tests.support.protocols import openai_responses as responses
from tests.support.server import build_json_reply

STOP = encode_event(finish="stop")
BLANK_ERROR = {"message": "", "type": "", "code": None}


@pytest.fixture
def call_model(server):
    def call_model(protocol, *events):
        return model_for(protocol, server.reply(reply_in(protocol, *events)), retries=0).call("Hi")

    return call_model


@pytest.mark.parametrize("reason", ["error", "network_error"])
@pytest.mark.parametrize("final_events", [[DONE], []])
def test_error_finish_reason_raises_server_error(call_model, reason, final_events):
    with pytest.raises(rc.ServerError, match=reason) as caught:
        call_model(chat, encode_event("a"), encode_event("b", reason), encode_usage(5, 2), *final_events)
    partial = caught.value.partial
    assert (partial.text, partial.metadata.usage.total_tokens) == ("ab", 7)


def test_later_event_overrides_an_error_finish_reason(call_model):
    with pytest.raises(rc.RateLimitError, match="Slow down"):
        call_model(
            chat,
            encode_event("a", "error"),
            encode_sse({"error": {"message": "Slow down", "code": 429}}),
            DONE,
        )
    assert call_model(chat, encode_event("a", "error"), STOP, DONE).result.metadata.finish_reason == "stop"


def test_x_groq_error_raises_with_the_partial_response(call_model):
    with pytest.raises(rc.OverloadedError) as caught:
        call_model(chat, encode_event("a"), encode_event(x_groq={"error": "over_capacity"}), DONE)
    assert caught.value.partial.text == "a"


@pytest.mark.parametrize("delta", [{}, {"role": "assistant", "content": ""}])
@pytest.mark.parametrize("finish", ["stop", None])
def test_empty_delta_does_not_override_a_complete_message(server, delta, finish):
    choice = {"message": {"content": "Hello"}, "delta": delta, "finish_reason": finish}
    assert create_mock_model(server.reply(build_json_reply({"choices": [choice]}))).call("Hi").text == "Hello"


def test_empty_error_object_is_ignored(call_model):
    choice = {"delta": {"content": "b"}, "error": BLANK_ERROR}
    assert (
        call_model(
            chat, encode_event("a", error=BLANK_ERROR), encode_sse({"choices": [choice]}), STOP, DONE
        ).text
        == "ab"
    )


@pytest.mark.parametrize(
    "choices",
    [
        [{"delta": {"content": "a"}, "logprobs": -0.5}, {"delta": {"content": "b"}, "logprobs": 0}],
        [{"message": {"content": "ab"}, "logprobs": {"tokens": ["a", "b"], "token_logprobs": [-0.5, 0]}}],
    ],
)
def test_together_logprob_formats_are_normalized(call_model, choices):
    result = call_model(chat, *(encode_sse({"choices": [choice]}) for choice in choices), STOP, DONE).result
    assert result.output.text == "ab"
    assert [(entry["token"], entry["logprob"]) for entry in result.metadata.logprobs] == [
        ("a", -0.5),
        ("b", 0),
    ]


def test_all_audio_fragments_are_preserved(call_model):
    fragments = [{"id": "audio_1", "transcript": "Hi"}, {"data": "AAAA"}, {"data": "BBBB"}]
    result = call_model(
        chat, *(encode_event({"audio": fragment}) for fragment in fragments), STOP, DONE
    ).result
    assert list(result.metadata.extras["audio"]) == fragments


@pytest.mark.parametrize(
    "protocol", [p for p in every_protocol() if p is not bedrock], ids=lambda p: p.PREFIX
)
def test_integers_may_be_encoded_as_floats(call_model, protocol):
    events = protocol.tool_answer(("a", "f", {}), ("b", "g", {}))
    float_events = [re.sub(rb'(": ?\d+)([,}])', rb"\1.0\2", event) for event in events]
    assert float_events != events
    response = call_model(protocol, *float_events)
    assert [call.name for call in response.result.output.tool_calls] == ["f", "g"]
    assert response.metadata.usage.prompt_tokens == 5


def test_anthropic_deltas_accept_null_for_unused_fields(call_model):
    nulls = dict.fromkeys(["text", "thinking", "partial_json", "signature"])
    events = [
        *anthropic.encode_block(
            0, {"type": "thinking"}, nulls | {"type": "thinking_delta", "thinking": "Hm"}
        ),
        *anthropic.encode_block(1, {"type": "text"}, nulls | {"type": "text_delta", "text": "Hi"}),
        *anthropic.encode_block(
            2,
            {"type": "tool_use", "id": "a", "name": "f"},
            nulls | {"type": "input_json_delta", "partial_json": '{"x":1}'},
        ),
    ]
    output = call_model(anthropic, *anthropic.encode_message(events)).result.output
    assert (output.reasoning, output.text, output.tool_calls[0].arguments) == ("Hm", "Hi", '{"x":1}')


@pytest.mark.parametrize(("cached", "prompt"), [(0, 5), (4, 4)])
def test_anthropic_final_zero_counts_do_not_overwrite_prompt_tokens(call_model, cached, prompt):
    *events, _, stop = anthropic.answer("a")
    counts = {"input_tokens": 0, "cache_read_input_tokens": cached, "output_tokens": 2}
    final_delta = anthropic.encode_event("message_delta", delta={"stop_reason": "end_turn"}, usage=counts)
    token_usage = call_model(anthropic, *events, final_delta, stop).metadata.usage
    assert (token_usage.prompt_tokens, token_usage.completion_tokens) == (prompt, 2)


@pytest.mark.parametrize("protocol", [anthropic, gemini, responses], ids=lambda p: p.PREFIX)
def test_gateway_done_marker_is_accepted_but_does_not_imply_completion(call_model, protocol):
    events = protocol.answer("first", "second")
    assert call_model(protocol, *events, DONE).text == "firstsecond"
    last_delta_index = next(index for index, event in enumerate(events) if b"second" in event)
    for end in range(last_delta_index + 1):
        with pytest.raises(rc.TruncatedStreamError):
            call_model(protocol, *events[:end], DONE)


def test_done_marker_completes_a_response_whose_items_are_done(call_model):
    assert call_model(responses, *responses.answer("a")[:-1], DONE).text == "a"


def test_bedrock_exception_in_an_event_frame_is_classified(call_model):
    with pytest.raises(rc.RateLimitError, match="Please wait"):
        call_model(bedrock, bedrock.START, bedrock.event("throttlingException", message="Please wait"))


def test_bedrock_block_start_accepts_null_fields(call_model):
    events = bedrock.encode_block(0, {"text": "a"}, start={"toolUse": None, "toolResult": None})
    assert call_model(bedrock, bedrock.START, *events, *bedrock.ending()).text == "a"


@pytest.mark.parametrize(
    ("status", "message", "error_type"),
    [
        (400, "The input token count exceeds the maximum of 1048576.", rc.ContextTooLongError),
        (400, "The input token count (9) exceeds the maximum (8).", rc.ContextTooLongError),
        (400, "the input token count is 9 but model only supports up to 8", rc.ContextTooLongError),
        (400, "prompt token count of 9 exceeds the limit of 8", rc.ContextTooLongError),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096", rc.ContextTooLongError),
        (403, 'm requires moderation. Your input was flagged for "violence"', rc.BadRequestError),
    ],
)
def test_vendor_error_messages_are_classified(server, status, message, error_type):
    server.reply(build_json_reply({"error": {"message": message, "code": status}}, status))
    with pytest.raises(rc.ChatError) as caught:
        create_mock_model(server, retries=0).call("Hi")
    assert type(caught.value) is error_type


@pytest.mark.parametrize(
    ("headers", "error_type"), [({"retry-after": "2"}, rc.RateLimitError), ({}, rc.QuotaExceededError)]
)
def test_in_flight_budget_error_is_a_rate_limit_only_with_retry_after(server, headers, error_type):
    error = {"message": "No", "code": 402, "metadata": {"limit_source": "openrouter_in_flight_budget"}}
    with pytest.raises(error_type):
        create_mock_model(server.reply(build_json_reply({"error": error}, 402, headers)), retries=0).call(
            "Hi"
        )


def test_negative_token_count_is_unknown(call_model):
    token_usage = call_model(chat, encode_event("a"), STOP, encode_usage(-1, 2), DONE).metadata.usage
    assert token_usage == rc.Usage(None, 2, None)


def test_numeric_text_delta_raises_malformed_stream_error(call_model):
    events = [re.sub(rb'"text": ?"b"', b'"text": 1.5', data) for data in anthropic.answer("a", "b")]
    with pytest.raises(rc.MalformedStreamError) as caught:
        call_model(anthropic, *events)
    assert caught.value.partial.text == "a"
