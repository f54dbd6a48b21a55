"""A browser `EventSource` that the page never closes, so that it reconnects automatically."""

import asyncio
import threading
from contextlib import suppress

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from reactive_chat.web import chat_completions_response, sse_response
from tests.support.asgi import serve  # noqa: F401
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

PAGE_HTML = """<script>
const events = [], source = new EventSource("/chat");
for (const name of ["text", "done", "error", "message"])
  source.addEventListener(name, (event) => event.data && events.push([name, event.data]));
</script>"""
TEXT_EVENT = ["text", '{"text":" a\\n\\n","index":0}']


@pytest.fixture
def open_page(browser, server, serve):  # noqa: F811
    """Setting `open_page.disconnect` drops the open connection, as a proxy might."""

    def open_page(reply, respond=sse_response, first_chunk_wait=120):
        flux, app = create_mock_model(server.reply(reply)).stream("Hi"), FastAPI()
        app.get("/")(lambda: HTMLResponse(PAGE_HTML))
        app.get("/chat")(lambda: respond(flux, first_chunk_wait=first_chunk_wait))

        async def interruptible_app(scope, receive, send):
            if scope.get("path") != "/chat":
                return await app(scope, receive, send)
            open_page.request_count += 1
            task = asyncio.create_task(app(scope, receive, send))
            while not (await asyncio.wait([task], timeout=0.01))[0]:
                if open_page.disconnect.is_set():
                    open_page.disconnect.clear()
                    task.cancel()
            with suppress(asyncio.CancelledError):
                await task

        page.goto(serve(interruptible_app))
        return page

    open_page.disconnect, open_page.request_count = threading.Event(), 0
    with browser.new_page() as page:
        page.set_default_timeout(60_000)
        yield open_page


def get_events_after_close(page):
    page.wait_for_function("source.readyState === EventSource.CLOSED")
    return page.evaluate("events")


def test_reconnecting_after_completion_sends_no_model_request(server, open_page):
    assert get_events_after_close(open_page(Reply(*encode_response(" a\n\n")))) == [
        TEXT_EVENT,
        ["done", "{}"],
    ]
    assert (open_page.request_count, len(server.requests)) == (2, 1)


def test_reconnecting_to_a_chat_completions_stream_sends_no_model_request(server, open_page):
    page = open_page(Reply(*encode_response("Hi")), chat_completions_response)
    assert get_events_after_close(page)[-1] == ["message", "[DONE]"]
    assert (open_page.request_count, len(server.requests)) == (2, 1)


def test_reconnecting_after_an_error_sends_no_model_request(server, open_page):
    events = get_events_after_close(open_page(Reply(encode_event(" a\n\n"), TRUNCATE)))
    assert [name for name, _ in events] == ["text", "error"]
    assert (open_page.request_count, len(server.requests)) == (2, 1)


def test_an_error_status_is_not_retried(server, open_page):
    assert get_events_after_close(open_page(build_json_reply({"error": {"message": "No"}}, 401))) == []
    assert (open_page.request_count, len(server.requests)) == (1, 1)


@pytest.mark.parametrize("has_text", [True, False])
def test_reconnecting_after_a_disconnect_sends_no_model_request(server, open_page, has_text):
    page = open_page(Reply(encode_event(" a\n\n" if has_text else ""), HANG), first_chunk_wait=0)
    page.wait_for_function(f"source.readyState === EventSource.OPEN && events.length === {int(has_text)}")
    wait_until(lambda: server.requests)
    open_page.disconnect.set()
    assert get_events_after_close(page) == [TEXT_EVENT] * has_text
    assert (open_page.request_count, len(server.requests)) == (2, 1)
    assert server.requests[0].client_disconnected.wait(60)


def test_a_tab_closed_before_the_first_chunk_closes_the_providers_socket(server, open_page):
    page = open_page(Reply(HANG))
    wait_until(lambda: server.requests)
    page.close()
    assert server.requests[0].client_disconnected.wait(60)
