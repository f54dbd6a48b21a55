"""`sse_response`, on real uvicorn."""

import asyncio
import dataclasses
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import pydantic
import pytest
import reactivex
from fastapi import BackgroundTasks, FastAPI, HTTPException
from reactivex import operators as ops
from reactivex.scheduler import NewThreadScheduler
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Route

import reactive_chat as rc
from reactive_chat import ChatClient, Flux, ProviderState, Reasoning, ToolCall, Usage
from reactive_chat.testing import FakeChatModel
from reactive_chat.web import chat_completions_response, sse_response
from tests.support.asgi import serve  # noqa: F401
from tests.support.openai_chat import create_mock_model, encode_event, encode_response, encode_usage
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

EDGE_CASE_TEXTS = [" a", "\n\n", "\r\n", "  ", "data: x\n\nevent: done", "\u2028\x85", "天空🌤", "\0"]


@pytest.fixture
def serve_stream(serve):  # noqa: F811
    def serve_stream(flux, respond=sse_response, **options):
        return serve(Starlette(routes=[Route("/", lambda request: respond(flux, **options))]))

    return serve_stream


def send_get(url, **options):
    return httpx.get(url, timeout=30, **options)


def parse_events(response):
    blocks = [dict(line.split(": ", 1) for line in b.splitlines()) for b in response.text.split("\n\n")]
    return [(block["event"], json.loads(block["data"])) for block in blocks if "data" in block]


def get_event_names(events):
    return [name for name, _ in events]


def get_payloads(events, expected):
    return [data for name, data in events if name == expected]


