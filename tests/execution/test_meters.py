"""Every request that was sent is metered."""

import asyncio
import socket

import pytest
import reactivex
from reactivex import operators as ops

import reactive_chat as rc
from reactive_chat import Usage, operators
from reactive_chat.testing import FakeChatModel, verify
from tests.support.openai_chat import (
    DONE,
    create_mock_model,
    encode_event,
    encode_response,
    encode_sse,
    encode_usage,
)
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

TEXT = "word " * 80


class SpyMeter(rc.Meter):
    def __init__(self, before_result=None):
        self.before_result, self.attempts, self.endings = before_result, [], []

    def before(self, attempt):
        if isinstance(self.before_result, Exception):
            raise self.before_result
        self.attempts.append(attempt)
        return self.before_result

    def after(self, attempt, ending):
        self.endings.append(ending)


class AsyncSpyMeter(SpyMeter):
    async def before(self, attempt):
        await asyncio.sleep(0.005)
        return super().before(attempt)

    async def after(self, attempt, ending):
        await asyncio.sleep(0.005)
        super().after(attempt, ending)


@pytest.fixture(params=[SpyMeter, AsyncSpyMeter])
def spy(request):
    return request.param()


def is_estimate_of_text(usage):
    return usage.estimated and usage.prompt_tokens > 0 and 60 <= usage.completion_tokens <= 140


def test_each_attempt_is_metered(server, spy):
    failing_reply = Reply(encode_event(TEXT), encode_sse({"error": "Please try again in 1ms"}))
    server.reply(
        build_json_reply({}, 503, {"retry-after-ms": "1"}), failing_reply, Reply(encode_response("a"))
    )
    metadata = create_mock_model(server, meters=[spy]).call("Hi").metadata
    assert [(attempt.retries, attempt.run_id, attempt.model) for attempt in spy.attempts] == [
        (n, metadata.run_id, "gpt-test") for n in range(3)
    ]
    assert [attempt.request_id == metadata.request_id for attempt in spy.attempts] == [False, False, True]
    rejected, truncated, completed = spy.endings
    assert (rejected.status, rejected.usage.total_tokens, rejected.error.status) == ("error", 0, 503)
    assert truncated.status == "error" and is_estimate_of_text(truncated.usage)
    assert (completed.status, completed.usage, completed.response.text) == ("completed", Usage(5, 1), "a")


def test_missing_usage_is_estimated_for_meters_only(server, spy):
    response = create_mock_model(server.reply(Reply(encode_event(TEXT, "stop"), DONE))).call(
        "Hi", meters=[spy]
    )
    assert response.metadata.usage is None and is_estimate_of_text(spy.endings[0].usage)


def test_cancelled_stream_is_metered(server, spy):
    endings = []
    flux = create_mock_model(server.reply(Reply(encode_event(TEXT), HANG)), meters=[spy]).stream("Hi")
    for _ in flux.pipe(operators.on_end(endings.append)):
        break
    wait_until(lambda: spy.endings and endings)
    for (ending,) in spy.endings, endings:
        assert (ending.status, ending.response.text) == ("cancelled", TEXT)
        assert is_estimate_of_text(ending.usage)


@pytest.mark.parametrize("reply", [Reply(HANG, status=None), Reply(encode_event(TEXT), HANG)])
def test_cancelled_call_is_metered_despite_loop_shutdown(server, spy, reply):
    async def cancel_call():
        task = asyncio.create_task(create_mock_model(server.reply(reply), meters=[spy]).acall("Hi"))
        await asyncio.to_thread(wait_until, lambda: server.requests)
        await asyncio.to_thread(wait_until, lambda: server.requests[0].bytes_sent or not reply.status)
        # acall() exposes no chunks. Count loop iterations, not seconds, to let it read the bytes sent.
        for _ in range(50):
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(cancel_call())
    wait_until(lambda: spy.endings)
    (ending,) = spy.endings
    assert ending.status == "cancelled" and ending.usage.estimated and ending.usage.prompt_tokens > 0
    assert ending.response.text == (TEXT if reply.status else "")


def test_truncated_request_keeps_the_reported_token_counts(server, spy):
    server.reply(Reply(encode_usage(500, 1), encode_event(TEXT), TRUNCATE))
    with pytest.raises(rc.TruncatedStreamError):
        create_mock_model(server, retries=0, meters=[spy]).call("Hi")
    assert spy.endings[0].usage.prompt_tokens == 500 and is_estimate_of_text(spy.endings[0].usage)


def test_a_request_that_never_connected_counts_no_tokens():
    spy = SpyMeter()
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(rc.ChatTimeoutError):
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/v1"
        model = rc.chat_model("openai:m", base_url=url, api_key="", retries=0, meters=[spy])
        model.call("Hi", timeouts=rc.Timeouts(connect=0.05))
    assert spy.endings[0].usage.total_tokens == 0


@pytest.mark.parametrize("error", [rc.QuotaExceededError("Over budget"), ValueError("Over budget")])
def test_meter_rejection_sends_no_request_and_releases_earlier_meters(server, spy, error):
    rejecting_meter = type(spy)(error)
    with pytest.raises(type(error), match="Over budget"):
        create_mock_model(server, meters=[spy]).call("Hi", meters=[rejecting_meter])
    assert [ending.usage.total_tokens for ending in spy.endings] == [0]
    assert not server.requests and not rejecting_meter.endings


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, 20), (10, 10), (99, 20)])
def test_lowest_meter_limit_caps_max_tokens(server, max_tokens, expected):
    model = create_mock_model(
        server.reply(Reply(encode_response("a"))), meters=[SpyMeter(30), AsyncSpyMeter(20), SpyMeter(40)]
    )
    model.call("Hi", max_tokens=max_tokens)
    assert server.requests[0].json["max_completion_tokens"] == expected


def test_first_content_timeout_excludes_time_spent_waiting_for_a_meter():
    slow_meter = SpyMeter(reactivex.timer(10.0).pipe(ops.ignore_elements()))
    model = FakeChatModel((2, "a"), timeouts=rc.Timeouts(first_content=3))
    verifier = verify(model.stream("Hi", meters=[slow_meter])).expect_no_event(12).expect_text("a")
    verifier.expect_finish().expect_complete()
