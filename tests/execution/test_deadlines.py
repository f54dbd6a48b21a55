"""Keep-alives do not reset a timeout, and cancellation closes the socket."""

import asyncio
import itertools
import socket
import time

import httpx
import pytest

from reactive_chat import ChatTimeoutError, ConfigurationError, RateLimitError, Timeouts, chat_model
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response, encode_sse
from tests.support.server import HANG, Reply, build_json_reply, wait_until

pytestmark = pytest.mark.timeout(20)

PHASES = {
    "before the headers": Reply(HANG, status=None),
    "before content": Reply(encode_event({"role": "assistant"}), HANG),
    "inside an event": Reply(encode_event("a"), encode_event("b")[:20], HANG),
    "after the finish reason": Reply(encode_event("a", "stop"), HANG),
    "inside an error": Reply(b'{"error":', HANG, status=500),
}
KEEP_ALIVES = {
    "comment": b": keep-alive\n\n",
    "blank line": b"\n",
    "ping": encode_sse({"type": "ping"}),
    "empty delta": encode_event(""),
    "same usage": encode_event(choices=[], usage={"prompt_tokens": 5}),
    "empty call": encode_event({"tool_calls": [{"index": 0, "function": {"arguments": ""}}]}),
}


def repeat_with_delay(step, count):
    return [step, 0.02] * count


def expect_timeout(server, reply, **seconds):
    (name,) = seconds
    with pytest.raises(ChatTimeoutError, match=name) as caught:
        list(create_mock_model(server.reply(reply), retries=0, timeouts=Timeouts(**seconds)).stream("Hi"))
    assert server.requests[0].client_disconnected.wait(5)
    return caught.value


@pytest.mark.parametrize("phase", list(PHASES)[:4])
def test_stalled_stream_hits_the_idle_timeout(server, phase):
    error = expect_timeout(server, PHASES[phase], idle=0.1)
    assert error.retryable and error.partial.text == ("" if phase.startswith("before") else "a")


@pytest.mark.parametrize("name", KEEP_ALIVES)
def test_keep_alives_do_not_reset_the_idle_timeout(server, name):
    expect_timeout(
        server, Reply(encode_event("a"), *repeat_with_delay(KEEP_ALIVES[name], 50), DONE), idle=0.1
    )


def test_events_without_content_do_not_reset_the_first_content_timeout(server):
    expect_timeout(
        server, Reply(*repeat_with_delay(b"".join(KEEP_ALIVES.values()), 50), DONE), first_content=0.1
    )


def test_total_timeout_ends_an_active_stream(server):
    error = expect_timeout(server, Reply(itertools.cycle(repeat_with_delay(encode_event("a"), 1))), total=0.2)
    assert error.partial.text.startswith("a") and not error.retryable


def test_reasoning_deltas_reset_the_timeouts(server):
    server.reply(Reply(*repeat_with_delay(encode_event({"reasoning": "hm"}), 20), *encode_response("a")))
    assert (
        create_mock_model(server, retries=0).call("Hi", timeouts=Timeouts(first_content=0.3, idle=0.3)).text
        == "a"
    )


def test_first_content_timeout_replaces_idle_until_content_arrives(server):
    server.reply(Reply(encode_event({"role": "assistant"}), 0.25, encode_event("a"), HANG))
    with pytest.raises(ChatTimeoutError, match="idle") as caught:
        create_mock_model(server, retries=0).call("Hi", timeouts=Timeouts(first_content=60, idle=0.1))
    assert caught.value.partial.text == "a"


def test_total_timeout_includes_retries(server):
    server.reply(build_json_reply({"error": "No"}, 429, {"retry-after-ms": "100"}))
    with pytest.raises((RateLimitError, ChatTimeoutError)):
        create_mock_model(server, retries=50, timeouts=Timeouts(total=0.25)).call("Hi")
    assert len(server.requests) <= 3


def test_connect_timeout_includes_the_tls_handshake():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/v1"
        with pytest.raises(ChatTimeoutError, match="connect"):
            chat_model("openai:m", base_url=url, api_key="", retries=0).call(
                "Hi", timeouts=Timeouts(connect=0.1)
            )


@pytest.mark.parametrize("style", ["for", "async for", "blocked loop"])
def test_slow_consumer_does_not_cause_a_timeout(server, style):
    server.reply(Reply(encode_event("a"), 0.02, encode_event("b") * 2000, 0.02, encode_event("c"), DONE))
    flux = create_mock_model(server, retries=0, timeouts=Timeouts(idle=0.3)).stream("Hi")
    texts = []

    def record_chunk(chunk):
        texts.append(chunk.text)
        return 0.4 if chunk.text == "a" else 0

    async def consume():
        async for chunk in flux:
            if seconds := record_chunk(chunk):
                await asyncio.sleep(seconds) if style == "async for" else time.sleep(seconds)

    if style == "for":
        for chunk in flux:
            if seconds := record_chunk(chunk):
                time.sleep(seconds)
    else:
        asyncio.run(consume())
    assert "".join(texts) == "a" + "b" * 2000 + "c"


@pytest.mark.parametrize("phase", PHASES)
def test_disposal_closes_an_idle_socket(server, phase):
    with create_mock_model(server.reply(PHASES[phase])).stream("Hi").subscribe():
        wait_until(lambda: server.requests)
        time.sleep(0.03)
    assert server.requests[0].client_disconnected.wait(2)


@pytest.mark.parametrize("custom_client", [False, True])
@pytest.mark.parametrize("phase", PHASES)
def test_cancellation_closes_an_idle_socket(server, phase, custom_client):
    async def cancel():
        async with httpx.AsyncClient(verify=False) as client:
            model = create_mock_model(
                server.reply(PHASES[phase]), http_client=client if custom_client else None
            )
            task = asyncio.create_task(model.acall("Hi"))
            await asyncio.to_thread(wait_until, lambda: server.requests)
            await asyncio.sleep(0.03)
            task.cancel()
            assert await asyncio.to_thread(server.requests[0].client_disconnected.wait, 2)
            assert task.cancelled()

    asyncio.run(cancel())


def test_break_closes_an_idle_socket(server):
    flux = create_mock_model(server.reply(Reply(encode_event("a"), HANG))).stream("Hi")
    for _ in flux:
        break
    assert server.requests[0].client_disconnected.wait(2)

    async def break_after_first_chunk():
        async for _ in flux:
            break
        assert await asyncio.to_thread(server.requests[1].client_disconnected.wait, 2)

    asyncio.run(break_after_first_chunk())


@pytest.mark.parametrize("seconds", [0, -1, "5", float("nan")])
def test_timeout_must_be_a_positive_number(seconds):
    with pytest.raises(ConfigurationError, match="idle"):
        Timeouts(idle=seconds)