@contextmanager
def connect_client(url):
    """A client that sends a request, and reads only when the test does."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
        yield connection


def read_until(connection, expected):
    received = b""
    while expected not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece
    return received


@pytest.mark.parametrize("path", ["/plain", "/async"])
def test_fastapi_handler_streams_text_unchanged(server, serve, path):  # noqa: F811
    flux, app = (
        create_mock_model(server.reply(Reply(*encode_response(*EDGE_CASE_TEXTS)))).stream("Hi"),
        FastAPI(),
    )
    app.get("/plain")(lambda: sse_response(flux))

    @app.get("/async")
    async def handle_request():
        return sse_response(flux)

    response = send_get(serve(app) + path)
    events = parse_events(response)
    assert [text["text"] for text in get_payloads(events, "text")] == EDGE_CASE_TEXTS
    assert get_event_names(events)[-3:] == ["finish", "usage", "done"]
    assert get_payloads(events, "finish") == [{"reason": "stop", "index": 0}]
    assert get_payloads(events, "usage")[0]["total_tokens"] == 5 + len(EDGE_CASE_TEXTS)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-accel-buffering"] == "no"


def test_text_and_data_from_any_observable_on_any_thread(serve_stream):
    @dataclasses.dataclass
    class Point:
        x: int

    class City(pydantic.BaseModel):
        name: str

    items = reactivex.of("\ud83c", "", {"a": [None]}, Point(1), City(name="Oslo"), float("nan"))
    flux = Flux.wrap(items).pipe(ops.observe_on(NewThreadScheduler()))
    assert parse_events(send_get(serve_stream(flux))) == [
        ("text", {"text": "\ud83c", "index": 0}),
        *[("item", item) for item in ({"a": [None]}, {"x": 1}, {"name": "Oslo"}, None)],
        ("done", {}),
    ]
    assert parse_events(send_get(serve_stream(reactivex.empty()))) == [("done", {})]


def test_partials_are_items(serve_stream):
    class City(pydantic.BaseModel):
        name: str

    spec = ChatClient(FakeChatModel(('{"name": "Os', 'lo"}'))).prompt("Hi").output(City)
    assert get_payloads(parse_events(send_get(serve_stream(spec.stream().partials()))), "item")[-1] == {
        "name": "Oslo"
    }


@pytest.mark.parametrize(
    "item",
    [object(), {"deep": [rc.AssistantMessage([Reasoning("secret")])]}, ("label", ValueError("secret"))],
)
def test_private_or_unserializable_item_fails_and_is_logged(serve_stream, item, caplog):
    response = send_get(serve_stream(reactivex.just(item)))
    assert response.status_code == 500
    assert "secret" not in response.text
    assert "not JSON serializable" in caplog.text or "may be private" in caplog.text


def test_only_the_first_failure_of_a_response_is_logged(serve_stream, caplog):
    source = reactivex.concat(reactivex.of(object(), "b"), reactivex.throw(ValueError("late")))
    assert send_get(serve_stream(source)).status_code == 500
    assert "not JSON serializable" in caplog.text and "late" not in [
        str(r.exc_info[1]) for r in caplog.records
    ]


def test_invalid_arguments_are_rejected():
    with pytest.raises(rc.ConfigurationError, match="got StreamSpec"):
        sse_response(ChatClient(FakeChatModel("Hi")).prompt("Hi").stream())
    with pytest.raises(rc.ConfigurationError, match="heartbeat"):
        sse_response(reactivex.empty(), heartbeat=-1)


@pytest.mark.parametrize(
    ("flags", "expected_markers"),
    [
        ([], []),
        (["reasoning"], ["THOUGHT"]),
        (["tool_names"], ["lookup"]),
        (["tool_calls"], ["lookup", "ARGUMENT"]),
        (["tool_results"], ["lookup", "RESULT"]),
        (["reasoning", "tool_calls", "tool_results"], ["THOUGHT", "lookup", "ARGUMENT", "RESULT"]),
    ],
)
def test_flags_select_which_details_are_sent(serve_stream, flags, expected_markers):
    def lookup(key: str) -> str:
        if key == "bad":
            raise RuntimeError("DETAIL")
        return "RESULT"

    state = ProviderState("fake", {"signature": "OPAQUE"})
    calls = [
        ToolCall("1", "function", "lookup", '{"key": "ARGUMENT"}', state),
        ToolCall("2", "function", "lookup", '{"key": "bad"}'),
    ]
    model = FakeChatModel((Reasoning("THOUGHT", state), *calls, Usage(3, 4)), ("Found", Usage(10, 1)))
    flux = ChatClient(model, tools=[lookup]).prompt("Hi").stream().chat_response()
    response = send_get(serve_stream(flux, **dict.fromkeys(flags, True)))
    markers = ["THOUGHT", "lookup", "ARGUMENT", "RESULT", "OPAQUE", "DETAIL"]
    assert [marker for marker in markers if marker in response.text] == expected_markers
    assert [total["total_tokens"] for total in get_payloads(parse_events(response), "usage")] == [7, 18]


def test_repeated_usage_is_not_counted_twice(server, serve_stream):
    server.reply(Reply(encode_event("a"), encode_usage(5, 1), *encode_response("b", "c")))
    totals = get_payloads(
        parse_events(send_get(serve_stream(create_mock_model(server).stream("Hi")))), "usage"
    )
    assert (totals[-1]["prompt_tokens"], totals[-1]["total_tokens"]) == (5, 7)


@pytest.mark.parametrize(
    ("provider_status", "code", "expected_status"),
    [
        (401, "invalid_api_key", 502),
        (403, None, 502),
        (404, "model_not_found", 502),
        (429, "insufficient_quota", 502),
        (429, None, 429),
        (400, "context_length_exceeded", 400),
        (503, None, 503),
    ],
)
def test_provider_error_maps_to_a_status_without_details(
    server, serve_stream, caplog, provider_status, code, expected_status
):
    headers = {"www-authenticate": "Bearer", "retry-after": "7"}
    server.reply(
        build_json_reply({"error": {"message": "org-secret", "code": code}}, provider_status, headers)
    )
    response = send_get(serve_stream(create_mock_model(server, retries=0).stream("Hi"), first_chunk_wait=30))
    assert response.status_code == response.json()["error"]["status"] == expected_status
    assert "org-secret" not in response.text and "www-authenticate" not in response.headers
    assert "org-secret" in caplog.text
    assert expected_status != 429 or response.headers["retry-after"] == "7"


def test_an_exhausted_budget_is_a_429(server, serve_stream):
    client = ChatClient(create_mock_model(server), advisors=[rc.advisors.budget(tokens=1)])
    response = send_get(serve_stream(client.prompt("Hi there").stream().content(), first_chunk_wait=30))
    assert (response.status_code, response.json()["error"]["code"]) == (429, "budget_exceeded")
    assert server.requests == []


def test_application_can_customize_errors(serve_stream):
    failing = reactivex.throw(ValueError("secret"))
    assert send_get(serve_stream(failing, error_message=str)).json()["error"]["message"] == "secret"
    assert (
        send_get(serve_stream(failing, error_message=lambda _: 1 / 0)).json()["error"]["code"]
        == "internal_error"
    )
    refused = send_get(
        serve_stream(reactivex.throw(HTTPException(401, "Sign in", {"www-authenticate": "Basic"})))
    )
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Basic")


def test_a_failure_after_text_is_the_last_event(server, serve_stream):
    server.reply(Reply(encode_event("Hel"), TRUNCATE))
    events = parse_events(send_get(serve_stream(create_mock_model(server).stream("Hi"))))
    assert get_event_names(events) == ["text", "error"]
    assert events[1][1]["code"] == "model_error"


def test_slow_start_sends_headers_heartbeats_and_an_error_event(server, serve_stream):
    resume = threading.Event()
    server.reply(Reply(resume, TRUNCATE))
    with connect_client(
        serve_stream(create_mock_model(server, retries=0).stream("Hi"), first_chunk_wait=0.05, heartbeat=0.02)
    ) as connection:
        assert read_until(connection, b": ping").startswith(b"HTTP/1.1 200")
        resume.set()
        read_until(connection, b"event: error")


@pytest.mark.parametrize("has_middleware", [False, True])
@pytest.mark.parametrize("phase", ["no headers", "no chunk", "heartbeats", "text", "not streamed"])
def test_client_disconnect_closes_the_provider_socket(server, serve, caplog, phase, has_middleware):  # noqa: F811
    steps = [encode_event("Hel")] if phase in ("text", "not streamed") else []
    server.reply(Reply(*steps, HANG, status=None if phase == "no headers" else 200))
    flux, app = create_mock_model(server).stream("Hi"), FastAPI()
    if phase == "not streamed":
        app.get("/")(lambda: chat_completions_response(flux, stream=False))
    else:
        app.get("/")(lambda: sse_response(flux, first_chunk_wait=0 if phase == "heartbeats" else 100))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
        app.add_middleware(GZipMiddleware, minimum_size=1)
    with connect_client(serve(app)) as connection:
        wait_until(lambda: server.requests, 30)
        if phase in ("text", "heartbeats"):
            read_until(connection, b"Hel" if phase == "text" else b"id: 1")
    assert server.requests[0].client_disconnected.wait(10)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_slow_client_pauses_the_provider_without_data_loss(server, serve_stream):
    stop_sending = threading.Event()
    numbers = itertools.takewhile(lambda _: not stop_sending.is_set(), itertools.count())
    server.reply(Reply(itertools.chain((encode_event(f"{n:8000}") for n in numbers), encode_response())))
    with httpx.stream("GET", serve_stream(create_mock_model(server).stream("Hi")), timeout=30) as response:
        wait_until(lambda: server.requests and server.requests[0].bytes_sent, 30)
        sent = 0
        while sent != (sent := server.requests[0].bytes_sent):
            assert sent < 100_000_000
            time.sleep(0.5)
        stop_sending.set()
        response.read()
    events = parse_events(response)
    received = [int(text["text"]) for text in get_payloads(events, "text")]
    assert received == list(range(len(received))) and len(received) * 8200 >= sent
    assert get_event_names(events)[-1] == "done"


def test_head_and_a_reconnect_send_no_request(server, serve_stream):
    url = serve_stream(create_mock_model(server).stream("Hi"))
    assert httpx.head(url).status_code == 200
    assert send_get(url, headers={"last-event-id": "1"}).status_code == 204
    assert server.requests == []


@pytest.mark.parametrize("flux", [reactivex.just("Hi"), reactivex.throw(ValueError())])
def test_cookies_headers_and_background_tasks_work(serve, flux):  # noqa: F811
    app, task_finished = FastAPI(), threading.Event()

    @app.get("/")
    def handle_request(tasks: BackgroundTasks):
        tasks.add_task(task_finished.set)
        response = sse_response(flux, headers={"X-Run": "7"})
        response.set_cookie("visitor", "ada")
        return response

    response = send_get(serve(app))
    assert (response.cookies["visitor"], response.headers["x-run"]) == ("ada", "7")
    assert task_finished.wait(10)


def test_buffered_events_are_sent_in_one_write():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    scope = {"type": "http", "method": "GET", "headers": []}
    asyncio.run(sse_response(reactivex.of(*"abc"))(scope, lambda: asyncio.Future(), send))
    assert max(body.count(b"event: text") for body in sent) == 3


APP = """
import socket, sys, uvicorn
from fastapi import FastAPI
from reactive_chat import chat_model
from reactive_chat.web import sse_response

app, model = FastAPI(), chat_model("openai:x", base_url=sys.argv[1], api_key="k")
app.get("/")(lambda: sse_response(model.stream("Hi"), first_chunk_wait=100))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])
"""


def test_shutdown_ends_every_response_with_an_error(server):
    server.reply(Reply(encode_event("Hel"), HANG), Reply(HANG))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", APP, server.url], **pipes) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}"
            with connect_client(url) as streaming:
                read_until(streaming, b"Hel")
                with connect_client(url) as waiting:
                    wait_until(lambda: len(server.requests) == 2, 30)
                    process.terminate()
                    assert b"event: error" in read_until(streaming, b"shutting_down")
                    assert read_until(waiting, b"shutting_down").startswith(b"HTTP/1.1 503")
                    assert process.communicate(timeout=30)[1] == ""
        finally:
            process.kill()


def test_without_the_extra_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sse_starlette", None)
    with pytest.raises(ImportError, match=r"pip install .*\[web\]"):
        sse_response(reactivex.empty())
