"""The proxy variables, with HTTP and SOCKS proxies on loopback."""

import asyncio
import select
import socket
import socketserver
import sys

import pytest

import reactive_chat as rc
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import Reply, Server, run_tcp_server


def call_on_new_loop(model):
    """A loop reads the environment at its first request."""
    return asyncio.run(model.acall("Hi")).text


@pytest.fixture
def proxy(server):
    server.reply(Reply(encode_response("direct")))
    with Server() as started:
        yield started.reply(Reply(encode_response("proxied")))


class Socks5Handler(socketserver.BaseRequestHandler):
    """Requires the password `secret`, and connects every request to the requested port on loopback."""

    def handle(self):
        client = self.request
        client.recv(256)
        client.sendall(b"\x05\x02")
        is_authorized = client.recv(256).endswith(b"secret")
        client.sendall(b"\x01\x00" if is_authorized else b"\x01\x01")
        if not is_authorized:
            return
        command = client.recv(256)
        self.server.addresses.append(command[4:-2])
        with socket.create_connection(("127.0.0.1", int.from_bytes(command[-2:]))) as upstream:
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(65536):
                (upstream if source is client else client).sendall(data)


@pytest.fixture
def socks_proxy():
    with run_tcp_server(Socks5Handler) as started:
        started.addresses = []
        yield started


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("prefix", ["http://", ""])
def test_proxy_variables_select_the_route(server, proxy, monkeypatch, variable, prefix):
    monkeypatch.setenv(variable, proxy.url.replace("http://", f"{prefix}me:secret@"))
    assert call_on_new_loop(create_mock_model(server)) == "proxied"
    assert proxy.requests[0].path == f"{server.url}/v1/chat/completions"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"


@pytest.mark.parametrize(
    ("host", "no_proxy", "expected"),
    [
        ("127.0.0.1", "127.0.0.1", "direct"),
        ("127.0.0.1", "*", "direct"),
        ("127.0.0.1", "example.test, *", "direct"),
        ("127.0.0.1", "::1/128,fd00::/8,[::1],[::1]:80,<local>,:,127.0.0.0/8", "direct"),
        ("127.0.0.1", "example.test 127.0.0.1:{port}", "direct"),
        ("127.0.0.1", "http://127.0.0.1", "direct"),
        ("127.0.0.1", "https://127.0.0.1,127.0.0.1:1,10.0.0.0/8,::1,::1/128,.,", "proxied"),
        ("localhost", "LocalHost", "direct"),
        ("localhost", ".localhost", "direct"),
        ("localhost", "*.localhost", "direct"),
        ("localhost", "host,api.localhost", "proxied"),
    ],
)
def test_no_proxy_values(server, proxy, monkeypatch, host, no_proxy, expected):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", no_proxy.format(port=server.server_port))
    model = rc.chat_model("openai-compatible:m", base_url=server.url.replace("127.0.0.1", host))
    assert call_on_new_loop(model) == expected


@pytest.mark.parametrize("value", ["socks://me:secret@127.0.0.1:1", "http://", "http://127.0.0.1:secret"])
def test_invalid_proxy_url_fails_only_requests_that_use_it(server, proxy, monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(rc.ConfigurationError, match="ALL_PROXY") as caught:
        call_on_new_loop(create_mock_model(server))
    assert "secret" not in str(caught.value) and not server.sockets
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert call_on_new_loop(create_mock_model(server)) == "proxied"


@pytest.mark.parametrize("fixture_name", ["server", "tls_server"])
def test_socks_proxy_carries_the_stream(request, socks_proxy, monkeypatch, fixture_name):
    first, *rest = encode_response("a", "b")
    server = request.getfixturevalue(fixture_name).reply(Reply(first, 0.01, *rest))
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:secret@{socks_proxy.address}")
    assert call_on_new_loop(create_mock_model(server)) == "ab"
    assert socks_proxy.addresses == [socket.inet_aton("127.0.0.1")]


def test_socks_proxy_resolves_the_host_name(server, socks_proxy, monkeypatch):
    server.reply(Reply(encode_response("a")))
    monkeypatch.setenv("ALL_PROXY", f"socks5h://me:secret@{socks_proxy.address}")
    model = rc.chat_model("openai-compatible:m", base_url=f"http://localhost:{server.server_port}")
    assert call_on_new_loop(model) == "a"
    assert socks_proxy.addresses == [b"\x09localhost"]


def test_socks_rejection_is_a_connection_error(server, socks_proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:incorrect@{socks_proxy.address}")
    with pytest.raises(rc.ChatConnectionError, match="authentication") as caught:
        call_on_new_loop(create_mock_model(server, retries=0))
    assert "incorrect" not in str(caught.value) and not server.sockets


def test_socks_without_the_extra_sends_nothing(server, proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp_socks", None)
    monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
    with pytest.raises(rc.ConfigurationError, match=r"pip install .*\[socks\]"):
        call_on_new_loop(create_mock_model(server))
    assert not server.sockets and not proxy.sockets
