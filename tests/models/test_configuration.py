"""Keys, names, options, clients, proxies and certificates."""

import asyncio
import logging
import os
import pickle
import ssl
import traceback

import httpx
import pytest
import trustme

import reactive_chat as rc
from reactive_chat import ConfigurationError, chat_model
from tests.support.openai_chat import create_mock_model, encode_response, encode_sse
from tests.support.server import Reply, Server, build_json_reply

KEY = "sk-Zq81xLm40PvR7tYw"


@pytest.fixture(autouse=True)
def set_env(monkeypatch, server):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)
    server.reply(Reply(encode_response("a")))
    return monkeypatch.setenv


@pytest.fixture
def other_server():
    with Server() as started:
        yield started.reply(Reply(encode_response("other")))


def call_on_new_loop(model):
    """A loop's connection pool reads the environment when it is created."""
    return asyncio.run(model.acall("Hi")).text


def test_environment_variables_configure_a_model(server, set_env):
    set_env("REACTIVE_CHAT_MODEL", "openai:ft:gpt/x:1")
    set_env("OPENAI_BASE_URL", server.url + "/v1/")
    set_env("OPENAI_API_KEY", f" {KEY}\r\n")
    assert chat_model().call("Hi").text == "a"
    (request,) = server.requests
    assert (request.path, request.json["model"]) == ("/v1/chat/completions", "ft:gpt/x:1")
    assert request.headers["authorization"] == f"Bearer {KEY}"


def test_api_key_variable_applies_to_its_vendor_only(server, set_env):
    set_env("OPENAI_API_KEY", KEY)
    with pytest.raises(rc.AuthenticationError, match="DEEPSEEK_API_KEY"):
        chat_model("deepseek:m", base_url=server.url).call("Hi")
    chat_model("vllm:m", base_url=server.url).call("Hi")
    chat_model("openai:m", base_url=server.url, api_key="").call("Hi")
    assert [request.headers.get("authorization") for request in server.requests] == [None, None]


def test_api_key_function_is_called_for_each_request(server):
    keys = iter(["one", "two", "three"])

    async def fetch_key():
        return next(keys)

    model = create_mock_model(server, api_key=lambda: next(keys))
    for item in model, model, create_mock_model(server, api_key=fetch_key):
        item.call("Hi")
    assert [r.headers["authorization"] for r in server.requests] == [
        "Bearer one",
        "Bearer two",
        "Bearer three",
    ]


@pytest.mark.parametrize(
    "reply",
    [
        build_json_reply({"error": {"message": f"Incorrect API key: {KEY}.", "code": KEY}}, 401),
        Reply(encode_sse({"error": f"Bearer {KEY} is wrong"})),
        Reply(f"data: {KEY}\n\n".encode()),
        Reply(f"<p>{'x' * 285} {KEY}</p>".encode(), status=403),
        Reply(status=307, headers={"location": f"/login/{KEY}"}),
    ],
    ids=["status", "event", "malformed", "truncated message", "redirect"],
)
def test_api_key_is_absent_from_errors_reprs_and_logs(server, caplog, reply):
    caplog.set_level(logging.DEBUG)
    model = create_mock_model(server.reply(reply), api_key=KEY, retries=0, extra_headers={"x-key": KEY})
    with pytest.raises(rc.ChatError) as caught:
        model.call("Hi")
    error = caught.value
    outputs = [
        model,
        model.default_options,
        model.stream("Hi"),
        vars(error),
        traceback.format_exception(error),
    ]
    assert KEY[:12] not in repr(outputs) + repr(error) + caplog.text


def test_redaction_preserves_other_query_values(server):
    server.reply(build_json_reply({"error": "Version 2024-10-21 is retired"}, 400))
    with pytest.raises(rc.BadRequestError, match="2024-10-21"):
        chat_model("openai:m", base_url=f"{server.url}/v1?api-version=2024-10-21", api_key=KEY).call("Hi")


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("custom_client", [False, True])
def test_a_redirect_is_not_followed(server, other_server, status, custom_client):
    server.reply(Reply(status=status, headers={"location": other_server.url + "/v1/chat/completions"}))

    async def call():
        async with httpx.AsyncClient(follow_redirects=True, verify=False) as client:
            await create_mock_model(server, http_client=client if custom_client else None).acall("Hi")

    with pytest.raises(rc.BadRequestError, match=f"redirect.*{other_server.url}"):
        asyncio.run(call())
    assert not other_server.sockets


def test_cookies_are_not_shared_between_models(server):
    server.reply(Reply(encode_response("a"), headers={"set-cookie": "account=1"}))
    for key in "one", "two":
        create_mock_model(server, api_key=key).call("Hi")
    assert "cookie" not in server.requests[1].headers


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("opnai:m", {}, "Did you mean 'openai'"),
        ("OpenAI:m", {}, "Did you mean 'openai'"),
        ("gpt-4o", {}, "provider:model"),
        ("openai:", {}, "openai:MODEL"),
        ("openai:m", {"temprature": 1}, "Did you mean 'temperature'"),
        ("openai:m", {"timeout": 1}, "Did you mean 'timeouts'"),
        ("openai:m", {"baseurl": "x"}, "Did you mean 'base_url'"),
        ("openai:m", {"max_retries": 1}, "Did you mean 'retries'"),
        ("openai:m", {"temperature": "hot"}, "temperature"),
        ("openai:m", {"max_tokens": 0}, "max_tokens"),
        ("openai:m", {"retries": -1}, "retries"),
        ("openai:m", {"meters": [print]}, "(?i)meter"),
        ("openai:m", {"top_k": 5}, "'top_k' is not supported by provider 'openai'"),
        ("deepseek:m", {"n": 2}, "'n' is not supported by provider 'deepseek'"),
        ("openai:m", {"base_url": "127.0.0.1/v1"}, "http://"),
        ("openai:m", {"api_key": f"{KEY}\nx-more: 1"}, "line break"),
        ("openai:m", {"api_key": f"“{KEY}”"}, "ASCII"),
        ("openai:m", {"extra_headers": {"x-note": "a\r\nb: c"}}, "x-note"),
        ("openai:m", {"extra_headers": {"x-note: a": "b"}}, "x-note"),
        ("openai:m", {"extra_body": {"x": object()}}, "JSON|object"),
    ],
)
def test_invalid_argument_is_named_and_no_request_is_sent(server, name, options, pattern):
    with pytest.raises(ConfigurationError, match=pattern) as caught:
        chat_model(name, **({"base_url": server.url, "api_key": KEY} | options)).call("Hi")
    assert not server.requests and KEY not in str(caught.value)


