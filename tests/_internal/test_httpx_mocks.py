"""A mock of httpx intercepts requests on the default transport."""

import asyncio
import functools
import sys

import httpx
import pytest
import respx

import reactive_chat as rc
from reactive_chat._internal.compat.httpx_mocks import is_httpx_mocked
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import Reply

MOCKED_BODY = b"".join(encode_response("mocked"))


@pytest.fixture
def model(server):
    return create_mock_model(server.reply(Reply(encode_response("real"))))


def test_unmodified_httpx_is_not_reported_as_mocked():
    httpx.AsyncClient(verify=False)  # Imports httpcore.
    assert not is_httpx_mocked()


@pytest.mark.parametrize("using", ["httpcore", "httpx"])
def test_respx_intercepts_only_while_it_is_active(server, model, using):
    assert model.call("Hi").text == "real"
    with respx.mock(using=using) as router:
        route = router.post(f"{server.url}/v1/chat/completions").respond(content=MOCKED_BODY)
        assert model.call("Hi").text == asyncio.run(model.acall("Hi")).text == "mocked"
        assert route.call_count == 2
        assert route.calls.last.request.headers["authorization"] == "Bearer sk-test-key"
    assert (model.call("Hi").text, len(server.requests)) == ("real", 2)


def test_request_without_a_respx_route_is_not_sent(server, model):
    with respx.mock, pytest.raises(AssertionError, match="not mocked"):
        model.call("Hi")
    assert not server.sockets


def test_respx_errors_and_pass_through(server, model):
    with respx.mock:
        route = respx.post().respond(401, json={"error": "Invalid key"})
        with pytest.raises(rc.AuthenticationError):
            model.call("Hi")
        route.pass_through()
        assert model.call("Hi").text == "real"


@pytest.mark.parametrize("scheme", ["socks4", "socks5"])
def test_socks_proxy_does_not_prevent_mocking_and_is_not_bypassed(server, model, monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("http_proxy", server.url.replace("http", scheme))
    monkeypatch.setenv("no_proxy", "")
    with respx.mock:
        route = respx.post().respond(content=MOCKED_BODY)
        assert asyncio.run(model.acall("Hi")).text == "mocked"
        route.pass_through()
        with pytest.raises(rc.ConfigurationError, match="SOCKS5"):
            asyncio.run(model.acall("Hi"))
    assert not server.sockets


def test_replaced_transport_method_intercepts(server, model, monkeypatch):
    """pytest-httpx replaces this method. Its pin of an older httpx excludes it from the `test` extra."""

    @functools.wraps(httpx.AsyncHTTPTransport.handle_async_request)
    async def handle_request(transport, request):
        return httpx.Response(200, content=MOCKED_BODY)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", handle_request)
    assert model.call("Hi").text == "mocked" and not server.sockets
