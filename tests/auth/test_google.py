"""Application Default Credentials, from a service account file whose token endpoint is a loopback server."""

import asyncio
import json
import pickle
import sys
import threading

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from reactive_chat import (
    AuthenticationError,
    ChatTimeoutError,
    ConfigurationError,
    Timeouts,
    cached,
    chat_model,
)
from reactive_chat.stores import InProcessStore
from tests.support.protocols import anthropic, gemini
from tests.support.server import Reply, Server, build_json_reply, wait_until

PRIVATE_KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)


def build_token_reply(token="token-1", seconds=3600, *steps):
    body = json.dumps({"access_token": token, "expires_in": seconds}).encode()
    return Reply(*steps, body, content_type="application/json")


@pytest.fixture
def token_server():
    with Server() as running_server:
        yield running_server.reply(build_token_reply())


@pytest.fixture(autouse=True)
def write_credentials(monkeypatch, tmp_path, token_server, server):
    server.reply(Reply(*gemini.answer("a")))
    for name in (
        "GOOGLE_API_KEY GOOGLE_CLOUD_PROJECT GCLOUD_PROJECT GOOGLE_CLOUD_LOCATION GOOGLE_CLOUD_QUOTA_PROJECT "
        "ANTHROPIC_VERTEX_PROJECT_ID CLOUD_ML_REGION".split()
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path := tmp_path / "credentials.json"))

    def write_file(**fields):
        account = {"type": "service_account", "client_email": "a@example.com", "token_uri": token_server.url}
        path.write_text(
            json.dumps(account | {"private_key": PRIVATE_KEY.decode(), "project_id": "p"} | fields)
        )

    write_file()
    return write_file


def make_model(server, name="gemini-3-pro", **options):
    return chat_model(f"vertex:{name}", base_url=server.url, **options)


def get_tokens(server):
    return [request.headers["authorization"].removeprefix("Bearer ") for request in server.requests]


@pytest.mark.parametrize(
    ("name", "protocol", "path"),
    [
        ("gemini-3-pro", gemini, "/v1beta1/{}/google/models/gemini-3-pro:streamGenerateContent?alt=sse"),
        ("claude-opus-5", anthropic, "/v1/{}/anthropic/models/claude-opus-5:streamRawPredict"),
    ],
)
@pytest.mark.parametrize("project", [None, "from-variable"])
def test_project_and_quota_project(server, monkeypatch, name, protocol, path, project):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "q")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "eu")
    if project:
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", project)
    assert make_model(server.reply(Reply(*protocol.answer("a"))), name).call("Hi").text == "a"
    (request,) = server.requests
    assert request.path == path.format(f"projects/{project or 'p'}/locations/eu/publishers")
    assert (get_tokens(server), request.headers["x-goog-user-project"]) == (["token-1"], "q")


def test_cache_key_has_the_account_but_not_its_token(server, token_server, write_credentials):
    token_server.reply(*(build_token_reply(f"token-{index}") for index in range(3)))
    store, hits = InProcessStore(), []
    for email in ["a@example.com", "a@example.com", "b@example.com"]:
        write_credentials(client_email=email)
        hits.append(cached(make_model(server), store).call("Hi").metadata.is_cached)
    assert hits == [False, True, False]


def test_api_key_takes_precedence(server, token_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "k")
    make_model(server).call("Hi")
    assert server.requests[0].headers["x-goog-api-key"] == "k" and not token_server.requests


def test_token_is_refreshed_only_when_stale(server, token_server, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    token_server.reply(build_token_reply("token-1", 1), build_token_reply("token-2"))
    model = make_model(server)
    for _ in range(3):
        model.call("Hi")
    assert get_tokens(server) == ["token-1", "token-2", "token-2"] and len(token_server.requests) == 2


def test_concurrent_requests_share_a_refresh_that_outlives_a_timeout(server, token_server):
    token_server.reply(build_token_reply("token-1", 3600, release := threading.Event()))
    model = make_model(server, retries=0)

    async def send_requests():
        first = asyncio.ensure_future(model.acall("Hi", timeouts=Timeouts(total=0.05)))
        others = asyncio.gather(*[model.acall("Hi") for _ in range(20)])
        # This loop must keep running while the token is pending.
        await asyncio.to_thread(wait_until, lambda: token_server.requests)
        with pytest.raises(ChatTimeoutError):
            await first
        release.set()
        await others

    asyncio.run(send_requests())
    assert get_tokens(server) == ["token-1"] * 20 and len(token_server.requests) == 1


def test_pickle_excludes_the_credentials(server, token_server):
    token_server.reply(build_token_reply("token-1"), build_token_reply("token-2"))
    model = make_model(server)
    model.call("Hi")
    data = pickle.dumps(model)
    assert b"token-1" not in data
    pickle.loads(data).call("Hi")
    assert get_tokens(server) == ["token-1", "token-2"]


def test_failed_refresh_is_an_error_and_is_not_cached(server, token_server):
    token_server.reply(
        build_json_reply({"error": "invalid_grant", "id_token": "secret"}, 400), build_token_reply()
    )
    model = make_model(server)
    with pytest.raises(AuthenticationError, match="invalid_grant") as caught:
        model.call("Hi")
    assert "secret" not in str(caught.value) and model.call("Hi").text == "a"


def test_error_redacts_the_token_but_not_the_quota_project(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "quota-project")
    server.reply(build_json_reply({"message": "token-1 cannot use quota-project"}, 403))
    with pytest.raises(AuthenticationError, match=r"^\*\*\* cannot use quota-project"):
        make_model(server).call("Hi")


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"type": "unknown"}, "No Google credentials"), ({"project_id": None}, "CLOUD_PROJECT")],
)
def test_incomplete_credentials_file(server, write_credentials, fields, message):
    write_credentials(**fields)
    with pytest.raises(ConfigurationError, match=message):
        make_model(server).call("Hi")


def test_missing_extra_error_names_the_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth.transport.requests", None)
    with pytest.raises(AuthenticationError, match=r"pass api_key.*\[google\]"):
        make_model(server).call("Hi")