def test_request_options_override_model_options(server):
    model = create_mock_model(
        server, temperature=1, seed=3, extra_body={"a": {"b": 1}}, extra_headers={"X-A": "1"}
    )
    model.call("Hi", temperature=0, extra_body={"a": {"c": 2}}, extra_headers={"Authorization": "Key 2"})
    model.call("Hi")
    assert [
        (r.json["temperature"], r.json["seed"], r.json["a"], r.headers["x-a"], r.headers["authorization"])
        for r in server.requests
    ] == [(0, 3, {"b": 1, "c": 2}, "1", "Key 2"), (1, 3, {"b": 1}, "1", "Bearer sk-test-key")]


def test_base_url_query_is_preserved(server):
    chat_model("openai:m", base_url=f"{server.url}/v1/?api-version=1", api_key="").call("Hi")
    assert server.requests[0].path == "/v1/chat/completions?api-version=1"


def test_a_password_in_the_base_url_is_basic_authentication(server):
    url = server.url.replace("//", "//me:secret@")
    chat_model("openai:m", base_url=url, api_key="").call("Hi")
    assert server.requests[0].headers["authorization"] == "Basic bWU6c2VjcmV0"
    # With api_key too, either one is used or ConfigurationError is raised, never a dependency's error.
    try:
        assert chat_model("openai:m", base_url=url, api_key=KEY).call("Hi").text == "a"
    except ConfigurationError as error:
        assert "secret" not in str(error)


def test_model_pickles_after_a_request(server):
    model = create_mock_model(server, temperature=0.5, timeouts=rc.Timeouts(idle=9), extra_body={"a": [1]})
    model.call("Hi")
    assert pickle.loads(pickle.dumps(model)).call("Hi").text == "a"
    first, second = server.requests
    assert (first.body, first.headers) == (second.body, second.headers)


def test_custom_client_is_used_unmodified_and_not_closed(server):
    async def call_twice():
        async with httpx.AsyncClient(headers={"x-mine": "1"}, verify=False) as client:
            model = create_mock_model(
                server.reply(Reply(encode_response("a"))), http_client=client, retries=0
            )
            return [(await model.acall("Hi")).text for _ in range(2)], client.is_closed

    assert asyncio.run(call_twice()) == (["a", "a"], False)
    assert [request.headers["x-mine"] for request in server.requests] == ["1", "1"]


def test_sync_client_is_rejected(server):
    with httpx.Client(verify=False) as client, pytest.raises(ConfigurationError, match="AsyncClient"):
        create_mock_model(server, http_client=client)


@pytest.fixture
def tls_server(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Server(tls=context) as started:
        yield started.reply(Reply(encode_response("a")))


def test_certificates_are_verified(tls_server, set_env, tmp_path):
    with pytest.raises(rc.ChatConnectionError, match=r"(?i)certificate") as caught:
        call_on_new_loop(create_mock_model(tls_server))
    assert not caught.value.retryable and not tls_server.requests
    set_env("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert call_on_new_loop(create_mock_model(tls_server)) == "a"


def test_concurrent_tls_streams_are_isolated(tls_server, set_env, tmp_path):
    """They share one receive buffer, which is smaller than some of these events."""
    set_env("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def build_texts(letter):
        return [letter * size for size in (1, 300_000, 7, 20_000, 100_000, 1)]

    def reply(request):
        events = encode_response(*build_texts(request.json["messages"][0]["content"]))
        return Reply(*(step for event in events for step in (event, 0.005)))

    async def call_concurrently(model):
        return [[item.text for item in await asyncio.gather(*map(model.acall, letters))] for _ in range(2)]

    letters = "abcdefghijkl"
    texts = asyncio.run(call_concurrently(create_mock_model(tls_server.reply(reply), retries=0)))
    assert texts == [["".join(build_texts(letter)) for letter in letters]] * 2


def test_a_missing_certificate_file_is_named(tls_server, set_env, tmp_path):
    set_env("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(rc.ChatError, match=r"SSL_CERT_FILE|absent\.pem"):
        call_on_new_loop(create_mock_model(tls_server, retries=0))


def test_rejected_proxy_tunnel_error_omits_the_password(tls_server, other_server, set_env):
    set_env("HTTPS_PROXY", other_server.url.replace("//", f"//me:{KEY}@"))
    with pytest.raises(rc.ChatConnectionError, match="501") as caught:
        call_on_new_loop(create_mock_model(tls_server, retries=0))
    assert other_server.sockets and not tls_server.sockets and KEY not in str(caught.value)
