"""A caller's httpx or httpx2 client."""

import asyncio
import gzip
import json
import multiprocessing
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import httpx2
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import StreamEnded

import reactive_chat as rc
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, RESET, Reply, Server, build_json_reply, run_tcp_server, wait_until

KEY = "sk-Zq81xLm40PvR7tYw"


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def package(request):
    return request.param


@pytest.fixture
def create_model(server, package):
    server.reply(Reply(encode_response("a")))

    def create(options=None, **settings):
        client = package.AsyncClient(verify=False, **settings)
        return create_mock_model(server, api_key=KEY, http_client=client, **options or {})

    return create


def assert_key_is_absent(error):
    assert KEY not in repr(error) + repr(vars(error))
    assert error.__context__ is error.__cause__ is None


async def raise_for_status(response):
    response.raise_for_status()


async def read_body(response):
    await response.aread()


async def read_and_raise(response):
    await response.aread()
    raise LookupError(response.json(), response.request.headers)


@pytest.mark.parametrize(
    ("reply", "error_class"),
    [
        (Reply(RESET, status=None), rc.ChatConnectionError),
        (Reply(encode_event("a"), 0.01, RESET), rc.TruncatedStreamError),
        (build_json_reply({"error": f"Invalid key {KEY}"}, 401), rc.AuthenticationError),
    ],
)
def test_errors_are_mapped_and_omit_the_key(server, create_model, reply, error_class):
    server.reply(reply)
    with pytest.raises(error_class) as caught:
        create_model({"retries": 0}).call("Hi")
    assert_key_is_absent(caught.value)


def test_connection_error_is_retried(server, create_model):
    server.reply(Reply(RESET, status=None), Reply(encode_response("a")))
    assert create_model().call("Hi").text == "a"


@pytest.mark.parametrize("hook", [raise_for_status, read_and_raise])
@pytest.mark.parametrize(
    ("status", "code", "error_class"),
    [
        (401, "invalid_api_key", rc.AuthenticationError),
        (429, "insufficient_quota", rc.QuotaExceededError),
        (400, "context_length_exceeded", rc.ContextTooLongError),
    ],
)
def test_hook_that_raises_on_a_status_gives_the_mapped_error_once(
    server, create_model, hook, status, code, error_class
):
    body = gzip.compress(json.dumps({"error": {"message": f"Refused {KEY}", "code": code}}).encode())
    server.reply(Reply(body, status=status, headers={"content-encoding": "gzip"}))
    with pytest.raises(error_class, match="Refused") as caught:
        create_model(event_hooks={"response": [hook]}).call("Hi")
    assert (caught.value.status, len(server.requests)) == (status, 1)
    assert_key_is_absent(caught.value)


def test_hooks_run_once_for_each_attempt_and_are_not_modified(server, package):
    server.reply(build_json_reply({}, 503, {"retry-after": "0"}), Reply(encode_response("a")))
    statuses = []

    async def add_header(request):
        request.headers["x-hook"] = "1"

    async def record_status(response):
        await response.aread()
        statuses.append(response.status_code)

    hooks = {"request": [add_header], "response": [record_status, raise_for_status]}
    client = package.AsyncClient(verify=False, event_hooks=hooks)
    assert create_mock_model(server, http_client=client).call("Hi").text == "a"
    assert statuses == [503, 200] and client.event_hooks == hooks
    assert [request.headers["x-hook"] for request in server.requests] == ["1", "1"]


@pytest.mark.parametrize(("event", "request_count"), [("request", 0), ("response", 1)])
@pytest.mark.parametrize("error_class", [RuntimeError, PermissionError, httpx.ConnectError])
def test_error_of_a_hook_is_not_retried(server, create_model, event, request_count, error_class):
    async def refuse(_):
        raise error_class("Refused by policy")

    with pytest.raises(error_class, match="policy"):
        create_model(event_hooks={event: [refuse]}).call("Hi")
    assert len(server.requests) == request_count


def test_connection_error_while_a_hook_reads_the_body_is_retried(server, create_model):
    model = create_model(event_hooks={"response": [read_body]})
    server.reply(Reply(encode_event("b"), 0.01, RESET), Reply(encode_response("a")))
    assert model.call("Hi").text == "a"


def test_connection_error_after_an_auth_challenge_is_not_reported_as_401(server, create_model, package):
    class ChallengeAuth(package.Auth):
        def auth_flow(self, request):
            yield request
            yield request

    model = create_model({"retries": 0}, auth=ChallengeAuth(), event_hooks={"response": [read_body]})
    server.reply(build_json_reply({}, 401), Reply(RESET, status=None))
    with pytest.raises(rc.ChatConnectionError):
        model.call("Hi")


def test_token_request_of_an_auth_flow_is_sent_once_on_each_loop(create_model, package):
    class TokenAuth(package.Auth):
        def auth_flow(self, request):
            yield package.Request("POST", token_server.url)
            yield request

    with Server().reply(build_json_reply({})) as token_server:
        model = create_model({"retries": 0}, auth=TokenAuth())
        assert [asyncio.run(model.acall("Hi")).text for _ in range(3)] == ["a"] * 3
    assert len(token_server.requests) == 3


class Http2Handler(socketserver.BaseRequestHandler):
    def handle(self):
        connection = H2Connection(H2Configuration(client_side=False))
        connection.initiate_connection()
        with suppress(OSError):
            while data := self.request.recv(65536):
                for event in connection.receive_data(data):
                    if isinstance(event, StreamEnded):
                        self.server.requests.append(event)
                        connection.send_headers(event.stream_id, [(":status", "200")])
                        connection.send_data(event.stream_id, b"".join(encode_response("a")), end_stream=True)
                self.request.sendall(connection.data_to_send())


