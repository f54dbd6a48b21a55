"""The recipes of docs/recipes.md, each as a real server."""

import json
import threading
from contextlib import contextmanager
from uuid import uuid4

import httpx
import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.e2e.test_docs import extract_examples
from tests.support import example_servers
from tests.support.example_servers import (
    RECIPES_PAGE,
    ROOT,
    build_environment,
    get_message_texts,
    run_example_server,
)
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

ERROR_REPLY = build_json_reply({"error": {"message": "Secret detail"}}, status=401)
QUESTION = {"question": "Why?"}
TIMEOUT_SECONDS = 60
expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

provider, module_provider = example_servers.provider, example_servers.module_provider


def create_recipe_fixture(name, **environment):
    @pytest.fixture(scope="module")
    def recipe_url(module_provider):
        with run_example_server(name, **build_environment(module_provider), **environment) as url:
            yield url

    return recipe_url


websocket_url = create_recipe_fixture("websocket_chat")
flask_url = create_recipe_fixture("flask_view")
streamlit_url = create_recipe_fixture("streamlit_chat", STREAMLIT_SERVER_HEADLESS="true")
runs_url = create_recipe_fixture("durable_run")


def generate_infinite_reply():
    while True:
        yield encode_event("more ")
        yield 0.01


def test_documented_recipes_match_the_example_files():
    files = (ROOT / "docs/examples/recipes").glob("*.py")
    assert sorted(extract_examples(RECIPES_PAGE)) == sorted(file.read_text() for file in files)


def open_socket(url, origin=None):
    return connect(f"ws{url.removeprefix('http')}/chat", origin=origin or url, proxy=None)


def receive_messages(socket, count):
    return [tuple(json.loads(socket.recv(TIMEOUT_SECONDS)).values()) for _ in range(count)]


def test_websocket_supersedes_keeps_history_and_cancels_on_close(websocket_url, provider):
    provider.reply(
        Reply(encode_event("One"), HANG),
        Reply(*encode_response(" Two", "\n")),
        Reply(encode_event("Three"), HANG),
    )
    with open_socket(websocket_url) as socket:
        socket.send("a")
        assert receive_messages(socket, 2) == [("start",), ("text", "One")]
        socket.send("b")
        assert receive_messages(socket, 4) == [("start",), ("text", " Two"), ("text", "\n"), ("done",)]
        assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
        socket.send("c")
        assert receive_messages(socket, 2) == [("start",), ("text", "Three")]
    assert provider.requests[2].client_disconnected.wait(TIMEOUT_SECONDS)
    assert get_message_texts(provider.requests[2]) == ["a", "One", "b", " Two\n", "c"]


def test_websocket_stays_open_after_a_failed_answer(websocket_url, provider):
    provider.reply(ERROR_REPLY, Reply(*encode_response("Fine")))
    with open_socket(websocket_url) as socket:
        socket.send("a")
        assert receive_messages(socket, 2) == [("start",), ("error", "AuthenticationError")]
        socket.send("b")
        assert receive_messages(socket, 3) == [("start",), ("text", "Fine"), ("done",)]
    assert get_message_texts(provider.requests[1]) == ["b"]


def test_websocket_rejects_another_origin(websocket_url, provider):
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(websocket_url, origin=provider.url)


def test_flask_streams_deltas_without_buffering(flask_url, provider):
    resume = threading.Event()
    provider.reply(Reply(encode_event("One\n"), resume, *encode_response(" two")))
    with httpx.stream("POST", f"{flask_url}/ask", json=QUESTION, timeout=TIMEOUT_SECONDS) as response:
        lines = map(json.loads, response.iter_lines())
        assert next(lines) == {"type": "text", "text": "One\n"}
        resume.set()
        assert list(lines) == [{"type": "text", "text": " two"}, {"type": "done"}]


def test_flask_reports_a_truncated_stream(flask_url, provider):
    provider.reply(Reply(encode_event("One"), TRUNCATE))
    lines = httpx.post(f"{flask_url}/ask", json=QUESTION, timeout=TIMEOUT_SECONDS).text.splitlines()
    assert [json.loads(line)["type"] for line in lines] == ["text", "error"]


def test_flask_cancels_the_request_when_the_client_disconnects(flask_url, provider):
    provider.reply(Reply(generate_infinite_reply()))
    with httpx.stream("POST", f"{flask_url}/ask", json=QUESTION, timeout=TIMEOUT_SECONDS) as response:
        next(response.iter_lines())
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)


