"""A failure raises an error whose class depends on its cause. It never appears as a short response."""

import itertools
import pickle
import socket

import pytest

import reactive_chat as rc
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_sse, encode_usage
from tests.support.server import RESET, TRUNCATE, Reply, build_json_reply

HTML_PAGE = b"<!DOCTYPE html>\n<html><style>p {}</style>\n\n<h1>Please sign in</h1></html>"
RETRYABLE = rc.RateLimitError, rc.ServerError, rc.ChatTimeoutError


def capture_error(server, reply):
    """Return the error, and the text that was delivered before it."""
    chunks = []
    with pytest.raises(rc.ChatError) as caught:
        chunks.extend(create_mock_model(server.reply(reply), retries=0).stream("Hi"))
    assert not any(chunk.result is None or chunk.result.metadata.finish_reason for chunk in chunks)
    return caught.value, "".join(chunk.text for chunk in chunks)


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize(
    ("status", "code", "message", "error_type"),
    [
        (401, "invalid_api_key", "Incorrect API key provided", rc.AuthenticationError),
        (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key.", rc.AuthenticationError),
        (429, "rate_limit_exceeded", "Limit reached. See https://x.test/billing", rc.RateLimitError),
        (429, 429, "Provider returned error", rc.RateLimitError),
        (429, "insufficient_quota", "You exceeded your current quota", rc.QuotaExceededError),
        (429, "1113", "Insufficient balance or no resource package.", rc.QuotaExceededError),
        (402, 402, "This request requires more credits", rc.QuotaExceededError),
        (400, "context_length_exceeded", "Too much", rc.ContextTooLongError),
        (400, 400, "This model's maximum context length is 4096 tokens.", rc.ContextTooLongError),
        (400, None, "prompt is too long: 210000 tokens > 200000 maximum", rc.ContextTooLongError),
        (
            400,
            400,
            "The decoder prompt (length 9) is longer than the maximum model length",
            rc.ContextTooLongError,
        ),
        (400, "invalid_request_error", "temperature is out of range", rc.BadRequestError),
        (404, "model_not_found", "The model does not exist", rc.BadRequestError),
        (500, "server_error", "Sorry", rc.ServerError),
        (529, "overloaded_error", "Overloaded", rc.OverloadedError),
        (504, "timeout", "No answer in time", rc.ChatTimeoutError),
    ],
)
def test_error_class_depends_on_the_cause(server, status, code, message, error_type, in_stream):
    body = {"error": {"message": message, "code": code}}
    error, delivered = capture_error(
        server,
        Reply(encode_event("a") + encode_sse(body), DONE) if in_stream else build_json_reply(body, status),
    )
    assert type(error) is error_type and message in str(error)
    assert (error.provider, error.status) == ("openai", 200 if in_stream else status)
    assert error.retryable is issubclass(error_type, RETRYABLE)
    assert error.partial.text == delivered == ("a" if in_stream else "")


IN_STREAM_ERRORS = {
    "object": encode_sse({"error": {"message": "It broke"}}),
    "string": encode_sse({"error": "It broke", "error_type": "generation"}),
    "bare": encode_sse({"object": "error", "message": "It broke", "code": 500}),
    "bare beside empty choices": encode_sse({"choices": [], "object": "error", "message": "It broke"}),
    "beside choices": encode_event(finish="error", error={"message": "It broke"}),
    "in a choice": encode_event(choices=[{"delta": {}, "error": {"message": "It broke"}}]),
    "in a list": encode_sse([{"error": {"code": 500, "message": "It broke"}}]),
    "from a gateway": encode_sse(
        {"error": {"message": "Failed", "metadata": {"raw": '{"error": "It broke"}'}}}
    ),
    "base_resp": encode_sse({"choices": None, "base_resp": {"status_code": 1013, "status_msg": "It broke"}}),
    "named event": b'event: error\ndata: {"message": "It broke"}\n\n',
    "outside the framing, then a blank line": b'{"error": {"message": "It broke"}}\n\n',
    "named event with text": b"event:error\ndata: It broke\n\n",
    "error field": b'error: {"code": 500, "message": "It broke"}\n\n',
    "outside the framing": b'{\n  "error": {"message": "It broke"}\n}\n',
    "after the finish reason": encode_event(finish="stop")
    + encode_usage()
    + encode_sse({"error": {"message": "It broke"}}),
}


@pytest.mark.parametrize("name", IN_STREAM_ERRORS)
def test_error_event_in_a_200_response_is_raised(server, name):
    error, delivered = capture_error(server, Reply(encode_event("a"), IN_STREAM_ERRORS[name], DONE))
    assert type(error) is rc.ServerError and "It broke" in str(error)
    assert error.partial.text == delivered == "a"


@pytest.mark.parametrize(
    "final_steps",
    [
        [],
        [TRUNCATE],
        [0.05, RESET],
        [encode_event("lost")[:30]],
        [encode_event("lost")[:30], TRUNCATE],
        [encode_usage()],
        [encode_event(finish="stop"), TRUNCATE],
        [encode_event(finish="stop"), encode_usage()[:40]],
        [encode_event("x", index=1), encode_event(finish="stop")],
        [HTML_PAGE],
    ],
    ids=range(10),
)
def test_truncated_stream_raises_with_all_received_text(server, final_steps):
    error, delivered = capture_error(server, Reply(encode_event("a"), encode_event("b"), *final_steps))
    assert type(error) is rc.TruncatedStreamError and "truncated" in str(error)
    assert error.partial.text == delivered == "ab" and error.partial.result.metadata.finish_reason is None


@pytest.mark.parametrize(
    ("body", "status", "error_type", "pattern"),
    [
        (HTML_PAGE, 200, rc.MalformedStreamError, "HTML page.*Please sign in"),
        (HTML_PAGE, 502, rc.ServerError, "HTML page.*Please sign in"),
        (b"<html><script>f({\ndata: 1\n\n})</script>Sign in", 200, rc.MalformedStreamError, "HTML page"),
        (b"OK", 200, rc.MalformedStreamError, "not an event stream: OK"),
        (b'{"status": "up"}', 200, rc.MalformedStreamError, "no answer"),
        (b'{"choices": []}', 200, rc.MalformedStreamError, "no answer"),
        (b'{"error": {"message": "No", "code": 401}}', 200, rc.AuthenticationError, "No"),
        (b'{"choices": [{"message": {"content": "a', 200, rc.TruncatedStreamError, "truncated"),
        (b"", 200, rc.TruncatedStreamError, "truncated"),
        (b"", 503, rc.OverloadedError, "503"),
        (b"\xff\xfe no", 400, rc.BadRequestError, "no"),
        (b"[" * 100_000, 400, rc.BadRequestError, "400"),
        (b"data: {nope}\n\n" + DONE, 200, rc.MalformedStreamError, "nope"),
        (b'data: {"choices": 3}\n\n' + DONE, 200, rc.MalformedStreamError, "choices"),
        (encode_event("x").replace(b'"x"', b'"\xff"') + DONE, 200, rc.MalformedStreamError, "malformed"),
        (encode_event("a", index=10**9) + DONE, 200, rc.MalformedStreamError, "index"),
    ],
    ids=range(16),
)
def test_invalid_body_raises_the_matching_error(server, body, status, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        create_mock_model(server.reply(Reply(body, status=status, content_type=None)), retries=0).call("Hi")


def test_error_body_is_read_up_to_a_size_limit(server):
    error, _ = capture_error(server, Reply(itertools.repeat(b"no " * 10_000), status=500))
    assert type(error) is rc.ServerError and len(str(error)) < 3000
    assert server.requests[0].client_disconnected.wait(5)


@pytest.mark.parametrize("step", [TRUNCATE, RESET])
def test_disconnect_before_the_headers_is_a_connection_error(server, step):
    error, _ = capture_error(server, Reply(step, status=None))
    assert type(error) is rc.ChatConnectionError and error.retryable and error.status is None


def test_a_refused_connection_names_the_address():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(rc.ChatConnectionError, match=address):
            rc.chat_model("openai:m", base_url=f"http://{address}/v1", api_key="", retries=0).call("Hi")


def test_error_pickles_with_all_attributes(server):
    error, _ = capture_error(
        server, Reply(encode_event("a"), encode_sse({"error": {"message": "Slow", "code": "rate_limit"}}))
    )
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (rc.RateLimitError, str(error), vars(error))


def test_status_204_is_a_truncated_stream(server):
    with pytest.raises(rc.TruncatedStreamError):
        create_mock_model(server.reply(Reply(TRUNCATE, status=204)), retries=0).call("Hi")
