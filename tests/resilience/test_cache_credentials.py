"""`cached`: entries are separate for each caller, and hold no secret."""

import asyncio
import json
from base64 import urlsafe_b64encode
from itertools import count

import httpx
import pytest

from reactive_chat import ChatModel, DelegatingChatModel, cached, chat_model, fallback, rate_limited
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.protocols import bedrock, reply_in
from tests.support.server import Reply, Server


class CustomModel(ChatModel):
    def __init__(self, model):
        self.models, self.request_count = {"default": model}, 0

    def stream(self, prompt, **options):
        self.request_count += 1
        return self.models["default"].stream(prompt, **options)


class CustomWrapper(DelegatingChatModel):
    pass


WRAPPERS = {
    "plain": lambda model: model,
    "rate_limited": lambda model: rate_limited(model, rpm=100),
    "fallback": lambda model: fallback(FakeChatModel(RuntimeError("Down")), CustomWrapper(model)),
    "custom": CustomModel,
}
CREDENTIALS = {
    "key": lambda secret: {"api_key": secret},
    "function": lambda secret: {"api_key": lambda: secret},
    "header": lambda secret: {"extra_headers": {"x-tenant-key": secret}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("credentials", CREDENTIALS)
def test_credentials_separate_entries(server, tmp_path, wrapper, credentials):
    server.reply(Reply(*encode_response("Hello")))
    path, hits = tmp_path / "cache.db", []
    for secret in ["secret-a", "secret-b", "secret-a"]:
        model = cached(WRAPPERS[wrapper](create_mock_model(server, **CREDENTIALS[credentials](secret))), path)
        hits += [model.call("Hi").metadata.is_cached for _ in range(2)]
    assert hits == [False, True, False, True, True, True]
    assert b"secret-" not in path.read_bytes()


def test_headers_of_the_http_client_separate_entries(server):
    server.reply(Reply(*encode_response("Hello")))
    store = InProcessStore()

    async def call_with_header(secret):
        async with httpx.AsyncClient(headers={"x-tenant-key": secret}) as client:
            await cached(create_mock_model(server, http_client=client), store).acall("Hi")

    for secret in "aba":
        asyncio.run(call_with_header(secret))
    assert [request.headers["x-tenant-key"] for request in server.requests] == ["a", "b"]


def test_rotating_tokens_of_one_subject_share_entries(server):
    expiries, subjects = count(), ["ann"]

    def create_token():
        claims = json.dumps({"iss": "issuer", "sub": subjects[-1], "exp": next(expiries)})
        return f"header.{urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.signature"

    server.reply(Reply(*encode_response("Hello")))
    model = cached(create_mock_model(server, api_key=create_token), InProcessStore())
    assert [model.call("Hi").metadata.is_cached for _ in range(2)] == [False, True]
    subjects.append("bob")
    assert not model.call("Hi").metadata.is_cached


def test_custom_models_attributes_separate_entries():
    class Echo(ChatModel):
        def __init__(self, text):
            self.text = text

        def stream(self, prompt, **options):
            return FakeChatModel(self.text).stream(prompt)

    store, echo = InProcessStore(), Echo("a")
    model = cached(echo, store)
    assert [m.call("Hi").text for m in (model, cached(Echo("b"), store))] == ["a", "b"]
    echo.text = "c"
    assert model.call("Hi").text == "c"


def test_unavailable_credentials_of_a_backup_do_not_fail_the_request(server):
    backup = create_mock_model(server, api_key=lambda: 1 / 0)
    assert cached(fallback(FakeChatModel("Hello"), backup), InProcessStore()).call("Hi").text == "Hello"


@pytest.mark.slow
def test_aws_role_is_the_principal_and_otherwise_the_access_key(server, monkeypatch, tmp_path):
    def issue_keys(_):
        keys = f"<AccessKeyId>ASIA{len(sts.requests)}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
        session = "<SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>"
        result = f"<AssumeRoleResult><Credentials>{keys}{session}</Credentials></AssumeRoleResult>"
        return Reply(f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode(), content_type="text/xml")

    def is_hit(profile):
        monkeypatch.setenv("AWS_PROFILE", profile)
        return cached(chat_model("bedrock:model", base_url=server.url), store).call("Hi").metadata.is_cached

    profiles = {f"key-{n}": f"aws_access_key_id = AKIA{n}\naws_secret_access_key = s" for n in "ab"}
    profiles |= {
        f"role-{n}": f"source_profile = key-a\nrole_arn = arn:aws:iam::111122223333:role/{n}" for n in "ab"
    }
    (path := tmp_path / "config").write_text("".join(f"[profile {n}]\n{v}\n" for n, v in profiles.items()))
    server.reply(reply_in(bedrock, *bedrock.answer("Hello")))
    store = InProcessStore()
    with Server() as sts:
        sts.reply(issue_keys)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(path))
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        assert [is_hit(profile) for profile in [*profiles] * 2] == [False] * 4 + [True] * 4
