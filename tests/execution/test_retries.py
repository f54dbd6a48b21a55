"""A request is retried only until its first content is delivered."""

import time
from email.utils import formatdate

import pytest
from reactivex.testing import TestScheduler

import reactive_chat as rc
from reactive_chat.testing import FakeChatModel
from tests.execution.test_meters import SpyMeter
from tests.support.openai_chat import create_mock_model, encode_event, encode_response, encode_sse
from tests.support.server import TRUNCATE, Reply, build_json_reply

SHORT_RETRY_AFTER = {"retry-after-ms": "1"}
ERROR_EVENT = encode_sse({"error": {"message": "Internal error. Please try again in 1ms."}})


def make_error_reply(status, headers=SHORT_RETRY_AFTER, **error):
    return build_json_reply({"error": {"message": "No"} | error}, status, headers)


@pytest.mark.parametrize(
    "failing_reply",
    [
        *(make_error_reply(status) for status in (408, 409, 429, 500, 502, 503, 504, 529)),
        Reply(TRUNCATE, status=None),
        Reply(encode_event({"role": "assistant", "content": ""}, id="failed"), 0.02, ERROR_EVENT),
    ],
)
def test_attempt_that_fails_before_content_emits_no_chunks(server, failing_reply):
    chunks = list(
        create_mock_model(server.reply(failing_reply, Reply(encode_response("a", "b")))).stream(
            "Hi", raw=True
        )
    )
    assert "".join(chunk.text for chunk in chunks) == "ab"
    assert len({chunk.metadata.request_id for chunk in chunks}) == 1
    assert not any("failed" in chunk.to_json() for chunk in chunks)
    assert len(server.requests) == 2 and server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize(
    "reply",
    [
        *(make_error_reply(status) for status in (400, 401, 402, 403, 404, 413, 422)),
        make_error_reply(429, code="insufficient_quota"),
        make_error_reply(500, SHORT_RETRY_AFTER | {"x-should-retry": "false"}),
        make_error_reply(429, {"retry-after": "3600"}),
        Reply(b"<html>Sign in</html>"),
    ],
)
def test_permanent_errors_are_not_retried(server, reply):
    with pytest.raises(rc.ChatError):
        create_mock_model(server.reply(reply)).call("Hi")
    assert len(server.requests) == 1


@pytest.mark.parametrize(("options", "request_count"), [({}, 3), ({"retries": 0}, 1), ({"retries": 5}, 6)])
def test_retries_option_limits_the_request_count(server, options, request_count):
    with pytest.raises(rc.OverloadedError):
        create_mock_model(server.reply(make_error_reply(503)), **options).call("Hi")
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    "delta", ["a", {"reasoning": "a"}, {"tool_calls": [{"index": 0, "id": "1", "function": {"name": "f"}}]}]
)
def test_stream_is_not_retried_after_delivering_content(server, delta):
    chunks = []
    with pytest.raises(rc.ServerError):
        chunks.extend(
            create_mock_model(
                server.reply(Reply(encode_event(delta) + ERROR_EVENT), Reply(encode_response("a")))
            ).stream("Hi")
        )
    assert len(chunks) == len(server.requests) == 1


@pytest.mark.parametrize("final_step", [ERROR_EVENT, TRUNCATE])
def test_call_retries_a_failed_response_without_repeating_text(server, final_step):
    response = create_mock_model(
        server.reply(Reply(encode_event("a"), final_step), Reply(encode_response("a", "b")))
    ).call("Hi")
    assert (response.text, response.metadata.usage, len(response.messages)) == ("ab", rc.Usage(5, 2), 1)


@pytest.mark.parametrize(
    ("headers", "message", "expected_seconds"),
    [
        ({"retry-after": "7"}, "No", 7),
        ({"retry-after": "7", "retry-after-ms": "6500"}, "No", 6.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, "No", 0),
        ({"retry-after": "soon"}, "No", None),
        ({"retry-after": "-1"}, "No", None),
        ({}, "Please try again in 1m2.5s.", 62.5),
        ({}, "Please retry after 6 seconds.", 6),
    ],
)
def test_retry_after_is_parsed_from_headers_and_message(server, headers, message, expected_seconds):
    with pytest.raises(rc.RateLimitError) as exc_info:
        create_mock_model(server.reply(make_error_reply(429, headers, message=message)), retries=0).call("Hi")
    assert exc_info.value.retry_after == expected_seconds


def test_retry_after_accepts_an_http_date(server):
    with pytest.raises(rc.RateLimitError) as exc_info:
        headers = {"retry-after": formatdate(time.time() + 1000, usegmt=True)}
        create_mock_model(server.reply(make_error_reply(429, headers))).call("Hi")
    assert 900 < exc_info.value.retry_after <= 1000


@pytest.mark.parametrize(("headers", "min_delay"), [({"retry-after-ms": "100"}, 0.1), ({}, 0.25)])
def test_retry_is_delayed_and_reuses_the_connection(server, headers, min_delay):
    create_mock_model(server.reply(make_error_reply(429, headers), Reply(encode_response("a")))).call("Hi")
    first, second = server.requests
    assert second.arrived - first.arrived >= min_delay and first.connection == second.connection


@pytest.mark.parametrize(("is_disposed", "request_count"), [(True, 1), (False, 2)])
def test_disposal_during_backoff_cancels_the_retry(is_disposed, request_count):
    scheduler, spy = TestScheduler(), SpyMeter()
    model = FakeChatModel(rc.RateLimitError("Rate limited", retry_after=5), "a", retries=1)
    subscription = model.stream("Hi", meters=[spy]).subscribe(scheduler=scheduler)
    scheduler.advance_by(1.0)
    assert [ending.status for ending in spy.endings] == ["error"]
    if is_disposed:
        subscription.dispose()
    scheduler.advance_by(60.0)
    assert len(model.prompts) == len(spy.endings) == request_count