@pytest.fixture
def http2_server():
    with run_tcp_server(Http2Handler) as started:
        started.url, started.requests = f"http://{started.address}", []
        yield started


def test_http2_client_needs_no_retry_on_another_loop(http2_server, package):
    client = package.AsyncClient(http1=False, http2=True, verify=False)
    model = create_mock_model(http2_server, http_client=client, retries=0)

    async def call_in_each_way():
        responses = [*await asyncio.gather(*(model.acall("Hi") for _ in range(3))), model.call("Hi")]
        return [response.text for response in [*responses, await model.acall("Hi")]]

    assert [asyncio.run(call_in_each_way()) for _ in range(3)] == [["a"] * 5] * 3
    assert len(http2_server.requests) == 15


@pytest.mark.parametrize("reply", [Reply(HANG, status=None), Reply(encode_event("a"), HANG)])
def test_read_timeout_of_the_client_applies(server, create_model, package, reply):
    server.reply(reply)
    with pytest.raises(rc.ChatTimeoutError, match="read timeout of http_client") as caught:
        create_model({"retries": 0}, timeout=package.Timeout(30, read=0.05)).call("Hi")
    assert_key_is_absent(caught.value)


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {}, (10, None)),
        ({"timeout": 60}, {}, (60, 60)),
        ({"timeout": 60}, {"timeouts": rc.Timeouts(connect=3)}, (3, 60)),
    ],
)
def test_timeout_precedence(create_model, settings, options, expected):
    timeouts = {}

    async def record_timeouts(request):
        timeouts.update(request.extensions["timeout"])

    create_model(options, event_hooks={"request": [record_timeouts]}, **settings).call("Hi")
    assert (timeouts["connect"], timeouts["read"]) == expected


def test_user_agent_precedence(server, create_model):
    create_model().call("Hi")
    model = create_model(headers={"User-Agent": "client"})
    model.call("Hi")
    model.call("Hi", extra_headers={"User-Agent": "request"})
    assert [item.headers["user-agent"] for item in server.requests] == ["reactive-chat", "client", "request"]


def test_closed_client_is_a_configuration_error(server, package):
    asyncio.run((client := package.AsyncClient(verify=False)).aclose())
    with pytest.raises(rc.ConfigurationError, match="closed"):
        create_mock_model(server, http_client=client).call("Hi")


@pytest.mark.parametrize("fixture_name", ["server", "tls_server"])
def test_loops_that_take_turns_send_each_request_once(request, package, fixture_name):
    server = request.getfixturevalue(fixture_name).reply(Reply(encode_response("a")))
    model = create_mock_model(server, http_client=package.AsyncClient(verify=False), retries=0)

    async def call_in_each_way():
        responses = [*await asyncio.gather(model.acall("Hi"), model.acall("Hi")), model.call("Hi")]
        return [response.text for response in [*responses, await model.acall("Hi")]]

    assert [asyncio.run(call_in_each_way()) for _ in range(3)] == [["a"] * 4] * 3
    assert len(server.requests) == 12


def test_one_loop_reuses_its_connection(server, create_model):
    async def call_twice(model):
        await model.acall("Hi")
        await model.acall("Hi")

    asyncio.run(call_twice(create_model()))
    assert len(server.sockets) == 1


def test_concurrent_loops_send_each_request_once(server, create_model):
    model = create_model({"retries": 0, "timeouts": rc.Timeouts(connect=100)})
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: asyncio.run(model.acall("Hi")).text, range(40)))
    assert texts == ["a"] * 40 and len(server.requests) == 40


def test_wait_for_another_loop_ends_at_the_connect_timeout(server, create_model):
    server.reply(Reply(proceed := threading.Event(), *encode_response("a")))
    model = create_model()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(model.call, "Hi")
        wait_until(lambda: server.requests)
        with pytest.raises(rc.ConfigurationError, match="another event loop"):
            asyncio.run(model.acall("Hi", timeouts=rc.Timeouts(connect=0.02)))
        proceed.set()
    assert (first.result().text, len(server.requests)) == ("a", 1)


def test_stale_connection_of_the_callers_own_request_is_not_retried(server, package):
    server.reply(Reply(encode_response("a")))
    client = package.AsyncClient(verify=False)
    asyncio.run(client.post(f"{server.url}/other"))
    with pytest.raises(rc.ChatConnectionError, match="another event loop") as caught:
        create_mock_model(server, http_client=client).call("Hi")
    assert not caught.value.retryable and len(server.requests) <= 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_use_the_connections_of_its_parent(server, create_model):
    def call_in_child():
        with pytest.raises(rc.ConfigurationError, match="fork"):
            model.call("Hi")

    (model := create_model()).call("Hi")
    (child := multiprocessing.get_context("fork").Process(target=call_in_child)).start()
    child.join()
    assert (child.exitcode, model.call("Hi").text, len(server.requests)) == (0, "a", 2)


def test_a_closed_connection_that_looks_idle_is_replaced(server, monkeypatch):
    """Its descriptor can be reused by another thread while the pool polls it."""
    monkeypatch.setattr("httpcore2._backends.anyio.is_socket_readable", lambda _: False)
    server.reply(Reply(encode_response("a")))
    model = create_mock_model(server, http_client=httpx2.AsyncClient(verify=False), retries=0)
    assert [asyncio.run(model.acall("Hi")).text for _ in range(3)] == ["a"] * 3
    assert len(server.requests) == 3