def test_streamlit_streams_supersedes_and_shows_text(streamlit_url, provider, browser):
    markup = "![picture](/picture.png) <b>bold</b>"
    provider.reply(Reply(encode_event("One"), HANG), Reply(*encode_response(markup)))
    page = browser.new_page()
    page.set_default_timeout(2 * TIMEOUT_SECONDS * 1000)
    page.goto(streamlit_url)
    box, messages = page.get_by_placeholder("Ask something"), page.get_by_test_id("stText")
    box.fill("first")
    box.press("Enter")
    expect(messages.last).to_have_text("One")
    box.fill("second")
    box.press("Enter")
    expect(messages.last).to_have_text(markup)
    expect(messages).to_have_text(["first", "One", "second", markup])
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)
    assert get_message_texts(provider.requests[1]) == ["first", "One", "second"]


@contextmanager
def open_event_stream(method, url, **options):
    """Send a request and yield an iterator over its SSE events, as `(name, data)` pairs."""

    def parse_events(lines):
        for line in lines:
            if line.startswith("event: "):
                yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))

    with httpx.stream(method, url, timeout=TIMEOUT_SECONDS, **options) as response:
        yield parse_events(response.raise_for_status().iter_lines())


def build_text_event(text):
    return "text", {"text": text, "index": 0}


def start_run(runs_url):
    response = httpx.post(f"{runs_url}/runs", json=QUESTION, timeout=TIMEOUT_SECONDS)
    return f"{runs_url}/runs/{response.json()['id']}"


def test_stop_ends_one_answer_with_its_finish_and_usage(runs_url, provider):
    resume = threading.Event()
    provider.reply(Reply(encode_event("One"), resume, *encode_response(" two")))
    url, other_url = start_run(runs_url), start_run(runs_url)
    with open_event_stream("GET", url) as stopped, open_event_stream("GET", other_url) as other:
        assert next(stopped) == next(other) == build_text_event("One")
        assert httpx.post(f"{url}/stop", timeout=TIMEOUT_SECONDS).status_code == 204
        final_events = dict(stopped)
        wait_until(lambda: any(request.client_disconnected.is_set() for request in provider.requests))
        resume.set()
        assert dict(other)["finish"]["reason"] == "stop"
    assert list(final_events) == ["finish", "usage", "done"]
    assert final_events["finish"]["reason"] == "cancelled"
    assert final_events["usage"]["estimated"] and final_events["usage"]["completion_tokens"] > 0


def test_stop_before_the_first_text(runs_url, provider):
    provider.reply(Reply(HANG))
    url = start_run(runs_url)
    wait_until(lambda: provider.requests, TIMEOUT_SECONDS)
    httpx.post(f"{url}/stop", timeout=TIMEOUT_SECONDS)
    assert '"reason":"cancelled"' in httpx.get(url, timeout=TIMEOUT_SECONDS).text
    assert provider.requests[0].client_disconnected.wait(TIMEOUT_SECONDS)


def test_every_client_receives_all_events_of_a_shared_run(runs_url, provider):
    resume = threading.Event()
    provider.reply(Reply(encode_event("One"), resume, *encode_response(" two")))
    url = start_run(runs_url)
    with open_event_stream("GET", url) as disconnecting_client:
        assert next(disconnecting_client) == build_text_event("One")
    with open_event_stream("GET", url) as first, open_event_stream("GET", url) as second:
        assert next(first) == next(second) == build_text_event("One")
        resume.set()
        rest = list(first)
        assert list(second) == rest
    assert [name for name, _ in rest] == ["text", "finish", "usage", "done"]
    with open_event_stream("GET", url) as late_client:
        assert list(late_client) == [build_text_event("One"), *rest]
    assert len(provider.requests) == 1


def test_a_late_client_receives_a_long_replay_and_the_error(runs_url, provider):
    words = [f"{number} " for number in range(5000)]
    provider.reply(Reply(*map(encode_event, words), TRUNCATE))
    url = start_run(runs_url)
    for _ in range(2):
        with open_event_stream("GET", url) as events:
            *texts, (last, _) = events
        assert (texts, last) == ([*map(build_text_event, words)], "error")
    assert len(provider.requests) == 1


def test_an_unknown_run_is_not_found(runs_url):
    assert httpx.get(f"{runs_url}/runs/{uuid4()}", timeout=TIMEOUT_SECONDS).status_code == 404
    assert httpx.post(f"{runs_url}/runs/{uuid4()}/stop", timeout=TIMEOUT_SECONDS).status_code == 404
